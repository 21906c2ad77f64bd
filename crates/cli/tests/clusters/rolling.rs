//! Rolling updates that are killed or blocked, and changes of the number of control planes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use serde_json::{Value, json};
use windlass_testkit::{Load, Rig, eventually, host};

use crate::interruptions::kill_at;
use crate::security::etcd;
use crate::upgrading::{assert_unharmed, serve};
use crate::{on_node, reaches, rig};

/// Returns the Nodes that are cordoned, or that have a taint which a rolling update could have set.
fn marked_nodes(rig: &Rig) -> Vec<String> {
    let nodes = rig.kubectl("get nodes -o json").json();
    let is_marked = |node: &&Value| {
        node["spec"]["unschedulable"] == true
            || node["spec"]["taints"]
                .to_string()
                .contains("PreferNoSchedule")
    };
    nodes["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter(is_marked)
        .map(|node| node["metadata"]["name"].as_str().unwrap().into())
        .collect()
}

fn outdated_nodes(rig: &Rig) -> Vec<String> {
    let listed = rig.windlass("get instances -o json").json();
    listed
        .as_array()
        .unwrap()
        .iter()
        .filter(|instance| instance["needsUpdate"] == true)
        .map(|instance| instance["name"].as_str().unwrap().into())
        .collect()
}

/// Presses Ctrl-C when a command prints `line`, and returns what it prints afterwards.
fn interrupt_at(rig: &Rig, words: &str, line: &str) -> String {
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
    assert!(
        output.any(|text| text.contains(line)),
        "never printed {line:?}"
    );
    host::interrupt(&child);
    let rest = output.collect::<Vec<_>>().join("\n");
    assert_eq!(child.wait().unwrap().code(), Some(1), "{rest}");
    rest
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_roll_that_is_killed_again_and_again_finishes_when_run_again() {
    let rig = rig("killed-roll");
    rig.windlass("up --control-plane-count 3 --node-count 2 --isolated --yes")
        .ok();
    serve(&rig);
    let load = Load::start(&rig, "web");
    rig.windlass("edit cluster --set spec.kubelet.maxPods=42")
        .ok();
    kill_at(
        &rig,
        "up --yes",
        ("control-plane-1: giving up leadership", 1500),
        true,
    );
    kill_at(
        &rig,
        "rolling-update cluster --yes",
        ("control-plane-2: terminated its machine", 0),
        true,
    );
    kill_at(
        &rig,
        "reconcile cluster --yes",
        ("nodes-1: draining", 1000),
        false,
    );
    assert_eq!(outdated_nodes(&rig), ["nodes-1", "nodes-2"]);

    let output = interrupt_at(&rig, "up --yes", "nodes-1: terminating its machine");
    assert!(
        output.contains("interrupted") && !rig.instances("address").contains(&"-".into()),
        "{output}"
    );
    assert_eq!(rig.instances("name").len(), 5);
    assert_eq!(marked_nodes(&rig), [""; 0]);

    rig.windlass("up --yes").ok();
    assert_unharmed(&rig, &load.stop(), true);
    assert_eq!(
        rig.kubectl("get nodes -o jsonpath={.items[*].status.capacity.pods}")
            .ok(),
        ["42"; 5].join(" ")
    );
    assert!(marked_nodes(&rig).is_empty() && outdated_nodes(&rig).is_empty());
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_pod_disruption_budget_and_a_broken_replacement_each_stop_a_roll_and_nothing_is_lost() {
    let rig = rig("stopped-roll");
    rig.windlass("up --node-count 3 --isolated --yes").ok();
    rig.load_busybox();
    rig.deploy("web", 1, on_node("nodes-1"));
    rig.kubectl("create pdb keep-web --selector app=web --min-available 1")
        .ok();
    rig.kubectl("cordon nodes-3").ok();
    // The cordoned node counts as unavailable, so it would go first if only one node could be.
    rig.windlass("edit ig nodes --set spec.rollingUpdate.maxUnavailable=2")
        .ok();
    let before = rig.instances("address");

    rig.windlass("edit ig nodes --set spec.kubelet.maxPods=42")
        .ok();
    let preview = eventually(|| {
        Some(rig.windlass("up").ok())
            .filter(|text| text.contains("would block"))
            .ok_or("the PodDisruptionBudget has no status yet")
    });
    assert!(
        preview.contains("PodDisruptionBudget default/keep-web needs 1 of 1")
            && preview.contains("node affinity selects no other node"),
        "{preview}"
    );
    rig.windlass("up --yes --drain-timeout 3s").fails_with(&[
        "nodes-1 failed while draining",
        "pod default/web-",
        "keep-web",
        "nodes-1 was not terminated",
    ]);
    assert_eq!(
        (rig.instances("address"), marked_nodes(&rig)),
        (before.clone(), vec!["nodes-3".into()])
    );
    reaches(&rig, "web", "web");
    rig.kubectl("delete pdb keep-web").ok();
    rig.kubectl("uncordon nodes-3").ok();
    rig.windlass("edit ig nodes --unset spec.rollingUpdate")
        .ok();

    rig.windlass("edit ig nodes --set spec.kubelet.featureGates=NoSuchGate=true")
        .ok();
    for _ in 0..2 {
        rig.windlass("up --yes --validation-timeout 24h")
            .fails_with(&[
                "nodes-1 has failed",
                "unrecognized feature gate: NoSuchGate",
            ]);
        assert!(rig.instances("address")[2..] == before[2..] && marked_nodes(&rig).is_empty());
    }

    // With a surge node, the group never has fewer nodes than it should.
    rig.windlass(
        "edit ig nodes --unset spec.kubelet.featureGates --set spec.rollingUpdate.maxSurge=1",
    )
    .ok();
    let output = rig.windlass("up --yes");
    let at = |line: &str| {
        output
            .stderr
            .find(line)
            .unwrap_or_else(|| panic!("never printed {line:?}: {output:?}"))
    };
    assert!(
        at("nodes-4: Ready") < at("nodes-2: draining")
            && at("nodes-3: Ready") < at("nodes-4: draining")
    );
    output.ok();
    assert_eq!(
        rig.kubectl("get nodes -o jsonpath={.items[*].status.capacity.pods}")
            .ok(),
        "110 42 42 42"
    );
    reaches(&rig, "web", "web");

    rig.kubectl("annotate node nodes-2 kops.k8s.io/needs-update=")
        .ok();
    assert_eq!(outdated_nodes(&rig), ["nodes-2"]);
    let order = |flags: &str| {
        rig.windlass(&format!("rolling-update cluster -o json {flags}"))
            .json()["order"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(
        [
            "",
            "--force",
            "--force --instance-group-roles control-plane"
        ]
        .map(order),
        [1, 4, 1]
    );

    // Reverting the manifest repairs the only control plane, although the API is down and its Node
    // is still cordoned.
    rig.windlass("edit cluster --set spec.kubeAPIServer.extraArgs.no-such-flag=1")
        .ok();
    rig.windlass("up --yes")
        .fails_with(&["control-plane-1 has failed", "unknown flag: --no-such-flag"]);
    rig.windlass("edit cluster --unset spec.kubeAPIServer").ok();
    rig.windlass("up --yes").ok();
    assert_eq!(marked_nodes(&rig), [""; 0]);

    rig.on("control-plane-1", "systemctl stop kube-apiserver")
        .ok();
    let before = rig.instances("address");
    rig.windlass("delete instance nodes-2 --cloudonly --yes")
        .ok();
    rig.windlass("delete instance control-plane-1 --cloudonly --yes")
        .ok();
    rig.windlass("validate cluster --wait 3m").ok();
    let is_kept: Vec<bool> = rig
        .instances("address")
        .iter()
        .map(|address| before.contains(address))
        .collect();
    assert_eq!(
        (is_kept, outdated_nodes(&rig)),
        (vec![false, true, false, true], vec![])
    );
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_control_plane_grows_shrinks_and_replaces_a_lost_disk() {
    let rig = rig("members");
    rig.windlass(
        "create cluster --cloud local --etcd-clusters main,events --node-count 0 --isolated",
    )
    .ok();
    rig.windlass("up --yes").ok();
    rig.kubectl("create secret generic kept --from-literal=a=b")
        .ok();
    let resize = |count: usize| {
        rig.windlass(&format!("up --control-plane-count {count} --yes"))
            .ok();
        let members = rig.on("control-plane-1", &etcd("member list")).ok();
        assert!(
            members.lines().count() == count
                && members.lines().all(|line| line.ends_with(", false")),
            "{members}"
        );
        assert_eq!(rig.kubectl("get nodes -o name").ok().lines().count(), count);
        assert_eq!(
            fs::read_dir(rig.folder().join("disks")).unwrap().count(),
            count
        );
        rig.kubectl("get secret kept").ok();
    };
    resize(3);

    // The disk is lost while its machine keeps running. With another member down, replacing it
    // would cost etcd its quorum. The directories stay for now: etcd lists them every 30 seconds,
    // and would exit without them, so that the quorum would be lost already.
    let disk = rig.folder().join("disks/control-plane-2");
    let mut delete_files = rig.command("find");
    delete_files.arg(&disk).args(["-type", "f", "-delete"]);
    windlass_testkit::run(&mut delete_files, "").ok();
    eventually(|| {
        Some(outdated_nodes(&rig))
            .filter(|names| *names == ["control-plane-2"])
            .ok_or("not noticed")
    });
    rig.on("control-plane-3", "systemctl stop etcd").ok();
    rig.windlass("up --yes --validation-timeout 2s")
        .fails_with(&["would have 1 healthy member, and needs 2 for quorum"]);
    rig.on("control-plane-3", "systemctl start etcd").ok();
    fs::remove_dir_all(disk).unwrap();
    resize(3);
    assert!(
        rig.on(
            "control-plane-2",
            &etcd("get --consistency=s --keys-only /registry/secrets/default/kept")
        )
        .ok()
        .contains("kept")
    );

    resize(5);
    // A removal that has taken the member out of etcd is finished first, even if the change is
    // reverted.
    kill_at(
        &rig,
        "up --control-plane-count 3 --yes",
        ("removed its etcd member", 0),
        true,
    );
    assert!(
        rig.windlass("up --control-plane-count 5")
            .ok()
            .contains("an earlier command began to remove it")
    );
    resize(5);
    rig.kill_machine("control-plane-5");
    resize(1);
    assert_eq!(json!(rig.instances("name")), json!(["control-plane-1"]));
}
