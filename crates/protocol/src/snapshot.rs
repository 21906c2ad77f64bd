//! What the agent finds in a snapshot of etcd.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    /// The number of keys below `/registry/`, each of which is a Kubernetes object.
    pub objects: u64,
    pub secrets: u64,
    /// The names of the cluster's encryption keys with which its Secrets are encrypted.
    pub key_names: BTreeSet<String>,
    /// The PersistentVolumes, with the fields that say where their data is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Value>,
}
