//! When a corrupt etcd member may be replaced, and when a member should be defragmented.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a command can ask a control plane to do to one of its etcd members. Each is safe to repeat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Maintenance {
    /// Drop all of etcd's old revisions of its keys, on every member.
    Compact,
    /// Shrink this member's database file. The answer is its new [`DatabaseSize`], in JSON.
    Defragment,
    /// Clear the alarm NOSPACE, which etcd raises when its database exceeds the quota.
    DisarmNoSpace,
    /// If this member is corrupt, set its files aside and join again as a new member.
    ReplaceIfCorrupt,
    /// Clear the alarm CORRUPT. This is refused unless all voting members hold the same data.
    DisarmCorrupt,
}

/// What is known of one member's data.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(
    tag = "name",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
pub enum Integrity {
    /// It serves linearizable reads.
    Sound,
    /// etcd keeps exiting, and says that its files are damaged.
    Unreadable,
    /// The cluster has the alarm CORRUPT. That stops all writes, so members with the same data have
    /// the same `hash`.
    Alarmed {
        hash: String,
        /// Whether the alarm has this member's id. etcd 3.5 does not know which member is corrupt,
        /// and gives the id 0.
        is_named: bool,
    },
    /// It is down, starting, a learner, or without a quorum.
    #[default]
    Unknown,
}

/// What may be done about corruption in one etcd cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Repair {
    NotNeeded,
    /// These members are corrupt, and can copy the data again from the healthy majority. If the
    /// list is empty, only the alarm is left to clear.
    Replace {
        members: Vec<String>,
        clears_alarm: bool,
    },
    /// Something is corrupt, and no majority is known to be healthy, so nothing may be touched.
    NoMajority {
        /// Whether a healthy majority could still appear, once more is known about the members that
        /// are not corrupt.
        may_recover: bool,
    },
}

/// Decides which members are corrupt, and whether they may be replaced. `members` has every member
/// of one etcd cluster.
///
/// Of 3 members, two must be sound, or agree on the hash under the alarm. Of 5 it takes three, so
/// two can be replaced. An only member has nothing to be compared with or filled from.
pub fn plan_repair(members: &BTreeMap<String, Integrity>) -> Repair {
    let count = |wanted: &Integrity| {
        members
            .values()
            .filter(|integrity| *integrity == wanted)
            .count()
    };
    let hashes = || members.values().filter_map(Integrity::hash);
    let agreeing = |hash: &str| hashes().filter(|other| *other == hash).count();
    let common_hash = hashes().max_by_key(|hash| agreeing(hash));
    if common_hash.is_none() && count(&Integrity::Unreadable) == 0 {
        return Repair::NotNeeded;
    }
    // The hashes outrank the alarm's id, since a corrupt leader blames its followers.
    let all_agree = hashes().all(|hash| Some(hash) == common_hash);
    let is_corrupt = |integrity: &Integrity| match integrity {
        Integrity::Unreadable => true,
        Integrity::Alarmed { hash, is_named } => {
            Some(hash.as_str()) != common_hash || (all_agree && *is_named)
        }
        Integrity::Sound | Integrity::Unknown => false,
    };
    // Under the alarm, a member that still seems sound has not heard of it, and has not been
    // compared yet.
    let is_healthy = |integrity: &&Integrity| match common_hash {
        Some(_) => integrity.hash().is_some() && !is_corrupt(integrity),
        None => **integrity == Integrity::Sound,
    };
    let corrupt: Vec<String> = members
        .iter()
        .filter(|(_, integrity)| is_corrupt(integrity))
        .map(|(name, _)| name.clone())
        .collect();
    let majority = (members.len() / 2 + 1).max(2);
    let healthy = members.values().filter(is_healthy).count();
    if healthy >= majority {
        Repair::Replace {
            members: corrupt,
            clears_alarm: common_hash.is_some(),
        }
    } else {
        Repair::NoMajority {
            may_recover: members.len() - corrupt.len() >= majority,
        }
    }
}

/// Whether the alarm CORRUPT may be cleared. A voter that can't be compared may be the corrupt one.
pub fn all_hold_the_same_data(voters: &BTreeMap<String, Integrity>) -> bool {
    voters.values().all(|integrity| integrity.hash().is_some())
        && matches!(plan_repair(voters), Repair::Replace { members, .. } if members.is_empty())
}

impl Integrity {
    fn hash(&self) -> Option<&str> {
        match self {
            Self::Alarmed { hash, .. } => Some(hash),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseSize {
    /// The size of the file, which is what counts against the quota.
    pub bytes: u64,
    /// What would be left of it after a defragmentation.
    pub bytes_in_use: u64,
    /// Absent if the quota is turned off.
    pub quota: Option<u64>,
}

/// While the quota is far away, a defragmentation must free at least this much (100 MiB) to be
/// worth blocking a member for.
const WORTHWHILE_BYTES: u64 = 100 << 20;

impl DatabaseSize {
    pub fn is_over_quota(&self) -> bool {
        self.quota.is_some_and(|quota| self.bytes >= quota)
    }

    /// Whether to defragment a member of this size, in a cluster with `voters` voting members. A
    /// member answers nothing while it is defragmented. If it is the only member, the whole API
    /// stops too, which is acceptable only to prevent the alarm NOSPACE.
    pub fn is_worth_defragmenting(&self, voters: usize) -> bool {
        let free = self.bytes.saturating_sub(self.bytes_in_use);
        let nears_quota = self
            .quota
            .is_some_and(|quota| self.bytes >= quota / 10 * 7 && free >= quota / 10);
        nears_quota || (voters > 1 && free >= WORTHWHILE_BYTES && free >= self.bytes / 2)
    }
}

/// Whether one of the `voters` may stop answering for a while without costing the cluster its
/// quorum. Of 3, both others must be healthy. An only member may always be blocked, since no wait
/// would make that safer.
pub fn may_block_a_member(voters: usize, other_healthy_voters: usize) -> bool {
    voters == 1 || other_healthy_voters > voters / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each member: `S`ound, `U`nreadable, `?` unknown, a digit for a hash, and `N`
    /// for hash 1 and named.
    fn members(letters: &str) -> BTreeMap<String, Integrity> {
        let integrity = |letter| match letter {
            'S' => Integrity::Sound,
            'U' => Integrity::Unreadable,
            '?' => Integrity::Unknown,
            'N' => Integrity::Alarmed {
                hash: "1".into(),
                is_named: true,
            },
            digit => Integrity::Alarmed {
                hash: String::from(digit),
                is_named: false,
            },
        };
        ('a'..)
            .map(String::from)
            .zip(letters.chars().map(integrity))
            .collect()
    }

    #[test]
    fn a_member_is_replaced_only_from_a_healthy_majority() {
        let replace = |names: &str, clears_alarm| Repair::Replace {
            members: names.chars().map(String::from).collect(),
            clears_alarm,
        };
        let cases = [
            ("SSS", Repair::NotNeeded),
            ("S??", Repair::NotNeeded),
            ("SUS", replace("b", false)),
            ("USUSS", replace("ac", false)),
            ("211", replace("a", true)),
            ("11U", replace("c", true)),
            ("1N1", replace("b", true)),
            ("N21", replace("b", true)),
            ("111", replace("", true)),
            ("US?", Repair::NoMajority { may_recover: true }),
            ("1SS", Repair::NoMajority { may_recover: true }),
            ("12?", Repair::NoMajority { may_recover: true }),
            ("UUS", Repair::NoMajority { may_recover: false }),
            ("123", Repair::NoMajority { may_recover: false }),
            ("U", Repair::NoMajority { may_recover: false }),
            ("1", Repair::NoMajority { may_recover: false }),
        ];
        for (letters, expected) in cases {
            assert_eq!(plan_repair(&members(letters)), expected, "{letters}");
        }
    }

    #[test]
    fn the_alarm_is_cleared_only_once_every_voter_has_been_compared() {
        for (letters, expected) in [
            ("111", true),
            ("11", true),
            ("11?", false),
            ("112", false),
            ("11N", false),
            ("1", false),
        ] {
            assert_eq!(
                all_hold_the_same_data(&members(letters)),
                expected,
                "{letters}"
            );
        }
    }

    #[test]
    fn a_member_is_defragmented_where_that_pays_and_the_quorum_holds() {
        // The file and the part of it in use, in MiB, and whether it pays with one member and with
        // three.
        let cases = [
            (60, 5, [false, false]),
            (400, 100, [false, true]),
            (900, 600, [false, false]),
            (1600, 1300, [true, true]),
            (1900, 1850, [false, false]),
        ];
        for (file, in_use, expected) in cases {
            let size = DatabaseSize {
                bytes: file << 20,
                bytes_in_use: in_use << 20,
                quota: Some(2 << 30),
            };
            assert_eq!(
                [1, 3].map(|voters| size.is_worth_defragmenting(voters)),
                expected,
                "{size:?}"
            );
        }
        for (voters, others, expected) in [
            (1, 0, true),
            (2, 1, false),
            (3, 2, true),
            (3, 1, false),
            (5, 3, true),
            (5, 2, false),
        ] {
            assert_eq!(
                may_block_a_member(voters, others),
                expected,
                "{others} of {voters}"
            );
        }
    }
}
