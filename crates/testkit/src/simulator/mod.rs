//! Runs the real rollout planner against a simulated cluster, on a simulated clock.
//!
//! A step is a row of effects, in the order in which the real executor has them, and a crash can fall between any two.

mod rules;
mod world;

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use windlass_plan::roll::{Act, Mark, Next, Roll, Step};
use world::Machine;
pub use world::{Config, World};

pub type Millis = u64;

/// The time between an effect and the next, and until the planner has seen one.
const LAG: Millis = 200;
const PATIENCE: Duration = Duration::from_secs(900);

#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub drain: Millis,
    pub boot: Millis,
    pub withdrawal: Millis,
}

/// What goes wrong during one command.
#[derive(Debug, Clone, Copy, Default)]
pub struct Faults {
    /// The command is killed after this many effects.
    pub crash_after: Option<usize>,
    /// It gets Ctrl-C after this many.
    pub interrupt_after: Option<usize>,
    /// How many machines die, members fall behind and agents go silent, at most.
    pub mishaps: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Done,
    Crashed,
    Interrupted,
    Failed,
}

#[derive(Debug, Clone, Copy)]
enum Effect {
    Snapshot,
    Cordon,
    Empty,
    Withdraw,
    Note(Option<Mark>),
    Expel,
    End,
    MovePin,
    DeleteNode,
    DeleteDisk,
    Dismiss,
    Admit,
    Boot,
    Take,
    FollowPin,
    Restore,
    Release,
}

pub struct Simulator {
    pub world: World,
    pub random: Rng,
    pub timing: Timing,
    /// How many effects all commands have had.
    pub effects: usize,
}

struct Running {
    step: Step,
    index: usize,
    due: Millis,
    /// The last is next.
    effects: Vec<Effect>,
}

impl Simulator {
    pub fn new(world: World, seed: u64, timing: Timing) -> Self {
        Self {
            world,
            random: Rng::with_seed(seed),
            timing,
            effects: 0,
        }
    }

    pub fn now(&self) -> Millis {
        self.world.now
    }

    /// One command, from its start to its end.
    pub fn roll(&mut self, mut faults: Faults) -> Ending {
        let (mut roll, mut running) = (Roll::new(false, PATIENCE), Vec::<Running>::new());
        let (start, first_effect, mut ending) = (self.world.now, self.effects, Ending::Done);
        let indices: HashMap<String, usize> = self
            .world
            .instances
            .iter()
            .enumerate()
            .map(|(index, instance)| (instance.name.clone(), index))
            .collect();
        // An agent comes back when the orders no longer tell it to withdraw.
        self.world
            .instances
            .iter_mut()
            .flat_map(|instance| &mut instance.machine)
            .for_each(|own| own.is_withdrawn = false);
        loop {
            let stop = match roll.next(
                &self.world.scene(),
                Duration::from_millis(self.world.now - start),
            ) {
                Next::Done => return ending,
                Next::Failed(_) => Some(Ending::Failed),
                Next::TimedOut(waits) => {
                    panic!("the roll is stuck: {waits:?} in {:?}", self.world.scene())
                }
                Next::Go { steps, .. } => {
                    for step in steps {
                        let index = indices.get(&step.node).copied().unwrap_or_default();
                        let draining = running.iter().filter(|other| other.step.act == Act::Drain);
                        self.world.check_step(
                            step.act,
                            index,
                            &draining.map(|other| other.index).collect::<Vec<_>>(),
                        );
                        running.push(Running {
                            effects: effects_of(step.act),
                            step,
                            index,
                            due: self.world.now + LAG,
                        });
                    }
                    let is_due = faults
                        .interrupt_after
                        .is_some_and(|count| self.effects - first_effect >= count);
                    (is_due && ending == Ending::Done).then_some(Ending::Interrupted)
                }
            };
            if let Some(cause) = stop {
                ending = cause;
                roll.stop();
                running
                    .extract_if(.., |own| own.step.act.can_be_cancelled())
                    .for_each(|own| roll.finished(&own.step, false));
            }

            self.world.now = self.next_event(&running);
            for own in &mut running {
                if let Some(effect) = own.effects.pop_if(|_| own.due <= self.world.now) {
                    if faults.crash_after == Some(self.effects - first_effect) {
                        return Ending::Crashed;
                    }
                    self.effects += 1;
                    own.due = self.world.now + self.apply(effect, own.index);
                    self.world.check();
                }
            }
            running
                .extract_if(.., |own| own.effects.is_empty())
                .for_each(|own| roll.finished(&own.step, true));
            self.world.join_members();
            if faults.mishaps > 0 && self.random.u8(..12) == 0 {
                faults.mishaps -= 1;
                self.mishap();
            }
            assert!(
                self.world.now - start < 100 * 3_600_000,
                "the roll does not end"
            );
        }
    }

    fn next_event(&self, running: &[Running]) -> Millis {
        let now = self.world.now;
        let machines = self
            .world
            .instances
            .iter()
            .filter_map(|instance| instance.running());
        let changes = machines
            .flat_map(|own| [own.ready_at, own.caught_up_at, own.silent_until])
            .filter(|at| *at > now);
        changes
            .chain(running.iter().map(|own| own.due))
            .min()
            .unwrap_or(now + 10_000)
            .max(now + LAG)
    }

    fn mishap(&mut self) {
        let (count, until) = (
            self.world.instances.len(),
            self.world.now + self.random.u64(..120_000),
        );
        // Control planes come first in the list, and are hit more often.
        let index = self.random.usize(..count).min(self.random.usize(..count));
        let Some(machine) = &mut self.world.instances[index].machine else {
            return;
        };
        match self.random.u8(..4) {
            0 => machine.is_stopped = true,
            1 => machine.caught_up_at = until,
            2 => machine.silent_until = until,
            _ => machine.ready_at = until,
        }
    }

    /// Between half of `usual` and half as much again.
    pub fn about(&mut self, usual: Millis) -> Millis {
        self.random.u64(usual / 2..=usual + usual / 2)
    }

    /// Returns the time until the step's next effect.
    fn apply(&mut self, effect: Effect, index: usize) -> Millis {
        let (ready_at, lag) = (
            self.world.now + self.about(self.timing.boot),
            self.random.u64(..20_000),
        );
        let (next, world) = (
            self.world.next_config(&self.world.instances[index]),
            &mut self.world,
        );
        let instance = &mut world.instances[index];
        match effect {
            Effect::Snapshot => world.snapshots += 1,
            Effect::Cordon => {
                instance.is_cordoned = true;
                return self.about(self.timing.drain);
            }
            Effect::Empty => instance
                .machine
                .iter_mut()
                .for_each(|own| own.is_drained = true),
            Effect::Withdraw => {
                instance
                    .machine
                    .iter_mut()
                    .for_each(|own| own.is_withdrawn = true);
                return self.timing.withdrawal;
            }
            Effect::Note(mark) => instance.mark = mark,
            Effect::Expel => _ = world.members.remove(&instance.name),
            Effect::End => instance.machine = None,
            Effect::MovePin => instance.pin = instance.pin.as_ref().map(|_| next),
            Effect::DeleteNode => instance.is_cordoned = false,
            Effect::DeleteDisk => {
                assert!(
                    !world.members.contains_key(&instance.name),
                    "the disk of member {} is deleted",
                    instance.name
                );
                instance.has_data = false;
            }
            Effect::Dismiss => {
                (instance.is_admitted, instance.mark, instance.is_cordoned) = (false, None, false);
                // An apply makes anew a control plane that was wanted again after its removal had begun.
                world.resize(world.control_planes);
            }
            Effect::Admit => {
                instance.is_admitted = true;
                instance.mark = instance
                    .mark
                    .filter(|mark| *mark == Mark::Leaving)
                    .or(Some(Mark::OnTrial));
            }
            Effect::Boot => {
                let config = instance
                    .machine
                    .take()
                    .map(|own| own.config)
                    .or(instance.pin.clone())
                    .unwrap_or(next);
                // Its node may be Ready well before its member has caught up.
                instance.machine = Some(Machine::new(
                    config,
                    ready_at,
                    ready_at - self.timing.boot / 2 + lag,
                ));
            }
            Effect::Take => {
                instance.machine = Some(Machine::new(
                    next,
                    ready_at,
                    ready_at - self.timing.boot / 2 + lag,
                ));
                return ready_at - world.now;
            }
            Effect::FollowPin => {
                let runs = instance.machine.as_ref().filter(|_| world.is_in_place);
                instance
                    .pin
                    .iter_mut()
                    .zip(runs)
                    .for_each(|(pin, own)| *pin = own.config.clone());
            }
            Effect::Restore => {
                instance.is_cordoned = false;
                instance
                    .machine
                    .iter_mut()
                    .for_each(|own| (own.is_drained, own.is_withdrawn) = (false, false));
            }
            Effect::Release => world.published = world.target.clone(),
        }
        LAG
    }
}

fn effects_of(act: Act) -> Vec<Effect> {
    use Effect::*;
    let mut effects = match act {
        Act::Snapshot => vec![Snapshot],
        Act::Drain => vec![Cordon, Empty],
        Act::Withdraw => vec![Withdraw, Withdraw],
        Act::Expel => vec![Note(Some(Mark::Leaving)), Expel],
        Act::Terminate => vec![Note(Some(Mark::Ending)), End, MovePin, DeleteNode],
        Act::Retire => vec![Note(Some(Mark::Leaving)), End],
        Act::Forget => vec![DeleteNode, DeleteDisk, Dismiss],
        Act::Launch => vec![Admit, Boot],
        Act::Start => vec![Boot],
        Act::Restart => vec![Note(Some(Mark::OnTrial)), Boot],
        Act::Swap => vec![Note(Some(Mark::OnTrial)), Take, FollowPin],
        Act::Confirm => vec![FollowPin, Note(None)],
        Act::Restore => vec![Restore],
        Act::Release => vec![Release],
    };
    effects.reverse();
    effects
}
