//! The rollout planner. A caller observes, asks [`Roll::next`], starts the steps, and reports those that end.
//!
//! A [`Roll`] remembers only what is safe to forget, so a new one goes on where a killed one stopped.

mod control_planes;
mod order;
mod quorum;
mod scene;
mod step;
mod workers;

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
            Act::Drain | Act::Withdraw => _ = self.begun.insert(step.node.clone(), Some(step.act)),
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
                _ if (node.is_cordoned && scene.has_api) || self.begun.contains_key(&node.name) => {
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
