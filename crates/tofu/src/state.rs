//! Reads and edits OpenTofu's state, which is JSON. Everything here is pure.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use windlass_spec::Revision;
use windlass_terraform::Block;
use windlass_terraform::json::{items, text_or_empty};

/// The attributes of the resources that exist, by address.
pub type Attributes = BTreeMap<String, Value>;

/// A type of resource that the cloud deletes together with another.
pub struct Part {
    pub kind: &'static str,
    /// The type of the resource that this one is deleted with.
    pub of: &'static str,
}

pub(crate) fn address_of(resource: &Value) -> String {
    let kind = text_or_empty(&resource["type"]);
    format!("{kind}.{}", text_or_empty(&resource["name"]))
}

/// Returns the resources of a state, by address. Data sources are left out.
pub(crate) fn resources(state: &Value) -> BTreeMap<String, &Value> {
    items(&state["resources"])
        .filter(|resource| resource["mode"] == "managed" && !resource["instances"][0].is_null())
        .map(|resource| (address_of(resource), resource))
        .collect()
}

/// Returns the list of resources, or `None` if nothing has been applied yet.
pub(crate) fn resources_mut(state: &mut Value) -> Option<&mut Vec<Value>> {
    state.get_mut("resources")?.as_array_mut()
}

pub(crate) fn attributes(state: &Value) -> Attributes {
    resources(state)
        .into_iter()
        .map(|(address, resource)| (address, resource["instances"][0]["attributes"].clone()))
        .collect()
}

/// Returns the state with these resources added, and with its next serial.
pub(crate) fn extended(state: &Value, more: impl Iterator<Item = Value>) -> Value {
    let mut state = match state {
        Value::Null => json!({
            "version": 4,
            "terraform_version": "1.10.0",
            "lineage": Revision::from_random(windlass_pki::random()),
            "outputs": {},
        }),
        state => state.clone(),
    };
    state["resources"] = items(&state["resources"]).cloned().chain(more).collect();
    state["serial"] = json!(state["serial"].as_u64().unwrap_or(0) + 1);
    state
}

/// Clears the taint of resources that can't be replaced. An interrupted creation leaves its
/// resource tainted, and OpenTofu would replace it. That fails if the resource must not be
/// destroyed, or if its replacement would be created first under the same name.
pub(crate) fn untaint(state: &mut Value, blocks: &HashMap<&str, &Block>) {
    let is_irreplaceable = |block: &&Block| {
        block.prevent_destroy || block.body["lifecycle"]["create_before_destroy"] == true
    };
    for resource in resources_mut(state).into_iter().flatten() {
        if blocks
            .get(address_of(resource).as_str())
            .is_some_and(is_irreplaceable)
            && let Some(instance) = resource["instances"]
                .get_mut(0)
                .and_then(Value::as_object_mut)
        {
            instance.remove("status");
        }
    }
}

/// Removes from the state the resources that the cloud deletes together with a parent, so that a
/// deletion has no steps for them. They stay if the state lacks the parent.
pub(crate) fn leave_out(parts: &[Part], state: &mut Value) {
    let Some(stored) = resources_mut(state) else {
        return;
    };
    for part in parts {
        let is_parent =
            |resource: &Value| resource["type"] == part.of && !resource["instances"][0].is_null();
        if stored.iter().any(is_parent) {
            stored.retain(|resource| resource["type"] != part.kind);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_is_left_to_the_cloud_only_if_what_it_is_part_of_is_deleted() {
        let remaining = |kinds: &[&str]| {
            let resource = |kind: &&str| {
                json!({
                    "mode": "managed",
                    "type": kind,
                    "name": "x",
                    "instances": [{}],
                })
            };
            let mut state = json!({ "resources": kinds.iter().map(resource).collect::<Vec<_>>() });
            leave_out(
                &[Part {
                    kind: "a_pool",
                    of: "a_cluster",
                }],
                &mut state,
            );
            resources(&state).into_keys().collect::<Vec<_>>()
        };
        assert_eq!(
            remaining(&["a_cluster", "a_network", "a_pool"]),
            ["a_cluster.x", "a_network.x"]
        );
        assert_eq!(
            remaining(&["a_network", "a_pool"]),
            ["a_network.x", "a_pool.x"]
        );
    }
}
