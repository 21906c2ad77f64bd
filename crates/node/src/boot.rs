//! What a provider tells a new machine.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use windlass_spec::ClusterId;

/// A machine's user data. It holds no secret, no authority and no version, so it never goes stale.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Boot {
    pub cluster_id: ClusterId,
    /// The instance's name, which becomes the node's.
    pub name: String,
    /// The discovery prefix of the cluster's state.
    pub discovery: PathBuf,
    /// The file in which to keep a [`Report`](crate::Report).
    pub report: PathBuf,
    /// Where it may put its dumps.
    pub dumps: PathBuf,
    pub identity: Identity,
}

/// How the machine gets its certificates and its config.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Identity {
    /// It can read the cluster's state, has been handed the cluster's `keys`, and runs an etcd member from `disk`.
    ControlPlane { state: PathBuf, keys: PathBuf, member: String, disk: PathBuf, backups: PathBuf },
    /// It joins with the one-time token in this file.
    Token { file: PathBuf },
}
