//! Finds the references in a resource's properties. A reference is written `«kind name»`, and
//! stands for an id that AWS chooses. The text `kind name` is the resource's *identity*.

use std::collections::HashMap;

use serde_json::Value;
use windlass_plan::ResourceId;
use windlass_plan::reference::{each_text, pieces};

/// Indexes the ids by their identities.
pub(crate) fn by_identity<'a>(
    ids: impl Iterator<Item = &'a ResourceId>,
) -> HashMap<String, ResourceId> {
    ids.map(|id| (id.to_string(), id.clone())).collect()
}

/// Splits the text inside a reference, such as `balancer api#dns_name`, into an identity and an
/// attribute. Without a `#`, the attribute is `id`.
pub(crate) fn split(target: &str) -> (&str, &str) {
    target.rsplit_once('#').unwrap_or((target, "id"))
}

/// Returns those of `ids` that the properties refer to.
pub(crate) fn referred(
    properties: &mut Value,
    ids: &HashMap<String, ResourceId>,
) -> Vec<ResourceId> {
    let mut found = Vec::new();
    each_text(properties, &mut |text| {
        found.extend(
            pieces(text)
                .filter_map(|(_, target)| ids.get(split(target?).0))
                .cloned(),
        )
    });
    found
}
