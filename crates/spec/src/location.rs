//! Where in its cloud a cluster is.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::settings::is_default;

/// What a command must know to find a cluster's resources. The lockfile keeps it, also once the manifest has dropped it.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CloudLocation {
    pub region: String,
    /// Google's project, or Azure's subscription.
    #[serde(skip_serializing_if = "is_default")]
    pub project: String,
    /// The address to use in place of the cloud's public API endpoint.
    #[serde(skip_serializing_if = "is_default")]
    pub endpoint: Option<String>,
    /// The id of a shared network, which Windlass uses and does not own.
    pub network_id: Option<String>,
    pub dns: Option<DnsZone>,
    /// The catalog's image when the cluster was made, with `{arch}` for the architecture.
    pub image: String,
    pub has_had_issuer: bool,
    /// It keeps the URL of the issuer, which every token and IAM's trust depend on, from ever changing by itself.
    #[serde(skip_serializing_if = "is_default")]
    pub issuer: Option<IssuerLocation>,
    /// Whether an EKS cluster has had its add-ons from the start. The operator of an older one may run their own.
    #[serde(skip_serializing_if = "is_default")]
    pub has_eks_addons: bool,
    /// The ranges that subnets were assigned, by name.
    pub assigned: BTreeMap<String, Ipv4Net>,
    /// The most nodes that the groups have ever allowed. What is sized by it never shrinks.
    #[serde(skip_serializing_if = "is_default", rename = "mostNodes")]
    pub max_nodes: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DnsZone {
    /// An id, or a name in the zone.
    pub name: String,
    pub is_private: bool,
}

/// The region that the URL of an OIDC issuer names, for as long as the manifest names this store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IssuerLocation {
    pub store: String,
    pub region: String,
}

/// A subnet that spans all zones of its region.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RegionalSubnet {
    pub name: String,
    /// A shared subnet has no range here.
    pub range: Option<Ipv4Net>,
    /// The cloud's name for the subnet, if it is shared.
    pub id: Option<String>,
    pub is_private: bool,
    pub has_nat: bool,
}

/// How many of a group's machines are in one zone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ZoneSize {
    pub zone: String,
    pub size: u32,
    pub max_size: u32,
}

impl ZoneSize {
    /// Spreads a group evenly over zones. What is left over goes to the first zones.
    pub fn divide(zones: &[String], size: u32, max_size: u32) -> Vec<Self> {
        let part = |total: u32, index: usize| {
            (total + (zones.len() - 1 - index) as u32) / zones.len() as u32
        };
        let of_zone = |(index, zone): (usize, &String)| Self {
            zone: zone.clone(),
            size: part(size, index),
            max_size: part(max_size, index),
        };
        zones.iter().enumerate().map(of_zone).collect()
    }

    pub fn letter(&self) -> &str {
        self.zone.rsplit('-').next().unwrap_or_default()
    }
}
