//! Commands that are killed halfway, and machines whose state is lost.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use windlass_testkit::{Rig, host};

use crate::{Baseline, rig};

/// Kills a command `delay` milliseconds after it prints `line`. With `kills_group`, its privileged
/// child processes are killed too; otherwise they keep running.
pub fn kill_at(rig: &Rig, words: &str, (line, delay): (&str, u64), kills_group: bool) {
    let mut command = rig.bare(&format!("{words} --name {}", rig.name));
    let mut child = command
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut output = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let before: Vec<String> = output
        .by_ref()
        .take_while(|text| !text.contains(line))
        .collect();
    assert!(
        !before
            .iter()
            .any(|text| text.starts_with("error") || text.contains("is ready")),
        "never printed {line:?}: {before:?}"
    );
    std::thread::sleep(Duration::from_millis(delay));
    host::kill(&mut child, kills_group);
}

const UP: &str = "up --isolated --node-count 1 --yes";
/// When to kill `up`: the line that it has just printed, and the milliseconds since then.
const KILL_POINTS: [(&str, u64); 7] = [
    ("created keys", 0),
    ("created config", 10),
    ("created folder", 60),
    ("created network", 80),
    ("created network", 450),
    ("created instance", 0),
    ("Context", 1500),
];

#[test]
#[ignore = "needs root: see scripts/test"]
fn up_finishes_when_it_is_run_again() {
    for (index, point) in KILL_POINTS.into_iter().enumerate() {
        let rig = rig("killed");
        let baseline = Baseline::take();
        kill_at(&rig, UP, point, index % 2 == 0);
        rig.windlass(UP).ok();
        assert_eq!(
            rig.kubectl("get nodes --no-headers")
                .ok()
                .matches(" Ready ")
                .count(),
            2,
            "{point:?}"
        );
        assert_eq!(rig.windlass("up").ok(), "No changes.\n");
        if index % 2 == 1 {
            kill_at(&rig, "delete cluster --yes", ("deleted", 0), index == 3);
        }
        baseline.delete_and_compare(&rig);
    }
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_half_created_cluster_is_deleted_without_a_trace() {
    for (point, kills_group) in KILL_POINTS
        .into_iter()
        .flat_map(|point| [(point, true), (point, false)])
    {
        let rig = rig("half");
        let baseline = Baseline::take();
        kill_at(&rig, UP, point, kills_group);
        baseline.delete_and_compare(&rig);
    }
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn machines_whose_state_is_lost_are_a_conflict_until_they_are_discarded() {
    let rig = rig("orphan");
    rig.windlass("create cluster --cloud local --isolated --node-count 0 --yes")
        .ok();
    let id = rig.id();
    rig.windlass(&format!("local discard {id} --yes"))
        .fails_with(&["still has its state"]);
    std::fs::remove_dir_all(rig.state()).unwrap();
    rig.windlass("up --isolated --yes").fails_with(&[
        "does not belong to this cluster",
        &format!("local discard {id}"),
    ]);
    rig.windlass(&format!("local discard {id}")).ok();
    assert!(!host::traces(&id).is_empty());
    rig.windlass(&format!("local discard {id} --yes")).ok();
    assert_eq!(host::traces(&id), [""; 0]);
}
