//! How the command hands a config to a host that is updated in place, and how the host says that it has failed.

use serde::{Deserialize, Serialize};
use windlass_plan::InPlaceUpdate;
use windlass_spec::{NodeConfig, Revision, Secret};

/// What a command has put at [`ASSIGNMENT`](crate::paths::ASSIGNMENT), before it restarts the agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    /// The id is random, so that a config which has failed can be tried again.
    pub id: Revision,
    pub config: NodeConfig,
    /// The secret `dockerconfig`.
    pub registry_logins: Option<Secret>,
    /// If not, only the services whose config has changed restart.
    pub restarts_all: bool,
}

impl Assignment {
    /// What restarts when this takes the place of the `earlier` config.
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
    pub assignment: Revision,
    pub cause: String,
    pub log: Vec<String>,
    /// If not, the host had no config to go back to, and keeps trying.
    pub has_gone_back: bool,
}
