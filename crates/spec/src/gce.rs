//! What the manifest says about Google Compute Engine, and the names that its provider and its addons share.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::asset::Architecture;
use crate::cluster::{Download, Role};
use crate::names::{ClusterName, shortened};
use crate::place::{Place, RegionalSubnet, Share};

/// The label, with the cluster's id, of the disks that the PD CSI driver makes for PersistentVolumes.
pub const VOLUME_OWNER_LABEL: &str = "windlass-made-by";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gce {
    pub place: Place,
    pub subnets: Vec<RegionalSubnet>,
    pub has_internal_balancer: bool,
    /// Absent unless it has a record, or the operator keeps one.
    pub api_name: Option<String>,
    pub groups: Vec<Fleet>,
    /// In place of this program.
    pub agents: BTreeMap<Architecture, Download>,
    pub ssh_keys: Vec<String>,
    /// A borrowed one, for all machines.
    pub service_account: Option<String>,
    /// In GiB, unless a member says otherwise.
    pub etcd_size: u32,
}

/// The machines of one group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fleet {
    pub name: String,
    pub role: Role,
    pub shares: Vec<Share>,
    pub machine_type: String,
    pub architecture: Architecture,
    /// `PROJECT/NAME`.
    pub image: String,
    pub subnet: RegionalSubnet,
    pub root_size: u32,
    pub root_type: String,
    /// The group's `spec`, with each value in its one proper form.
    pub spec: Value,
}

impl Fleet {
    pub fn is_container_optimized(&self) -> bool {
        self.image.starts_with("cos-cloud/")
    }
}

/// kOps' name for one of a cluster's resources.
pub fn name(thing: &str, cluster: &ClusterName) -> String {
    shortened(&format!("{thing}-{}", cluster.dashed()), 63)
}

pub fn network_name(cluster: &ClusterName) -> String {
    shortened(&cluster.dashed(), 63)
}

pub fn manager_name(cluster: &ClusterName, group: &str, zone: &str) -> String {
    name(
        &format!("{}-{group}", zone.rsplit('-').next().unwrap_or_default()),
        cluster,
    )
}

pub fn role_word(role: Role) -> &'static str {
    if role == Role::ControlPlane {
        "control-plane"
    } else {
        "node"
    }
}

/// The network tag of a role's machines.
pub fn tag(cluster: &ClusterName, role: Role) -> String {
    format!(
        "{}-k8s-io-role-{}",
        shortened(&cluster.dashed(), 37),
        role_word(role)
    )
}

impl RegionalSubnet {
    pub fn name_in(&self, cluster: &ClusterName) -> String {
        self.id.clone().unwrap_or(name(&self.name, cluster))
    }
}
