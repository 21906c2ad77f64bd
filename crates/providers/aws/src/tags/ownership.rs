//! Tracks which of a resource's tags Windlass has set. It removes only those, so that other
//! people's tags, such as those for billing or backups, stay.
//!
//! Each resource lists them itself, in the tag [`tags::MANAGED`]. A tag's value has at most 256
//! characters and a resource at most 50 tags, so that tag holds a fingerprint of five characters
//! for each key.

use std::collections::{BTreeSet, HashMap};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use windlass_plan::{Change, Condition, Desired, Observed};

use crate::tags;

const FINGERPRINT_LENGTH: usize = 5;
/// No manifest may use this prefix, so keys that start with it need no fingerprint.
const RESERVED_PREFIX: &str = "windlass/";
/// The prefixes of the keys that Windlass generates, and that an edit of the manifest can remove
/// from a resource.
pub(crate) const GENERATED_PREFIXES: [&str; 5] = [
    RESERVED_PREFIX,
    "kubernetes.io/role/",
    "k8s.io/role/",
    "k8s.io/cluster-autoscaler/",
    "aws-node-termination-handler/managed",
];

fn fingerprint(key: &str) -> String {
    BASE64_STANDARD.encode(Sha256::digest(key))[..FINGERPRINT_LENGTH].to_owned()
}

/// Adds the tag [`tags::MANAGED`], which lists the other keys in `all`.
pub(crate) fn add_list(all: &mut Value) {
    let keys = tags::pairs(all)
        .map(|(key, _)| key)
        .filter(|key| !key.starts_with(RESERVED_PREFIX));
    let fingerprints: BTreeSet<String> = keys.map(fingerprint).collect();
    all[tags::MANAGED] = json!(String::from_iter(fingerprints));
}

/// Returns whether [`hide_foreign`] needs the manifest's history, because one of the cluster's
/// resources lacks the list. Reading the history costs a call for each stored version of the
/// manifest.
pub(crate) fn needs_history(observed: &[Observed]) -> bool {
    // A resource that can't have tags is observed with a few made-up ones, and the cluster's name
    // is not among them.
    observed.iter().any(|resource| {
        let all = &resource.properties["tags"];
        resource.condition == Condition::Sound
            && all[tags::CLUSTER].is_string()
            && all[tags::MANAGED].is_null()
    })
}

/// Returns whether Windlass has set the tag `key` on a resource whose tags are `all`.
fn was_set_by_windlass(
    all: &Value,
    key: &str,
    value: &str,
    history: &BTreeSet<(String, String)>,
) -> bool {
    match all[tags::MANAGED].as_str() {
        Some(list) => {
            let wanted = fingerprint(key);
            key.starts_with(RESERVED_PREFIX)
                || list
                    .as_bytes()
                    .chunks(FINGERPRINT_LENGTH)
                    .any(|listed| listed == wanted.as_bytes())
        }
        // The resource was created by a Windlass version that did not write the list yet.
        None => {
            GENERATED_PREFIXES
                .iter()
                .any(|prefix| key.starts_with(prefix))
                || history.contains(&(key.to_owned(), value.to_owned()))
        }
    }
}

/// Takes other people's tags out of what was observed, so that no plan sees them as a difference.
/// `history` has the `cloudLabels` of all stored versions of the manifest.
pub(crate) fn hide_foreign(
    desired: &[Desired],
    observed: &mut [Observed],
    history: &BTreeSet<(String, String)>,
) {
    let wanted: HashMap<_, _> = desired
        .iter()
        .map(|resource| (&resource.id, &resource.properties["tags"]))
        .collect();
    for resource in observed {
        let Some(wanted) = wanted.get(&resource.id) else {
            continue;
        };
        let all = &resource.properties["tags"];
        let visible: Value = tags::pairs(all)
            .filter(|(key, value)| {
                wanted.get(key).is_some() || was_set_by_windlass(all, key, value, history)
            })
            .collect();
        resource.properties["tags"] = visible;
    }
}

/// Returns the observed properties, `have`, with only the tags that a step may touch: those in the
/// desired properties, `want`, and those whose removal the plan has shown.
pub(crate) fn within_plan(want: &Value, have: &Value, changes: &[Change]) -> Value {
    let is_shown = |key: &str| {
        changes
            .iter()
            .any(|change| change.path.strip_prefix("tags.") == Some(key))
    };
    let mut narrowed = have.clone();
    narrowed["tags"] = tags::pairs(&have["tags"])
        .filter(|(key, _)| want["tags"].get(key).is_some() || is_shown(key))
        .collect();
    narrowed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kind::Kind;

    fn listed(mut all: Value) -> Value {
        add_list(&mut all);
        all
    }

    /// Returns the keys that an apply removes from a resource with the tags `present`, when the
    /// manifest has no labels.
    fn removed(present: Value, history: &[(&str, &str)]) -> Vec<String> {
        let id = Kind::Vpc.id("a");
        let want = json!({ "tags": listed(json!({ "Name": "a" })) });
        let have = json!({ "tags": present });
        let desired = [Desired::new(id.clone(), want.clone(), "")];
        let mut observed = [Observed::new(id, have.clone())];
        let history = history
            .iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .collect();
        hide_foreign(&desired, &mut observed, &history);
        let plan = windlass_plan::plan(&desired, &observed).unwrap();
        tags::changes(&want, &within_plan(&want, &have, &plan.steps[0].changes)).to_remove
    }

    #[test]
    fn the_list_alone_decides_which_tags_are_removed() {
        let mut present = listed(json!({ "Name": "a", "team": "data" }));
        present["billing"] = json!("42");
        present["kubernetes.io/role/elb"] = json!("1");
        assert_eq!(removed(present, &[("billing", "42")]), ["team"]);
    }

    #[test]
    fn without_a_list_only_earlier_labels_and_generated_tags_are_removed() {
        let present = json!({
            "Name": "a",
            "backup": "daily",
            "k8s.io/cluster-autoscaler/enabled": "true",
            "owner": "finance",
            "team": "data",
        });
        let history = [("team", "data"), ("owner", "platform")];
        assert_eq!(
            removed(present, &history),
            ["k8s.io/cluster-autoscaler/enabled", "team"]
        );
    }

    #[test]
    fn the_list_of_as_many_tags_as_aws_allows_fits_into_a_tag() {
        let all = listed(
            (1..50)
                .map(|number| (format!("{number:0128}"), ""))
                .collect(),
        );
        assert_eq!(all[tags::MANAGED].as_str().unwrap().len(), 245);
    }
}
