//! etcd's members, their disks and its data.

use std::collections::BTreeMap;

use windlass_plan::etcd::Stamp;

use crate::objects::Objects;

#[derive(Clone)]
pub struct Etcd {
    /// A number that each restore raises.
    pub epoch: u32,
    /// Whether each member votes. One that does not is a learner.
    pub members: BTreeMap<String, bool>,
    pub objects: Objects,
}

impl Etcd {
    pub fn is_voter(&self, member: &str) -> bool {
        self.members.get(member) == Some(&true)
    }

    pub fn voters(&self) -> usize {
        self.members.values().filter(|votes| **votes).count()
    }

    pub fn has_learner(&self) -> bool {
        self.voters() < self.members.len()
    }
}

/// A member's disk, which outlives its machine.
#[derive(Clone, Default)]
pub struct EtcdDisk {
    /// The cluster, member and epoch whose data the disk holds. It is absent if the disk is blank.
    pub stamp: Option<Stamp>,
}
