//! What an instance's agent is told about GCE.

use serde::{Deserialize, Serialize};
use windlass_spec::ClusterName;

/// The field `cloud` of the boot document, the file that an instance's start-up script writes for
/// the agent.
#[derive(Serialize, Deserialize)]
#[serde(tag = "name", rename = "gce")]
pub(crate) struct Settings {
    pub cluster: ClusterName,
    pub project: String,
    /// The URL of Compute Engine's API, if it is not the usual one.
    pub endpoint: Option<String>,
}
