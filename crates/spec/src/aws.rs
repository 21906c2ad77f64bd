//! What the manifest says about AWS. The resources that follow from it are the provider's.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::asset::Architecture;
use crate::cluster::{Download, Role};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Aws {
    pub place: Place,
    pub subnets: Vec<Subnet>,
    /// Absent if the API is reached at the control planes' own addresses.
    pub balancer: Option<Balancer>,
    /// Absent without DNS.
    pub api_name: Option<String>,
    /// Bastions too.
    pub groups: Vec<Fleet>,
    /// In place of this program.
    pub agents: BTreeMap<Architecture, Download>,
    pub issuer: Option<Issuer>,
}

/// What a command must know to find a cluster's resources. The lock keeps it, also once the manifest has dropped it.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Place {
    pub region: String,
    /// A borrowed network.
    pub network_id: Option<String>,
    pub dns: Option<DnsZone>,
    /// The catalog's image when the cluster was made, with `{arch}` for the architecture.
    pub image: String,
    pub has_had_issuer: bool,
    /// The ranges that subnets were assigned, by name.
    pub assigned: BTreeMap<String, Ipv4Net>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DnsZone {
    /// An id, or a name in the zone.
    pub name: String,
    pub is_private: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subnet {
    pub name: String,
    pub zone: String,
    pub kind: SubnetKind,
    /// Absent only for a borrowed one.
    pub range: Option<Ipv4Net>,
    /// Of a borrowed one.
    pub id: Option<String>,
    pub egress: Option<String>,
    /// Targets by destination.
    pub routes: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum SubnetKind {
    /// Public, and meant for balancers, NAT and bastions.
    Utility,
    Public,
    Private,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Balancer {
    pub is_internal: bool,
    pub has_certificate: bool,
    /// One for each zone, by name.
    pub subnets: Vec<String>,
}

/// The machines of one group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fleet {
    pub name: String,
    /// Absent for a bastion.
    pub role: Option<Role>,
    pub size: u32,
    pub max_size: u32,
    pub machine_type: String,
    pub architecture: Architecture,
    pub image: String,
    pub subnets: Vec<String>,
    pub max_lifetime_seconds: u32,
    /// The group's `spec`, with each value in its one proper form.
    pub spec: Value,
}

/// Where anybody can read the keys that service accounts' tokens are signed with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Issuer {
    pub store: String,
    pub url: String,
    pub has_provider: bool,
}

impl Aws {
    pub fn subnet(&self, name: &str) -> Option<&Subnet> {
        self.subnets.iter().find(|subnet| subnet.name == name)
    }
}

impl Place {
    /// The second part of an ARN, and the domain of the services.
    pub fn partition(&self) -> (&'static str, &'static str) {
        match &self.region {
            region if region.starts_with("cn-") => ("aws-cn", "amazonaws.com.cn"),
            region if region.starts_with("us-gov-") => ("aws-us-gov", "amazonaws.com"),
            _ => ("aws", "amazonaws.com"),
        }
    }
}
