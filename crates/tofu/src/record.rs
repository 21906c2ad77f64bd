//! What the store holds for OpenTofu.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_state::Key;
use windlass_terraform::Module;

use crate::tags::TagKeys;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Record {
    /// OpenTofu's own, or null.
    pub state: Value,
    /// The last that was applied or handed out. A deletion needs no manifest.
    pub module: Module,
    /// The identities of what may exist though the state lacks it. OpenTofu stores a resource only some time after it has made it.
    pub pending: BTreeSet<String>,
    /// By address, for as long as the state has it.
    pub groups: BTreeMap<String, String>,
    /// The tags that an earlier module has set, that `module` lacks, and that may still exist.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tags_to_remove: TagKeys,
}

pub(crate) fn key() -> Key<Record> {
    Key::new("private/tofu.json")
}

pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(crate) fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The address of one of a state's resources.
pub(crate) fn address_of(resource: &Value) -> String {
    format!("{}.{}", word(&resource["type"]), word(&resource["name"]))
}

/// The resources of a state, by address.
pub(crate) fn resources(state: &Value) -> BTreeMap<String, &Value> {
    let managed = items(&state["resources"])
        .filter(|own| own["mode"] == "managed" && !own["instances"][0].is_null());
    managed
        .map(|resource| (address_of(resource), resource))
        .collect()
}
