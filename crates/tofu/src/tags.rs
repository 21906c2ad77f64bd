//! Preserves the tags that other people have added.
//!
//! Terraform's providers for AWS and Azure remove every tag that a module lacks. So OpenTofu gets a
//! module that also has other people's tags, with their current values. The *record*, the document
//! in the state store that holds OpenTofu's state, stores the module without them.

use std::collections::BTreeSet;

use serde_json::Value;
use windlass_terraform::{Addresses, Block, Module};

use crate::record::{Record, TagKeys};
use crate::state::Attributes;

/// The key of the tags in a block's body. The `=` makes them an attribute, and not a nested block.
const TAGS: &str = "tags=";

fn keys(tags: &Value) -> impl Iterator<Item = &String> {
    tags.as_object().into_iter().flat_map(|tags| tags.keys())
}

/// Returns each map of tags in a block, as a pair of JSON pointers: one into the block's body, and
/// one into its resource's attributes.
fn tag_maps(block: &Block) -> Vec<(String, String)> {
    let top = block.body[TAGS]
        .is_object()
        .then(|| (format!("/{TAGS}"), "/tags".to_owned()));
    let nested = block
        .body
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, inner)| inner[TAGS].is_object());
    top.into_iter()
        .chain(nested.map(|(name, _)| (format!("/{name}/{TAGS}"), format!("/{name}/0/tags"))))
        .collect()
}

fn addresses_of(module: &Module) -> Addresses {
    let mut addresses = Addresses::default();
    module.render(&mut addresses);
    addresses
}

/// Returns the keys that Windlass has set on a resource, which the next module may no longer have.
fn set_before<'a>(record: &'a Record, identity: &str) -> BTreeSet<&'a String> {
    let earlier = record
        .module
        .blocks
        .iter()
        .find(|block| block.identity == identity);
    let in_module = earlier
        .into_iter()
        .flat_map(|block| keys(&block.body[TAGS]));
    in_module
        .chain(record.tags_to_remove.get(identity).into_iter().flatten())
        .collect()
}

/// Returns the module `wanted` with other people's tags added: those that the existing resources in
/// `known` have, and that Windlass has not set.
pub(crate) fn with_foreign_tags(wanted: &Module, record: &Record, known: &Attributes) -> Module {
    let addresses = addresses_of(wanted);
    let mut module = wanted.clone();
    for block in &mut module.blocks {
        let Some(attributes) = known.get(addresses.of(&block.identity)) else {
            continue;
        };
        let ours = set_before(record, &block.identity);
        for (in_body, in_attributes) in tag_maps(block) {
            let present = attributes
                .pointer(&in_attributes)
                .and_then(Value::as_object)
                .into_iter()
                .flatten();
            let Some(tags) = block
                .body
                .pointer_mut(&in_body)
                .and_then(Value::as_object_mut)
            else {
                continue;
            };
            for (key, value) in present.filter(|(key, _)| !ours.contains(key)) {
                tags.entry(key).or_insert(value.clone());
            }
        }
    }
    module
}

/// Returns the keys that Windlass has set and `wanted` lacks. They are stored with the module,
/// because the apply may stop before they are removed.
pub(crate) fn to_remove(wanted: &Module, record: &Record) -> TagKeys {
    let of_block = |block: &Block| {
        let dropped = set_before(record, &block.identity)
            .into_iter()
            .filter(|key| block.body[TAGS].get(key).is_none());
        (
            block.identity.clone(),
            dropped.cloned().collect::<BTreeSet<_>>(),
        )
    };
    wanted
        .blocks
        .iter()
        .map(of_block)
        .filter(|(_, dropped)| !dropped.is_empty())
        .collect()
}

/// Drops from `tags_to_remove` the keys that the resources in `known` no longer have, so that
/// somebody else may use them.
pub(crate) fn forget_removed(record: &mut Record, known: &Attributes) {
    let addresses = addresses_of(&record.module);
    record.tags_to_remove.retain(|identity, dropped| {
        dropped.retain(|key| {
            known
                .get(addresses.of(identity))
                .is_some_and(|found| found["tags"].get(key).is_some())
        });
        !dropped.is_empty()
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn module(tags: Value) -> Module {
        let mut module = Module::default();
        module.add(
            "a_cluster",
            "main",
            json!({ "tags=": tags, "pool": { "tags=": tags } }),
            "",
        );
        module
    }

    fn known(tags: Value) -> Attributes {
        [(
            "a_cluster.main".into(),
            json!({ "tags": tags, "pool": [{ "tags": tags }] }),
        )]
        .into()
    }

    #[test]
    fn a_dropped_label_goes_even_after_an_interrupted_apply_and_other_tags_stay() {
        let wanted = module(json!({ "id": "1" }));
        let present = known(json!({ "id": "changed", "team": "data", "billing": "42" }));
        let expected = module(json!({ "id": "1", "billing": "42" }));
        let mut record = Record {
            module: module(json!({ "id": "1", "team": "data" })),
            ..Record::default()
        };
        assert_eq!(with_foreign_tags(&wanted, &record, &present), expected);

        record.tags_to_remove = to_remove(&wanted, &record);
        record.module = wanted.clone();
        forget_removed(&mut record, &present);
        assert_eq!(with_foreign_tags(&wanted, &record, &present), expected);

        // Once Windlass has removed it, a tag of that key is somebody else's.
        forget_removed(&mut record, &known(json!({ "id": "1" })));
        let tagged_again = json!({ "id": "1", "team": "finance" });
        assert_eq!(
            with_foreign_tags(&wanted, &record, &known(tagged_again.clone())),
            module(tagged_again)
        );
    }
}
