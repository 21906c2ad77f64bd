//! PersistentVolumes whose data is on a node's own disk, and so is lost with the node.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use windlass_testkit::{Rig, eventually, run};

use crate::rig;

const FLAG: &str = "--delete-node-volumes";

/// Binds the claim `name` to a volume of this type on a node.
fn bind(rig: &Rig, name: &str, kind: &str, node: &str) {
    let rule = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] });
    let size = json!({ "storage": "1Gi" });
    let volume = json!({
        "capacity": size, "accessModes": ["ReadWriteOnce"], kind: { "path": "/srv" },
        "claimRef": { "namespace": "default", "name": name },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [rule] }] } },
    });
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": size }, "volumeName": name });
    let object = |kind: &str, spec: Value| json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    let items = [
        object("PersistentVolume", volume),
        object("PersistentVolumeClaim", claim),
    ];
    run(
        &mut rig.kubectl_command("create -f -"),
        &json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string(),
    )
    .ok();
}

fn claims(volumes: &Value) -> Vec<&str> {
    volumes
        .as_array()
        .unwrap()
        .iter()
        .map(|volume| volume["claim"].as_str().unwrap())
        .collect()
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn no_command_destroys_a_volume_on_a_node_without_the_flag() {
    let rig = rig("node-volumes");
    rig.windlass("up --node-count 2 --isolated --yes").ok();
    rig.windlass("up --node-count 1 --save-plan before.json")
        .ok();
    bind(&rig, "data", "local", "nodes-2");
    bind(&rig, "logs", "local", "control-plane-1");
    bind(&rig, "tools", "hostPath", "control-plane-1");
    rig.on("nodes-2", "echo kept > /srv/file").ok();
    rig.windlass("backup create").ok();
    let addresses = rig.instances("address");
    let manifest = rig.windlass("get -o yaml").ok();

    assert_eq!(
        claims(&rig.windlass("up --node-count 1 -o json").json()["nodeVolumes"]),
        ["default/data"]
    );
    let preview = rig
        .windlass("rolling-update cluster --force -o json")
        .json();
    assert_eq!(
        claims(&preview["nodeVolumes"]),
        ["default/logs", "default/tools", "default/data"]
    );
    assert!(
        rig.windlass("delete instance nodes-2")
            .ok()
            .contains("claim default/data has data on nodes-2")
    );
    assert!(
        !rig.windlass("delete instance nodes-1")
            .ok()
            .contains("claim")
    );
    rig.windlass(&format!("up --plan before.json {FLAG} --yes"))
        .fails_with(&["saved plan is stale", "default/data"]);
    rig.windlass("backup restore latest --yes").fails_with(&[
        "nothing was changed",
        "default/tools",
        FLAG,
    ]);
    for command in [
        "up --node-count 1",
        "up --node-count 1 --cloudonly",
        "delete instancegroup nodes",
        "delete instance nodes-2",
        "delete instance nodes-2 --cloudonly",
        "rolling-update cluster --force",
    ] {
        let output = rig.windlass(&format!("{command} --yes")).fails_with(&[
            "nothing was changed",
            "default/data",
            FLAG,
        ]);
        assert!(!output.stderr.contains("draining"), "{output:?}");
    }
    assert_eq!(rig.windlass("get -o yaml").ok(), manifest);

    // An apply is refused if the rolling update after it would be. A retained volume still counts
    // after its claim is deleted.
    rig.kubectl("delete pvc data").ok();
    rig.kubectl("wait pv/data --for=jsonpath={.status.phase}=Released")
        .ok();
    rig.windlass("edit ig nodes --set spec.kubelet.maxPods=42")
        .ok();
    rig.windlass("up --yes")
        .fails_with(&["nothing was changed", "deleted claim default/data"]);
    assert!(
        !rig.windlass("rolling-update cluster")
            .ok()
            .contains("nodes-1")
    );
    assert_eq!(rig.instances("address"), addresses);
    assert_eq!(rig.on("nodes-2", "cat /srv/file").ok(), "kept\n");

    // A volume that is bound while its node drains stops the termination too.
    let mut command =
        rig.bare("delete instance nodes-1 --name node-volumes --post-drain-delay 5s --yes");
    let mut child = command
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let is_cordoned = || {
        rig.kubectl("get node nodes-1 -o jsonpath={.spec.unschedulable}")
            .ok()
            == "true"
    };
    assert!(lines.any(|line| line.contains("nodes-1: draining")));
    eventually(|| is_cordoned().then_some(()).ok_or("not cordoned yet"));
    bind(&rig, "late", "hostPath", "nodes-1");
    let output = lines.collect::<Vec<_>>().join("\n");
    assert!(
        child.wait().unwrap().code() == Some(1) && output.contains("default/late"),
        "{output}"
    );
    assert!(rig.instances("address") == addresses && !is_cordoned());

    rig.windlass(&format!("up --node-count 1 {FLAG} --yes"))
        .ok();
    assert_eq!(rig.instances("name"), ["control-plane-1", "nodes-1"]);
    assert_ne!(rig.instances("address")[1], addresses[1]);

    // Without the API, a restore checks the backup's volumes, and no worker can be drained.
    rig.on("control-plane-1", "systemctl stop kube-apiserver")
        .ok();
    rig.windlass("backup restore latest --yes").fails_with(&[
        "nothing was stopped",
        "default/logs has data",
        "default/tools has data",
    ]);
    let finish = "update cluster --name node-volumes --cloudonly --yes";
    rig.windlass("delete instancegroup nodes --yes")
        .fails_with(&["nodes-1 was not removed", finish]);
    assert_eq!(rig.instances("name"), ["control-plane-1", "nodes-1"]);
    run(&mut rig.bare(finish), "").ok();
    assert_eq!(rig.instances("name"), ["control-plane-1"]);
    rig.on("control-plane-1", "systemctl start kube-apiserver")
        .ok();
    eventually(|| rig.kubectl("get nodes").result());
    rig.windlass("update cluster --yes").ok();
    assert_eq!(
        rig.kubectl("get nodes -o name").ok(),
        "node/control-plane-1\n"
    );
}
