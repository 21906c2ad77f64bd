//! The records of operations that are under way, from which an interrupted command resumes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Key;

/// The machines that a rolling update with `--force` set out to replace. Running the command again
/// continues with these, and does not start over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ForcedRoll {
    pub since: Timestamp,
    /// The generation of each machine to replace, by instance name. A node record's generation
    /// rises with each machine that gets the name, so a replacement has a higher one.
    pub generations: BTreeMap<String, u32>,
}

pub fn forced_roll() -> Key<ForcedRoll> {
    Key::new("forced-roll.json")
}

/// A restore that has begun and not finished.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restore {
    /// The backup's ID.
    pub backup: String,
    /// The epoch of etcd that starts from the backup.
    pub epoch: u32,
}

pub fn restore() -> Key<Restore> {
    Key::new("restore.json")
}
