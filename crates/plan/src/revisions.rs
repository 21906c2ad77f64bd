//! The stored document that says which NodeConfigs, addons and agents are in effect.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use windlass_spec::{Architecture, MaintenanceSettings, Revision};

/// NodeConfigs and addon lists are immutable, and have no effect until this document names them. So
/// one write switches the whole cluster from one set to the next.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ActiveRevisions {
    /// The config that a new worker gets, by instance group.
    pub groups: BTreeMap<String, Revision>,
    /// The config of each control plane, by etcd member. A new machine for that member gets the
    /// same one, so a crash never upgrades a control plane. Only a roll moves a pin.
    pub pins: BTreeMap<String, Revision>,
    /// The addon list that the control planes apply.
    pub addons: Revision,
    /// The configs that take the place of those in `groups` once no API server is older than they
    /// are.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub held: BTreeMap<String, Revision>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_addons: Option<HeldAddons>,
    #[serde(
        rename = "upkeep",
        default,
        skip_serializing_if = "MaintenanceSettings::is_default"
    )]
    pub maintenance: MaintenanceSettings,
    /// The revision of the last proposal from Terraform that this document includes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proposal: Option<Revision>,
    /// The agent to which the running machines of scaling groups update themselves, by
    /// architecture.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub agents: BTreeMap<Architecture, AgentBuild>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentBuild {
    pub sha256: String,
    /// There is no URL if the binary is in the discovery prefix.
    pub url: Option<String>,
}

/// The addon list that takes the place of the active one once the nodes are ready for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldAddons {
    pub revision: Revision,
    /// The list waits until no API server is older than this minor version.
    pub minor: u32,
    /// The list also waits for the workers' roll, because it removes a release on which some node
    /// still relies for Services or DNS.
    pub until_rolled: bool,
}

impl ActiveRevisions {
    /// The config that a group's nodes end up with, once nothing is held back.
    pub fn target(&self, group: &str) -> Option<&Revision> {
        self.held.get(group).or(self.groups.get(group))
    }

    /// The addon list that the cluster ends up with, once nothing is held back.
    pub fn target_addons(&self) -> &Revision {
        match &self.held_addons {
            Some(held) => &held.revision,
            None => &self.addons,
        }
    }

    /// Every NodeConfig that this document names.
    pub fn revisions(&self) -> impl Iterator<Item = &Revision> {
        self.groups
            .values()
            .chain(self.pins.values())
            .chain(self.held.values())
    }
}
