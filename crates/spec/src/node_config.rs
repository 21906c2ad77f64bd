//! All that the manifest decides about a group's nodes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::asset::Asset;
use crate::cluster::{CgroupDriver, Cluster, Group, Network, Role};
use crate::lock::Lock;
use crate::names::{KubernetesVersion, Revision};
use crate::taint::Taint;

/// A program's flags, without their dashes.
pub type Flags = BTreeMap<String, String>;

/// What a provider's machines share with something else, and so must leave alone.
#[derive(Debug, Clone, Copy, Default)]
pub struct MachineTraits {
    pub shares_kernel: bool,
    pub shares_disk: bool,
}

/// An immutable document, named by its hash.
///
/// It holds no group size and none of the agent's own defaults, so neither scaling nor a new Windlass makes a node
/// stale. For the same reason, a field that is added later must be left out while it has its default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeConfig {
    pub group: String,
    pub role: Role,
    pub kubernetes_version: KubernetesVersion,
    pub network: Network,
    pub assets: BTreeMap<String, Asset>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The one value from which both kubelet and containerd get their driver.
    pub cgroup_driver: CgroupDriver,
    /// Flags that go over the agent's defaults, by program.
    pub flags: BTreeMap<String, Flags>,
    pub additional_sans: Vec<String>,
}

impl NodeConfig {
    pub fn new(cluster: &Cluster, group: &Group, lock: &Lock, traits: MachineTraits) -> Self {
        let is_control_plane = group.role == Role::ControlPlane;
        let assets = lock.assets.iter().filter(|asset| is_control_plane || !asset.control_plane_only);
        Self {
            group: group.name.clone(),
            role: group.role,
            kubernetes_version: cluster.kubernetes_version.clone(),
            network: cluster.network.clone(),
            assets: assets.map(|asset| (asset.name.clone(), asset.clone())).collect(),
            labels: group.labels.clone(),
            taints: group.taints.clone(),
            cgroup_driver: group.kubelet.cgroup_driver,
            flags: flags(group, traits),
            additional_sans: if is_control_plane { cluster.additional_sans.clone() } else { Vec::new() },
        }
    }

    pub fn revision(&self) -> Revision {
        Revision::of(self)
    }
}

fn flags(group: &Group, traits: MachineTraits) -> BTreeMap<String, Flags> {
    let kubelet = &group.kubelet;
    let gates: Vec<String> = kubelet.feature_gates.iter().map(|(gate, on)| format!("{gate}={on}")).collect();
    let only_if = |condition: bool, value: &str| condition.then(|| value.to_owned());
    let table = [
        ("kubelet", "max-pods", kubelet.max_pods.map(|count| count.to_string())),
        ("kubelet", "v", kubelet.log_level.map(|level| level.to_string())),
        ("kubelet", "feature-gates", only_if(!gates.is_empty(), &gates.join(","))),
        // Swap and the size of the connection table belong to whoever owns the kernel.
        ("kubelet", "fail-swap-on", only_if(traits.shares_kernel, "false")),
        ("kube-proxy", "conntrack-max-per-core", only_if(traits.shares_kernel, "0")),
        // Evicting pods or dropping images can't free a disk that others have filled.
        ("kubelet", "eviction-hard", only_if(traits.shares_disk, "memory.available<100Mi")),
        ("kubelet", "image-gc-high-threshold", only_if(traits.shares_disk, "100")),
    ];
    let mut flags = BTreeMap::<String, Flags>::new();
    for (program, flag, value) in table {
        if let Some(value) = value {
            flags.entry(program.into()).or_default().insert(flag.into(), value);
        }
    }
    flags
}
