//! The names and labels by which a cluster's resources are known.

use windlass_spec::{ClusterId, ClusterName, Revision, gce};

pub(crate) const ID: &str = "windlass-cluster-id";
pub(crate) const CLUSTER_NAME: &str = "k8s-io-cluster-name";
pub(crate) const GROUP: &str = "k8s-io-instance-group";
pub(crate) const MEMBER: &str = "windlass-etcd-member";
/// A hash of all in its template that calls for a new machine.
pub(crate) const MACHINE: &str = "windlass-machine";
pub(crate) const REVISION: &str = "windlass-revision";
pub(crate) const FORMATTED: &str = "windlass-formatted";
/// The instance's agent signs its reports and dumps, so unsigned ones under its name are not its own.
pub(crate) const SIGNS: &str = "windlass-signs-reports";
const SPARE: &str = "spare";

/// The description of what takes no labels.
pub(crate) fn mark(id: &ClusterId) -> String {
    format!("{ID}={id}")
}

pub(crate) fn disk(cluster: &ClusterName, member: &str, etcd: &str) -> String {
    gce::name(&format!("{member}-etcd-{etcd}"), cluster)
}

/// How the names of a group's machines start. Two clusters in one zone must not draw the same.
pub(crate) fn base(id: &ClusterId, group: &str) -> String {
    format!("{group}-{:.4}", id.as_str())
}

pub(crate) fn group_of_base(base: &str) -> &str {
    base.rsplit_once('-').map_or(base, |(group, _)| group)
}

/// The same for the same `seed`. Google's own endings have four characters.
pub(crate) fn machine(base: &str, is_spare: bool, seed: &str) -> String {
    let hash = Revision::of(&seed);
    if is_spare {
        format!("{base}-{SPARE}{hash:.4}")
    } else {
        format!("{base}-{hash:.6}")
    }
}

pub(crate) fn is_spare(machine: &str) -> bool {
    machine
        .rsplit('-')
        .next()
        .is_some_and(|end| end.starts_with(SPARE))
}
