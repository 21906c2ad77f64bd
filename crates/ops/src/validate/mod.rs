//! Whether a cluster is what its manifest says, and healthy.

mod checks;
mod smoke;

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
pub(crate) use checks::{not_ready, of_pod, of_report, why_not_ready};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::ListParams;
use serde::Serialize;
use windlass_node::api::list_where;
use windlass_node::{ReleaseReport, Report, Stage};
use windlass_spec::ClusterName;
use windlass_state::documents;

use crate::instances::{InstanceSummary, list_nodes};
use crate::provider::Machine;
use crate::session::Session;

const POLL: Duration = Duration::from_millis(100);
/// Each round starts a script on every host, which takes from their boot.
const HOST_POLL: Duration = Duration::from_millis(500);
const API_POLL: Duration = Duration::from_millis(250);
/// An agent reports every two seconds, and a round of checks can take three more.
const SILENCE: Duration = Duration::from_secs(12);

#[derive(Debug, Clone, Serialize)]
pub struct Validation {
    pub cluster: ClusterName,
    pub valid: bool,
    pub nodes: Vec<InstanceSummary>,
    pub failures: Vec<Failure>,
    /// What is not wrong yet: old backups, and certificates that end soon.
    pub warnings: Vec<String>,
}

impl Validation {
    pub(crate) fn require(&self) -> Result<()> {
        anyhow::ensure!(
            self.valid,
            "{}",
            self.failures
                .iter()
                .map(Failure::in_full)
                .collect::<String>()
                .trim_end()
        );
        Ok(())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Failure {
    /// `InstanceGroup`, `Machine`, `Service`, `Node`, `Pod`, `DNS`, `API`, `Addon` or `Smoke`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// The node, the group or the pod.
    pub name: String,
    pub message: String,
    pub stage: Option<Stage>,
    pub service: Option<String>,
    pub log: Vec<String>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.message)
    }
}

impl Failure {
    /// With its log lines below it.
    pub fn in_full(&self) -> String {
        self.log.iter().fold(format!("{self}\n"), |text, line| {
            text + &format!("    | {line}\n")
        })
    }
}

/// How long to wait for the cluster to become valid.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    pub limit: Duration,
    /// Give up as soon as a node is known not to get better by itself.
    pub fail_fast: bool,
}

impl Session {
    pub async fn validate(&self, patience: Patience) -> Result<Validation> {
        let lock = self.applied_lock().await?;
        let (cluster, _) = self.manifest().await?.resolve(Some(&lock))?;
        if cluster.managed.is_some() {
            return self.validate_managed(&cluster, &lock, patience.limit).await;
        }
        let (provider, client) = (self.provider(lock.cloud)?, self.api(&lock).await?);
        let (start, mut pulses, state) = (
            Instant::now(),
            Pulses::default(),
            self.machines_state(&lock)?,
        );
        let poll = if provider.hosts().is_some() {
            HOST_POLL
        } else {
            POLL
        };
        loop {
            let mut machines = provider.machines(&lock).await?;
            // An autoscaler's scale-in is no failure, and a machine on its way out does not fill its group.
            machines.retain(|machine| !machine.is_terminating());
            let published = documents::published(&state).await?;
            let mut heard = pulses.take(&machines, Instant::now(), state.pace(SILENCE));
            let releases = published
                .as_ref()
                .and_then(|published| crate::addons::reported(&machines, published));
            heard.is_hopeless |=
                releases.is_some_and(|all| all.values().any(ReleaseReport::is_stuck));
            let mut failures =
                checks::machines(&cluster, published.as_ref(), &machines, &heard.silent);
            if let Some(groups) = provider.groups() {
                for failure in failures
                    .iter_mut()
                    .filter(|failure| failure.kind == "InstanceGroup")
                {
                    failure
                        .log
                        .extend(groups.vacancy(&lock, &failure.name).await?);
                }
            }
            if heard.is_current {
                failures.splice(
                    ..0,
                    checks::clocks(&machines, &heard.silent, Timestamp::now()),
                );
            }
            let is_last = heard.is_current
                && (start.elapsed() >= patience.limit || (patience.fail_fast && heard.is_hopeless));

            // The API is spared while the nodes themselves say that they are not ready.
            let asks_api = is_last || (heard.is_current && failures.is_empty());
            if asks_api {
                let listed = nodes_and_failing_pods(&client).await;
                match &listed {
                    Ok((nodes, pods)) => failures.extend(checks::objects(&machines, nodes, pods)),
                    Err(error) => failures.push(Failure::new(
                        "API",
                        &self.api_url(&lock).await?.0,
                        format!("{error:#}"),
                    )),
                }
                if is_last || failures.is_empty() {
                    let nodes = listed.as_ref().ok().map(|(nodes, _)| nodes.as_slice());
                    let mut warnings = self.last_backup(&lock).await.map_or_else(
                        |error| vec![format!("the backups can't be listed: {error:#}")],
                        |found| found.1,
                    );
                    let ending = crate::certificates::ending(&self.inventory().await?, &machines);
                    warnings.extend(
                        ending
                            .into_iter()
                            .map(|(message, fix)| format!("{message}; {fix}")),
                    );
                    warnings.extend(machines.iter().filter_map(checks::setback));
                    let nodes = machines
                        .iter()
                        .map(|machine| InstanceSummary::new(machine, nodes))
                        .collect();
                    return Ok(Validation {
                        cluster: self.name.clone(),
                        valid: failures.is_empty(),
                        nodes,
                        failures,
                        warnings,
                    });
                }
            }
            if let Some(first) = failures.first() {
                self.ui.doing(&format!("waiting: {first}"));
            }
            tokio::time::sleep(state.pace(if asks_api {
                API_POLL
            } else {
                poll.max(start.elapsed() / 200)
            }))
            .await;
        }
    }
}

async fn nodes_and_failing_pods(client: &kube::Client) -> Result<(Vec<Node>, Vec<Pod>)> {
    let pods = Api::<Pod>::all(client.clone());
    tokio::try_join!(
        list_nodes(client),
        list_where(&pods, ListParams::default(), |pod| of_pod(pod).is_some())
    )
}

/// Tells live reports from old ones by whether they change, because a node's clock may be wrong.
#[derive(Default)]
struct Pulses(HashMap<String, Pulse>);

struct Pulse {
    checked_at: Option<Timestamp>,
    changed: Instant,
    /// Whether it has reported since validation began.
    is_fresh: bool,
    /// How often its services had exited, and its stage had failed, when validation began.
    setbacks: u32,
}

#[derive(Debug, PartialEq, Eq)]
struct Heard {
    /// Every running machine has either reported since validation began, or been found silent.
    is_current: bool,
    is_hopeless: bool,
    silent: Vec<String>,
}

impl Pulses {
    fn take(&mut self, machines: &[Machine], now: Instant, silence: Duration) -> Heard {
        let mut heard = Heard {
            is_current: true,
            is_hopeless: false,
            silent: Vec::new(),
        };
        for Machine {
            instance,
            address,
            report,
            out_of_reach,
            ..
        } in machines
        {
            if address.is_none() {
                heard.is_hopeless = true;
                continue;
            }
            let checked_at = report.as_ref().map(|report| report.checked_at);
            let exits = report
                .iter()
                .flat_map(|report| &report.services)
                .map(|service| service.exits);
            let attempts = report
                .iter()
                .flat_map(|report| &report.failure)
                .map(|failure| failure.attempts);
            let setbacks = exits.chain(attempts).fold(0, u32::saturating_add);
            let first = Pulse {
                checked_at,
                changed: now,
                is_fresh: false,
                setbacks,
            };
            let pulse = self.0.entry(instance.name.clone()).or_insert(first);
            if pulse.checked_at != checked_at {
                (pulse.checked_at, pulse.changed, pulse.is_fresh) = (checked_at, now, true);
            }
            if now - pulse.changed > silence {
                heard.silent.push(instance.name.clone());
                heard.is_hopeless |= out_of_reach.is_some();
            } else {
                heard.is_current &= pulse.is_fresh || out_of_reach.is_some();
            }
            // Setbacks from before this command may have had a cause that it has just removed.
            heard.is_hopeless |=
                report.as_ref().is_some_and(Report::is_stuck) && setbacks != pulse.setbacks;
            heard.is_hopeless |= report.as_ref().is_some_and(Report::has_given_up);
        }
        heard
    }
}

#[cfg(test)]
mod tests;
