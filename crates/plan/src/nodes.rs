//! What the planners know about each node, and which nodes need updating.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use windlass_spec::{Architecture, Instance, NodeConfig, Revision, Role};

use crate::configs::{ConfigSet, MissingConfig};
use crate::diff::Change;
use crate::revisions::{ActiveRevisions, AgentBuild};
use crate::roll::{Mark, ReplacementReason};

/// An instance that has a record in the state, a machine, or both.
#[derive(Debug, Clone)]
pub struct NodeState {
    /// The instance as the state records it.
    pub instance: Instance,
    /// How far a roll has come with it.
    pub mark: Option<Mark>,
    pub is_surge: bool,
    /// Whether a drain of ours has cordoned it.
    pub is_cordoned: bool,
    /// Why somebody has asked for the replacement of its present machine.
    pub replacement_request: Option<ReplacementReason>,
    pub machine: Option<MachineState>,
}

/// What the provider and the agent's last report say about a machine.
#[derive(Debug, Clone)]
pub struct MachineState {
    /// The instance as the provider knows it.
    pub instance: Instance,
    pub is_running: bool,
    /// The revision of the NodeConfig that it booted with, by its report or else by its tags.
    pub booted_with: Option<Revision>,
    /// The revision of the NodeConfig that the join service gave it.
    pub granted: Option<Revision>,
    /// Why it keeps failing to get its certificates, if it has never been healthy.
    pub join_failure: Option<String>,
    pub has_lost_etcd_disk: bool,
    /// Its etcd member has the short time-outs that only suit a cluster of one.
    pub is_etcd_timed_for_one: bool,
    pub has_cgroup_v1: bool,
    pub agent: RunningAgent,
    /// How a new machine of its scaling group would differ from it.
    pub template_changes: Vec<Change>,
}

/// Which binary a machine runs as its agent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RunningAgent {
    /// The agent has not reported yet, or has not finished hashing its binary.
    Unknown,
    /// Windlass 0.1.0 does not say which binary it is.
    FirstRelease,
    Build {
        architecture: Architecture,
        sha256: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct StaleNode {
    pub name: String,
    pub group: String,
    /// Each path is a field of the manifest, unless both values are null.
    pub reasons: Vec<Change>,
}

impl RunningAgent {
    /// Whether it is the wanted binary. The answer is `None` until the agent has said which one it
    /// is.
    pub fn is_current(&self, wanted: &BTreeMap<Architecture, AgentBuild>) -> Option<bool> {
        match self {
            Self::Unknown => None,
            Self::FirstRelease => Some(false),
            Self::Build {
                architecture,
                sha256,
            } => Some(
                wanted
                    .get(architecture)
                    .is_none_or(|build| build.sha256 == *sha256),
            ),
        }
    }
}

impl NodeState {
    /// The config that this node runs, or will run when its machine starts.
    pub fn revision<'a>(&'a self, active: &'a ActiveRevisions) -> Option<&'a Revision> {
        let machine = self.machine.as_ref();
        running_revision(
            machine.and_then(|machine| machine.booted_with.as_ref()),
            self.instance.etcd_member.as_deref(),
            machine.and_then(|machine| machine.granted.as_ref()),
            active,
        )
    }

    /// The reasons to replace its machine even if its config is up to date.
    pub fn replacement_reasons(&self, active: &ActiveRevisions) -> Vec<Change> {
        let mut reasons = Vec::from_iter(self.replacement_request);
        if let Some(machine) = &self.machine {
            if machine.has_lost_etcd_disk {
                reasons.push(ReplacementReason::EtcdDiskLost);
            }
            if machine.is_etcd_timed_for_one && active.pins.len() > 1 {
                reasons.push(ReplacementReason::EtcdTimedForOneMember);
            }
        }
        if self.mark == Some(Mark::Terminating) {
            reasons.push(ReplacementReason::UnfinishedReplacement);
        }
        let mut changes: Vec<Change> = reasons.iter().map(|reason| reason.to_change()).collect();
        if let Some(machine) = &self.machine {
            changes.extend(machine.template_changes.iter().cloned());
        }
        changes
    }
}

/// A running machine says which config it has. A stopped one comes back with its pin if it is a
/// control plane, and otherwise with the config that it joined with.
pub fn running_revision<'a>(
    booted_with: Option<&'a Revision>,
    etcd_member: Option<&str>,
    granted: Option<&'a Revision>,
    active: &'a ActiveRevisions,
) -> Option<&'a Revision> {
    let pin = etcd_member.and_then(|member| active.pins.get(member));
    booted_with.or(pin).or(granted)
}

/// Sorts control planes first, then by group, and `nodes-10` after `nodes-9`.
pub fn sort_key<'a>(name: &'a str, group: &'a str, role: Role) -> impl Ord + use<'a> {
    (role, group, name.len(), name)
}

pub(crate) fn in_order(nodes: &[NodeState]) -> Vec<&NodeState> {
    let mut sorted: Vec<&NodeState> = nodes.iter().collect();
    sorted.sort_by_key(|&node| {
        let instance = &node.instance;
        sort_key(&instance.name, &instance.group, instance.role)
    });
    sorted
}

/// The nodes that differ from what their groups end up with. Surge nodes are left out, since a roll
/// removes them.
pub fn stale_nodes(
    nodes: &[NodeState],
    active: &ActiveRevisions,
    configs: &ConfigSet,
) -> Result<Vec<StaleNode>, MissingConfig> {
    // Thousands of nodes share a few configs, and comparing two is slow.
    let mut compared = HashMap::new();
    let mut stale = Vec::new();
    for node in in_order(nodes).into_iter().filter(|node| !node.is_surge) {
        let Instance { name, group, .. } = &node.instance;
        let mut reasons = Vec::new();
        if let (Some(running), Some(target)) = (node.revision(active), active.target(group)) {
            let changes = match compared.entry((running, target)) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(configs.changes(running, target)?),
            };
            reasons.clone_from(changes);
        }
        reasons.extend(node.replacement_reasons(active));
        if !reasons.is_empty() {
            stale.push(StaleNode {
                name: name.clone(),
                group: group.clone(),
                reasons,
            });
        }
    }
    Ok(stale)
}

/// Whether any node leaves a job to an addon that its next config has the node do itself. Until
/// that node has rolled, removing the addon would cut it off from Services or from DNS.
pub fn rely_on_addons(
    nodes: &[NodeState],
    active: &ActiveRevisions,
    configs: &ConfigSet,
) -> Result<bool, MissingConfig> {
    for node in nodes {
        let target = active.target(&node.instance.group);
        if let (Some(running), Some(target)) = (node.revision(active), target)
            && running != target
        {
            let running = configs.get(running)?;
            let target = configs.get(target)?;
            if (lacks_kube_proxy(running) && !lacks_kube_proxy(target))
                || (overrides_cluster_dns(running) && !overrides_cluster_dns(target))
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn lacks_kube_proxy(config: &NodeConfig) -> bool {
    let kube_proxy = config.settings.components.get("kube-proxy");
    kube_proxy.is_some_and(|component| component.disabled)
}

fn overrides_cluster_dns(config: &NodeConfig) -> bool {
    let kubelet = config.settings.components.get("kubelet");
    kubelet.is_some_and(|component| component.flags.contains_key("cluster-dns"))
}
