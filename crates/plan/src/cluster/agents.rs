//! The planner's phase that decides which binary each machine should run as its agent (the copy of
//! Windlass on every node), and finds the machines that run a different binary.

use std::collections::{BTreeMap, BTreeSet};

use windlass_spec::{Architecture, Cluster, Instance, Lockfile};

use crate::nodes::{NodeState, in_order};
use crate::revisions::AgentBuild;

/// Returns the CPU architectures whose nodes run the command's own binary as their agent, because
/// the manifest names ("pins") no agent for them in `spec.assets.agents`.
pub fn unpinned_architectures(cluster: &Cluster, lockfile: &Lockfile) -> BTreeSet<Architecture> {
    cluster
        .groups
        .iter()
        .map(|group| lockfile.architecture_of(group))
        .filter(|architecture| cluster.pinned_agent(*architecture).is_none())
        .collect()
}

/// Returns the agent for each architecture: the one in `spec.assets.agents`, or else the command's
/// own binary, whose SHA-256 is `checksum`.
pub(super) fn wanted_agents(
    cluster: &Cluster,
    lockfile: &Lockfile,
    checksum: &str,
) -> BTreeMap<Architecture, AgentBuild> {
    let mut builds = BTreeMap::new();
    for architecture in unpinned_architectures(cluster, lockfile) {
        let build = AgentBuild {
            sha256: checksum.into(),
            url: None,
        };
        builds.insert(architecture, build);
    }
    for architecture in [Architecture::Amd64, Architecture::Arm64] {
        if let Some(download) = cluster.pinned_agent(architecture) {
            let build = AgentBuild {
                sha256: download.sha256.clone(),
                url: Some(download.url.clone()),
            };
            builds.insert(architecture, build);
        }
    }
    builds
}

/// The instances whose agent reports another binary than the wanted one. Control planes come first.
pub(super) fn outdated_agents(
    nodes: &[NodeState],
    wanted: &BTreeMap<Architecture, AgentBuild>,
) -> Vec<Instance> {
    in_order(nodes)
        .into_iter()
        .filter_map(|node| node.machine.as_ref())
        .filter(|machine| machine.agent.is_current(wanted) == Some(false))
        .map(|machine| machine.instance.clone())
        .collect()
}
