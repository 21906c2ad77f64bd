//! Reads the `cloudLabels` that a cluster has ever had. They distinguish the tags that Windlass
//! once set from those that other people have added.

use std::collections::BTreeSet;

use windlass_state::Prefix;

/// Returns every key and value of `cloudLabels` in any stored version of the manifest, whether on
/// the cluster or on an instance group.
///
/// If the history can't be read, the result is empty. A tag that could have been removed is then
/// left in place, which does no harm.
pub async fn cloud_labels_in_history(state: &Prefix) -> BTreeSet<(String, String)> {
    let revisions = state
        .history()
        .await
        .map(|history| history.revisions)
        .unwrap_or_default();
    let documents = revisions.iter().flat_map(|revision| &revision.documents);
    documents
        .filter_map(|document| document["spec"]["cloudLabels"].as_object())
        .flatten()
        .map(|(key, value)| {
            (
                key.clone(),
                value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned),
            )
        })
        .collect()
}
