//! `bench aws`: the calls and the time that a plan of an applied cluster takes against moto, a mock
//! of AWS.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use wait4::Wait4;
use windlass_testkit::aws::Aws;

use crate::median;

const CLUSTER: &str = "--cloud aws --zones us-east-1a,us-east-1b,us-east-1c --control-plane-count 3 --topology private --networking calico";
/// The latency that is added to each call, to stand for the network.
const DELAY: Duration = Duration::from_millis(50);
/// Each row has a number of worker groups, and the calls that kOps 1.37.0-alpha.1 makes for a plan
/// and for Terraform output.
const BASELINE: [(usize, usize, usize); 2] = [(3, 299, 97), (50, 957, 473)];

/// Runs `windlass WORDS` several times. It returns the number of calls to AWS, and the medians of
/// the wall time and of the command's processor time, in seconds.
fn measure(aws: &Aws, words: &str, runs: u32) -> Result<(usize, f64, f64)> {
    let mut walls = Vec::new();
    let mut processors = Vec::new();
    for _ in 0..runs {
        aws.proxy().calls.clear();
        let mut command = aws.rig.bare(&format!("--name {} {words}", aws.rig.name));
        let start = Instant::now();
        let ended = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?
            .wait4()?;
        ensure!(
            ended.status.success(),
            "`{words}` has failed, or found changes"
        );
        walls.push(start.elapsed().as_secs_f64());
        processors.push((ended.rusage.utime + ended.rusage.stime).as_secs_f64());
    }
    Ok((aws.proxy().calls.len(), median(walls), median(processors)))
}

pub fn run(windlass: &Path, runs: u32) -> Result<()> {
    let aws = Aws::start(windlass, "bench.example.test");
    aws.create_zone("example.test");
    aws.rig
        .windlass(&format!("create cluster {CLUSTER} --dns public"))
        .ok();
    let mut count = BASELINE[0].0;
    for (groups, of_plan, of_terraform) in BASELINE {
        for number in std::mem::replace(&mut count, groups)..groups {
            aws.rig
                .windlass(&format!("create ig more-{number} --set spec.minSize=1"))
                .ok();
        }
        aws.rig.windlass("update cluster --yes").ok();
        aws.proxy().delay = DELAY;
        let plan = "update cluster --detailed-exitcode";
        let (calls, wall, processor) = measure(&aws, plan, runs)?;
        aws.proxy().rounds = Some(0);
        measure(&aws, plan, 1)?;
        let rounds = aws.proxy().rounds.take().unwrap_or_default();
        let ratio = of_plan as f64 / calls as f64;
        println!(
            "{groups} groups, plan: {calls} calls ({ratio:.1} times fewer than kOps) in {rounds} rounds, {processor:.2} s of processor, {wall:.1} s"
        );
        measure(&aws, "update cluster --target terraform", 1)?;
        let (calls, wall, processor) = measure(&aws, "update cluster --target terraform", runs)?;
        let ratio = of_terraform as f64 / calls as f64;
        println!(
            "{groups} groups, Terraform: {calls} calls ({ratio:.1} times fewer than kOps), {processor:.2} s of processor, {wall:.1} s"
        );
        aws.proxy().delay = Duration::ZERO;
    }
    Ok(())
}
