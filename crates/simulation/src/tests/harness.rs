//! Running commands to their end, and killing them on the way.

use std::time::Duration;

use fastrand::Rng;

use crate::command::{self, Command, Ending, Outcome};
use crate::manifest::ClusterSpec;
use crate::process::{Kill, KillPoint, Schedule};
use crate::world::World;
use crate::{clock, end_state};

/// Each kill point costs most of a whole command, and `cargo test` must stay quick.
const SAMPLED_KILL_POINTS: usize = 2;
const MAX_STEPS: usize = 200;
/// How many lines of the world's history a failed test shows.
const HISTORY_LINES: usize = 300;
/// This is long enough for the lease to expire, and for the agents to drop a dead command's
/// request.
const LEASE_EXPIRY: Duration = Duration::from_secs(65);

pub fn is_exhaustive() -> bool {
    std::env::var_os("WINDLASS_TEST_EXHAUSTIVE").is_some()
}

pub fn first_seed() -> u64 {
    let seed = std::env::var("WINDLASS_TEST_SEED");
    seed.map_or(0, |seed| seed.parse().expect("a number"))
}

/// Fails the test, with the history that has led to the problems, unless there are none.
#[track_caller]
pub fn assert_none(world: &World, problems: &[String]) {
    if !problems.is_empty() {
        let skipped = world.history.len().saturating_sub(HISTORY_LINES);
        let history = world.history[skipped..].join("\n");
        panic!("{}\n\n{:?}\n{history}", problems.join("\n"), world.spec);
    }
}

/// Runs a command, which may fail but must keep the invariants.
#[track_caller]
pub fn attempt(world: &mut World, command: &Command, schedule: Schedule) -> Outcome {
    let outcome = command::run(world, command, schedule);
    assert_none(world, &world.violations);
    outcome
}

#[track_caller]
pub fn succeed_with(world: &mut World, command: &Command, schedule: Schedule) -> Outcome {
    let outcome = attempt(world, command, schedule);
    if outcome.ending != Ending::Succeeded {
        assert_none(
            world,
            &[format!("the command ended as {:?}", outcome.ending)],
        );
    }
    outcome
}

#[track_caller]
pub fn succeed(world: &mut World, command: &Command) {
    succeed_with(world, command, Schedule::default());
}

/// Runs a command that must fail, and returns its error.
#[track_caller]
pub fn fail(world: &mut World, command: &Command) -> String {
    match attempt(world, command, Schedule::default()).ending {
        Ending::Failed(error) => error,
        ending => {
            assert_none(world, &[format!("the command ended as {ending:?}")]);
            unreachable!("there was a problem");
        }
    }
}

/// Asserts that the cluster is what was asked for, with nothing left over and nothing to plan.
#[track_caller]
pub fn assert_converged(world: &mut World) {
    // Pods may still be starting, and a cloud's control planes sweep only now and then.
    let deadline = world.now + clock::SWEEP_PERIOD;
    while world.now < deadline && !end_state::unfinished_work(world).is_empty() {
        clock::tick(world);
    }
    assert_none(world, &end_state::unfinished_work(world));
    succeed(world, &Command::ExpectEmptyPlan);
}

#[track_caller]
pub fn create(spec: &ClusterSpec) -> World {
    let mut world = World::new(spec.clone());
    succeed(&mut world, &Command::Up(spec.clone()));
    assert_converged(&mut world);
    world
}

/// Lets some time pass after a kill. On the same host, the next command takes the lease at once.
pub fn pause_after_kill(world: &mut World, random: &mut Rng) {
    if random.u8(..5) == 0 {
        clock::wait(world, LEASE_EXPIRY);
    }
    command::expire_lease(world);
}

/// Shows that a command can be killed and run again, and leaves `world` at the command's end.
///
/// One run is killed after each of its steps, and goes on each time. Another is not disturbed,
/// and the world is copied around each of its effects. A sample of those copies, or all of them
/// in an exhaustive test, are then finished as if the command had been killed there.
///
/// `finish` must bring a killed command's world to the end, and `check` gets each that is there.
pub fn survives_kills_with(
    world: &mut World,
    command: &Command,
    finish: impl Fn(&mut World),
    check: impl Fn(&mut World),
) {
    let mut random = Rng::with_seed(first_seed());
    let mut killed_often = world.clone();
    kill_after_every_step(&mut killed_often, command, &mut random);
    finish(&mut killed_often);
    check(&mut killed_often);

    let schedule = Schedule {
        records_kill_points: true,
        ..Schedule::default()
    };
    let mut kill_points = succeed_with(world, command, schedule).kill_points;
    check(world);
    if !is_exhaustive() {
        random.shuffle(&mut kill_points);
        kill_points.truncate(SAMPLED_KILL_POINTS);
    }
    for point in kill_points {
        let mut world = point.world;
        world.note(&format!("KILLED after {}", point.after));
        pause_after_kill(&mut world, &mut random);
        finish(&mut world);
        check(&mut world);
    }
}

/// As [`survives_kills_with`], for a command that is simply run again, and must converge.
pub fn survives_kills(world: &mut World, command: &Command) {
    let finish = |world: &mut World| succeed(world, command);
    survives_kills_with(world, command, finish, assert_converged);
}

/// Shows that a command converges after a kill at the last point that `is_wanted` accepts.
pub fn survives_kill_at(world: &mut World, command: &Command, is_wanted: fn(&KillPoint) -> bool) {
    let schedule = Schedule {
        records_kill_points: true,
        ..Schedule::default()
    };
    let kill_points = succeed_with(world, command, schedule).kill_points;
    let point = kill_points.into_iter().rfind(is_wanted);
    let mut world = point.expect("such a kill point").world;
    command::expire_lease(&mut world);
    succeed(&mut world, command);
    assert_converged(&mut world);
}

/// Leaves `world` as it was after the last kill.
fn kill_after_every_step(world: &mut World, command: &Command, random: &mut Rng) {
    let mut passed_steps = Vec::new();
    loop {
        assert!(
            passed_steps.len() < MAX_STEPS,
            "the command makes no progress"
        );
        let schedule = Schedule {
            kill: Some(Kill::AfterStepExcept(passed_steps.clone())),
            ..Schedule::default()
        };
        let mut next = world.clone();
        let Some(step) = attempt(&mut next, command, schedule).killed_after_step else {
            break;
        };
        *world = next;
        passed_steps.push(step);
        pause_after_kill(world, random);
    }
    assert!(!passed_steps.is_empty(), "the command has no steps");
}

/// Returns the serial numbers of the machines, which tell whether any was replaced.
pub fn serials(world: &World) -> Vec<u32> {
    let machines = world.machines.values();
    machines.map(|machine| machine.serial).collect()
}
