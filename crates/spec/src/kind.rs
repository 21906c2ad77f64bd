//! The kinds of document that a manifest holds.

use std::fmt;

use serde::Serialize;

pub(crate) const API_VERSIONS: [&str; 3] = ["windlass/v1", "kops.k8s.io/v1alpha2", "kops/v1alpha2"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Kind {
    Cluster,
    InstanceGroup,
    #[serde(rename = "SSHCredential")]
    SshCredential,
}

impl Kind {
    pub(crate) const ALL: [Self; 3] = [Self::Cluster, Self::InstanceGroup, Self::SshCredential];

    pub(crate) fn as_str(self) -> &'static str {
        ["Cluster", "InstanceGroup", "SSHCredential"][self as usize]
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
