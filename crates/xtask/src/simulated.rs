//! `bench simulated`: large rolls on a simulated clock, and what planning them costs.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use windlass_plan::roll::{Limits, Roll, order};
use windlass_testkit::simulator::{Config, Ending, Faults, Millis, Simulator, Timing, World};

use crate::median;

const DEFAULTS: Limits = Limits {
    max_surge: 0,
    max_unavailable: 1,
};
const CONTROL_PLANES: usize = 3;

/// Groups of 10, all stale, with the default limits.
fn stale(nodes: usize) -> World {
    let mut world = World::new(
        CONTROL_PLANES,
        &vec![(10, DEFAULTS); nodes / 10],
        nodes / 10,
        &Config::new("1.34.3", 0),
    );
    world.publish(Config::new("1.34.3", 1));
    world
}

/// kOps takes the groups one after another, each after one validation, and with these limits one node at a time. It
/// drains, waits 5 s, terminates and waits 15 s. It then validates every 30 s until that passes, and once more 10 s later.
fn kops(nodes: usize, simulator: &mut Simulator) -> Millis {
    let timing = simulator.timing;
    let mut node = |_| {
        let (drain, boot) = (simulator.about(timing.drain), simulator.about(timing.boot));
        drain + 5000 + 15_000 + boot.saturating_sub(15_000).next_multiple_of(30_000) + 10_000
    };
    (0..CONTROL_PLANES + nodes).map(&mut node).sum()
}

pub fn run(runs: u32) -> Result<()> {
    println!(
        "50 groups of 10 nodes, and 3 control planes; simulated minutes, median of {runs} seeds"
    );
    for (name, drain, boot) in [("cloud", 30_000, 90_000), ("local", 5000, 8000)] {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for seed in 0..runs {
            let mut simulator = Simulator::new(
                stale(500),
                seed.into(),
                Timing {
                    drain,
                    boot,
                    withdrawal: 4000,
                },
            );
            ensure!(
                simulator.roll(Faults::default()) == Ending::Done,
                "the roll failed"
            );
            simulator.world.assert_converged();
            ours.push(simulator.now() as f64 / 60e3);
            theirs.push(kops(500, &mut simulator) as f64 / 60e3);
        }
        let (ours, theirs) = (median(ours), median(theirs));
        println!(
            "{name}: windlass {ours:.1}, kOps' order and waits {theirs:.1}, ratio {:.1}",
            theirs / ours
        );
    }

    let scenes = [500, 5000].map(|nodes| {
        let mut scene = stale(nodes).scene();
        // With the control planes done, a round weighs every worker.
        scene
            .nodes
            .iter_mut()
            .filter(|node| node.control_plane.is_some())
            .for_each(|node| node.is_selected = false);
        scene
    });
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..200 * runs {
        for (scene, times) in scenes.iter().zip(&mut times) {
            let start = Instant::now();
            black_box((
                order(scene),
                Roll::new(false, Duration::MAX).next(scene, Duration::ZERO),
            ));
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    let [small, large] = times.map(median);
    println!(
        "planning: {small:.0} µs for 500 nodes, {large:.0} µs for 5,000, ratio {:.1}",
        large / small
    );
    Ok(())
}
