//! The tags by which resources are found. Controllers and autoscalers read those that kOps has too.

pub(crate) mod ownership;

use serde_json::Value;

pub(crate) const CLUSTER: &str = "KubernetesCluster";
/// Only what has this, with the cluster's id, is ours.
pub(crate) const ID: &str = "windlass/cluster-id";
/// The resource's name in a plan.
pub(crate) const RESOURCE: &str = "windlass/resource";
/// Lists the other tags that Windlass has set on the resource.
pub(crate) const MANAGED: &str = "windlass/managed-tags";
pub(crate) const GROUP: &str = "kops.k8s.io/instancegroup";
pub(crate) const MEMBER: &str = "windlass/etcd-member";
/// An instance's machine type, and the hash of its other settings.
pub(crate) const MACHINE: &str = "windlass/machine";
pub(crate) const REVISION: &str = "windlass/revision";
pub(crate) const SURGE: &str = "windlass/spare";
pub(crate) const FORMATTED: &str = "windlass/formatted";
/// A zone's id, a name, and `public` or `private`.
pub(crate) const RECORD: &str = "windlass/dns-record";
pub(crate) const ISSUER: &str = "windlass/issuer-store";
/// A route table has a tag for each route of ours, whose key is this and the route's destination.
pub(crate) const ROUTE: &str = "windlass/route/";

pub(crate) fn owned(cluster: &str) -> String {
    format!("kubernetes.io/cluster/{cluster}")
}

pub(crate) fn pairs(tags: &Value) -> impl Iterator<Item = (&str, &str)> {
    tags.as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
}

/// AWS's own are left out.
pub(crate) fn read<'a>(
    tags: impl IntoIterator<Item = (impl Into<Option<&'a str>>, impl Into<Option<&'a str>>)>,
) -> Value {
    let all = tags
        .into_iter()
        .filter_map(|(key, value)| Some((key.into()?, value.into().unwrap_or_default())));
    all.filter(|(key, _)| !key.starts_with("aws:")).collect()
}

/// The tags to set, and the keys to remove. Remove first: once [`MANAGED`] is set, a dropped key no
/// longer counts as ours.
pub(crate) fn changes(want: &Value, have: &Value) -> (Value, Vec<String>) {
    let want = &want["tags"];
    let have = &have["tags"];
    let set: Vec<_> = pairs(want)
        .filter(|(key, value)| have[key] != *value)
        .collect();
    let dropped = pairs(have)
        .filter(|(key, _)| want.get(key).is_none())
        .map(|(key, _)| key.to_owned());
    (
        if set.is_empty() {
            Value::Null
        } else {
            set.into_iter().collect()
        },
        dropped.collect(),
    )
}
