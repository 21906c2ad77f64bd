//! Seeded runs, in which commands are killed and interrupted while machines fail around them.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::harness::{
    assert_converged, assert_none, attempt, create, first_seed, is_exhaustive, pause_after_kill,
    succeed,
};
use crate::clock;
use crate::command::{Command, Ending};
use crate::end_state::unsafe_leftovers;
use crate::faults::Fault;
use crate::manifest::{ClusterSpec, FIRST_MAX_PODS, MachineKind, NEW_VERSION, WorkerGroup};
use crate::process::{Kill, Schedule, ScheduledFault};
use crate::world::World;

const LONGEST_FAULT_SECONDS: u64 = 60;
const KINDS: [MachineKind; 3] = [
    MachineKind::Named,
    MachineKind::ScalingGroups,
    MachineKind::Hosts,
];

fn seeds(count: u64) -> Range<u64> {
    let count = if is_exhaustive() { 20 * count } else { count };
    first_seed()..first_seed() + count
}

/// Creates a cluster of a random shape. The seeds take the kinds of machine in turn.
fn random_cluster(seed: u64) -> (World, Rng) {
    // The output of a test is shown if it fails, and then its last line names the seed.
    eprintln!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    let kind = KINDS[seed as usize % KINDS.len()];
    let mut spec = ClusterSpec::new(kind, [1, 3, 3, 5][random.usize(..4)]);
    spec.groups = vec![WorkerGroup::new("nodes", random.usize(2..4))];
    if random.bool() {
        spec.groups
            .push(WorkerGroup::new("batch", random.usize(1..3)));
    }
    for group in &mut spec.groups {
        if kind != MachineKind::Hosts {
            group.max_surge = random.usize(..3);
        }
        group.max_unavailable = random.usize(usize::from(group.max_surge == 0)..2);
    }
    spec.max_concurrent_nodes = random.usize(1..4);
    (create(&spec), random)
}

fn random_resize(spec: &ClusterSpec, random: &mut Rng) -> ClusterSpec {
    spec.with(|spec| spec.control_planes = [1, 3, 5][random.usize(..3)])
}

fn random_change(spec: &ClusterSpec, random: &mut Rng) -> ClusterSpec {
    match random.u8(..4) {
        0 => random_resize(spec, random),
        1 => spec.with(|spec| spec.set_max_pods(60)),
        _ => spec.with(|spec| spec.version = NEW_VERSION),
    }
}

fn random_kill(random: &mut Rng, effects: usize) -> Option<Kill> {
    let effect = random.usize(..effects);
    random.choice([Kill::Before(effect), Kill::After(effect)])
}

fn random_fault(random: &mut Rng, effects: usize) -> ScheduledFault {
    let duration = Duration::from_secs(random.u64(..LONGEST_FAULT_SECONDS));
    let faults = [
        Fault::MachineDies,
        Fault::EtcdLags(duration),
        Fault::AgentHangs(duration),
        Fault::NodeNotReady(duration),
    ];
    ScheduledFault {
        effect: random.usize(..effects),
        machine: random.usize(..8).min(random.usize(..8)),
        fault: faults[random.usize(..faults.len())],
    }
}

/// Once the faults are over, one more `up` must finish the work.
fn finish(world: &mut World) {
    if world.last_fault_at.is_some() {
        clock::wait(world, Duration::from_secs(LONGEST_FAULT_SECONDS));
    }
    let up = Command::Up(world.spec.clone());
    succeed(world, &up);
    assert_converged(world);
}

#[test]
fn rolls_converge_through_kills_interruptions_and_failing_machines() {
    for seed in seeds(3) {
        let (mut world, mut random) = random_cluster(seed);
        let up = Command::Up(random_change(&world.spec, &mut random));
        for _ in 0..random.usize(1..5) {
            let faults = (0..random.usize(..3)).map(|_| random_fault(&mut random, 80));
            let schedule = Schedule {
                faults: faults.collect(),
                kill: random_kill(&mut random, 120),
                interrupt_at: Some(random.usize(..240)),
                ..Schedule::default()
            };
            attempt(&mut world, &up, schedule);
            pause_after_kill(&mut world, &mut random);
        }
        finish(&mut world);
    }
}

#[test]
fn an_interrupted_roll_leaves_no_machine_missing_or_cordoned() {
    for seed in seeds(3) {
        let (mut world, mut random) = random_cluster(seed);
        let up = Command::Up(world.spec.with(|spec| spec.set_max_pods(60)));
        for _ in 0..2 {
            let schedule = Schedule {
                interrupt_at: Some(random.usize(..60)),
                ..Schedule::default()
            };
            attempt(&mut world, &up, schedule);
            assert_none(&world, &unsafe_leftovers(&world));
        }
        finish(&mut world);
    }
}

#[test]
fn a_change_that_is_reverted_midway_leaves_no_etcd_member_without_a_machine() {
    for seed in seeds(3) {
        let (mut world, mut random) = random_cluster(seed);
        for _ in 0..3 {
            let spec = if random.bool() {
                random_resize(&world.spec, &mut random)
            } else {
                let max_pods = FIRST_MAX_PODS + random.u32(..2);
                world.spec.with(|spec| spec.set_max_pods(max_pods))
            };
            let schedule = Schedule {
                faults: vec![random_fault(&mut random, 120)],
                kill: random_kill(&mut random, 60),
                ..Schedule::default()
            };
            attempt(&mut world, &Command::Up(spec), schedule);
            pause_after_kill(&mut world, &mut random);
        }
        finish(&mut world);
    }
}

#[test]
fn a_killed_command_keeps_others_out_until_its_lease_expires() {
    let spec = ClusterSpec::new(MachineKind::Named, 1);
    let mut world = create(&spec);
    let up = Command::Up(spec.with(|spec| spec.groups[0].size = 3));
    let schedule = Schedule {
        kill: Some(Kill::After(1)),
        ..Schedule::default()
    };
    assert_eq!(attempt(&mut world, &up, schedule).ending, Ending::Killed);
    let second = attempt(&mut world, &up, Schedule::default());
    assert!(matches!(second.ending, Ending::Failed(_)));
    assert_eq!(second.effects, 0);
    pause_after_kill(&mut world, &mut Rng::with_seed(0));
    finish(&mut world);
}
