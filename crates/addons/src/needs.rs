//! What addons need from the rest of a cluster.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Serialize, Serializer};
use windlass_spec::Role;

/// The cloud permissions, firewall ports and node settings that addons need. A provider grants and
/// opens exactly these, so disabling a feature also removes its permissions and ports.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Needs {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub permissions: BTreeSet<Permission>,
    /// What firewalls must let through between all nodes.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ports: BTreeSet<Traffic>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub packages: BTreeSet<&'static str>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kernel_modules: BTreeSet<&'static str>,
    /// Flags of components, which the manifest may overrule.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub flags: BTreeSet<ComponentFlag>,
    /// The contents of files on the control planes, by path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<&'static str, String>,
    /// Tags for the cloud's scaling groups, by the name of the instance group.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub group_tags: BTreeMap<String, BTreeMap<String, String>>,
    /// The name of a queue that gets the cloud's notices that it will terminate a machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replaces_kube_proxy: bool,
    /// Whether containerd must read the files that the addon puts in `/etc/containerd/conf.d`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub adds_to_containerd: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permission {
    /// The role of the machines that get the permission.
    pub role: Role,
    /// The cloud's name for the action, such as `ec2:DescribeInstances`.
    pub action: String,
    pub scope: Scope,
}

/// The resources on which a cloud action is allowed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Any,
    /// The action is allowed on resources that have the cluster's tag.
    Owned,
    /// The action may create a resource with the cluster's tag.
    Creating,
    /// The action is allowed on this resource, such as `hostedzone/Z1`.
    Resource(String),
    /// The action is allowed on any KMS key, but only in the calls that EC2 makes for the role in
    /// the cluster's region.
    ThroughEc2,
}

/// A command-line flag that an addon needs on a Kubernetes component.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ComponentFlag {
    /// The component's systemd unit, such as `kubelet`.
    pub unit: &'static str,
    /// The one group that gets the flag. If this is `None`, every group gets it.
    pub group: Option<String>,
    pub name: &'static str,
    pub value: String,
}

/// JSON output shows a flag as a list of its parts.
impl Serialize for ComponentFlag {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.unit, &self.group, self.name, &self.value).serialize(serializer)
    }
}

/// A kind of traffic that firewalls must let through.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Tcp(u16),
    Udp(u16),
    /// An IP protocol by its number, such as 4 for IP in IP.
    IpProtocol(u8),
    Icmp,
    /// Any traffic from the pods' addresses.
    FromPods,
}

/// Firewall rules are named with this text.
impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(port) => write!(f, "tcp/{port}"),
            Self::Udp(port) => write!(f, "udp/{port}"),
            Self::IpProtocol(number) => write!(f, "ip/{number}"),
            Self::Icmp => f.write_str("icmp"),
            Self::FromPods => f.write_str("pods"),
        }
    }
}

impl Serialize for Traffic {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Traffic is sorted by its text. Existing firewall rules list their ports in that order, so
/// another order would show as a change in a plan.
impl Ord for Traffic {
    fn cmp(&self, other: &Self) -> Ordering {
        self.to_string().cmp(&other.to_string())
    }
}

impl PartialOrd for Traffic {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
