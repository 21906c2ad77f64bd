//! Validates a new config on an SSH host. If the node does not become healthy with it, the agent
//! rolls back to the last config with which the node was healthy. Each config arrives as an
//! assignment: a file that a command writes over SSH, with the config and a random id.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use tokio::time::{Instant, sleep};
use windlass_k8s::{call, why_node_not_ready};
use windlass_protocol::{Assignment, AssignmentFailure, Report, Stage};
use windlass_spec::{NodeConfig, Revision};

use crate::core::{Agent, credentials};
use crate::paths;
use crate::services::Service;

/// This file records why the newest assignment has failed, so that the next start rolls back.
const FAILURE_FILE: &str = "/var/lib/windlass/setback.json";
/// This file names the assignment that must not be rolled back to, because a newer etcd has run on
/// its data.
const NEWER_ETCD: &str = "/var/lib/windlass/newer-etcd.json";
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A service may answer once before it exits, so it must pass two rounds of health checks.
const MIN_HEALTHY_TIME: Duration = Duration::from_secs(4);
/// The limit for each stage, and for the node to turn Ready after the last.
const STAGE_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Validation<'a> {
    agent: &'a Agent,
    /// The assignment that this run of the agent applies.
    assignment: Assignment,
    /// The last assignment with which the node was healthy.
    last_healthy: Option<Assignment>,
    started_at: Timestamp,
}

impl<'a> Validation<'a> {
    /// Chooses the agent's assignment: the newest, or the last good one if the newest has failed.
    pub fn begin(agent: &'a Agent) -> Result<Self> {
        let files = agent.files();
        let newest: Assignment = files.read_document(paths::ASSIGNMENT)?;
        let last_healthy = files
            .read_document::<Assignment>(paths::GOOD_ASSIGNMENT)
            .ok();
        let assignment_failure = files
            .read_document::<AssignmentFailure>(FAILURE_FILE)
            .ok()
            .filter(|assignment_failure| assignment_failure.assignment == newest.id);
        let id = newest.id.clone();
        let assignment = match last_healthy
            .clone()
            .filter(|_| assignment_failure.is_some())
        {
            Some(last_healthy) => Assignment {
                restarts_all: false,
                ..last_healthy
            },
            None => newest,
        };
        let is_validating = last_healthy
            .as_ref()
            .is_none_or(|last_healthy| last_healthy.id != assignment.id);
        agent.status.edit(|report| {
            report.assignment = Some(id);
            report.is_validating = is_validating;
            report.assignment_failure = assignment_failure;
        });
        let _ = agent.assignment.set(assignment.clone());
        Ok(Self {
            agent,
            assignment,
            last_healthy,
            started_at: Timestamp::now(),
        })
    }

    /// Returns only when the agent must restart in order to roll back.
    pub async fn watch(&self) -> Result<()> {
        let status = &self.agent.status;
        let files = self.agent.files();
        let mut stage = Stage::default();
        let mut entered_at = Instant::now();
        let mut unhealthy_at = Instant::now();
        let etcd = |config: &NodeConfig| config.release_of("etcd").map(|version| version.line());
        let has_newer_etcd = self.last_healthy.as_ref().is_some_and(|last_healthy| {
            etcd(&last_healthy.config) != etcd(&self.assignment.config)
        });
        while status.report().is_validating {
            sleep(CHECK_INTERVAL).await;
            let report = status.report();
            if std::mem::replace(&mut stage, report.stage) != report.stage {
                entered_at = Instant::now();
            }
            if has_newer_etcd && !self.has_newer_data() && report.has_healthy(Service::Etcd.name())
            {
                files.write_document(
                    NEWER_ETCD,
                    &self
                        .last_healthy
                        .as_ref()
                        .map(|last_healthy| &last_healthy.id),
                )?;
            }
            match self.check(&report).await {
                Ok(())
                    if self.last_healthy.is_some() && unhealthy_at.elapsed() < MIN_HEALTHY_TIME => {
                }
                Ok(()) => {
                    files.write_document(paths::GOOD_ASSIGNMENT, &self.assignment)?;
                    status.announce(|report| {
                        report.is_validating = false;
                        report.assignment_failure = None;
                    });
                }
                Err(cause) if report.is_stuck() || entered_at.elapsed() > STAGE_TIMEOUT => {
                    let assignment_failure = self.assignment_failure(&report, cause);
                    if assignment_failure.has_rolled_back {
                        tracing::warn!(
                            "rolling back to the last healthy config: {}",
                            assignment_failure.cause
                        );
                        return files.write_document(FAILURE_FILE, &assignment_failure);
                    }
                    status.edit(|report| report.assignment_failure = Some(assignment_failure));
                }
                Err(_) => unhealthy_at = Instant::now(),
            }
        }
        std::future::pending().await
    }

    /// Whether another release of etcd has run since the last healthy config, which rules out a
    /// rollback.
    fn has_newer_data(&self) -> bool {
        let newer = self.agent.files().read_document::<Revision>(NEWER_ETCD);
        newer.is_ok_and(|id| {
            self.last_healthy
                .as_ref()
                .is_some_and(|last_healthy| last_healthy.id == id)
        })
    }

    fn assignment_failure(&self, report: &Report, cause: anyhow::Error) -> AssignmentFailure {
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
            has_rolled_back: self.last_healthy.is_some() && !self.has_newer_data(),
        }
    }

    /// Succeeds if the boot is over, the services are healthy, and the Node is Ready.
    ///
    /// It asks the API afresh each time, with kubelet's current credential. A watch that was opened
    /// earlier could go on saying Ready after the new config has cut the node off.
    async fn check(&self, report: &Report) -> Result<()> {
        let waiting = report
            .waiting
            .as_ref()
            .map_or(String::new(), |reason| format!(": {reason}"));
        ensure!(
            report.stage == Stage::Running,
            "the node is stuck in stage {}{waiting}",
            report.stage
        );
        let is_healthy = report
            .services
            .iter()
            .all(|service| service.problem.is_none());
        ensure!(
            is_healthy && report.has_healthy(Service::Kubelet.name()),
            "the node's services are not all healthy"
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
        if let Some(reason) = why_node_not_ready(&node) {
            bail!("Node {name} is not Ready: {reason}");
        }
        // The Node still says Ready if its kubelet has restarted and can't reach the API. So a
        // restarted kubelet must also have renewed its Lease.
        if self.last_healthy.as_ref().is_some_and(|last_healthy| {
            self.assignment
                .update_from(&last_healthy.config)
                .restarts
                .contains(Service::Kubelet.name())
        }) {
            let lease = call(Api::<Lease>::namespaced(client, "kube-node-lease").get(name)).await?;
            let renewed = lease.spec.and_then(|spec| spec.renew_time);
            ensure!(
                renewed.is_some_and(|time| time.0 > self.started_at),
                "kubelet has not renewed the Lease of Node {name} since the update"
            );
        }
        Ok(())
    }
}
