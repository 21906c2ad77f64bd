//! The requests that a command can send to any node: restart services, upload logs for a dump, or
//! start a session of `windlass exec`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use serde::{Deserialize, Serialize};
use windlass_spec::Revision;
use windlass_state::{Error, Key, Prefix};

/// The document of all pending requests. It is in the discovery prefix, the part of the state that
/// nodes may read. A node carries out each request once.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Requests {
    /// The keys are the nodes' names.
    pub restarts: BTreeMap<String, Restart>,
    pub dumps: Vec<Dump>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub execs: Vec<crate::exec::ExecRequest>,
}

/// Asks the agent to restart, and to restart these units during its boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restart {
    pub id: Revision,
    /// These may be patterns, as `systemctl` takes them.
    pub units: Vec<String>,
    /// Whether a control plane switches to the newest keys that a command has copied to it, as in a
    /// key rotation. Otherwise it keeps the keys that it booted with.
    pub takes_keys: bool,
}

/// Asks nodes to upload their logs for `windlass toolbox dump`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dump {
    pub id: Revision,
    /// When the command stops waiting for the dump, by that command's clock.
    pub until: jiff::Timestamp,
    /// If this is absent, every node uploads a dump.
    pub nodes: Option<BTreeSet<String>>,
}

pub fn key() -> Key<Requests> {
    Key::new("requests.json")
}

/// The key of one node's archive, below the prefix for dumps. All parts of one dump are in one
/// folder, so that one listing says who has finished.
pub fn bundle(dump: &Revision, node: &str) -> Key<File> {
    Key::new(format!("{dump}/{node}.tar.gz"))
}

/// Lists the names under which nodes have uploaded their parts of a dump.
pub async fn finished(dumps: &Prefix, dump: &Revision) -> Result<Vec<String>, Error> {
    dumps.below(dump.as_str()).names_ending(".tar.gz").await
}
