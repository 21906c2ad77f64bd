//! Whether etcd keeps its quorum after a disruption.
//!
//! etcd accepts writes while more than half of its voting members are up. A member that is not
//! known to be healthy counts as down here, because a wrong guess in the other direction would stop
//! the API.

use super::input::{Etcd, MemberState};
use super::wait::WaitReason;

/// The voting members besides the one that is about to stop.
#[derive(Clone, Copy)]
struct OtherVoters {
    count: usize,
    healthy: usize,
}

impl Etcd {
    /// Checks that the member's machine may be terminated or restarted, while the member stays in
    /// etcd's list.
    ///
    /// The member still counts as a voter while it is down, so the quorum stays what it was:
    ///
    /// - With 3 members the quorum is 2. Both others must be healthy.
    /// - With 5 members the quorum is 3. Three of the other four must be healthy, so one may
    ///   already be down.
    /// - With 7 members the quorum is 4. Four of the other six must be healthy, so two may already
    ///   be down.
    ///
    /// A member that is already down may always go, since that changes nothing. `is_forced` lets a
    /// member go although no quorum is seen, which is how `--cloudonly` repairs a cluster that has
    /// lost it.
    pub(super) fn may_stop(&self, member: &str, is_forced: bool) -> Result<(), WaitReason> {
        let state = self.state_of(member);
        if state == MemberState::Down {
            return Ok(());
        }
        let others = self.other_voters(member);
        if state == MemberState::DiskLost && others.is_none_or(|others| others.count == 0) {
            return Err(WaitReason::OnlyCopy {
                cluster: self.name.clone(),
            });
        }
        let Some(others) = others else {
            return if is_forced {
                Ok(())
            } else {
                Err(self.no_quorum())
            };
        };
        // The only voter can't be replaced without an outage, and the preview warns of that. It
        // must wait while a learner runs, though, because the learner may become a second voter
        // just as the first one stops.
        if others.count == 0 && !self.has_other_running_member(member) {
            return Ok(());
        }
        // If this member is a learner, it counts as a voter too, since its agent may promote it at
        // any moment.
        self.require_quorum(others.healthy, others.count + 1)
    }

    /// Checks that the member may be removed from etcd's list, which also lowers the number of
    /// voters:
    ///
    /// - 3 members become 2, whose quorum is 2. Both must be healthy.
    /// - 5 members become 4, whose quorum is 3. One of the four may be down.
    /// - 7 members become 6, whose quorum is 4. Two of the six may be down.
    ///
    /// Of 2 members, one may be removed if the other is healthy. The last member is never removed.
    pub(super) fn may_remove(&self, member: &str) -> Result<(), WaitReason> {
        let others = self.other_voters(member).ok_or_else(|| self.no_quorum())?;
        self.require_quorum(others.healthy, others.count)
    }

    pub(super) fn has_quorum(&self) -> bool {
        self.listed.is_some()
    }

    pub(super) fn lists(&self, member: &str) -> bool {
        self.listed
            .as_ref()
            .is_some_and(|listed| listed.contains_key(member))
    }

    pub(super) fn no_quorum(&self) -> WaitReason {
        WaitReason::NoQuorum {
            cluster: self.name.clone(),
        }
    }

    /// Returns the member's state. A member that no control plane is meant to run is down.
    fn state_of(&self, member: &str) -> MemberState {
        self.states
            .get(member)
            .copied()
            .unwrap_or(MemberState::Down)
    }

    /// Returns `None` if no member with a quorum has given its list.
    fn other_voters(&self, member: &str) -> Option<OtherVoters> {
        let mut others = OtherVoters {
            count: 0,
            healthy: 0,
        };
        for (name, votes) in self.listed.as_ref()? {
            if *votes && name != member {
                others.count += 1;
                others.healthy += usize::from(self.state_of(name) == MemberState::Healthy);
            }
        }
        Some(others)
    }

    fn has_other_running_member(&self, member: &str) -> bool {
        let is_other_and_running =
            |name: &String| name != member && self.state_of(name) != MemberState::Down;
        self.listed
            .as_ref()
            .is_some_and(|listed| listed.keys().any(is_other_and_running))
    }

    fn require_quorum(&self, healthy: usize, voters: usize) -> Result<(), WaitReason> {
        let needed = voters / 2 + 1;
        if healthy < needed {
            return Err(WaitReason::QuorumAfterwards {
                cluster: self.name.clone(),
                healthy,
                needed,
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::MemberState::*;
    use super::*;

    fn etcd(states: &[MemberState]) -> Etcd {
        let names = || (0..states.len()).map(|index| index.to_string());
        Etcd {
            name: "main".into(),
            listed: Some(names().map(|name| (name, true)).collect()),
            states: names().zip(states.iter().copied()).collect(),
        }
    }

    #[test]
    fn the_first_member_goes_only_if_the_rest_hold_the_quorum() {
        let cases: [(&[MemberState], bool, bool); 13] = [
            (&[Healthy], true, false),
            (&[DiskLost], false, false),
            (&[Healthy, Healthy], false, true),
            (&[Healthy, Healthy, Healthy], true, true),
            (&[Healthy, Healthy, Lagging], false, false),
            (&[Healthy, Healthy, Unknown], false, false),
            (&[Unknown, Healthy, Down], false, false),
            (&[DiskLost, Healthy, Healthy], true, true),
            (&[Down, Healthy, Lagging], true, false),
            (&[Healthy, Healthy, Healthy, Healthy, Down], true, true),
            (&[Healthy, Healthy, Healthy, DiskLost, Down], false, false),
            (
                &[Healthy, Healthy, Healthy, Healthy, Healthy, Down, Down],
                true,
                true,
            ),
            (
                &[Healthy, Healthy, Healthy, Healthy, Lagging, Down, Down],
                false,
                false,
            ),
        ];
        for (states, may_stop, may_remove) in cases {
            let etcd = etcd(states);
            assert_eq!(etcd.may_stop("0", true).is_ok(), may_stop, "{states:?}");
            assert_eq!(etcd.may_remove("0").is_ok(), may_remove, "{states:?}");
        }
    }
}
