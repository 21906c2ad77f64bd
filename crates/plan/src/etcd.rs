//! Decides how an etcd member starts, from its disk and the state store's record.
//!
//! In a new cluster, one member claims the right to initialise etcd, and the others join it. An
//! epoch is the life of etcd between two restores.
//!
//! No answer here lets an empty cluster take the place of a real one.
//!
//! The agent on each control plane calls [`next_start`] before it starts a member.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What the state says of the etcd cluster. Only the CLI creates it, together with the keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// A restore raises the epoch, so that no member starts from a disk from before it.
    pub epoch: u32,
    pub phase: Phase,
    /// The backup from which this epoch starts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
}

/// How far the initialisation of this epoch's etcd cluster has come. It is `Unclaimed` until one
/// member has `Claimed` the right to initialise etcd, and the others then wait for that member.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "camelCase")]
pub enum Phase {
    Unclaimed,
    Claimed {
        member: String,
    },
    /// etcd has started, so API servers may have written to it.
    Initialized,
}

/// The file on an etcd disk that says whose data the disk holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stamp {
    pub cluster_id: String,
    pub member: String,
    pub epoch: u32,
    /// This is set once the member is healthy, and before any API server starts.
    pub has_served: bool,
}

/// What a member finds on its etcd disk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Disk {
    Blank,
    /// The disk has etcd's files. Without a stamp, nothing says whose they are.
    Data(Option<Stamp>),
}

/// What a member does next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Start {
    /// Claim the initialisation, by a conditional write.
    Claim,
    /// Start a new cluster with this one member, from the record's backup if it has one.
    Initialize,
    /// Become a learner of the running cluster, in place of any older member of this name.
    Join,
    /// Start from the data on the disk.
    Resume,
    Wait(Reason),
    Refuse(Reason),
}

/// Why a member waits, or refuses to start.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reason {
    NoRecord,
    AnotherInitializes { member: String },
    ForeignDisk,
    OtherEpoch { disk: u32, state: u32 },
    StateIsOlder,
    OnlyDiskLost,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRecord => write!(f, "the state store has no record of the etcd cluster"),
            Self::AnotherInitializes { member } => {
                write!(f, "member {member} is initialising etcd")
            }
            Self::ForeignDisk => write!(
                f,
                "the etcd disk holds the data of another member or cluster"
            ),
            Self::OtherEpoch { disk, state } => write!(
                f,
                "the etcd disk is of epoch {disk} (each restore starts a new epoch), but the \
                 state store is still at epoch {state}"
            ),
            Self::StateIsOlder => write!(
                f,
                "the etcd disk holds data, but the state store says that etcd never started"
            ),
            Self::OnlyDiskLost => {
                write!(
                    f,
                    "the only etcd disk is blank, and an empty cluster must not replace the \
                     real one"
                )
            }
        }
    }
}

/// Decides how `member` starts. `members` is the number of members that the manifest asks for.
pub fn next_start(
    cluster_id: &str,
    member: &str,
    members: usize,
    record: Option<&Record>,
    disk: &Disk,
) -> Start {
    let Some(record) = record else {
        return Start::Wait(Reason::NoRecord);
    };
    let is_claimer =
        matches!(&record.phase, Phase::Claimed { member: claimer } if claimer == member);
    // Data from before a restore is set aside, so its disk counts as blank.
    let is_old = |stamp: &Stamp| {
        stamp.cluster_id == cluster_id && stamp.member == member && stamp.epoch < record.epoch
    };
    let disk = if matches!(disk, Disk::Data(Some(stamp)) if is_old(stamp)) {
        &Disk::Blank
    } else {
        disk
    };
    match (disk, &record.phase) {
        (Disk::Blank, Phase::Unclaimed) => Start::Claim,
        (Disk::Blank, Phase::Claimed { .. }) if is_claimer => Start::Initialize,
        (Disk::Blank, Phase::Claimed { member }) => Start::Wait(Reason::AnotherInitializes {
            member: member.clone(),
        }),
        (Disk::Blank, Phase::Initialized) if members == 1 => Start::Refuse(Reason::OnlyDiskLost),
        (Disk::Blank, Phase::Initialized) => Start::Join,
        (Disk::Data(Some(stamp)), phase)
            if stamp.cluster_id == cluster_id && stamp.member == member =>
        {
            if stamp.epoch != record.epoch {
                Start::Refuse(Reason::OtherEpoch {
                    disk: stamp.epoch,
                    state: record.epoch,
                })
            } else if is_claimer && !stamp.has_served {
                // A crash in the very first start can leave a log without members, from which etcd
                // never starts.
                Start::Initialize
            } else if is_claimer || *phase == Phase::Initialized {
                Start::Resume
            } else {
                Start::Refuse(Reason::StateIsOlder)
            }
        }
        (Disk::Data(_), _) => Start::Refuse(Reason::ForeignDisk),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_claimer_of_a_new_cluster_initialises() {
        let claimed = |member: &str| Phase::Claimed {
            member: member.into(),
        };
        let data = |id: &str, member: &str, epoch| {
            Disk::Data(Some(Stamp {
                cluster_id: id.into(),
                member: member.into(),
                epoch,
                has_served: true,
            }))
        };
        let never_served = || {
            Disk::Data(Some(Stamp {
                cluster_id: "id".into(),
                member: "a".into(),
                epoch: 2,
                has_served: false,
            }))
        };
        let cases = [
            (Disk::Blank, Phase::Unclaimed, 3, Start::Claim),
            (Disk::Blank, claimed("a"), 3, Start::Initialize),
            (
                Disk::Blank,
                claimed("b"),
                3,
                Start::Wait(Reason::AnotherInitializes { member: "b".into() }),
            ),
            (Disk::Blank, Phase::Initialized, 3, Start::Join),
            (
                Disk::Blank,
                Phase::Initialized,
                1,
                Start::Refuse(Reason::OnlyDiskLost),
            ),
            (never_served(), claimed("a"), 3, Start::Initialize),
            (never_served(), Phase::Initialized, 3, Start::Resume),
            (data("id", "a", 2), claimed("a"), 3, Start::Resume),
            (data("id", "a", 2), Phase::Initialized, 3, Start::Resume),
            (
                data("id", "a", 2),
                Phase::Unclaimed,
                3,
                Start::Refuse(Reason::StateIsOlder),
            ),
            (
                data("id", "a", 2),
                claimed("b"),
                3,
                Start::Refuse(Reason::StateIsOlder),
            ),
            (data("id", "a", 1), Phase::Unclaimed, 3, Start::Claim),
            (data("id", "a", 1), Phase::Initialized, 3, Start::Join),
            (
                data("id", "a", 1),
                Phase::Initialized,
                1,
                Start::Refuse(Reason::OnlyDiskLost),
            ),
            (
                data("id", "a", 3),
                Phase::Initialized,
                3,
                Start::Refuse(Reason::OtherEpoch { disk: 3, state: 2 }),
            ),
            (
                data("other", "a", 2),
                Phase::Initialized,
                3,
                Start::Refuse(Reason::ForeignDisk),
            ),
            (
                data("id", "b", 2),
                Phase::Initialized,
                3,
                Start::Refuse(Reason::ForeignDisk),
            ),
            (
                Disk::Data(None),
                Phase::Initialized,
                3,
                Start::Refuse(Reason::ForeignDisk),
            ),
        ];
        for (disk, phase, members, expected) in cases {
            let record = Record {
                epoch: 2,
                phase,
                backup: None,
            };
            assert_eq!(
                next_start("id", "a", members, Some(&record), &disk),
                expected,
                "{disk:?} {record:?}"
            );
            assert_eq!(
                next_start("id", "a", members, None, &disk),
                Start::Wait(Reason::NoRecord)
            );
        }
    }
}
