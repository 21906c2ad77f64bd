//! `bench lint`: how the time and memory of `windlass lint` grow with the number of groups.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use wait4::Wait4;

const CLUSTER: &str = include_str!("../../../examples/shaped.yaml");
const SIZES: [usize; 3] = [0, 100, 1000];

/// Returns a group that has settings of its own, and that causes one warning.
fn group(number: usize) -> String {
    format!(
        "---
apiVersion: kops.k8s.io/v1alpha2
kind: InstanceGroup
metadata:
  name: group-{number}
  labels:
    kops.k8s.io/cluster: shaped
spec:
  role: Node
  minSize: 2
  maxSize: 4
  nodeLabels:
    team: team-{number}
    tier: batch
  taints:
    - team=team-{number}:NoSchedule
  kubelet:
    maxPods: 50
    kubeReserved:
      cpu: 100m
  sysctlParameters:
    - net.ipv4.tcp_keepalive_time=600
  hooks:
    - name: prepare
      manifest: |
        Type=oneshot
        ExecStart=/bin/mkdir -p /srv/team-{number}
"
    )
}

pub fn run(windlass: &Path, runs: u32) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    println!(
        "`windlass lint`, median of {runs}\n{:>6} {:>10} {:>12}",
        "groups", "time", "peak memory"
    );
    let mut results = Vec::new();
    for groups in SIZES {
        std::fs::write(
            &file,
            CLUSTER.to_owned() + &(0..groups).map(group).collect::<String>(),
        )?;
        let mut samples = (0..runs)
            .map(|_| measure(windlass, file.path()))
            .collect::<Result<Vec<_>>>()?;
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (milliseconds, megabytes) = samples[samples.len() / 2];
        println!("{groups:>6} {milliseconds:>7.1} ms {megabytes:>9.1} MB");
        results.push(milliseconds);
    }
    println!(
        "time for each group, 1,000 against 100: {:.2} (1 is linear)",
        (results[2] - results[0]) / (results[1] - results[0]) / 10.0
    );
    println!(
        "ratio of 1,000 groups to 100: {:.2}",
        results[2] / results[1]
    );
    Ok(())
}

/// Returns the time in milliseconds, and the peak resident memory in megabytes.
fn measure(windlass: &Path, file: &Path) -> Result<(f64, f64)> {
    let start = Instant::now();
    let used = Command::new(windlass)
        .args(["lint", "-f"])
        .arg(file)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?
        .wait4()?;
    ensure!(
        used.status.success(),
        "lint refuses the benchmark's manifest"
    );
    Ok((
        start.elapsed().as_secs_f64() * 1e3,
        used.rusage.maxrss as f64 / 1e6,
    ))
}
