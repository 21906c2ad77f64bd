//! A node config as the JSON document that a command has stored, or "published", in the state. The
//! hash of that document is the config's revision.
//!
//! While Windlass itself is upgraded, an agent handles configs that a newer Windlass wrote. Parsing
//! one into a [`NodeConfig`] drops the fields that this version does not know, and the rest has
//! another hash. So an agent passes on the document, takes the revision from it, and reads only the
//! fields that it needs.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_spec::{Component, NodeConfig, Revision, Role, Taint};
use windlass_state::{Prefix, documents};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PublishedConfig(Value);

/// What a control plane must know of another node's config, to let the node join and to create its
/// Node object.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfigSummary {
    pub group: String,
    pub role: Role,
    pub node_labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The version of each secret, by its name.
    #[serde(default)]
    pub secrets: BTreeMap<String, Revision>,
    #[serde(default)]
    pub is_in_cloud: bool,
    #[serde(default)]
    pub is_in_place: bool,
}

impl PublishedConfig {
    pub async fn read(state: &Prefix, revision: &Revision) -> Result<Self> {
        Ok(Self(
            state
                .require(&documents::node_config_as_published(revision))
                .await?,
        ))
    }

    pub fn revision(&self) -> Revision {
        Revision::of(&self.0)
    }

    /// Parses the whole config. Only the node that runs it needs to.
    pub fn parse(&self) -> Result<NodeConfig> {
        NodeConfig::deserialize(&self.0).context(
            "this agent can't parse the node's config, which a newer version of Windlass wrote",
        )
    }

    pub fn summary(&self) -> Result<ConfigSummary> {
        ConfigSummary::deserialize(&self.0)
            .context("the node's config in the state store is damaged")
    }

    /// Whether a cloud controller initialises the Node.
    pub fn has_external_cloud_provider(&self) -> bool {
        let kubelet = Component::deserialize(&self.0["components"]["kubelet"]).unwrap_or_default();
        kubelet.flag("cloud-provider") == Some("external")
    }
}

impl From<&NodeConfig> for PublishedConfig {
    fn from(config: &NodeConfig) -> Self {
        Self(serde_json::json!(config))
    }
}
