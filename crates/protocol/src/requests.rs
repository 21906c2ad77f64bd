//! What a command asks of any node, and where the nodes put their dumps.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use serde::{Deserialize, Serialize};
use windlass_spec::Revision;
use windlass_state::{Error, Key, Prefix};

/// This document is in the discovery prefix. A node does each request once.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Requests {
    /// The keys are the nodes' names.
    pub restarts: BTreeMap<String, Restart>,
    pub dumps: Vec<Dump>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub execs: Vec<crate::exec::ExecRequest>,
}

/// The agent starts over, and restarts these units on its way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restart {
    pub id: Revision,
    /// These may be patterns, as `systemctl` takes them.
    pub units: Vec<String>,
    /// A control plane takes up the keys that were synced last.
    pub takes_keys: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dump {
    pub id: Revision,
    /// When its command gives up, by that command's clock.
    pub until: jiff::Timestamp,
    /// If this is absent, every node uploads a dump.
    pub nodes: Option<BTreeSet<String>>,
}

pub fn key() -> Key<Requests> {
    Key::new("requests.json")
}

/// The key is below the prefix for dumps. All parts of one dump are in one folder, so that one listing says who has finished.
pub fn bundle(dump: &Revision, node: &str) -> Key<File> {
    Key::new(format!("{dump}/{node}.tar.gz"))
}

pub async fn finished(dumps: &Prefix, dump: &Revision) -> Result<Vec<String>, Error> {
    dumps.below(dump.as_str()).names_ending(".tar.gz").await
}
