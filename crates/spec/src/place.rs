//! Where in its cloud a cluster is.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::issuer::IssuerLocation;
use crate::settings::is_default;

/// What a command must know to find a cluster's resources. The lock keeps it, also once the manifest has dropped it.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Place {
    pub region: String,
    /// Google's project, or Azure's subscription.
    #[serde(skip_serializing_if = "is_default")]
    pub project: String,
    /// In place of the cloud's own address for its API.
    #[serde(skip_serializing_if = "is_default")]
    pub endpoint: Option<String>,
    /// A borrowed network.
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
    /// The most that the groups have ever allowed. What is sized by it never shrinks.
    #[serde(skip_serializing_if = "is_default")]
    pub most_nodes: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DnsZone {
    /// An id, or a name in the zone.
    pub name: String,
    pub is_private: bool,
}

impl Place {
    /// On AWS: the second part of an ARN, and the domain of the services.
    pub fn partition(&self) -> (&'static str, &'static str) {
        crate::partition::partition_of(&self.region)
    }

    /// On Google's cloud: the project that has the network, and the name of a borrowed one.
    pub fn network(&self) -> (&str, Option<&str>) {
        match self
            .network_id
            .as_deref()
            .map(|id| id.split_once('/').unwrap_or((&self.project, id)))
        {
            Some((project, name)) => (project, Some(name)),
            None => (&self.project, None),
        }
    }
}

/// One that spans its region.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RegionalSubnet {
    pub name: String,
    /// Absent for a borrowed one.
    pub range: Option<Ipv4Net>,
    /// The name of a borrowed one.
    pub id: Option<String>,
    pub is_private: bool,
    pub has_nat: bool,
}

/// A group's part in one zone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    pub zone: String,
    pub size: u32,
    pub max_size: u32,
}

impl Share {
    /// What is left over goes to the first zones.
    pub fn divide(zones: &[String], size: u32, max_size: u32) -> Vec<Self> {
        let part = |total: u32, index: usize| {
            (total + (zones.len() - 1 - index) as u32) / zones.len() as u32
        };
        let share = |(index, zone): (usize, &String)| Self {
            zone: zone.clone(),
            size: part(size, index),
            max_size: part(max_size, index),
        };
        zones.iter().enumerate().map(share).collect()
    }

    pub fn letter(&self) -> &str {
        self.zone.rsplit('-').next().unwrap_or_default()
    }
}
