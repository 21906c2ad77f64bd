//! `bench roll`: how much of a real rolling update's time is spent by Windlass itself.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use windlass_k8s::{call, is_node_ready, is_pod_ready};
use windlass_testkit::Rig;

use crate::{median, probe};

/// The seconds that kOps waits for each node by default: 5 after the drain, 15 after the
/// termination, and 10 between two validations.
const KOPS_WAITS: f64 = 30.0;
const NODES: f64 = 5.0;

/// The time at which each new Node was first seen Ready, and first seen serving. The key is the
/// Node's name, with `false` for Ready and `true` for serving.
type Seen = HashMap<(String, bool), Timestamp>;

pub fn run(windlass: &Path, runs: u32) -> Result<()> {
    let rig = Rig::new(windlass, "bench");
    rig.windlass("up --control-plane-count 3 --node-count 2 --isolated --yes")
        .ok();
    rig.load_busybox();
    rig.deploy("web", 2, json!({}));
    let rows = (0..runs)
        .map(|_| measure(&rig))
        .collect::<Result<Vec<_>>>()?;
    println!("3 + 2 nodes, seconds a node, median of {runs} rolls (range)");
    let names = [
        "all",
        "drain",
        "leaving the balancer",
        "boot, until Ready",
        "boot, until it serves",
        "idle",
    ];
    for (column, name) in names.iter().enumerate() {
        let values: Vec<f64> = rows.iter().map(|row| row[column]).collect();
        let [least, most] = [f64::min, f64::max]
            .map(|pick| values.iter().copied().reduce(pick).unwrap_or_default());
        println!("{name:24}{:.2} ({least:.2} to {most:.2})", median(values));
    }
    println!(
        "ratio to kOps' fixed waits: {:.1}",
        KOPS_WAITS / median(rows.iter().map(|row| row[5]).collect())
    );
    Ok(())
}

/// Runs one rolling update, and returns the seconds for each node in the order of `names` in
/// [`run`].
fn measure(rig: &Rig) -> Result<[f64; 6]> {
    let (output, whole, seen) = std::thread::scope(|scope| {
        let roll = scope.spawn(|| {
            let start = Instant::now();
            (
                rig.windlass("rolling-update cluster --force --yes -o json")
                    .ok(),
                start.elapsed().as_secs_f64(),
            )
        });
        let seen = watch(rig, &|| roll.is_finished());
        let (output, whole) = roll.join().ok().context("the roll failed")?;
        anyhow::Ok((output, whole, seen?))
    })?;
    let events = output
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<Value>, _>>()?;
    let of = |kind: &'static str, step: &'static str| {
        events
            .iter()
            .filter(move |event| event["type"] == kind && event["step"] == step)
    };
    let [drain, leaving] = ["drain", "withdraw"].map(|step| {
        of("finished", step)
            .filter_map(|event| event["seconds"].as_f64())
            .sum::<f64>()
    });
    let boot = |serves| {
        let one = |launch: &Value| {
            let end = seen.get(&(launch["node"].as_str()?.to_owned(), serves))?;
            Some(
                end.duration_since(launch["time"].as_str()?.parse().ok()?)
                    .as_secs_f64(),
            )
        };
        of("started", "launch")
            .map(one)
            .sum::<Option<f64>>()
            .context("a new node was never seen")
    };
    Ok([
        whole,
        drain,
        leaving,
        boot(false)?,
        boot(true)?,
        whole - drain - leaving - boot(true)?,
    ]
    .map(|seconds| seconds / NODES))
}

/// Notes when each new Node turns Ready and when it serves, until `is_over`. A node serves once its
/// services and DNS answer on it, and the system's pods on it are ready.
fn watch(rig: &Rig, is_over: &dyn Fn() -> bool) -> Result<Seen> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            let client = probe::client(rig, &rig.path(".kube/config"))?;
            let nodes = Api::<Node>::all(client.clone());
            let pods = Api::<Pod>::namespaced(client, "kube-system");
            let all = Default::default();
            let old: Vec<_> = call(nodes.list(&all))
                .await?
                .iter()
                .map(Node::uid)
                .collect();
            let mut seen = Seen::new();
            let id = rig.id();
            let mut is_last = false;
            while !std::mem::replace(&mut is_last, is_over()) {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let Ok((nodes, pods)) =
                    tokio::try_join!(call(nodes.list(&all)), call(pods.list(&all)))
                else {
                    continue;
                };
                for name in nodes
                    .iter()
                    .filter(|node| !old.contains(&node.uid()) && is_node_ready(node))
                    .map(Node::name_any)
                {
                    let report = std::fs::read(format!(
                        "/run/windlass/{id}/containers/node-{name}/report/report.json"
                    ))
                    .unwrap_or_default();
                    let report =
                        &serde_json::from_slice::<Value>(&report).unwrap_or_default()["data"];
                    let mut node_pods = pods
                        .iter()
                        .filter(|pod| json!(pod.spec)["nodeName"] == name);
                    let serves = report["wasHealthy"] == true
                        && report["dnsProblem"].is_null()
                        && node_pods.all(is_pod_ready);
                    [false, serves].into_iter().for_each(|serves| {
                        _ = seen
                            .entry((name.clone(), serves))
                            .or_insert(Timestamp::now())
                    });
                }
            }
            Ok(seen)
        })
}
