//! The record: the document in the state store that holds OpenTofu's state, and what Windlass needs
//! in order to resume an interrupted run.
//!
//! A resource has two names here. Its *identity* is Windlass's name for its block in the module,
//! and its *address* is OpenTofu's, such as `aws_vpc.main`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_state::Key;
use windlass_terraform::Module;

/// Tag keys, by the identity of their resource.
pub(crate) type TagKeys = BTreeMap<String, BTreeSet<String>>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Record {
    /// OpenTofu's state, or null before the first apply.
    pub state: Value,
    /// The module that was last applied or written to files. With it, a deletion needs no manifest.
    pub module: Module,
    /// The identities of the resources that may exist although the state lacks them. OpenTofu
    /// stores a resource only some time after it has created it.
    pub pending: BTreeSet<String>,
    /// Each resource's instance group, by address, for as long as the state has the resource.
    pub groups: BTreeMap<String, String>,
    /// The tags that an earlier module has set, that `module` lacks, and that may still exist.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tags_to_remove: TagKeys,
}

/// Returns the record's path within the cluster's part of the state store.
pub(crate) fn key() -> Key<Record> {
    Key::new("private/tofu.json")
}
