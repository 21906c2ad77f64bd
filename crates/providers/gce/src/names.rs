//! The names and labels by which a cluster's resources are known.

use windlass_spec::{ClusterId, ClusterName, Revision, gce};

pub(crate) const ID: &str = "windlass-cluster-id";
pub(crate) const CLUSTER_NAME: &str = "k8s-io-cluster-name";
pub(crate) const GROUP: &str = "k8s-io-instance-group";
pub(crate) const MEMBER: &str = "windlass-etcd-member";
/// This label holds a hash of all the template's settings whose change needs a new machine.
pub(crate) const MACHINE: &str = "windlass-machine";
pub(crate) const REVISION: &str = "windlass-revision";
pub(crate) const FORMATTED: &str = "windlass-formatted";
/// The instance's agent signs its reports and dumps, so unsigned ones under its name are not its
/// own.
pub(crate) const SIGNS: &str = "windlass-signs-reports";
/// The last part of a surge node's name starts with this.
const SURGE: &str = "spare";

/// A resource that can't have labels proves its owner with this description.
pub(crate) fn description(id: &ClusterId) -> String {
    format!("{ID}={id}")
}

pub(crate) fn disk(cluster: &ClusterName, member: &str, etcd: &str) -> String {
    gce::name(&format!("{member}-etcd-{etcd}"), cluster)
}

/// Returns the prefix of the names of a group's machines. It has part of the cluster's id, so that
/// two clusters in one zone do not get the same names.
pub(crate) fn base(id: &ClusterId, group: &str) -> String {
    format!("{group}-{:.4}", id.as_str())
}

pub(crate) fn group_of_base(base: &str) -> &str {
    base.rsplit_once('-').map_or(base, |(group, _)| group)
}

/// A machine's name, which is the same for the same `seed`. Google's own suffixes have four
/// characters, so none can be mistaken for these.
pub(crate) fn machine(base: &str, is_surge: bool, seed: &str) -> String {
    let hash = Revision::of(&seed);
    if is_surge {
        format!("{base}-{SURGE}{hash:.4}")
    } else {
        format!("{base}-{hash:.6}")
    }
}

pub(crate) fn is_surge(machine: &str) -> bool {
    machine
        .rsplit('-')
        .next()
        .is_some_and(|end| end.starts_with(SURGE))
}

/// The name of the TXT record that claims the API's name. It has the id, so that two clusters never
/// overwrite each other's claim.
pub(crate) fn claim_name(cluster: &ClusterId, api_name: &str) -> String {
    format!("_windlass-{cluster}.{api_name}")
}

/// Splits a `gs://` URL into its bucket and its path.
pub(crate) fn bucket_and_path(url: &str) -> Option<(&str, &str)> {
    let rest = url.strip_prefix("gs://")?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}
