//! Moving the agents of running nodes to this Windlass, with no roll. Only the agent restarts, and no pod notices.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde::Serialize;
use serde_json::json;
use windlass_node::{Report, Stage};
use windlass_plan::{Action, Condition, Desired, Observed, ResourceId};
use windlass_spec::{Architecture, Cluster, ClusterName, Download, Instance, Lock, Role};
use windlass_state::documents::AgentBuild;

use crate::agent_check::unpinned_architectures;
use crate::preview::Work;
use crate::provider::{Launch, Machine, instance_id};
use crate::roll::{Roster, resource_step};
use crate::session::Session;

/// The kind of the step that replaces the agents of local nodes and of hosts.
pub(crate) const AGENTS: &str = "agents";
/// The one release whose agents do not report their version.
const FIRST_RELEASE: &str = "0.1.0";
const WORKERS_AT_ONCE: usize = 8;
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The nodes whose agents are the same binary.
#[derive(Debug, Serialize)]
pub struct AgentVersion {
    pub version: String,
    /// Absent for an agent that does not report it, or not yet.
    pub sha256: Option<String>,
    pub nodes: Vec<String>,
}

pub(crate) fn versions<'a>(machines: impl Iterator<Item = &'a Machine>) -> Vec<AgentVersion> {
    let mut nodes = BTreeMap::<_, BTreeSet<String>>::new();
    for machine in machines {
        let Some(report) = &machine.report else {
            continue;
        };
        let build = match &report.agent {
            Some(agent) => (agent.version.clone(), agent.sha256.clone()),
            None => (FIRST_RELEASE.into(), None),
        };
        nodes
            .entry(build)
            .or_default()
            .insert(machine.instance.name.clone());
    }
    nodes
        .into_iter()
        .map(|((version, sha256), nodes)| AgentVersion {
            version,
            sha256,
            nodes: Vec::from_iter(nodes),
        })
        .collect()
}

/// The agent for each architecture: the one in `spec.assets.agents`, or else the command's, whose checksum is `sha256`.
pub(crate) fn wanted_builds(
    cluster: &Cluster,
    lock: &Lock,
    sha256: &str,
) -> BTreeMap<Architecture, AgentBuild> {
    let mut builds = BTreeMap::new();
    for architecture in unpinned_architectures(cluster, lock) {
        builds.insert(
            architecture,
            AgentBuild {
                sha256: sha256.into(),
                url: None,
            },
        );
    }
    for architecture in [Architecture::Amd64, Architecture::Arm64] {
        if let Some(Download { url, sha256 }) = cluster.pinned_agent(architecture) {
            builds.insert(
                architecture,
                AgentBuild {
                    sha256: sha256.clone(),
                    url: Some(url.clone()),
                },
            );
        }
    }
    builds
}

/// `None` while the agent has yet to say which binary it is.
fn is_current(report: &Report, wanted: &BTreeMap<Architecture, AgentBuild>) -> Option<bool> {
    let Some(agent) = &report.agent else {
        return Some(false);
    };
    let sha256 = agent.sha256.as_ref()?;
    Some(
        wanted
            .get(&agent.architecture)
            .is_none_or(|build| build.sha256 == *sha256),
    )
}

/// The running instances that the plan keeps, and whose agent is another binary. Control planes come first.
pub(crate) fn outdated(
    roster: &Roster,
    wanted: &BTreeMap<Architecture, AgentBuild>,
) -> Vec<Instance> {
    let machines = roster
        .in_order()
        .into_iter()
        .filter_map(|(name, _)| roster.machines.get(name));
    let is_outdated = |machine: &&Machine| {
        machine
            .report
            .as_ref()
            .is_some_and(|report| is_current(report, wanted) == Some(false))
    };
    machines
        .filter(is_outdated)
        .map(|machine| machine.instance.clone())
        .collect()
}

/// The resource whose repair is the step `agents`.
pub(crate) fn resource(cluster: &ClusterName, outdated: &[Instance]) -> (Desired, Observed) {
    let id = ResourceId::new(AGENTS, cluster);
    let names: Vec<&str> = outdated
        .iter()
        .map(|instance| instance.name.as_str())
        .collect();
    let reason = format!(
        "the agent of {} is another Windlass, and is replaced in place",
        names.join(", ")
    );
    let observed = Observed::new(id.clone(), json!({})).condition(Condition::NeedsRepair(reason));
    (
        Desired::new(id, json!({}), "the agents of the running nodes"),
        observed,
    )
}

impl Session {
    /// One control plane at a time, so that an agent which does not work stops at the first.
    pub(crate) async fn update_agents(&self, work: &Work) -> Result<()> {
        let wanted = wanted_builds(&work.cluster, &work.lock, &work.agent);
        let (control_planes, workers): (Vec<_>, Vec<_>) = outdated(&work.roster, &wanted)
            .into_iter()
            .partition(|instance| instance.role == Role::ControlPlane);
        for batch in control_planes
            .chunks(1)
            .chain(workers.chunks(WORKERS_AT_ONCE))
        {
            let update = async |instance: &Instance| {
                let step =
                    resource_step(Action::Update, instance_id(&instance.name), json!(instance));
                let updated = work
                    .provider
                    .execute(&step, &work.lock, Some(&Launch::new(&work.agent)))
                    .await;
                updated.with_context(|| format!("can't replace the agent of {}", instance.name))
            };
            try_join_all(batch.iter().map(update)).await?;
            let waiting = |wait: &str| self.ui.doing(&format!("waiting: {wait}"));
            let started = async || require_started(work, batch, &wanted).await;
            crate::drain::persist(&waiting, START_TIMEOUT, started).await?;
        }
        Ok(())
    }
}

/// The later stages of a boot need etcd and the API, which the rest of the plan may have to repair first.
async fn require_started(
    work: &Work,
    instances: &[Instance],
    wanted: &BTreeMap<Architecture, AgentBuild>,
) -> Result<()> {
    let machines = work.provider.machines(&work.lock).await?;
    for name in instances.iter().map(|instance| &instance.name) {
        let before = work
            .roster
            .machines
            .get(name)
            .and_then(|machine| machine.report.as_ref());
        let was_running = before.is_some_and(|report| report.stage == Stage::Running);
        let report = machines
            .iter()
            .find(|machine| machine.instance.name == *name)
            .and_then(|found| found.report.as_ref());
        let report = report.filter(|report| is_current(report, wanted) == Some(true));
        let report =
            report.with_context(|| format!("the new agent of {name} has not reported yet"))?;
        anyhow::ensure!(
            !was_running || report.stage > Stage::Services,
            "the new agent of {name} is in stage {}: {}",
            report.stage,
            report
                .failure
                .as_ref()
                .map_or("it has not failed", |failure| &failure.message)
        );
    }
    Ok(())
}
