#![allow(warnings, clippy::all)]
mod old {
    //! The rollout planner. A caller observes, asks [`Roll::next`], starts the steps, and reports those that end.
    //!
    //! A [`Roll`] remembers only what is safe to forget, so a new one goes on where a killed one stopped.

    mod control_planes {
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
                let is_subject =
                    |node: &Node| subject.is_some_and(|subject| subject.name == node.name);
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
                let stays =
                    |other: &&&Node| other.name != node.name && other.destiny() != Fate::Remove;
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
                    None if needs_drain && node.health == Health::Ready => {
                        return Err(Reason::NoApi);
                    }
                    None if (is_gentle || is_removed)
                        && may_withdraw
                        && done != Some(Act::Withdraw) =>
                    {
                        self.begin(Act::Withdraw, node, round)
                    }
                    None if matches!(node.destiny(), Fate::Swap { .. }) => {
                        round.act(Act::Swap, node)
                    }
                    None if !is_removed => round.act(Act::Terminate, node),
                    None if is_listed => round.act(Act::Expel, node),
                    None if node.health == Health::Absent => round.act(Act::Forget, node),
                    // Unless it has withdrawn, it could become a voter just before it ends, and take the quorum with it.
                    None if node.runs()
                        && node.health != Health::Failed
                        && done != Some(Act::Withdraw) =>
                    {
                        return Err(Reason::NoAnswer);
                    }
                    None => round.act(Act::Retire, node),
                }
                Ok(())
            }
        }
    }
    mod order {
        //! The order in which a roll takes its nodes, for a preview.

        use serde::Serialize;

        use super::scene::{Fate, Health, Node, Scene};

        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Phase {
            /// Bastions are no nodes, so they are replaced before the planner starts.
            Bastion,
            ControlPlane,
            Canary,
            /// Beside the other groups.
            Group,
        }

        /// The nodes that will be replaced or restarted, as long as none fails meanwhile.
        pub fn order(scene: &Scene) -> Vec<(Phase, &Node)> {
            let goes = |node: &&Node| {
                node.is_selected
                    && !node.is_spare
                    && !matches!(node.destiny(), Fate::Keep | Fate::Remove)
            };
            let (mut first, mut workers): (Vec<&Node>, Vec<&Node>) = scene
                .nodes
                .iter()
                .filter(goes)
                .partition(|node| node.control_plane.is_some());
            first.sort_by_key(|node| (node.health != Health::Failed, node.rank()));
            workers.sort_by_key(|node| {
                (
                    node.mark.is_none() && !node.is_cordoned,
                    node.group,
                    node.rank(),
                )
            });
            let phases = std::iter::once(Phase::Canary).chain(std::iter::repeat(Phase::Group));
            first
                .into_iter()
                .map(|node| (Phase::ControlPlane, node))
                .chain(phases.zip(workers))
                .collect()
        }
    }
    mod quorum {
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
                let healthy = voters()
                    .filter(|(name, _)| self.states.get(*name) == Some(&MemberState::Healthy));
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
    }
    mod scene {
        //! What a roll sees of a cluster at one moment.

        use std::collections::BTreeMap;

        use serde::{Deserialize, Serialize};

        #[derive(Debug, Clone, Default)]
        pub struct Scene {
            pub groups: Vec<Limits>,
            /// How many workers may be under way at once, in all groups together.
            pub max_concurrent: usize,
            /// In the order in which equals take their turns.
            pub nodes: Vec<Node>,
            /// `main` first.
            pub etcd: Vec<Etcd>,
            pub has_api: bool,
            /// The workers' new configs wait for the control planes.
            pub is_held: bool,
        }

        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub struct Limits {
            pub max_surge: usize,
            pub max_unavailable: usize,
        }

        #[derive(Debug, Clone)]
        pub struct Node {
            pub name: String,
            /// An index into [`Scene::groups`].
            pub group: usize,
            /// Whether this roll may touch it.
            pub is_selected: bool,
            pub fate: Fate,
            /// It is only there while its group rolls. One that is absent and has no mark is a free name.
            pub is_spare: bool,
            pub health: Health,
            pub mark: Option<Mark>,
            /// By us.
            pub is_cordoned: bool,
            pub control_plane: Option<ControlPlane>,
        }

        #[derive(Debug, Clone, Default)]
        pub struct ControlPlane {
            pub member: String,
            /// Its agent has just answered.
            pub answers: bool,
            /// Its API server is older than the workers' new configs.
            pub is_behind: bool,
            /// Its replacement changes what etcd holds, so a backup comes first.
            pub is_risky: bool,
        }

        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Fate {
            Keep,
            Replace,
            Remove,
            /// Some of its services restart, and its pods stay.
            Restart {
                /// A control plane's API server is among them, or depends on one.
                withdraws: bool,
            },
            /// Its machine stays, and takes its new config.
            Swap {
                drains: bool,
                withdraws: bool,
            },
        }

        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Health {
            Absent,
            Stopped,
            NotReady,
            /// It will not get better by itself.
            Failed,
            Ready,
        }

        /// What a roll stores about an instance, for a command that goes on after it.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub enum Mark {
            /// Its machine may end at any moment, to be replaced.
            Ending,
            /// Its machine is new, and has not been seen Ready.
            OnTrial,
            /// It is being removed, past the point at which that could be undone.
            Leaving,
        }

        /// One etcd cluster.
        #[derive(Debug, Clone, Default)]
        pub struct Etcd {
            pub name: String,
            /// Whether each member votes, from etcd's own list. Absent if no member with a quorum answered.
            pub listed: Option<BTreeMap<String, bool>>,
            /// Each member whose control plane is meant to run it.
            pub states: BTreeMap<String, MemberState>,
        }

        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub enum MemberState {
            /// It votes, and has just served a linearizable read, so it has applied all that was committed.
            Healthy,
            /// It runs, and is a learner, is behind, has an alarm or has no quorum.
            Lagging,
            /// It runs, and its files are gone.
            DiskLost,
            /// It is known not to run.
            Down,
            Unknown,
        }

        impl Node {
            pub(super) fn runs(&self) -> bool {
                !matches!(self.health, Health::Absent | Health::Stopped)
            }

            /// Whether the roll has still to terminate its machine, or to take its host out of the cluster.
            pub fn loses_machine(&self) -> bool {
                self.is_selected
                    && self.health != Health::Absent
                    && (self.is_spare || matches!(self.destiny(), Fate::Replace | Fate::Remove))
            }

            /// A mark outranks the manifest: a command that was asleep may still carry out what it marked.
            pub(super) fn destiny(&self) -> Fate {
                match (self.mark, self.fate) {
                    (Some(Mark::Leaving), _) => Fate::Remove,
                    (Some(Mark::Ending), Fate::Keep | Fate::Restart { .. }) => Fate::Replace,
                    (_, fate) => fate,
                }
            }

            pub(super) fn is_drained_first(&self) -> bool {
                !matches!(self.destiny(), Fate::Swap { drains: false, .. })
            }

            pub(super) fn is_doomed(&self) -> bool {
                matches!(self.mark, Some(Mark::Ending | Mark::Leaving))
            }

            pub(super) fn is_free_name(&self) -> bool {
                self.is_spare && self.health == Health::Absent && self.mark.is_none()
            }

            /// The lowest goes first: what was begun, then what serves nobody.
            pub(super) fn rank(&self) -> [bool; 4] {
                [
                    !self.is_doomed(),
                    self.mark.is_none(),
                    !self.is_cordoned,
                    self.health == Health::Ready,
                ]
            }
        }
    }
    mod step {
        //! What a roll does, and why it waits.

        use std::fmt;

        use serde::Serialize;

        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Act {
            /// Store a snapshot of etcd, from this node's member.
            Snapshot,
            /// Cordon it, and evict its pods.
            Drain,
            /// Have a control plane give up its leaderships, and leave the balancers.
            Withdraw,
            /// Take its member out of etcd.
            Expel,
            /// End its machine, for another to take its place. A control plane's pin then moves.
            Terminate,
            /// End its machine for good.
            Retire,
            /// Delete what is left of a retired instance.
            Forget,
            /// Make a machine, on trial.
            Launch,
            /// Start a stopped machine, as it was.
            Start,
            /// Restart services on it, which puts it on trial.
            Restart,
            /// Hand its machine a new config, which puts it on trial. It fails if the machine goes back to the one before.
            Swap,
            /// End its trial.
            Confirm,
            /// Undo a drain and a withdrawal.
            Restore,
            /// Let workers have their new configs. It has no node.
            Release,
        }

        impl Act {
            /// Whether it can be dropped halfway, and undone by [`Act::Restore`].
            pub fn can_be_cancelled(self) -> bool {
                matches!(
                    self,
                    Self::Snapshot | Self::Drain | Self::Withdraw | Self::Confirm
                )
            }
        }

        impl fmt::Display for Act {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }

        #[derive(Debug, Clone, PartialEq, Eq, Hash)]
        pub struct Step {
            pub act: Act,
            pub node: String,
        }

        #[derive(Debug, Clone, PartialEq, Eq)]
        pub struct Wait {
            pub node: String,
            pub reason: Reason,
        }

        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum Reason {
            NotReady,
            MemberLags {
                cluster: String,
            },
            OtherControlPlane {
                node: String,
            },
            NoQuorum {
                cluster: String,
            },
            QuorumAfterwards {
                cluster: String,
                healthy: usize,
                needed: usize,
            },
            OnlyCopy {
                cluster: String,
            },
            NoAnswer,
            NoApi,
            GroupIsShort {
                available: usize,
                least: usize,
                missing: Option<String>,
            },
            Canary,
            Concurrency {
                limit: usize,
            },
        }

        impl Reason {
            /// The other node whose trouble causes the wait.
            pub fn culprit(&self) -> Option<&str> {
                match self {
                    Self::OtherControlPlane { node } => Some(node),
                    Self::GroupIsShort { missing, .. } => missing.as_deref(),
                    _ => None,
                }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    Self::NotReady => write!(f, "it is on trial, and not Ready"),
                    Self::MemberLags { cluster } => {
                        write!(f, "its member of etcd {cluster} has not caught up")
                    }
                    Self::OtherControlPlane { node } => {
                        write!(f, "control plane {node} or its etcd member is not healthy")
                    }
                    Self::NoQuorum { cluster } => {
                        write!(f, "no member of etcd {cluster} answers with a quorum")
                    }
                    Self::QuorumAfterwards {
                        cluster,
                        healthy,
                        needed,
                    } => {
                        write!(
                            f,
                            "without it, etcd {cluster} would have {healthy} healthy members, and its quorum is {needed}"
                        )
                    }
                    Self::OnlyCopy { cluster } => {
                        write!(
                            f,
                            "its disk is lost, and the data of etcd {cluster} would end with its machine"
                        )
                    }
                    Self::NoAnswer => write!(f, "its agent does not answer"),
                    Self::NoApi => write!(f, "the API does not answer"),
                    Self::GroupIsShort {
                        available,
                        least,
                        missing,
                    } => {
                        write!(
                            f,
                            "its group has {available} available nodes, and must keep {least}"
                        )?;
                        missing
                            .iter()
                            .try_for_each(|node| write!(f, "; {node} is not Ready"))
                    }
                    Self::Canary => write!(f, "the canary goes first"),
                    Self::Concurrency { limit } => write!(f, "maxConcurrentNodes is {limit}"),
                }
            }
        }

        /// The planner's answer. With steps under way, both lists may be empty.
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum Next {
            Go {
                steps: Vec<Step>,
                waits: Vec<Wait>,
            },
            Done,
            /// This will not get better by itself.
            Failed(Wait),
            /// These have lasted longer than the roll's patience.
            TimedOut(Vec<Wait>),
        }
    }
    mod workers {
        //! Workers: a canary, and then the groups side by side.

        use super::*;

        /// One group, in one round.
        #[derive(Default)]
        struct Tally<'a> {
            size: usize,
            available: usize,
            under_way: usize,
            /// The stale nodes that have not been begun.
            pending: Vec<&'a Node>,
            /// How many of the group's own nodes are stale or under way.
            unfinished: usize,
            spares: usize,
            idle_spares: Vec<&'a Node>,
            free_names: Vec<&'a Node>,
            missing: Option<&'a Node>,
        }

        impl Roll {
            pub(super) fn workers(&mut self, scene: &Scene, round: &mut Round) {
                let workers = || {
                    scene
                        .nodes
                        .iter()
                        .filter(|node| node.control_plane.is_none())
                };
                let mut tallies: Vec<Tally> =
                    scene.groups.iter().map(|_| Tally::default()).collect();
                for node in workers() {
                    self.count(scene, node, &mut tallies[node.group], round);
                }

                // What an earlier command left cordoned is taken up again or given back, before anything else is begun.
                let is_left_over = |node: &&Node| {
                    node.is_cordoned && !self.begun.contains_key(&node.name) && !node.is_doomed()
                };
                let mut left_over: Vec<&Node> = workers()
                    .filter(|node| node.is_selected)
                    .filter(is_left_over)
                    .collect();
                for node in left_over
                    .extract_if(.., |_| !scene.has_api)
                    .filter(|_| !self.is_cloud_only)
                {
                    round.wait(node, Reason::NoApi);
                }
                let mut under_way: usize = tallies.iter().map(|tally| tally.under_way).sum();
                for (index, mut tally) in tallies.into_iter().enumerate() {
                    tally.pending.sort_by_key(|node| node.rank());
                    if !left_over.is_empty() {
                        tally.pending.retain(|node| node.is_cordoned);
                        tally.idle_spares.retain(|node| node.is_cordoned);
                        tally.free_names.clear();
                    }
                    self.fill(scene, index, tally, &mut under_way, round);
                }
                let acted: HashSet<String> =
                    round.steps.iter().map(|step| step.node.clone()).collect();
                for node in left_over
                    .into_iter()
                    .filter(|node| self.is_idle(node) && !acted.contains(&node.name))
                {
                    round.act(Act::Restore, node);
                }
            }

            /// Counts a node, and moves it on if it is under way.
            fn count<'a>(
                &mut self,
                scene: &Scene,
                node: &'a Node,
                tally: &mut Tally<'a>,
                round: &mut Round,
            ) {
                let (is_busy, is_begun) = (
                    self.busy.contains(&node.name),
                    self.begun.contains_key(&node.name),
                );
                if node.is_free_name() && !is_busy {
                    return tally.free_names.extend(node.is_selected.then_some(node));
                }
                let is_stale = node.is_selected
                    && node.fate != Fate::Keep
                    && (node.runs() || !matches!(node.fate, Fate::Restart { .. }));
                // A stale machine that has died waits for its turn like any that is broken.
                let needs_repair = node.health == Health::Absent
                    || (node.health == Health::Stopped && (!is_stale || node.is_spare));
                let is_under_way = node.is_selected
                    && (is_busy || is_begun || node.mark.is_some() || needs_repair);
                let is_own = !node.is_spare && node.destiny() != Fate::Remove;
                tally.size += usize::from(is_own);
                tally.spares += usize::from(node.is_spare);
                tally.under_way += usize::from(is_under_way);
                tally.unfinished += usize::from(is_own && (is_stale || is_under_way));
                if node.health == Health::Ready && !is_under_way {
                    tally.available += 1;
                } else if !is_under_way {
                    tally.missing.get_or_insert(node);
                }

                match node.health {
                    _ if !self.is_idle(node) => {}
                    _ if !is_under_way && node.is_spare => tally.idle_spares.push(node),
                    _ if !is_under_way => tally.pending.extend(is_stale.then_some(node)),
                    Health::Absent if !is_own => round.act(Act::Forget, node),
                    Health::Absent => round.act(Act::Launch, node),
                    _ if is_begun
                        || node.is_doomed()
                        || (is_stale && node.mark.is_some() && node.health != Health::Ready) =>
                    {
                        self.take_out(scene, node, round)
                    }
                    Health::Stopped => round.act(Act::Start, node),
                    // Its critical pods can't start while it is cordoned.
                    _ if node.is_cordoned && scene.has_api => {}
                    health => {
                        self.proven
                            .extend((health == Health::Ready && !is_stale).then_some(node.group));
                        round.try_out(node, None);
                    }
                }
            }

            fn take_out(&mut self, scene: &Scene, node: &Node, round: &mut Round) {
                let needs_drain = node.runs()
                    && node.is_drained_first()
                    && !self.is_cloud_only
                    && self.has_done(node).is_none();
                match node.is_spare || node.destiny() == Fate::Remove {
                    _ if matches!(node.destiny(), Fate::Restart { .. }) => {
                        round.act(Act::Restart, node)
                    }
                    _ if needs_drain && !scene.has_api => round.wait(node, Reason::NoApi),
                    _ if needs_drain => self.begin(Act::Drain, node, round),
                    false if matches!(node.destiny(), Fate::Swap { .. }) => {
                        self.begin(Act::Swap, node, round)
                    }
                    true => self.begin(Act::Retire, node, round),
                    false => self.begin(Act::Terminate, node, round),
                }
            }

            /// Begins as many of a group's nodes as the limits allow.
            fn fill(
                &mut self,
                scene: &Scene,
                group: usize,
                mut tally: Tally,
                under_way: &mut usize,
                round: &mut Round,
            ) {
                let Limits {
                    max_surge,
                    max_unavailable,
                } = scene.groups[group];
                // Each group has its own config, so its first new machine goes alone too.
                let width = if self.proven.contains(&group) {
                    max_surge.saturating_add(max_unavailable)
                } else {
                    1
                };
                let limit = if self.proven.is_empty() {
                    1
                } else {
                    scene.max_concurrent
                };
                let least = tally.size.saturating_sub(max_unavailable);

                let serving = tally
                    .pending
                    .iter()
                    .filter(|node| node.health == Health::Ready)
                    .count();
                let launches = max_surge.min(serving).saturating_sub(tally.spares);
                let (broken, sound): (Vec<&Node>, Vec<&Node>) = tally
                    .pending
                    .iter()
                    .partition(|node| node.health != Health::Ready);
                let is_useless =
                    |node: &&Node| tally.unfinished == 0 || node.health == Health::Failed;
                let turns = (broken.into_iter())
                    .chain(tally.free_names.into_iter().take(launches))
                    .chain(sound)
                    .chain(tally.idle_spares.into_iter().filter(is_useless));
                for node in turns {
                    let serves = node.health == Health::Ready;
                    let is_short = serves && tally.available <= least;
                    let reason = match () {
                        _ if !scene.has_api && !self.is_cloud_only => Reason::NoApi,
                        _ if tally.under_way >= width || (is_short && tally.under_way > 0) => {
                            return;
                        }
                        _ if is_short => {
                            let missing = tally.missing.map(|node| node.name.clone());
                            Reason::GroupIsShort {
                                available: tally.available,
                                least,
                                missing,
                            }
                        }
                        _ if *under_way >= limit && self.proven.is_empty() => Reason::Canary,
                        _ if *under_way >= limit => Reason::Concurrency { limit },
                        _ => {
                            if node.is_free_name() {
                                round.act(Act::Launch, node)
                            } else {
                                self.take_out(scene, node, round)
                            }
                            tally.available -= usize::from(serves);
                            tally.under_way += 1;
                            *under_way += 1;
                            continue;
                        }
                    };
                    return round.wait(node, reason);
                }
            }
        }
    }

    use std::collections::{HashMap, HashSet};
    use std::time::Duration;

    pub use order::{Phase, order};
    pub use scene::{ControlPlane, Etcd, Fate, Health, Limits, Mark, MemberState, Node, Scene};
    pub use step::{Act, Next, Reason, Step, Wait};

    /// Far longer than an election, during which a quorum that is there can't be seen.
    const QUORUM_IS_LOST: Duration = Duration::from_secs(20);

    #[derive(Debug, Clone, Default)]
    pub struct Roll {
        /// No drain, and no use of the API.
        is_cloud_only: bool,
        patience: Duration,
        busy: HashSet<String>,
        /// The nodes that are being taken out of service, with the last step of that which has finished.
        begun: HashMap<String, Option<Act>>,
        trials: HashMap<String, Duration>,
        /// The groups in which a new machine has turned Ready.
        proven: HashSet<usize>,
        has_snapshot: bool,
        active_at: Duration,
        /// Since when some etcd cluster has not been seen with a quorum, and whether that is long enough to be believed.
        blind: Option<(Duration, bool)>,
        /// Once the roll is stopping, the steps that it has tried since.
        stopping: Option<HashSet<Step>>,
    }

    /// One answer, while it is put together.
    #[derive(Default)]
    struct Round {
        steps: Vec<Step>,
        waits: Vec<Wait>,
        failure: Option<Wait>,
    }

    impl Round {
        fn act(&mut self, act: Act, node: &Node) {
            self.steps.push(Step {
                act,
                node: node.name.clone(),
            });
        }

        fn wait(&mut self, node: &Node, reason: Reason) {
            self.waits.push(Wait {
                node: node.name.clone(),
                reason,
            });
        }

        /// Watches a new machine that is to stay. `lag` says why it is not sound although it is Ready.
        fn try_out(&mut self, node: &Node, lag: Option<Reason>) {
            match (node.health, lag) {
                (Health::Ready, None) => self.act(Act::Confirm, node),
                (Health::Ready, Some(reason)) => self.wait(node, reason),
                (Health::Failed, _) => {
                    self.failure = Some(Wait {
                        node: node.name.clone(),
                        reason: Reason::NotReady,
                    })
                }
                _ => self.wait(node, Reason::NotReady),
            }
        }
    }

    impl Roll {
        /// `patience` is for each new machine, and for a wait during which nothing else happens.
        pub fn new(is_cloud_only: bool, patience: Duration) -> Self {
            Self {
                is_cloud_only,
                patience,
                ..Self::default()
            }
        }

        /// `now` is the time since the roll began. Every step in the answer must be started, and its end reported.
        pub fn next(&mut self, scene: &Scene, now: Duration) -> Next {
            let mut round = Round::default();
            let is_blind = scene.etcd.iter().any(|etcd| etcd.listed.is_none());
            let since = self.blind.map_or(now, |(since, _)| since);
            // While a step runs, etcd is not asked.
            if self.busy.is_empty() {
                self.blind = is_blind.then_some((since, now - since >= QUORUM_IS_LOST));
            }
            if self.stopping.is_some() {
                self.wind_down(scene, &mut round);
            } else if has_work(scene) && !self.control_planes(scene, &mut round) {
                self.workers(scene, &mut round);
            }
            if let Some(failure) = round.failure {
                return Next::Failed(failure);
            }
            if !self.busy.is_empty() || !round.steps.is_empty() {
                self.active_at = now;
            } else if round.waits.is_empty() {
                return Next::Done;
            } else if now - self.active_at > self.patience {
                return Next::TimedOut(round.waits);
            }
            for wait in round
                .waits
                .iter()
                .filter(|wait| matches!(wait.reason, Reason::NotReady | Reason::MemberLags { .. }))
            {
                if now - *self.trials.entry(wait.node.clone()).or_insert(now) > self.patience {
                    return Next::TimedOut(vec![wait.clone()]);
                }
            }
            self.busy
                .extend(round.steps.iter().map(|step| step.node.clone()));
            Next::Go {
                steps: round.steps,
                waits: round.waits,
            }
        }

        pub fn finished(&mut self, step: &Step, has_succeeded: bool) {
            self.busy.remove(&step.node);
            match step.act {
                _ if !has_succeeded => self.stop(),
                Act::Snapshot => self.has_snapshot = true,
                Act::Drain | Act::Withdraw => {
                    _ = self.begun.insert(step.node.clone(), Some(step.act))
                }
                Act::Terminate | Act::Retire | Act::Restore | Act::Start | Act::Forget => {
                    _ = self.begun.remove(&step.node)
                }
                Act::Launch | Act::Restart | Act::Swap | Act::Confirm => {
                    _ = (
                        self.begun.remove(&step.node),
                        self.trials.remove(&step.node),
                    )
                }
                Act::Expel | Act::Release => {}
            }
        }

        /// From here on, the roll only makes for a safe point: no machine missing, and none cordoned by us.
        pub fn stop(&mut self) {
            self.stopping.get_or_insert_default();
        }

        fn wind_down(&mut self, scene: &Scene, round: &mut Round) {
            for node in scene
                .nodes
                .iter()
                .filter(|node| node.is_selected && !self.busy.contains(&node.name))
            {
                let is_missed =
                    !node.is_spare && matches!(node.mark, Some(Mark::Ending | Mark::OnTrial));
                let act = match node.health {
                    Health::Absent if is_missed => Act::Launch,
                    Health::Stopped if is_missed => Act::Start,
                    _ if node.mark == Some(Mark::Leaving) => continue,
                    _ if (node.is_cordoned && scene.has_api)
                        || self.begun.contains_key(&node.name) =>
                    {
                        Act::Restore
                    }
                    _ => continue,
                };
                if self.stopping.get_or_insert_default().insert(Step {
                    act,
                    node: node.name.clone(),
                }) {
                    round.act(act, node);
                }
            }
        }

        fn is_idle(&self, node: &Node) -> bool {
            node.is_selected && !self.busy.contains(&node.name)
        }

        fn has_done(&self, node: &Node) -> Option<Act> {
            self.begun.get(&node.name).copied().flatten()
        }

        fn begin(&mut self, act: Act, node: &Node, round: &mut Round) {
            self.begun.entry(node.name.clone()).or_default();
            round.act(act, node);
        }
    }

    /// A cluster with none is left as it is, stopped machines and all.
    pub fn has_work(scene: &Scene) -> bool {
        let is_pending = |node: &Node| {
            node.fate != Fate::Keep || node.mark.is_some() || node.is_cordoned || node.is_spare
        };
        may_release(scene)
            || scene
                .nodes
                .iter()
                .any(|node| node.is_selected && !node.is_free_name() && is_pending(node))
    }

    fn may_release(scene: &Scene) -> bool {
        scene.is_held
            && !scene
                .nodes
                .iter()
                .flat_map(|node| &node.control_plane)
                .any(|own| own.is_behind)
    }
}
use std::time::Duration;
use windlass_plan::roll as new;
struct R(u64);
impl R {
    fn n(&mut self, n: u64) -> usize {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        ((self.0 >> 11) % n) as usize
    }
    fn p(&mut self, percent: u64) -> bool {
        self.n(100) < percent as usize
    }
}
fn node(r: &mut R, i: usize, cp: bool, calm: bool, noise: u64) -> (old::Node, new::Node) {
    let (a, b) = (r.p(50), r.p(50));
    let f = if calm || r.p(40) { 0 } else { r.n(5) };
    let h = if r.p(noise) { r.n(5) } else { 4 };
    let m = if !calm && r.p(noise) { r.n(4) } else { 0 };
    let (name, group) = (format!("n{i}"), if cp { 0 } else { 1 + r.n(2) });
    let (sel, surge, cord) = (r.p(92), !cp && r.p(20), !calm && r.p(noise / 2));
    let h = if surge && r.p(50) { 0 } else { h };
    let (ans, behind, risky) = (!r.p(noise / 2), r.p(20), r.p(40));
    (
        old::Node {
            name: name.clone(),
            group,
            is_selected: sel,
            is_spare: surge,
            is_cordoned: cord,
            fate: [
                old::Fate::Keep,
                old::Fate::Replace,
                old::Fate::Remove,
                old::Fate::Restart { withdraws: a },
                old::Fate::Swap {
                    drains: a,
                    withdraws: b,
                },
            ][f],
            health: [
                old::Health::Absent,
                old::Health::Stopped,
                old::Health::NotReady,
                old::Health::Failed,
                old::Health::Ready,
            ][h],
            mark: [
                None,
                Some(old::Mark::Ending),
                Some(old::Mark::OnTrial),
                Some(old::Mark::Leaving),
            ][m],
            control_plane: cp.then(|| old::ControlPlane {
                member: name.clone(),
                answers: ans,
                is_behind: behind,
                is_risky: risky,
            }),
        },
        new::Node {
            name: name.clone(),
            group,
            is_selected: sel,
            is_surge: surge,
            is_cordoned: cord,
            action: [
                new::NodeAction::Keep,
                new::NodeAction::Replace,
                new::NodeAction::Remove,
                new::NodeAction::Restart { steps_down: a },
                new::NodeAction::UpdateInPlace {
                    drains: a,
                    steps_down: b,
                },
            ][f],
            health: [
                new::Health::Absent,
                new::Health::Stopped,
                new::Health::NotReady,
                new::Health::Failed,
                new::Health::Ready,
            ][h],
            mark: [
                None,
                Some(new::Mark::Terminating),
                Some(new::Mark::Validating),
                Some(new::Mark::Removing),
            ][m],
            control_plane: cp.then(|| new::ControlPlane {
                member: name.clone(),
                agent_answers: ans,
                is_behind: behind,
                needs_backup: risky,
            }),
        },
    )
}
#[test]
fn same_answers() {
    let mut r = R(0x9e3779b97f4a7c15);
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..6000 {
        let (cps, workers, cloud, calm, noise) =
            (1 + r.n(5), r.n(7), r.p(20), r.p(45), [5, 20, 60][r.n(3)]);
        let (mut o, mut n) = (old::Scene::default(), new::PlannerInput::default());
        for i in 0..cps + workers {
            let (a, b) = node(&mut r, i, i < cps, calm && i < cps, noise);
            o.nodes.push(a);
            n.nodes.push(b);
        }
        for _ in 0..3 {
            let (s, u) = (r.n(3), r.n(3));
            o.groups.push(old::Limits {
                max_surge: s,
                max_unavailable: u,
            });
            n.groups.push(new::Limits {
                max_surge: s,
                max_unavailable: u,
            });
        }
        o.max_concurrent = 1 + r.n(3);
        n.max_concurrent = o.max_concurrent;
        let (mut op, mut np) = (
            old::Roll::new(cloud, Duration::from_secs(60)),
            new::RollPlanner::new(cloud, Duration::from_secs(60)),
        );
        let (mut running, mut now, clusters, blind) = (
            Vec::<(old::Step, new::Step)>::new(),
            Duration::ZERO,
            1 + r.n(2),
            r.p(15),
        );
        for _ in 0..20 {
            now += Duration::from_secs(r.n(15) as u64);
            o.has_api = !r.p(noise / 2);
            n.has_api = o.has_api;
            o.is_held = r.p(8);
            n.has_held_configs = o.is_held;
            if r.p(50) {
                let i = r.n((cps + workers) as u64);
                let (a, b) = node(&mut r, i, i < cps, calm && i < cps, noise);
                o.nodes[i] = a;
                n.nodes[i] = b;
            }
            o.etcd.clear();
            n.etcd.clear();
            for c in 0..clusters {
                let (mut a, mut b) = (old::Etcd::default(), new::Etcd::default());
                let mut listed = std::collections::BTreeMap::new();
                for i in 0..cps {
                    if !r.p(15) {
                        listed.insert(format!("n{i}"), !r.p(noise / 3));
                    }
                    if r.p(noise / 5) {
                        continue;
                    }
                    let s = if r.p(noise) { r.n(5) } else { 0 };
                    a.states.insert(
                        format!("n{i}"),
                        [
                            old::MemberState::Healthy,
                            old::MemberState::Lagging,
                            old::MemberState::DiskLost,
                            old::MemberState::Down,
                            old::MemberState::Unknown,
                        ][s],
                    );
                    b.states.insert(
                        format!("n{i}"),
                        [
                            new::MemberState::Healthy,
                            new::MemberState::Lagging,
                            new::MemberState::DiskLost,
                            new::MemberState::Down,
                            new::MemberState::Unknown,
                        ][s],
                    );
                }
                a.listed = (!blind && !r.p(noise / 3)).then_some(listed);
                b.listed = a.listed.clone();
                a.name = c.to_string();
                b.name = c.to_string();
                o.etcd.push(a);
                n.etcd.push(b);
            }
            assert_eq!(old::has_work(&o), new::has_work(&n));
            assert_eq!(
                old::order(&o)
                    .iter()
                    .map(|(p, x)| format!("{p:?}{}", x.name))
                    .collect::<Vec<_>>(),
                new::order(&n)
                    .iter()
                    .map(|(p, x)| format!("{p:?}{}", x.name))
                    .collect::<Vec<_>>()
            );
            match (op.next(&o, now), np.next(&n, now)) {
                (old::Next::Go { steps: a, waits: x }, new::Next::Go { steps: b, waits: y }) => {
                    assert_eq!(
                        a.iter()
                            .map(|s| format!("{} {}", s.act, s.node))
                            .collect::<Vec<_>>(),
                        b.iter()
                            .map(|s| format!("{} {}", s.kind, s.node.clone().unwrap_or_default()))
                            .collect::<Vec<_>>(),
                        "{n:?}"
                    );
                    assert_eq!(format!("{x:?}"), format!("{y:?}"), "{n:?}");
                    seen.extend(a.iter().map(|s| s.act.to_string()));
                    seen.extend(x.iter().map(|w| {
                        format!("{:?}", w.reason)
                            .split(' ')
                            .next()
                            .unwrap()
                            .to_string()
                    }));
                    running.extend(a.into_iter().zip(b));
                }
                (a, b) => {
                    assert_eq!(format!("{a:?}"), format!("{b:?}"), "{n:?}");
                    if r.p(20) {
                        op.stop();
                        np.stop();
                    }
                }
            }
            for (a, b) in std::mem::take(&mut running) {
                if r.p(70) {
                    let ok = !r.p(2);
                    op.finished(&a, ok);
                    np.finished(&b, ok);
                } else {
                    running.push((a, b));
                }
            }
        }
    }
    assert_eq!(seen.len(), 14 + 11, "{seen:?}");
}
