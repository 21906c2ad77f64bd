use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use windlass_testkit::{Rig, host};

use crate::{Baseline, rig};

/// Kills a command some time after it says `line`: with the `group`, its privileged steps too, else they run on.
pub fn kill_at(rig: &Rig, words: &str, (line, delay): (&str, u64), group: bool) {
    let mut command = rig.bare(&format!("{words} --name {}", rig.name));
    let mut child = command
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let before: Vec<String> = said
        .by_ref()
        .take_while(|said| !said.contains(line))
        .collect();
    assert!(
        !before
            .iter()
            .any(|said| said.starts_with("error") || said.contains("is ready")),
        "never said {line:?}: {before:?}"
    );
    std::thread::sleep(Duration::from_millis(delay));
    host::kill(&mut child, group);
}

const UP: &str = "up --isolated --node-count 1 --yes";
/// What `up` has just said, and the milliseconds since.
const POINTS: [(&str, u64); 7] = [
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
    for (index, point) in POINTS.into_iter().enumerate() {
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
fn a_half_made_cluster_is_deleted_without_a_trace() {
    for (point, group) in POINTS
        .into_iter()
        .flat_map(|point| [(point, true), (point, false)])
    {
        let rig = rig("half");
        let baseline = Baseline::take();
        kill_at(&rig, UP, point, group);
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
