//! Updating the agents of running nodes to this version of Windlass, without a rolling update. Only
//! the agent restarts, and no pod notices.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use serde::Serialize;
use windlass_protocol::{Report, Stage};
use windlass_provider::{Machine, StartRequest};
use windlass_spec::{Architecture, Instance, Lockfile, Role};
use windlass_state::documents::AgentBuild;

use super::node_set::{NodeSet, running_agent};
use crate::session::Session;
use crate::wait::{Wait, wait_until};

/// The one release whose agents do not report their version.
const FIRST_RELEASE: &str = "0.1.0";
const WORKERS_AT_ONCE: usize = 8;
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The nodes whose agents are the same binary.
#[derive(Debug, Serialize)]
pub struct AgentVersion {
    pub version: String,
    /// The checksum is absent if the agent is too old to report it, or has not computed it yet.
    pub sha256: Option<String>,
    pub nodes: Vec<String>,
}

/// Groups the nodes by the agent binary that they report.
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

/// Gives the `outdated` instances the agent whose checksum is `agent_checksum`. `node_set` has
/// their status reports from before the update, and `wanted` has the build that each architecture
/// should then report.
///
/// The control planes go first and one at a time, so that an agent which does not work reaches only
/// one of them.
pub(crate) async fn update_agents(
    session: &Session,
    lockfile: &Lockfile,
    node_set: &NodeSet,
    outdated: &[Instance],
    wanted: &BTreeMap<Architecture, AgentBuild>,
    agent_checksum: &str,
) -> Result<()> {
    let machines = session.self_hosted(lockfile)?.machines;
    let launcher = machines
        .launcher()
        .context("the machines of a scaling group update their own agents")?;
    let (control_planes, workers): (Vec<&Instance>, Vec<&Instance>) = outdated
        .iter()
        .partition(|instance| instance.role == Role::ControlPlane);
    let update = async |instance: &Instance| {
        tracing::info!(node = %instance.name, "replacing the agent");
        let started = launcher
            .start(
                lockfile,
                StartRequest {
                    instance,
                    agent_checksum,
                },
            )
            .await;
        started.with_context(|| format!("can't replace the agent of {}", instance.name))
    };
    for batch in control_planes
        .chunks(1)
        .chain(workers.chunks(WORKERS_AT_ONCE))
    {
        try_join_all(batch.iter().map(|instance| update(instance))).await?;
        let have_started = async || {
            let listed = machines.list(lockfile).await?;
            for instance in batch {
                let node = &instance.name;
                let before = node_set
                    .machines
                    .get(node)
                    .and_then(|machine| machine.report.as_ref());
                let machine = listed.iter().find(|machine| machine.instance.name == *node);
                require_started(
                    node,
                    before,
                    machine.and_then(|machine| machine.report.as_ref()),
                    wanted,
                )?;
            }
            Ok(())
        };
        wait_until(
            START_TIMEOUT,
            &|wait| session.ui.waiting(wait),
            have_started,
        )
        .await?;
    }
    Ok(())
}

/// Fails until the node reports the wanted agent. If the node was fully running `before`, the new
/// agent must also be past the boot stage `services`. The later stages of a boot are not waited
/// for. They need etcd and the API, which the plan may have yet to repair.
fn require_started(
    node: &str,
    before: Option<&Report>,
    now: Option<&Report>,
    wanted: &BTreeMap<Architecture, AgentBuild>,
) -> Result<()> {
    let Some(report) = now.filter(|report| running_agent(report).is_current(wanted) == Some(true))
    else {
        bail!(Wait::NewAgentNotReported { node: node.into() });
    };
    let was_running = before.is_some_and(|report| report.stage == Stage::Running);
    if was_running && report.stage <= Stage::Services {
        bail!(Wait::NewAgentStarting {
            node: node.into(),
            stage: report.stage,
            failure: report
                .failure
                .as_ref()
                .map(|failure| failure.message.clone()),
        });
    }
    Ok(())
}
