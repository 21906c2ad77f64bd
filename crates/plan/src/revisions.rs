//! The stored document that says which NodeConfigs, addons and agents are in effect.
//!
//! A revision is the hash that names a stored NodeConfig or addon list. "Held" means that it is
//! stored, but waits for a rolling update before it takes effect.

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
    /// The config that each control plane is pinned to, by etcd member. A new machine for that
    /// member gets the same config, so a crash never upgrades a control plane. Only a rolling
    /// update moves a pin.
    pub pins: BTreeMap<String, Revision>,
    /// The addon list that the control planes apply.
    pub addons: Revision,
    /// The workers' new configs during an upgrade, by instance group. They take the place of those
    /// in `groups` once no API server is older than they are.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub held: BTreeMap<String, Revision>,
    /// The new addon list, if it must wait for a rolling update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_addons: Option<HeldAddons>,
    #[serde(
        rename = "upkeep",
        default,
        skip_serializing_if = "MaintenanceSettings::is_default"
    )]
    pub maintenance: MaintenanceSettings,
    /// The hash of the last proposal that this document includes. A proposal is the version of this
    /// document that Terraform writes beside it, with `--target terraform`. Readers use a proposal
    /// whose hash is not this one, and keep only the pins from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proposal: Option<Revision>,
    /// The agent to which the running machines of scaling groups update themselves, by
    /// architecture.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub agents: BTreeMap<Architecture, AgentBuild>,
}

/// One build of the `windlass` binary, which nodes run as their agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentBuild {
    pub sha256: String,
    /// Where to download the binary. Without a URL, it is in the discovery prefix, the part of the
    /// state that nodes may read.
    pub url: Option<String>,
}

/// The addon list that takes the place of the active one once the nodes are ready for it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HeldAddons {
    pub revision: Revision,
    /// The list waits until no API server is older than this minor version.
    pub minor: u32,
    /// Whether the list also waits for the workers' rolling update, because it removes a Helm
    /// release on which some node still relies for Services or DNS.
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
