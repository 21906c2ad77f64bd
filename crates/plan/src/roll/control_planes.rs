//! Control planes go one at a time, and before any worker.

use super::*;

fn member(node: &Node) -> &str {
    node.control_plane.as_ref().map_or("", |own| &own.member)
}

impl Roll {
    /// Returns whether the workers must wait.
    pub(super) fn control_planes(&mut self, scene: &Scene, round: &mut Round) -> bool {
        let all: Vec<&Node> = scene
            .nodes
            .iter()
            .filter(|node| node.control_plane.is_some())
            .collect();
        let selected = || all.iter().copied().filter(|node| node.is_selected);
        let has_quorum = scene.etcd.iter().all(|etcd| etcd.listed.is_some());

        // Bringing one back needs no turn. Even one that is to go, if the quorum may depend on it.
        for node in selected().filter(|node| self.is_idle(node) && !node.runs()) {
            match (node.health, node.destiny()) {
                (_, Fate::Remove) if has_quorum => {}
                (Health::Absent, _) => round.act(Act::Launch, node),
                _ if node.mark == Some(Mark::Ending) && has_quorum => {}
                _ => round.act(Act::Start, node),
            }
        }
        if !round.steps.is_empty()
            || all.iter().any(|node| self.busy.contains(&node.name))
            || self.busy.contains("")
        {
            return true;
        }

        let trials: Vec<&Node> = selected()
            .filter(|node| node.mark == Some(Mark::OnTrial) && node.fate == Fate::Keep)
            .collect();
        let is_down = |node: &Node| {
            node.health == Health::Failed
                || scene.etcd[..1]
                    .iter()
                    .any(|main| main.states.get(member(node)) == Some(&MemberState::Down))
        };
        let is_ailing = |node: &Node| {
            scene.etcd.iter().any(|etcd| {
                matches!(
                    etcd.states.get(member(node)),
                    Some(MemberState::DiskLost | MemberState::Lagging)
                )
            })
        };
        let subject = selected()
            .filter(|node| trials.is_empty() && node.destiny() != Fate::Keep)
            .min_by_key(|node| {
                (
                    !is_down(node),
                    node.destiny() != Fate::Remove,
                    !self.begun.contains_key(&node.name),
                    !is_ailing(node),
                    node.rank(),
                )
            });

        let is_held_out = |node: &&Node| {
            self.begun.contains_key(&node.name) || (node.is_cordoned && scene.has_api)
        };
        let is_subject = |node: &Node| subject.is_some_and(|subject| subject.name == node.name);
        if let Some(node) = selected()
            .filter(is_held_out)
            .find(|node| !is_subject(node) && node.mark != Some(Mark::Leaving))
        {
            round.act(Act::Restore, node);
        } else if let Some(node) = subject {
            if let Err(reason) = self.advance(scene, &all, node, round) {
                round.wait(node, reason);
            }
        } else if !trials.is_empty() {
            trials
                .iter()
                .for_each(|node| round.try_out(node, self.lag(scene, node)));
        } else if may_release(scene) {
            round.steps.push(Step {
                act: Act::Release,
                node: String::new(),
            });
        } else {
            return false;
        }
        true
    }

    /// A node can be Ready while its member still lags.
    fn lag(&self, scene: &Scene, node: &Node) -> Option<Reason> {
        let lags = |etcd: &&Etcd| {
            (etcd.listed.is_some() || !self.is_cloud_only)
                && etcd
                    .states
                    .get(member(node))
                    .is_some_and(|state| *state != MemberState::Healthy)
        };
        scene.etcd.iter().find(lags).map(|etcd| Reason::MemberLags {
            cluster: etcd.name.clone(),
        })
    }

    /// The gates hold before every step, since a drain can take long.
    fn advance(
        &mut self,
        scene: &Scene,
        all: &[&Node],
        node: &Node,
        round: &mut Round,
    ) -> Result<(), Reason> {
        let (own, is_removed) = (
            node.control_plane.clone().unwrap_or_default(),
            node.destiny() == Fate::Remove,
        );
        // One missed answer must not make it pass for broken, and skip its withdrawal.
        if node.health == Health::Ready && !own.answers && !self.is_cloud_only {
            return Err(Reason::NoAnswer);
        }
        let is_sound =
            |node: &Node| node.health == Health::Ready && self.lag(scene, node).is_none();
        let stays = |other: &&&Node| other.name != node.name && other.destiny() != Fate::Remove;
        // One that is broken may go while others are too, since its replacement may be the cure.
        if let Some(other) = all
            .iter()
            .filter(stays)
            .find(|other| is_sound(node) && !self.is_cloud_only && !is_sound(other))
        {
            return Err(Reason::OtherControlPlane {
                node: other.name.clone(),
            });
        }
        for etcd in &scene.etcd {
            match is_removed {
                true if etcd.listed.is_some() && !etcd.lists(&own.member) => {}
                true => etcd.may_expel(&own.member)?,
                false => etcd.may_stop(
                    &own.member,
                    self.is_cloud_only && self.blind.is_some_and(|(_, is_long)| is_long),
                )?,
            }
        }

        if let Fate::Restart { withdraws } = node.destiny() {
            match withdraws && own.answers && self.has_done(node).is_none() {
                true => self.begin(Act::Withdraw, node, round),
                false => round.act(Act::Restart, node),
            }
            return Ok(());
        }

        let is_listed = scene.etcd.iter().any(|etcd| etcd.lists(&own.member));
        let is_risky = if is_removed { is_listed } else { own.is_risky };
        let state = |other: &Node| scene.etcd[0].states.get(member(other)).copied();
        // A member without a quorum can still give a snapshot.
        let source = [MemberState::Healthy, MemberState::Lagging]
            .into_iter()
            .find_map(|wanted| all.iter().find(|other| state(other) == Some(wanted)));
        // Going without is left to the cure of a machine that has failed, whose own disk stays as it is.
        let (needs_snapshot, is_cure) = (
            is_risky && !self.has_snapshot,
            node.health == Health::Failed || self.is_cloud_only,
        );
        let (done, is_gentle) = (self.has_done(node), node.runs() && !self.is_cloud_only);
        let needs_drain = is_gentle && done.is_none() && node.is_drained_first();
        let may_withdraw = own.answers
            && !matches!(
                node.destiny(),
                Fate::Swap {
                    withdraws: false,
                    ..
                }
            );
        match source.filter(|source| {
            needs_snapshot
                && (state(source) == Some(MemberState::Healthy)
                    || source.health != Health::NotReady)
        }) {
            Some(source) => round.act(Act::Snapshot, source),
            None if needs_snapshot && !is_cure => return Err(scene.etcd[0].no_quorum()),
            None if needs_drain && scene.has_api => self.begin(Act::Drain, node, round),
            None if needs_drain && node.health == Health::Ready => return Err(Reason::NoApi),
            None if (is_gentle || is_removed) && may_withdraw && done != Some(Act::Withdraw) => {
                self.begin(Act::Withdraw, node, round)
            }
            None if matches!(node.destiny(), Fate::Swap { .. }) => round.act(Act::Swap, node),
            None if !is_removed => round.act(Act::Terminate, node),
            None if is_listed => round.act(Act::Expel, node),
            None if node.health == Health::Absent => round.act(Act::Forget, node),
            // Unless it has withdrawn, it could become a voter just before it ends, and take the quorum with it.
            None if node.runs() && node.health != Health::Failed && done != Some(Act::Withdraw) => {
                return Err(Reason::NoAnswer);
            }
            None => round.act(Act::Retire, node),
        }
        Ok(())
    }
}
