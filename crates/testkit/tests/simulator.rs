//! Thousands of rolls through the real planner. The simulator checks quorum, limits and skew at every step.

use fastrand::Rng;
use windlass_plan::roll::Limits;
use windlass_testkit::simulator::{Config, Ending, Faults, Simulator, Timing, World};

const TIMING: Timing = Timing {
    drain: 20_000,
    boot: 30_000,
    withdrawal: 3000,
};

/// Names the seed of a run that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}", self.0);
        }
    }
}

fn cluster(seed: u64) -> (Simulator, Seed) {
    let mut random = Rng::with_seed(seed);
    let groups: Vec<_> = (0..random.usize(..4))
        .map(|_| {
            let max_surge = random.usize(..3);
            (
                random.usize(1..6),
                Limits {
                    max_surge,
                    max_unavailable: random.usize(usize::from(max_surge == 0)..3),
                },
            )
        })
        .collect();
    let world = World::new(
        [1, 3, 3, 5][random.usize(..4)],
        &groups,
        random.usize(1..5),
        &Config::new("1.33.4", 0),
    );
    (Simulator::new(world, seed, TIMING), Seed(seed))
}

fn change(simulator: &mut Simulator) {
    match simulator.random.u8(..4) {
        0 => simulator.world.publish(Config::new("1.33.4", 1)),
        1 => simulator
            .world
            .resize([1, 3, 5, 7][simulator.random.usize(..4)]),
        _ => simulator.world.publish(Config::new("1.34.3", 0)),
    }
}

fn finish(simulator: &mut Simulator) {
    assert_eq!(simulator.roll(Faults::default()), Ending::Done);
    simulator.world.assert_converged();
}

#[test]
fn a_roll_that_crashes_at_any_step_finishes_when_run_again() {
    let mut rolls = 0;
    for seed in 0..30 {
        for count in 0.. {
            let (mut simulator, _seed) = cluster(seed);
            change(&mut simulator);
            let ending = simulator.roll(Faults {
                crash_after: Some(count),
                ..Faults::default()
            });
            finish(&mut simulator);
            rolls += 1;
            if ending != Ending::Crashed {
                break;
            }
        }
    }
    assert!(rolls > 1000, "{rolls}");
}

#[test]
fn rolls_converge_through_crashes_lagging_members_and_dying_machines() {
    for seed in 0..3000 {
        let (mut simulator, _seed) = cluster(seed);
        change(&mut simulator);
        for _ in 0..simulator.random.usize(1..5) {
            let random = &mut simulator.random;
            let (crash_after, interrupt_after) =
                (Some(random.usize(..60)), Some(random.usize(..120)));
            let faults = Faults {
                crash_after,
                interrupt_after,
                mishaps: random.usize(..4),
            };
            assert_ne!(simulator.roll(faults), Ending::Failed);
        }
        finish(&mut simulator);
    }
}

#[test]
fn an_interrupted_roll_leaves_no_machine_missing_or_cordoned() {
    for seed in 0..500 {
        let (mut simulator, _seed) = cluster(seed);
        change(&mut simulator);
        let interrupt_after = Some(simulator.random.usize(..80));
        simulator.roll(Faults {
            interrupt_after,
            ..Faults::default()
        });
        simulator.world.assert_at_safe_point();
        finish(&mut simulator);
    }
}

#[test]
fn a_bad_config_harms_one_machine_however_often_the_roll_is_run_and_a_revert_heals_it() {
    for seed in 0..300 {
        let (mut simulator, _seed) = cluster(seed);
        simulator.world.publish(Config {
            is_bad: true,
            ..Config::new("1.33.4", 1)
        });
        for _ in 0..3 {
            assert_eq!(simulator.roll(Faults::default()), Ending::Failed);
            assert_eq!(simulator.world.harmed(), 1);
        }
        simulator.world.publish(Config::new("1.33.4", 0));
        finish(&mut simulator);
    }
}

#[test]
fn a_change_that_is_reverted_midway_leaves_no_member_without_a_machine() {
    for seed in 0..1000 {
        let (mut simulator, _seed) = cluster(seed);
        for _ in 0..3 {
            match simulator.random.bool() {
                true => simulator
                    .world
                    .resize([1, 3, 5][simulator.random.usize(..3)]),
                false => simulator
                    .world
                    .publish(Config::new("1.33.4", simulator.random.u32(..2))),
            }
            let crash_after = Some(simulator.random.usize(..25));
            simulator.roll(Faults {
                crash_after,
                mishaps: 1,
                ..Faults::default()
            });
        }
        finish(&mut simulator);
    }
}

#[test]
fn a_member_that_has_lost_its_disk_goes_before_the_others_that_are_stale() {
    for seed in 0..50 {
        let (mut simulator, _seed) = cluster(seed);
        simulator.world.lose_a_disk();
        simulator.world.publish(Config::new("1.34.3", 0));
        finish(&mut simulator);
    }
}

#[test]
fn rolls_in_place_converge_through_crashes_interruptions_and_lagging_members() {
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let groups = [(
            random.usize(1..6),
            Limits {
                max_surge: 0,
                max_unavailable: random.usize(1..3),
            },
        )];
        let mut world = World::new(
            [1, 3, 5][random.usize(..3)],
            &groups,
            random.usize(1..5),
            &Config::new("1.33.4", 0),
        );
        world.is_in_place = true;
        let (mut simulator, _seed) = (Simulator::new(world, seed, TIMING), Seed(seed));
        change(&mut simulator);
        for _ in 0..random.usize(1..5) {
            let (crash_after, interrupt_after) =
                (Some(random.usize(..60)), Some(random.usize(..120)));
            assert_ne!(
                simulator.roll(Faults {
                    crash_after,
                    interrupt_after,
                    mishaps: random.usize(..3)
                }),
                Ending::Failed
            );
        }
        finish(&mut simulator);
    }
}
