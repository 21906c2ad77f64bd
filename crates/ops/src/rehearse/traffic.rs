//! The traffic of a rehearsal: every node probes each Service, and this command writes to the API.
//!
//! A rehearsal tries a change on a local copy of the cluster. The nodes' agents read the list of
//! probes from the *discovery* prefix, the part of the state that nodes may read, and return their
//! counts in their status reports.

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

const WRITE_INTERVAL: Duration = Duration::from_millis(200);
const COLLECT_INTERVAL: Duration = Duration::from_millis(500);
const NAMESPACE: &str = "kube-system";
/// Each write adds a key to a ConfigMap whose name starts with this.
const CONFIG_MAP_PREFIX: &str = "windlass-rehearsal";
/// The writes are spread over several ConfigMaps, so that none grows too large.
const WRITES_PER_CONFIG_MAP: u64 = 1000;

/// The result of probing one Service.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Probed {
    /// The Service, as `namespace/name:port`.
    pub name: String,
    /// How many ready endpoints the Service had before the change.
    pub replicas: usize,
    #[serde(flatten)]
    pub traffic: windlass_protocol::Traffic,
}

impl Probed {
    /// Describes the failed requests. A Service with one replica is expected to be down for a
    /// while, so its failures don't count.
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

/// The result of the writes to the Kubernetes API.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Writes {
    pub sent: u64,
    /// How many writes failed on both of their two attempts.
    pub failed: u64,
    pub last_failure: Option<String>,
    /// How many acknowledged writes were missing at the end. It is absent if the API did not answer
    /// then.
    pub lost: Option<usize>,
}

impl Writes {
    /// Describes the failed and lost writes. A single control plane is expected to be down for a
    /// while, so failed writes count only if `is_replicated` says that there are several.
    pub(super) fn failures(&self, is_replicated: bool) -> Vec<String> {
        let mut failures = Vec::new();
        if is_replicated && let Some(cause) = &self.last_failure {
            failures.push(format!(
                "{} of {} API writes failed twice: {cause}",
                self.failed, self.sent
            ));
        }
        match self.lost {
            None | Some(0) => {}
            Some(1) => failures.push("1 acknowledged write was lost".into()),
            Some(lost) => failures.push(format!("{lost} acknowledged writes were lost")),
        }
        failures
    }
}

/// One node's request counts, by the name of the probe.
type Counts = BTreeMap<String, windlass_protocol::Traffic>;

/// The traffic while it runs, and what has been measured so far.
pub(super) struct Traffic<'a> {
    session: &'a Session,
    lockfile: Lockfile,
    /// The number of ready endpoints behind each probe.
    probes: BTreeMap<String, usize>,
    /// The latest counts of each machine, by node name and address. The address keeps a replacement
    /// from overwriting the counts of the machine before it.
    counts: RefCell<HashMap<(String, Option<Ipv4Addr>), Counts>>,
    writes: RefCell<Writes>,
    /// The numbers of the writes that the API has confirmed.
    acknowledged: RefCell<BTreeSet<u64>>,
}

fn ready_endpoints(service: &Service, slices: &[EndpointSlice]) -> usize {
    let belongs_to_service = |slice: &&EndpointSlice| {
        slice.namespace() == service.namespace()
            && slice.labels().get("kubernetes.io/service-name") == Some(&service.name_any())
    };
    slices
        .iter()
        .filter(belongs_to_service)
        .flat_map(|slice| &slice.endpoints)
        .filter_map(|endpoint| endpoint.conditions.as_ref())
        .filter(|conditions| conditions.ready == Some(true))
        .count()
}

/// Returns a probe of the Service's first TCP port, if it has one and a cluster IP.
fn probe_of(service: &Service) -> Result<Option<Probe>> {
    // The API's own Service has no selector. The writes measure it instead.
    let Some(spec) = service.spec.as_ref().filter(|spec| spec.selector.is_some()) else {
        return Ok(None);
    };
    let port = spec
        .ports
        .iter()
        .flatten()
        .find(|port| port.protocol.as_deref() == Some("TCP"));
    let address = spec
        .cluster_ip
        .as_ref()
        .and_then(|address| address.parse().ok());
    let Some((address, port)) = address.zip(port) else {
        return Ok(None);
    };
    let namespace = service.namespace().unwrap_or_default();
    Ok(Some(Probe {
        name: format!("{namespace}/{}:{}", service.name_any(), port.port),
        address: SocketAddr::new(address, port.port.try_into()?),
        is_http: port.port == 80
            || port.name.as_deref() == Some("http")
            || port.app_protocol.as_deref() == Some("http"),
    }))
}

impl<'a> Traffic<'a> {
    /// Tells the nodes to start probing every Service that has ready endpoints.
    pub async fn start(session: &'a Session, client: &kube::Client) -> Result<Self> {
        let slices = list_all(&Api::<EndpointSlice>::all(client.clone())).await?;
        let mut probes = BTreeMap::new();
        let mut listed = Vec::new();
        for service in list_all(&Api::<Service>::all(client.clone())).await? {
            let replicas = ready_endpoints(&service, &slices);
            if replicas > 0
                && let Some(probe) = probe_of(&service)?
            {
                probes.insert(probe.name.clone(), replicas);
                listed.push(probe);
            }
        }
        let lockfile = crate::manifest::stored::self_hosted_lockfile(session).await?;
        session
            .machines_state(&lockfile)?
            .discovery()
            .update(&discovery::probes(), |_| Some(listed.clone()))
            .await?;
        Ok(Self {
            session,
            lockfile,
            probes,
            counts: RefCell::default(),
            writes: RefCell::default(),
            acknowledged: RefCell::default(),
        })
    }

    /// Writes to the API and collects the nodes' counts until `work` is done.
    pub async fn run_during<T>(&self, work: impl Future<Output = T>) -> T {
        let collect = async {
            loop {
                // The counts only grow, so the next round makes up for a failed one.
                let _ = self.collect_counts().await;
                sleep(COLLECT_INTERVAL).await;
            }
        };
        let write = async {
            for number in 0.. {
                tokio::join!(self.write(number), sleep(WRITE_INTERVAL));
            }
            std::future::pending().await
        };
        tokio::select! {
            outcome = work => outcome,
            never = collect => never,
            never = write => never,
        }
    }

    async fn collect_counts(&self) -> Result<()> {
        let backend = self.session.self_hosted(&self.lockfile)?;
        for machine in backend.machines.list(&self.lockfile).await? {
            if let Some(report) = machine.report {
                self.counts
                    .borrow_mut()
                    .insert((machine.instance.name, machine.address), report.traffic);
            }
        }
        Ok(())
    }

    /// Opens a new connection each time, as a client that starts in the middle of the update would.
    async fn config_maps(&self) -> Result<Api<ConfigMap>> {
        Ok(Api::namespaced(
            api(self.session, &self.lockfile).await?,
            NAMESPACE,
        ))
    }

    /// Adds the key `number` to its ConfigMap, and creates the ConfigMap if it does not exist.
    async fn try_write(&self, number: u64) -> Result<()> {
        let name = format!("{CONFIG_MAP_PREFIX}-{}", number / WRITES_PER_CONFIG_MAP);
        let config_maps = self.config_maps().await?;
        let data = json!({ "metadata": { "name": name }, "data": { number.to_string(): "" } });
        let patched = windlass_k8s::call_if_found(config_maps.patch(
            &name,
            &PatchParams::default(),
            &Patch::Merge(&data),
        ))
        .await?;
        if patched.is_none() {
            call(config_maps.create(&Default::default(), &serde_json::from_value(data)?)).await?;
        }
        Ok(())
    }

    /// Makes one write, with one retry, and counts the outcome.
    async fn write(&self, number: u64) {
        let mut outcome = self.try_write(number).await;
        if outcome.is_err() {
            outcome = self.try_write(number).await;
        }
        let mut writes = self.writes.borrow_mut();
        writes.sent += 1;
        match outcome {
            Ok(()) => {
                self.acknowledged.borrow_mut().insert(number);
            }
            Err(error) => {
                writes.failed += 1;
                writes.last_failure = Some(error.to_string());
            }
        }
    }

    /// Stops the probes and returns the results. With `must_answer`, which is set after a change
    /// that succeeded, it is an error if the API can't list the written keys.
    pub async fn finish(self, must_answer: bool) -> Result<(Vec<Probed>, Writes)> {
        self.collect_counts().await?;
        self.session
            .machines_state(&self.lockfile)?
            .discovery()
            .remove(&discovery::probes())
            .await?;
        let mut writes = self.writes.take();
        match list_all(&self.config_maps().await?).await {
            Ok(config_maps) => {
                let keys = config_maps
                    .iter()
                    .filter(|config_map| config_map.name_any().starts_with(CONFIG_MAP_PREFIX))
                    .flat_map(|config_map| &config_map.data)
                    .flatten();
                let kept: BTreeSet<u64> = keys.filter_map(|(key, _)| key.parse().ok()).collect();
                writes.lost = Some(self.acknowledged.borrow().difference(&kept).count());
            }
            Err(error) if must_answer => return Err(error.into()),
            Err(_) => {}
        }
        let counts = self.counts.take();
        let probed = |(name, replicas): (String, usize)| {
            let mut traffic = windlass_protocol::Traffic::default();
            for of_node in counts.values().filter_map(|by_probe| by_probe.get(&name)) {
                traffic.sent += of_node.sent;
                traffic.failed += of_node.failed;
                traffic.last_failure = of_node.last_failure.clone().or(traffic.last_failure);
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
