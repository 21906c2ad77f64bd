//! A new config is on trial until the node is healthy with it. If it fails, the node goes back to the last that was.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use serde::{Deserialize, Serialize};
use windlass_spec::{NodeConfig, Revision};

use super::Assignment;
use crate::api::call;
use crate::report::{Report, Stage};
use crate::services::{LOCAL_API, Service};
use crate::status::Status;
use crate::{credentials, files, paths};

const SETBACK: &str = "/var/lib/windlass/setback.json";
/// Names the assignment that can't be gone back to, because a newer etcd has run on its data.
const NEWER_ETCD: &str = "/var/lib/windlass/newer-etcd.json";
const POLL: Duration = Duration::from_millis(250);
/// Two rounds of checks. A service may answer once before it exits.
const STEADY: Duration = Duration::from_secs(4);
/// For one stage, or for the node to turn Ready after the last.
const PATIENCE: Duration = Duration::from_secs(300);

/// Why an assignment has failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Setback {
    pub assignment: Revision,
    pub cause: String,
    pub log: Vec<String>,
    /// Otherwise it had no config to go back to, and keeps trying.
    pub has_gone_back: bool,
}

pub(crate) struct Trial {
    /// What this run of the agent goes by.
    pub assignment: Assignment,
    good: Option<Assignment>,
    began: Timestamp,
}

impl Trial {
    pub fn read(status: &Status) -> Result<Self> {
        let newest: Assignment = files::read_document(paths::ASSIGNMENT)?;
        let good = files::read_document::<Assignment>(paths::GOOD_ASSIGNMENT).ok();
        let setback = files::read_document::<Setback>(SETBACK)
            .ok()
            .filter(|setback| setback.assignment == newest.id);
        let id = newest.id.clone();
        let assignment = match good.clone().filter(|_| setback.is_some()) {
            Some(good) => Assignment {
                restarts_all: false,
                ..good
            },
            None => newest,
        };
        let is_on_trial = good.as_ref().is_none_or(|good| good.id != assignment.id);
        status.edit(|report| {
            (report.assignment, report.is_on_trial, report.setback) =
                (Some(id), is_on_trial, setback)
        });
        Ok(Self {
            assignment,
            good,
            began: Timestamp::now(),
        })
    }

    /// Returns when the agent must start over, to go back.
    pub async fn watch(&self, status: &Status, name: &str) -> Result<()> {
        let (mut stage, mut entered, mut unwell) =
            (Stage::default(), Instant::now(), Instant::now());
        let etcd = |config: &NodeConfig| config.release_of("etcd").map(|version| version.line());
        let has_newer_etcd = self
            .good
            .as_ref()
            .is_some_and(|good| etcd(&good.config) != etcd(&self.assignment.config));
        while status.report().is_on_trial {
            tokio::time::sleep(POLL).await;
            let report = status.report();
            if std::mem::replace(&mut stage, report.stage) != report.stage {
                entered = Instant::now();
            }
            if has_newer_etcd && !self.has_newer_data() && report.has_healthy(Service::Etcd.name())
            {
                files::keep(
                    NEWER_ETCD,
                    &windlass_state::encode(&self.good.as_ref().map(|good| &good.id)),
                )?;
            }
            match self.check(&report, name).await {
                Ok(()) if self.good.is_some() && unwell.elapsed() < STEADY => {}
                Ok(()) => {
                    files::keep(
                        paths::GOOD_ASSIGNMENT,
                        &windlass_state::encode(&self.assignment),
                    )?;
                    status.announce(|report| (report.is_on_trial, report.setback) = (false, None));
                }
                Err(cause) if report.is_stuck() || entered.elapsed() > PATIENCE => {
                    let setback = self.setback(&report, cause);
                    if setback.has_gone_back {
                        eprintln!(
                            "going back to the last config that was healthy: {}",
                            setback.cause
                        );
                        return files::keep(SETBACK, &windlass_state::encode(&setback));
                    }
                    status.edit(|report| report.setback = Some(setback));
                }
                Err(_) => unwell = Instant::now(),
            }
        }
        std::future::pending().await
    }

    fn has_newer_data(&self) -> bool {
        let newer = files::read_document::<Revision>(NEWER_ETCD);
        newer.is_ok_and(|id| self.good.as_ref().is_some_and(|good| good.id == id))
    }

    fn setback(&self, report: &Report, cause: anyhow::Error) -> Setback {
        let failing = report
            .crashing()
            .chain(&report.services)
            .find(|service| service.problem.is_some());
        let cause = match (&report.failure, failing) {
            (Some(failure), _) => format!("stage {} failed: {}", report.stage, failure.message),
            (None, Some(service)) => service.problem.clone().unwrap_or_default(),
            (None, None) => format!("{cause:#}"),
        };
        let log = failing
            .map(|service| service.log.clone())
            .unwrap_or_default();
        Setback {
            assignment: self.assignment.id.clone(),
            cause,
            log,
            has_gone_back: self.good.is_some() && !self.has_newer_data(),
        }
    }

    async fn check(&self, report: &Report, name: &str) -> Result<()> {
        let waiting = report
            .waiting
            .as_ref()
            .map_or(String::new(), |reason| format!(": {reason}"));
        ensure!(
            report.stage == Stage::Running,
            "it stays in stage {}{waiting}",
            report.stage
        );
        let is_healthy = report
            .services
            .iter()
            .all(|service| service.problem.is_none());
        ensure!(
            is_healthy && report.has_healthy(Service::Kubelet.name()),
            "a service is not healthy"
        );

        let (authority, credential) = (
            files::read(paths::certificate("ca"))?,
            credentials::read(credentials::KUBELET)?,
        );
        let client = crate::api::client(LOCAL_API, &authority, &credential)?;
        let node = call(Api::<Node>::all(client.clone()).get(name)).await?;
        let mut conditions = node
            .status
            .iter()
            .flat_map(|status| &status.conditions)
            .flatten();
        let ready = conditions
            .find(|condition| condition.type_ == "Ready")
            .context("its Node has no status")?;
        ensure!(
            ready.status == "True",
            "its Node is not Ready: {}",
            ready.message.clone().unwrap_or_default()
        );
        // The Node still says Ready for a kubelet that has restarted and can't reach it.
        if self.good.as_ref().is_some_and(|good| {
            self.assignment
                .swap_from(&good.config)
                .restarts
                .contains("kubelet")
        }) {
            let lease = call(Api::<Lease>::namespaced(client, "kube-node-lease").get(name)).await?;
            let renewed = lease.spec.and_then(|spec| spec.renew_time);
            ensure!(
                renewed.is_some_and(|time| time.0 > self.began),
                "its kubelet has not renewed its lease"
            );
        }
        Ok(())
    }
}
