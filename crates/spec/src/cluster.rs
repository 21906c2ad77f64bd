//! A cluster with every default filled in.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::addons::{Addons, PodNetwork};
use crate::asset::{Architecture, AssetSource};
use crate::aws::Aws;
use crate::catalog::ChannelName;
use crate::gce::Gce;
use crate::managed::Managed;
use crate::metal::{Host, Metal};
use crate::names::{ClusterName, InvalidValue, KubernetesVersion};
use crate::place::Place;
use crate::settings::NodeSettings;
use crate::taint::Taint;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cluster {
    pub name: ClusterName,
    pub cloud: Cloud,
    pub local: Local,
    pub aws: Option<Aws>,
    pub metal: Option<Metal>,
    pub gce: Option<Gce>,
    pub managed: Option<Managed>,
    pub kubernetes_version: KubernetesVersion,
    /// The manifest says `portable` for that.
    pub is_portable: bool,
    pub channel: ChannelName,
    /// How many workers a roll has under way at once.
    pub max_concurrent_nodes: u32,
    pub network: Network,
    pub additional_sans: Vec<String>,
    pub assets: AssetSettings,
    pub keys: KeySettings,
    pub backup_store: Option<String>,
    pub upkeep: Upkeep,
    pub addons: Addons,
    pub has_encryption_config: bool,
    pub ssh_keys: Vec<String>,
    pub groups: Vec<Group>,
    /// The name of each etcd member, by the instance that runs it.
    pub etcd_members: BTreeMap<String, String>,
}

/// What agents do by themselves. A change takes effect without a roll.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Upkeep {
    /// Zero for no schedule.
    pub backup_interval_seconds: u32,
    pub backup_retention_days: u32,
    pub certificate_lifetime_seconds: Option<u32>,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self {
            backup_interval_seconds: 900,
            backup_retention_days: 90,
            certificate_lifetime_seconds: None,
        }
    }
}

impl Upkeep {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// Where private keys and secrets are kept. No store means with the rest of the state.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct KeySettings {
    pub key_store: Option<String>,
    pub secret_store: Option<String>,
    pub has_passphrase: bool,
    /// The cloud's name for the key that encrypts them.
    pub kms_key: Option<String>,
}

/// Where the machines run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    Local,
    Metal,
    Aws,
    Gce,
    Eks,
    Gke,
    Aks,
}

impl Cloud {
    pub const MANAGED: [Self; 3] = [Self::Eks, Self::Gke, Self::Aks];

    /// Whether the cloud runs the control plane, and boots the nodes.
    pub fn is_managed(self) -> bool {
        Self::MANAGED.contains(&self)
    }
}

impl fmt::Display for Cloud {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Local {
    pub isolated: bool,
    pub api_port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// Every address, for hosts of which the manifest does not say.
    pub nodes: Ipv4Net,
    pub pods: Ipv4Net,
    pub services: Ipv4Net,
    pub non_masquerade: Ipv4Net,
    pub dns_domain: String,
    /// The prefix length of each node's part of `pods`.
    pub node_prefix: u8,
    #[serde(default, skip_serializing_if = "crate::settings::is_default")]
    pub provider: PodNetwork,
}

impl Network {
    /// The address of the Service `kubernetes`.
    pub fn api_service(&self) -> Ipv4Addr {
        self.service_address(1)
    }

    pub fn dns_service(&self) -> Ipv4Addr {
        self.service_address(10)
    }

    /// Fails if no node may have this address.
    pub fn admits(&self, address: Ipv4Addr) -> Result<(), String> {
        let taken = [
            ("podCIDR", self.pods),
            ("serviceClusterIPRange", self.services),
        ];
        match taken
            .into_iter()
            .find(|(_, range)| range.contains(&address))
        {
            Some((field, range)) => Err(format!("{address} is inside {field} {range}")),
            None if !self.nodes.contains(&address) => {
                Err(format!("{address} is outside networkCIDR {}", self.nodes))
            }
            None => Ok(()),
        }
    }

    /// The issuer of service accounts' tokens, unless the manifest names another.
    pub fn token_issuer(&self) -> String {
        format!("https://kubernetes.default.svc.{}", self.dns_domain)
    }

    fn service_address(&self, offset: u32) -> Ipv4Addr {
        self.services
            .network()
            .to_bits()
            .wrapping_add(offset)
            .into()
    }
}

/// What the manifest says about where binaries come from.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssetSettings {
    pub source: Option<AssetSource>,
    pub file_repository: Option<String>,
    /// Versions that differ from the catalog's, by asset name.
    pub versions: BTreeMap<String, String>,
    /// Files that take the place of the catalog's, by `<asset name>/<architecture>`.
    pub downloads: BTreeMap<String, Download>,
    /// Every group's machines have a containerd and a runc of their own.
    #[serde(default, skip_serializing_if = "crate::settings::is_default")]
    pub skips_runtime: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Download {
    pub url: String,
    pub sha256: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub role: Role,
    pub size: u32,
    pub max_size: u32,
    /// Absent if the machines have this host's.
    pub architecture: Option<Architecture>,
    /// Absent if the provider makes its machines.
    pub hosts: Option<Vec<Host>>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub settings: NodeSettings,
    pub rolling_update: RollingUpdate,
}

/// In numbers of nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RollingUpdate {
    pub max_surge: u32,
    pub max_unavailable: u32,
    pub drain_and_terminate: bool,
}

impl Default for RollingUpdate {
    fn default() -> Self {
        Self {
            max_surge: 0,
            max_unavailable: 1,
            drain_and_terminate: true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    #[default]
    Systemd,
    Cgroupfs,
}

impl FromStr for CgroupDriver {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text {
            "systemd" => Ok(Self::Systemd),
            "cgroupfs" => Ok(Self::Cgroupfs),
            _ => Err(InvalidValue(format!("{text:?} is not systemd or cgroupfs"))),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    ControlPlane,
    Node,
}

impl Role {
    pub(crate) fn default_size(self) -> u32 {
        if self == Self::ControlPlane { 1 } else { 2 }
    }
}

impl FromStr for Role {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text {
            "ControlPlane" | "Master" => Ok(Self::ControlPlane),
            "Node" => Ok(Self::Node),
            _ => Err(InvalidValue(format!(
                "{text:?} is not ControlPlane, Master or Node"
            ))),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// One machine that a group calls for. Its name is its node's name too.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub name: String,
    pub group: String,
    pub role: Role,
    pub etcd_member: Option<String>,
}

impl Group {
    pub(crate) fn instance_names(&self) -> impl Iterator<Item = String> {
        let numbered = (1..=self.size)
            .filter(|_| self.hosts.is_none())
            .map(|number| format!("{}-{number}", self.name));
        numbered.chain(self.hosts.iter().flatten().map(|host| host.name.clone()))
    }
}

impl Cluster {
    pub fn place(&self) -> Option<&Place> {
        let others = self
            .gce
            .iter()
            .map(|own| &own.place)
            .chain(self.managed.iter().map(|own| &own.place));
        self.aws.iter().map(|own| &own.place).chain(others).next()
    }

    /// Those that its groups run, where they can be told from the catalog's.
    pub fn images(&self) -> Vec<&str> {
        self.gce
            .iter()
            .flat_map(|gce| &gce.groups)
            .map(|own| own.image.as_str())
            .collect()
    }

    /// Whether the cloud keeps each group at its size, under names of its choice.
    pub fn has_cloud_groups(&self) -> bool {
        !matches!(self.cloud, Cloud::Local | Cloud::Metal)
    }

    /// The names of the groups of bastions. They are no nodes, so `groups` does not have them.
    pub fn bastion_groups(&self) -> Vec<&str> {
        let fleets = self.aws.iter().flat_map(|aws| &aws.groups);
        fleets
            .filter(|fleet| fleet.role.is_none())
            .map(|fleet| fleet.name.as_str())
            .collect()
    }

    pub fn wants(&self, instance: &Instance) -> bool {
        let is_its = |group: &Group| {
            self.has_cloud_groups() || group.instance_names().any(|own| own == instance.name)
        };
        self.groups
            .iter()
            .any(|group| group.name == instance.group && is_its(group))
    }

    /// The instances that the groups call for, control planes first.
    pub fn instances(&self) -> Vec<Instance> {
        let of_group = |group: &Group| -> Vec<Instance> {
            let instance = |name: String| Instance {
                etcd_member: self.etcd_members.get(&name).cloned(),
                name,
                group: group.name.clone(),
                role: group.role,
            };
            group.instance_names().map(instance).collect()
        };
        self.groups.iter().flat_map(of_group).collect()
    }
}
