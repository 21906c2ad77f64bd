//! How a command gives a new config to an SSH host, which is updated in place and never replaced.
//!
//! The config and its options are called an assignment. If the node does not become healthy with
//! it, the agent rolls back, and reports an [`AssignmentFailure`].

use serde::{Deserialize, Serialize};
use windlass_plan::InPlaceUpdate;
use windlass_spec::{NodeConfig, Revision, Secret};

/// The document that a command writes to [`ASSIGNMENT`](crate::paths::ASSIGNMENT) before it
/// restarts the agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    /// The id is random, so that a config which has failed can be tried again.
    pub id: Revision,
    pub config: NodeConfig,
    /// The registry logins from the secret `dockerconfig`.
    pub registry_logins: Option<Secret>,
    /// Whether every service restarts. Otherwise only those whose config has changed do.
    pub restarts_all: bool,
}

impl Assignment {
    /// Works out which services must restart when this config replaces the `earlier` one.
    pub fn update_from(&self, earlier: &NodeConfig) -> InPlaceUpdate {
        if self.restarts_all {
            InPlaceUpdate::restart_all()
        } else {
            InPlaceUpdate::between(earlier, &self.config)
        }
    }
}

/// Why an assignment has failed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssignmentFailure {
    /// The id of the assignment that has failed.
    pub assignment: Revision,
    /// The error's message.
    pub cause: String,
    /// The last log lines of the failing service, if a service is failing.
    pub log: Vec<String>,
    /// Whether the host has returned to its last healthy config. A host that has none to return to
    /// keeps trying the new one.
    #[serde(rename = "hasGoneBack")]
    pub has_rolled_back: bool,
}
