//! The reasons to replace a machine whose NodeConfig may be up to date.

use std::fmt;

use crate::diff::Change;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplacementReason {
    /// The operator ran `windlass delete instance`.
    DeletionRequested,
    /// The operator gave `--force`.
    Forced,
    /// The Node has the annotation by which anyone can ask for a new machine.
    NeedsUpdateAnnotation,
    EtcdDiskLost,
    /// The etcd member runs with the short election timeout of an only member, and now has peers.
    EtcdTimedForOneMember,
    /// An earlier roll marked the machine for termination, and was killed.
    UnfinishedReplacement,
}

impl ReplacementReason {
    /// The reason as a preview lists it, beside the fields that have changed.
    pub fn to_change(self) -> Change {
        Change::note(&self.to_string())
    }
}

impl fmt::Display for ReplacementReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeletionRequested => "requested with delete instance",
            Self::Forced => "--force",
            Self::NeedsUpdateAnnotation => "its Node has the annotation kops.k8s.io/needs-update",
            Self::EtcdDiskLost => "its etcd disk is lost",
            Self::EtcdTimedForOneMember => {
                "its etcd member still has the election timeout of a single-member cluster"
            }
            Self::UnfinishedReplacement => "an earlier rolling update began to replace it",
        })
    }
}

/// A request to replace one machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplacementRequest {
    /// The generation of the machine that is meant. The next machine of the same name has a higher
    /// generation, so the request does not replace that machine too.
    pub generation: u32,
    pub reason: ReplacementReason,
}
