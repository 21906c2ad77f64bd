//! etcd's quorum, as it will be after a disruption. A member that is not known to be healthy counts as down.
//!
//! Of 3 voters, one may stop only while both others are healthy. Of 5, three others must be, and of 7, four. Taking a
//! member out lowers the number of voters too: 3 become 2, which need both, and 2 become 1.

use super::scene::{Etcd, MemberState};
use super::step::Reason;

impl Etcd {
    pub(super) fn lists(&self, member: &str) -> bool {
        self.listed
            .as_ref()
            .is_some_and(|listed| listed.contains_key(member))
    }

    /// The voters besides `member`, and how many of them are healthy.
    fn others(&self, member: &str) -> Option<(usize, usize)> {
        let voters = || {
            self.listed
                .iter()
                .flatten()
                .filter(|(name, votes)| **votes && *name != member)
        };
        let healthy =
            voters().filter(|(name, _)| self.states.get(*name) == Some(&MemberState::Healthy));
        self.listed
            .as_ref()
            .map(|_| (voters().count(), healthy.count()))
    }

    fn needs(&self, healthy: usize, voters: usize) -> Result<(), Reason> {
        let needed = voters / 2 + 1;
        if healthy >= needed {
            Ok(())
        } else {
            Err(Reason::QuorumAfterwards {
                cluster: self.name.clone(),
                healthy,
                needed,
            })
        }
    }

    pub(super) fn no_quorum(&self) -> Reason {
        Reason::NoQuorum {
            cluster: self.name.clone(),
        }
    }

    /// Whether the member's machine may end while its disk stays. `is_forced` allows that when no quorum is seen.
    pub(super) fn may_stop(&self, member: &str, is_forced: bool) -> Result<(), Reason> {
        let state = self
            .states
            .get(member)
            .copied()
            .unwrap_or(MemberState::Down);
        match (state, self.others(member)) {
            (MemberState::Down, _) => Ok(()),
            (MemberState::DiskLost, None | Some((0, _))) => Err(Reason::OnlyCopy {
                cluster: self.name.clone(),
            }),
            (_, None) if is_forced => Ok(()),
            (_, None) => Err(self.no_quorum()),
            // The only voter can't be replaced without an outage, of which the preview warns.
            (_, Some((0, _)))
                if self.listed.iter().flatten().all(|(name, _)| {
                    name == member
                        || self
                            .states
                            .get(name)
                            .is_none_or(|own| *own == MemberState::Down)
                }) =>
            {
                Ok(())
            }
            // A learner counts as a voter, since its agent may promote it at any moment.
            (_, Some((others, healthy))) => self.needs(healthy, others + 1),
        }
    }

    pub(super) fn may_expel(&self, member: &str) -> Result<(), Reason> {
        let (others, healthy) = self.others(member).ok_or_else(|| self.no_quorum())?;
        self.needs(healthy, others)
    }
}

#[cfg(test)]
mod tests {
    use super::MemberState::*;
    use super::*;

    fn etcd(states: &[MemberState]) -> Etcd {
        let names = || (0..states.len()).map(|index| index.to_string());
        let listed = Some(names().map(|name| (name, true)).collect());
        Etcd {
            name: "main".into(),
            listed,
            states: names().zip(states.iter().copied()).collect(),
        }
    }

    #[test]
    fn the_first_member_goes_only_if_the_rest_hold_the_quorum() {
        let cases: [(&[MemberState], bool, bool); 11] = [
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
        ];
        for (states, may_stop, may_expel) in cases {
            let etcd = etcd(states);
            let allowed = (
                etcd.may_stop("0", true).is_ok(),
                etcd.may_expel("0").is_ok(),
            );
            assert_eq!(allowed, (may_stop, may_expel), "{states:?}");
        }
    }
}
