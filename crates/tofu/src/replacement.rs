//! Replaces a resource in two steps, so that other steps, such as a drain, can come between them.
//!
//! OpenTofu would create the new resource and destroy the old one in a single run. So before it
//! plans, the old one is moved to an address of its own in the state. The plan then has a creation
//! and a deletion, and a command that is killed between the two leaves a state that has both
//! resources.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use windlass_terraform::json::text_or_empty;
use windlass_terraform::{Addresses, Module};

use crate::record::Record;
use crate::state::{address_of, resources, resources_mut};

/// Returns the address that each resource must have in OpenTofu's state, keyed by its current
/// address. Only blocks that are replaced by getting a new name, such as node pools, take part. A
/// resource is recognised by its name in the cloud, wherever the state has it.
fn moves(state: &Value, wanted: &Module) -> BTreeMap<String, String> {
    let mut addresses = Addresses::default();
    wanted.render(&mut addresses);
    let stored = resources(state);
    let mut moves = BTreeMap::new();
    for block in &wanted.blocks {
        let Some(attribute) = &block.name_attribute else {
            continue;
        };
        let address = addresses.of(&block.identity);
        for (present, resource) in stored
            .iter()
            .filter(|(_, resource)| resource["type"] == block.kind)
        {
            let name = text_or_empty(&resource["instances"][0]["attributes"][attribute]);
            if block.body[attribute] == name {
                moves.insert(present.clone(), address.to_owned());
            } else if present == address {
                // This resource is being replaced. No pool's label has an underscore, so the
                // address `old_NAME` is free.
                moves
                    .entry(present.clone())
                    .or_insert(format!("{}.old_{name}", block.kind));
            }
        }
    }
    moves
}

/// Puts each resource that `wanted` still names at its block's address, and moves each resource
/// that `wanted` replaces to the address `old_NAME`. This edits the record, the document that holds
/// OpenTofu's state, in memory only.
pub(crate) fn assign_addresses(record: &mut Record, wanted: &Module) {
    let moves = moves(&record.state, wanted);
    let moved = |address: String| moves.get(&address).cloned().unwrap_or(address);
    for resource in resources_mut(&mut record.state).into_iter().flatten() {
        if let Some((_, label)) = moves
            .get(&address_of(resource))
            .and_then(|address| address.split_once('.'))
        {
            resource["name"] = json!(label);
        }
    }
    record.groups = std::mem::take(&mut record.groups)
        .into_iter()
        .map(|(key, group)| (moved(key), group))
        .collect();
    // The identity of such a block (Windlass's name for it) equals its address, so the identity
    // must change too. Otherwise `tags_to_remove` and the stored module could no longer tell the
    // tags that Windlass has set from other people's.
    record.tags_to_remove = std::mem::take(&mut record.tags_to_remove)
        .into_iter()
        .map(|(key, tags)| (moved(key), tags))
        .collect();
    for block in &mut record.module.blocks {
        block.identity = moved(std::mem::take(&mut block.identity));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `stored` has each pool's label and its name in the cloud. Returns the same after the moves.
    fn assigned(stored: &[(&str, &str)], wanted_name: &str) -> Vec<String> {
        let resource = |(label, name): &(&str, &str)| {
            json!({
                "mode": "managed",
                "type": "a_pool",
                "name": label,
                "instances": [{ "attributes": { "name": name } }],
            })
        };
        let mut record = Record {
            state: json!({ "resources": stored.iter().map(resource).collect::<Vec<_>>() }),
            groups: stored
                .iter()
                .map(|(label, _)| (format!("a_pool.{label}"), "nodes".into()))
                .collect(),
            ..Record::default()
        };
        let mut wanted = Module::default();
        wanted
            .add("a_pool", "nodes", json!({ "name": wanted_name }), "")
            .replaced_by_renaming("name");
        assign_addresses(&mut record, &wanted);

        let pools = resources(&record.state);
        assert!(pools.keys().eq(record.groups.keys()), "{:?}", record.groups);
        let line = |pool: &&Value| {
            format!(
                "{}={}",
                text_or_empty(&pool["name"]),
                text_or_empty(&pool["instances"][0]["attributes"]["name"])
            )
        };
        pools.values().map(line).collect()
    }

    #[test]
    fn a_pool_is_known_by_its_name_and_the_one_that_is_replaced_moves_aside() {
        assert_eq!(
            assigned(&[("nodes", "nodes-a")], "nodes-a"),
            ["nodes=nodes-a"]
        );
        assert_eq!(
            assigned(&[("nodes", "nodes-a")], "nodes-b"),
            ["old_nodes-a=nodes-a"]
        );
        // The state of Windlass 0.1.0 has the hash in the address.
        assert_eq!(
            assigned(&[("nodes-a", "nodes-a")], "nodes-a"),
            ["nodes=nodes-a"]
        );
        assert_eq!(
            assigned(&[("nodes-a", "nodes-a")], "nodes-b"),
            ["nodes-a=nodes-a"]
        );
        // The manifest's change is undone in the middle of a replacement.
        let both = [("nodes", "nodes-b"), ("old_nodes-a", "nodes-a")];
        assert_eq!(
            assigned(&both, "nodes-a"),
            ["nodes=nodes-a", "old_nodes-b=nodes-b"]
        );
    }
}
