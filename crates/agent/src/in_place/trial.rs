//! A new config is on trial until the node is healthy with it. If it fails, the node goes back to the last that was.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio::time::{Instant, sleep};
use windlass_k8s::call;
use windlass_protocol::{Assignment, AssignmentFailure, Report, Stage};
use windlass_spec::{NodeConfig, Revision};

use crate::core::{Agent, credentials};
use crate::paths;
use crate::services::Service;

const SETBACK: &str = "/var/lib/windlass/setback.json";
/// Names the assignment that can't be gone back to, because a newer etcd has run on its data.
const NEWER_ETCD: &str = "/var/lib/windlass/newer-etcd.json";
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A service may answer once before it exits, so it must pass two rounds of health checks.
const MIN_HEALTHY_TIME: Duration = Duration::from_secs(4);
/// The limit for each stage, and for the node to turn Ready after the last.
const STAGE_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Trial<'a> {
    agent: &'a Agent,
    /// What this run of the agent goes by.
    assignment: Assignment,
    /// The last assignment with which the node was healthy.
    good: Option<Assignment>,
    began: Timestamp,
}

impl<'a> Trial<'a> {
    /// Chooses the agent's assignment: the newest, or the last good one if the newest has failed.
    pub fn begin(agent: &'a Agent) -> Result<Self> {
        let files = agent.files();
        let newest: Assignment = files.read_document(paths::ASSIGNMENT)?;
        let good = files
            .read_document::<Assignment>(paths::GOOD_ASSIGNMENT)
            .ok();
        let setback = files
            .read_document::<AssignmentFailure>(SETBACK)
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
        agent.status.edit(|report| {
            report.assignment = Some(id);
            report.is_on_trial = is_on_trial;
            report.setback = setback;
        });
        let _ = agent.assignment.set(assignment.clone());
        Ok(Self {
            agent,
            assignment,
            good,
            began: Timestamp::now(),
        })
    }

    /// Returns when the agent must start over, to go back.
    pub async fn watch(&self) -> Result<()> {
        let status = &self.agent.status;
        let files = self.agent.files();
        let mut stage = Stage::default();
        let mut entered_at = Instant::now();
        let mut unhealthy_at = Instant::now();
        let etcd = |config: &NodeConfig| config.release_of("etcd").map(|version| version.line());
        let has_newer_etcd = self
            .good
            .as_ref()
            .is_some_and(|good| etcd(&good.config) != etcd(&self.assignment.config));
        while status.report().is_on_trial {
            sleep(CHECK_INTERVAL).await;
            let report = status.report();
            if std::mem::replace(&mut stage, report.stage) != report.stage {
                entered_at = Instant::now();
            }
            if has_newer_etcd && !self.has_newer_data() && report.has_healthy(Service::Etcd.name())
            {
                files.write_document(NEWER_ETCD, &self.good.as_ref().map(|good| &good.id))?;
            }
            match self.check(&report).await {
                Ok(()) if self.good.is_some() && unhealthy_at.elapsed() < MIN_HEALTHY_TIME => {}
                Ok(()) => {
                    files.write_document(paths::GOOD_ASSIGNMENT, &self.assignment)?;
                    status.announce(|report| {
                        report.is_on_trial = false;
                        report.setback = None;
                    });
                }
                Err(cause) if report.is_stuck() || entered_at.elapsed() > STAGE_TIMEOUT => {
                    let setback = self.setback(&report, cause);
                    if setback.has_gone_back {
                        tracing::warn!(
                            "going back to the last config that was healthy: {}",
                            setback.cause
                        );
                        return files.write_document(SETBACK, &setback);
                    }
                    status.edit(|report| report.setback = Some(setback));
                }
                Err(_) => unhealthy_at = Instant::now(),
            }
        }
        std::future::pending().await
    }

    fn has_newer_data(&self) -> bool {
        let newer = self.agent.files().read_document::<Revision>(NEWER_ETCD);
        newer.is_ok_and(|id| self.good.as_ref().is_some_and(|good| good.id == id))
    }

    fn setback(&self, report: &Report, cause: anyhow::Error) -> AssignmentFailure {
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
        AssignmentFailure {
            assignment: self.assignment.id.clone(),
            cause,
            log,
            has_gone_back: self.good.is_some() && !self.has_newer_data(),
        }
    }

    async fn check(&self, report: &Report) -> Result<()> {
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

        let name = &self.agent.boot.name;
        let ca = self.agent.files().read(paths::certificate("ca"))?;
        let credential = credentials::read(self.agent.files(), credentials::KUBELET)?;
        let client = self
            .agent
            .host
            .network()
            .kubernetes_client(&ca, &credential)?;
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
                .update_from(&good.config)
                .restarts
                .contains(Service::Kubelet.name())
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
