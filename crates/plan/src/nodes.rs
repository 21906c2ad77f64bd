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
    /// The last thing that a rolling update stored about this node, if it has not finished with it.
    pub mark: Option<Mark>,
    /// Whether it is an extra worker that exists only during a rolling update.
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
    /// The revision of the NodeConfig that the control planes gave this worker when it joined.
    pub granted: Option<Revision>,
    /// Why it keeps failing to get its certificates, if it has never been healthy.
    pub join_failure: Option<String>,
    pub has_lost_etcd_disk: bool,
    /// Whether its etcd member has the short election timeout that suits only a cluster of one
    /// member.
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

/// A node that needs a rolling update.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct StaleNode {
    pub name: String,
    pub group: String,
    /// Why it needs updating. Each path is a field of the manifest, or a sentence if both values
    /// are null.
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

/// Returns the revision (the hash) of the NodeConfig that a machine runs. A running machine reports
/// that as `booted_with`. A stopped control plane comes back with the revision that its etcd member
/// is pinned to, and a stopped worker with the one that it was `granted` when it joined.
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

/// Returns the nodes that need updating: their config is not their group's newest, or there is
/// another reason to replace their machine. Surge nodes are left out, since a rolling update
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

/// Whether any node relies on an addon in place of kube-proxy or for its DNS address, and will stop
/// doing so with its next config. Until that node has been updated, removing the addon would cut it
/// off from Services or from DNS.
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
