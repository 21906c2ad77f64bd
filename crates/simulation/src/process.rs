//! One run of a command, as the simulated world sees it: a sequence of effects, at any of which the
//! command can be killed. An effect is one write to the store, the provider or the Kubernetes API.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;
use windlass_spec::Revision;

use crate::faults::{self, Fault};
use crate::invariants;
use crate::machine::Machine;
use crate::world::World;

/// Each effect takes this long, so that concurrent steps and the agents can come between two.
const LATENCY: Duration = Duration::from_millis(15);

/// The writes that are left out of the world's history: the lease, and the requests to the agents.
/// A command that waits writes these all the time, which would bury everything else.
const ROUTINE_WRITES: [&str; 2] = ["/lease.json", "/orders.json"];

/// What goes wrong during one command. Its effects are counted from zero.
#[derive(Debug, Clone, Default)]
pub struct Schedule {
    pub kill: Option<Kill>,
    /// The operator presses Ctrl-C at this effect, or as soon after it as the command catches that.
    pub interrupt_at: Option<usize>,
    pub faults: Vec<ScheduledFault>,
    /// Whether to keep a copy of the world at each point at which the command could be killed.
    pub records_kill_points: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Kill {
    /// The effect with this number never takes place.
    Before(usize),
    /// The effect takes place, and the command never hears of it.
    After(usize),
    /// The kill comes at the end of the first step, of the plan or the rolling update, that is not
    /// in this list.
    AfterStepExcept(Vec<StepEnd>),
}

#[derive(Debug, Clone, Copy)]
pub struct ScheduledFault {
    pub effect: usize,
    /// An index into the machines that exist then, which wraps around.
    pub machine: usize,
    pub fault: Fault,
}

/// Identifies the end of a step. The revisions tell it from the same step later on, such as in the
/// next stage of a key rotation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StepEnd {
    step: String,
    /// For each machine, the revisions of its config and of its keys.
    revisions: Vec<[Option<Revision>; 2]>,
}

/// The world as a command that was killed would have left it.
pub struct KillPoint {
    pub world: World,
    /// The last effect that took place.
    pub after: String,
}

#[derive(Default)]
struct Progress {
    effects: usize,
    is_dead: bool,
    catches_interrupt: bool,
    kill_points: Vec<KillPoint>,
    killed_after_step: Option<StepEnd>,
}

pub struct Process {
    world: Mutex<World>,
    schedule: Schedule,
    progress: Mutex<Progress>,
    killed: Notify,
}

impl Process {
    pub fn new(world: World, schedule: Schedule) -> Self {
        Self {
            world: Mutex::new(world),
            schedule,
            progress: Mutex::default(),
            killed: Notify::new(),
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the world on behalf of the command. It never returns if the command is killed.
    pub async fn effect<T>(&self, label: String, change: impl FnOnce(&mut World) -> T) -> T {
        tokio::time::sleep(LATENCY).await;
        if let Some(outcome) = self.apply(label, change) {
            return outcome;
        }
        self.progress().is_dead = true;
        self.killed.notify_one();
        std::future::pending().await
    }

    /// Carries out an effect. It returns `None` if the command is killed, before or after the
    /// change.
    fn apply<T>(&self, label: String, change: impl FnOnce(&mut World) -> T) -> Option<T> {
        let mut progress = self.progress();
        let number = progress.effects;
        if progress.is_dead || self.schedule.kill == Some(Kill::Before(number)) {
            return None;
        }
        progress.effects += 1;

        let mut world = self.world();
        // A kill before this effect is recorded only if the clock has ticked since the last effect.
        // Otherwise it would leave the same world as a kill after that one.
        if let Some(last) = progress.kill_points.last()
            && last.world.now != world.now
        {
            let after = format!("{}, and the wait after it", last.after);
            progress.kill_points.push(KillPoint {
                world: world.clone(),
                after,
            });
        }
        self.inject_faults(&mut world, number);
        if !ROUTINE_WRITES.iter().any(|name| label.ends_with(name)) {
            world.note(&label);
        }
        let outcome = change(&mut world);
        invariants::check_data(&mut world);
        if self.schedule.records_kill_points {
            progress.kill_points.push(KillPoint {
                world: world.clone(),
                after: label,
            });
        }
        (self.schedule.kill != Some(Kill::After(number))).then_some(outcome)
    }

    fn inject_faults(&self, world: &mut World, effect: usize) {
        for scheduled in &self.schedule.faults {
            if scheduled.effect == effect
                && let Some(name) = world.machines.keys().cycle().nth(scheduled.machine)
            {
                let name = name.clone();
                faults::inject(world, &name, scheduled.fault);
            }
        }
    }

    pub async fn until_killed(&self) {
        self.killed.notified().await;
    }

    /// Hears that a step has finished, and kills the command if `Kill::AfterStepExcept` says so.
    pub fn end_step(&self, step: String) {
        let Some(Kill::AfterStepExcept(spared)) = &self.schedule.kill else {
            return;
        };
        let revisions_of = |machine: &Machine| {
            let report = &machine.agent.report;
            [report.revision.clone(), report.keys.clone()]
        };
        let revisions = self.world().machines.values().map(revisions_of).collect();
        let end = StepEnd { step, revisions };
        let mut progress = self.progress();
        if !progress.is_dead && !spared.contains(&end) {
            progress.is_dead = true;
            progress.killed_after_step = Some(end);
            self.killed.notify_one();
        }
    }

    pub fn killed_after_step(&self) -> Option<StepEnd> {
        self.progress().killed_after_step.clone()
    }

    pub fn catch_interrupt(&self, is_on: bool) {
        self.progress().catches_interrupt = is_on;
    }

    pub fn is_interrupted(&self) -> bool {
        let progress = self.progress();
        let at = self.schedule.interrupt_at;
        progress.catches_interrupt && at.is_some_and(|effect| progress.effects > effect)
    }

    pub fn effects(&self) -> usize {
        self.progress().effects
    }

    pub fn take_kill_points(&self) -> Vec<KillPoint> {
        std::mem::take(&mut self.progress().kill_points)
    }
}
