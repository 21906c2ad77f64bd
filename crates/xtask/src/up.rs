//! `bench up`: times how fast Windlass brings up a local cluster, and then how fast kubeadm does on
//! the same machines.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use windlass_testkit::Rig;

use crate::kubeadm;
use crate::probe::{self, NODES, Times};

/// How long the agents are watched at rest.
const IDLE: Duration = Duration::from_secs(20);

struct Run {
    windlass: Times,
    /// The seconds until the command returns, which is when the cluster validates.
    command: f64,
    kubeadm: Times,
    agent_megabytes: f64,
    agent_cpu_percent: f64,
}

pub fn run(windlass: &Path, runs: u32) -> Result<()> {
    let mut results = Vec::new();
    for number in 1..=runs {
        let run = measure(windlass)?;
        eprintln!(
            "run {number}: all Ready after {:.1} s, and after {:.1} s with kubeadm",
            run.windlass.ready, run.kubeadm.ready
        );
        results.push(run);
    }
    let sorted = |figure: fn(&Run) -> f64| {
        let mut values: Vec<f64> = results.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let median = |figure| crate::median(sorted(figure));
    let shown = |figure| {
        let values = sorted(figure);
        format!(
            "{:.1} s ({:.1} to {:.1})",
            median(figure),
            values[0],
            values[values.len() - 1]
        )
    };
    let cores = std::thread::available_parallelism()?;
    println!(
        "1 + 2 nodes, Kubernetes {}, {cores} cores, median of {runs} (range)",
        Rig::default_version()
    );
    println!("{:10}{:26}DNS answers", "", "all Ready");
    println!(
        "{:10}{:26}{}",
        "windlass",
        shown(|run| run.windlass.ready),
        shown(|run| run.windlass.dns)
    );
    println!(
        "{:10}{:26}{}",
        "kubeadm",
        shown(|run| run.kubeadm.ready),
        shown(|run| run.kubeadm.dns)
    );
    println!("`windlass up` returns after {}", shown(|run| run.command));
    let largest = |figure| sorted(figure).pop().unwrap_or_default();
    let memory = largest(|run| run.agent_megabytes);
    let cpu = largest(|run| run.agent_cpu_percent);
    println!("busiest idle agent: {memory:.1} MB resident, {cpu:.1}% of a core");
    println!(
        "ratio to kubeadm, to DNS: {:.2}",
        median(|run| run.kubeadm.dns) / median(|run| run.windlass.dns)
    );
    println!(
        "ratio to kubeadm: {:.2}",
        median(|run| run.kubeadm.ready) / median(|run| run.windlass.ready)
    );
    Ok(())
}

fn measure(binary: &Path) -> Result<Run> {
    let rig = Rig::new(binary, "bench");
    let start = Instant::now();
    let (windlass, command) = std::thread::scope(|scope| {
        let up = scope.spawn(|| {
            rig.windlass("up --isolated --yes")
                .result()
                .map(|_| start.elapsed().as_secs_f64())
        });
        (
            probe::watch(&rig, &rig.path(".kube/config"), start),
            up.join(),
        )
    });
    let command = command
        .map_err(|_| anyhow!("the command's thread panicked"))?
        .map_err(anyhow::Error::msg)?;

    let usage = || {
        NODES
            .iter()
            .map(|node| agent_usage(&rig, node))
            .collect::<Result<Vec<_>>>()
    };
    let before = usage()?;
    let idle_start = Instant::now();
    std::thread::sleep(IDLE);
    let after = usage()?;
    let idle = idle_start.elapsed().as_secs_f64();
    let agent_megabytes = after
        .iter()
        .map(|(megabytes, _)| *megabytes)
        .fold(0.0, f64::max);
    let agent_cpu_percent = after
        .iter()
        .zip(before)
        .map(|(after, before)| (after.1 - before.1) / idle * 100.0)
        .fold(0.0, f64::max);
    Ok(Run {
        windlass: windlass?,
        command,
        kubeadm: kubeadm::measure(&rig)?,
        agent_megabytes,
        agent_cpu_percent,
    })
}

/// Returns the agent's resident megabytes, including shared pages, and its CPU seconds so far,
/// including those of the commands that it ran.
fn agent_usage(rig: &Rig, node: &str) -> Result<(f64, f64)> {
    let script = "cd /proc/$(systemctl show --value --property=MainPID windlass-agent)
                  grep VmRSS status | tr -dc '0-9\\n'; cut -d' ' -f14-17 stat; getconf CLK_TCK";
    let output = rig.on(node, script).result().map_err(anyhow::Error::msg)?;
    let numbers = output
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()?;
    let [
        kibibytes,
        user,
        system,
        children_user,
        children_system,
        ticks,
    ] = numbers.try_into().ok().context("unexpected /proc")?;
    Ok((
        kibibytes * 1024.0 / 1e6,
        (user + system + children_user + children_system) / ticks,
    ))
}
