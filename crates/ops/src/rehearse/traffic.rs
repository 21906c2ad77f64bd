//! A rehearsal's probes: every node's requests to each Service, and this command's writes to the API.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;
use tokio::time::sleep;
use windlass_k8s::{call, list_all};
use windlass_spec::Lockfile;
use windlass_state::documents::discovery::{self, Probe};

use crate::api_client::api;

use crate::session::Session;

const WRITE_EVERY: Duration = Duration::from_millis(200);
const HEAR_EVERY: Duration = Duration::from_millis(500);
const NAMESPACE: &str = "kube-system";
/// Each has a thousand of the writes, so that none grows too large.
const LEDGER: &str = "windlass-rehearsal";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Probed {
    /// `namespace/name:port`.
    pub name: String,
    /// Its ready endpoints before the change.
    pub replicas: usize,
    #[serde(flatten)]
    pub traffic: windlass_protocol::Traffic,
}

impl Probed {
    /// A single replica is expected to be away for a while.
    pub(super) fn failure(&self) -> Option<String> {
        let windlass_protocol::Traffic {
            sent,
            failed,
            last_failure,
        } = &self.traffic;
        let cause = last_failure.as_ref().filter(|_| self.replicas > 1)?;
        Some(format!(
            "{failed} of {sent} requests to the replicated Service {} failed: {cause}",
            self.name
        ))
    }
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Writes {
    pub sent: u64,
    /// Even when tried again.
    pub failed: u64,
    pub last_failure: Option<String>,
    /// Acknowledged, and not there at the end. Absent if the API could not be asked then.
    pub lost: Option<usize>,
}

impl Writes {
    /// A single control plane is expected to be away for a while.
    pub(super) fn failures(&self, is_replicated: bool) -> impl Iterator<Item = String> {
        let failed = self.last_failure.as_ref().filter(|_| is_replicated);
        let failed = failed.map(|cause| {
            format!(
                "{} of {} API writes failed twice: {cause}",
                self.failed, self.sent
            )
        });
        failed.into_iter().chain(
            self.lost
                .filter(|lost| *lost > 0)
                .map(|lost| format!("{lost} acknowledged writes were lost")),
        )
    }
}

/// By probe.
type Counts = BTreeMap<String, windlass_protocol::Traffic>;

pub(super) struct Traffic<'a> {
    session: &'a Session,
    lock: Lockfile,
    /// The replicas behind each probe.
    probes: BTreeMap<String, usize>,
    /// The last counts of each boot of each node.
    heard: RefCell<HashMap<(String, Option<Ipv4Addr>), Counts>>,
    writes: RefCell<Writes>,
    acknowledged: RefCell<BTreeSet<u64>>,
}

impl<'a> Traffic<'a> {
    pub async fn start(session: &'a Session, client: &kube::Client) -> Result<Self> {
        let slices = list_all(&Api::<EndpointSlice>::all(client.clone())).await?;
        let (mut probes, mut listed) = (BTreeMap::new(), Vec::new());
        // The API's own Service has no selector, and the writes stand for it.
        for service in list_all(&Api::<Service>::all(client.clone())).await? {
            let Some(spec) = service.spec.as_ref().filter(|spec| spec.selector.is_some()) else {
                continue;
            };
            let is_its = |slice: &&EndpointSlice| {
                slice.namespace() == service.namespace()
                    && slice.labels().get("kubernetes.io/service-name") == Some(&service.name_any())
            };
            let endpoints = slices
                .iter()
                .filter(is_its)
                .flat_map(|slice| &slice.endpoints);
            let replicas = endpoints
                .filter(|own| {
                    own.conditions
                        .as_ref()
                        .is_some_and(|own| own.ready == Some(true))
                })
                .count();
            let port = spec
                .ports
                .iter()
                .flatten()
                .find(|port| port.protocol.as_deref() == Some("TCP"));
            let address = spec
                .cluster_ip
                .as_ref()
                .and_then(|address| address.parse().ok())
                .filter(|_| replicas > 0);
            if let Some((address, port)) = address.zip(port) {
                let name = format!(
                    "{}/{}:{}",
                    service.namespace().unwrap_or_default(),
                    service.name_any(),
                    port.port
                );
                let is_http = port.port == 80
                    || [&port.name, &port.app_protocol]
                        .iter()
                        .any(|own| own.as_deref() == Some("http"));
                probes.insert(name.clone(), replicas);
                listed.push(Probe {
                    name,
                    address: SocketAddr::new(address, port.port.try_into()?),
                    is_http,
                });
            }
        }
        let (lock, (heard, writes, acknowledged)) = (
            crate::manifest::stored::lock(session).await?,
            Default::default(),
        );
        session
            .machines_state(&lock)?
            .discovery()
            .update(&discovery::probes(), |_| Some(listed.clone()))
            .await?;
        Ok(Self {
            session,
            lock,
            probes,
            heard,
            writes,
            acknowledged,
        })
    }

    pub async fn beside<T>(&self, work: impl Future<Output = T>) -> T {
        let hear = async {
            loop {
                let _ = self.hear().await;
                sleep(HEAR_EVERY).await;
            }
        };
        let write = async {
            for number in 0.. {
                tokio::join!(self.write(number), sleep(WRITE_EVERY));
            }
            std::future::pending().await
        };
        tokio::select! { outcome = work => outcome, never = hear => never, never = write => never }
    }

    async fn hear(&self) -> Result<()> {
        for machine in self
            .session
            .self_hosted(&self.lock)?
            .machines
            .list(&self.lock)
            .await?
        {
            self.heard.borrow_mut().extend(
                machine
                    .report
                    .map(|report| ((machine.instance.name, machine.address), report.traffic)),
            );
        }
        Ok(())
    }

    /// On a new connection each time.
    async fn ledgers(&self) -> Result<Api<ConfigMap>> {
        Ok(Api::namespaced(
            api(self.session, &self.lock).await?,
            NAMESPACE,
        ))
    }

    async fn write(&self, number: u64) {
        let (name, manager) = (
            format!("{LEDGER}-{}", number / 1000),
            PatchParams::default(),
        );
        let attempt = async || {
            let (ledgers, data) = (
                self.ledgers().await?,
                json!({ "metadata": { "name": name }, "data": { number.to_string(): "" } }),
            );
            match windlass_k8s::call_if_found(ledgers.patch(&name, &manager, &Patch::Merge(&data)))
                .await?
            {
                Some(_) => anyhow::Ok(()),
                None => {
                    call(ledgers.create(&Default::default(), &serde_json::from_value(data)?))
                        .await?;
                    Ok(())
                }
            }
        };
        let outcome = if attempt().await.is_ok() {
            Ok(())
        } else {
            attempt().await
        };
        let mut writes = self.writes.borrow_mut();
        writes.sent += 1;
        match outcome {
            Ok(()) => _ = self.acknowledged.borrow_mut().insert(number),
            Err(error) => {
                (writes.failed, writes.last_failure) = (writes.failed + 1, Some(error.to_string()))
            }
        }
    }

    /// If the change has gone through, the API `must_answer`.
    pub async fn finish(self, must_answer: bool) -> Result<(Vec<Probed>, Writes)> {
        self.hear().await?;
        self.session
            .machines_state(&self.lock)?
            .discovery()
            .remove(&discovery::probes())
            .await?;
        let mut writes = self.writes.take();
        match list_all(&self.ledgers().await?).await {
            Ok(ledgers) => {
                let keys = ledgers
                    .iter()
                    .filter(|own| own.name_any().starts_with(LEDGER))
                    .flat_map(|own| &own.data)
                    .flatten();
                let kept: BTreeSet<u64> = keys.filter_map(|(key, _)| key.parse().ok()).collect();
                writes.lost = Some(self.acknowledged.borrow().difference(&kept).count());
            }
            Err(error) if must_answer => return Err(error.into()),
            Err(_) => {}
        }
        let heard = self.heard.take();
        let probed = |(name, replicas): (String, usize)| {
            let mut traffic = windlass_protocol::Traffic::default();
            for own in heard.values().filter_map(|all| all.get(&name)) {
                (traffic.sent, traffic.failed) =
                    (traffic.sent + own.sent, traffic.failed + own.failed);
                traffic.last_failure = own.last_failure.clone().or(traffic.last_failure);
            }
            Probed {
                name,
                replicas,
                traffic,
            }
        };
        Ok((self.probes.into_iter().map(probed).collect(), writes))
    }
}
