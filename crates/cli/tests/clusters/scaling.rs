//! Growing, shrinking and deleting instance groups.

use serde_json::{Value, json};
use windlass_testkit::{Rig, eventually};

use crate::interruptions::kill_at;
use crate::{reaches, rig};

fn declare(rig: &Rig, workers: u32, special: u32) {
    let labels = json!({ "team": "data", "node-role.kubernetes.io/special": "" });
    let groups = [
        ("master-a", json!({ "role": "Master" })),
        (
            "nodes",
            json!({ "role": "Node", "minSize": workers, "maxSize": workers }),
        ),
        (
            "special",
            json!({ "role": "Node", "minSize": special, "nodeLabels": labels, "taints": ["team=data:NoSchedule"], "kubelet": { "maxPods": 17 } }),
        ),
    ];
    rig.write_manifest(
        json!({ "etcdClusters": [{ "name": "main", "etcdMembers": [{ "name": "a", "instanceGroup": "master-a" }] }] }),
        &groups,
    );
}

fn node(rig: &Rig, name: &str) -> Value {
    rig.kubectl(&format!("get node {name} -o json")).json()
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn groups_grow_and_shrink_by_kops_verbs_beside_another_cluster() {
    let rig = rig("scaling");
    let other = crate::rig("neighbour");
    declare(&rig, 1, 0);
    rig.windlass("create -f cluster.yaml").ok();
    rig.windlass("update cluster --yes --admin").ok();
    other.windlass("up --isolated --node-count 0 --yes").ok();
    rig.windlass("validate cluster --wait 3m").ok();
    rig.load_busybox();

    declare(&rig, 2, 1);
    rig.windlass("replace -f cluster.yaml").ok();
    rig.windlass("validate cluster")
        .fails_with(&["nodes: instance nodes-2 does not exist"]);
    rig.windlass("up --yes").ok();
    let special = node(&rig, "special-1");
    let labels = &special["metadata"]["labels"];
    assert!(
        labels["team"] == "data"
            && labels["node-role.kubernetes.io/special"] == ""
            && labels["kops.k8s.io/instancegroup"] == "special"
    );
    assert_eq!(
        special["spec"]["taints"],
        json!([{ "key": "team", "value": "data", "effect": "NoSchedule" }])
    );
    assert_eq!(special["status"]["capacity"]["pods"], "17");

    // The pod must run on a node that was created after the image was loaded.
    rig.kubectl("cordon nodes-1").ok();
    rig.deploy("web", 1, Value::Null);
    rig.kubectl("uncordon nodes-1").ok();
    rig.kubectl("create pdb keep-web --selector app=web --min-available 1")
        .ok();
    declare(&rig, 1, 1);
    rig.windlass("up -f cluster.yaml --yes --drain-timeout 5s")
        .fails_with(&["pod default/web-", "keep-web", "nodes-2 was not terminated"]);
    assert_eq!(node(&rig, "nodes-2")["spec"]["unschedulable"], Value::Null);

    kill_at(&rig, "up --yes", ("nodes-2: waiting: pod", 0), true);
    assert_eq!(node(&rig, "nodes-2")["spec"]["unschedulable"], true);
    declare(&rig, 2, 1);
    assert!(
        rig.windlass("up -f cluster.yaml --yes")
            .ok()
            .contains("left it cordoned")
    );
    assert_eq!(node(&rig, "nodes-2")["spec"]["unschedulable"], Value::Null);

    rig.kubectl("delete pdb keep-web").ok();
    rig.kill_machine("special-1");
    declare(&rig, 1, 0);
    rig.windlass("up -f cluster.yaml --yes").ok();
    assert_eq!(
        rig.kubectl("get nodes -o name").ok(),
        "node/master-a-1\nnode/nodes-1\n"
    );
    assert_eq!(rig.instances("name"), ["master-a-1", "nodes-1"]);
    eventually(|| {
        rig.kubectl("rollout status deployment/web --timeout=15s")
            .result()
    });
    reaches(&rig, "web", "web");

    // CoreDNS must move to the control plane before the last worker can be removed.
    assert!(rig.windlass("delete ig nodes").ok().contains("DESTRUCTIVE"));
    rig.windlass("delete ig nodes --yes").ok();
    assert_eq!(rig.kubectl("get nodes -o name").ok(), "node/master-a-1\n");

    rig.windlass("delete cluster --yes").ok();
    other
        .windlass("validate cluster --count 2 --interval 1s")
        .ok();
    let id = other.id();
    other.windlass("delete cluster --unregister --yes").ok();
    other.kubectl("get nodes").ok();
    other.windlass(&format!("local discard {id} --yes")).ok();
}
