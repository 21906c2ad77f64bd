//! What an instance's agent is told about GCE.

use serde::{Deserialize, Serialize};
use windlass_spec::ClusterName;

/// The part `cloud` of a boot document.
#[derive(Serialize, Deserialize)]
#[serde(tag = "name", rename = "gce")]
pub(crate) struct Settings {
    pub cluster: ClusterName,
    pub project: String,
    pub endpoint: Option<String>,
}
