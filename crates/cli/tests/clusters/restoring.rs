//! Taking etcd backups, and restoring clusters from them.

use std::fs;

use serde_json::Value;
use windlass_testkit::{Rig, TestStore, eventually, host};

use crate::interruptions::kill_at;
use crate::security::etcd;
use crate::{Baseline, on_node, reaches, rig};

const CONTROL_PLANES: [&str; 3] = ["control-plane-1", "control-plane-2", "control-plane-3"];

pub fn back_up(rig: &Rig) -> String {
    rig.windlass("backup create").ok().trim().to_owned()
}

pub fn backups(rig: &Rig) -> Vec<Value> {
    rig.windlass("backup list -o json")
        .json()
        .as_array()
        .unwrap()
        .clone()
}

pub fn assert_secret_is_back(rig: &Rig) {
    assert_eq!(
        rig.kubectl("get secret kept -o jsonpath={.data.a}").ok(),
        "YmVmb3Jl"
    );
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn one_command_restores_a_cluster_that_lost_every_control_plane_and_disk_even_if_it_is_killed() {
    let rig = rig("restore");
    rig.windlass("create cluster --cloud local --etcd-clusters main,events")
        .ok();
    rig.windlass("up --control-plane-count 3 --node-count 1 --isolated --yes")
        .ok();
    rig.load_busybox();
    rig.deploy("web", 1, on_node("nodes-1"));
    rig.kubectl("create secret generic kept --from-literal=a=before")
        .ok();
    let id = back_up(&rig);
    assert!(
        rig.windlass(&format!("backup verify {id} -o json")).json()["secrets"]
            .as_u64()
            .unwrap()
            >= 1
    );

    // The backup knows nothing of this worker.
    rig.windlass("up --node-count 2 --yes").ok();
    rig.deploy("later", 1, on_node("nodes-2"));
    let revision = || {
        rig.kubectl("get --raw /api/v1/namespaces").json()["metadata"]["resourceVersion"]
            .as_str()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    let seen = revision();
    let before = rig.instances("address");

    let corrupt = back_up(&rig);
    let file = backups(&rig).pop().unwrap()["place"]
        .as_str()
        .unwrap()
        .to_owned();
    let mut bytes = fs::read(&file).unwrap();
    bytes[9000] ^= 1;
    fs::write(&file, bytes).unwrap();
    rig.windlass(&format!("backup restore {corrupt} --yes"))
        .fails_with(&["is corrupt", "nothing was stopped"]);
    assert!(
        rig.windlass(&format!("backup restore {id}"))
            .ok()
            .contains("DESTRUCTIVE")
    );
    assert_eq!(rig.instances("address"), before);

    for name in CONTROL_PLANES {
        rig.kill_machine(name);
        ["machines", "disks"]
            .iter()
            .for_each(|kind| fs::remove_dir_all(rig.folder().join(kind).join(name)).unwrap());
    }
    let restore = format!("backup restore {id} --yes");
    kill_at(&rig, &restore, ("verifying", 300), true);
    kill_at(&rig, &restore, ("created instance", 1500), true);
    assert!(
        rig.windlass("status")
            .stdout
            .contains(&format!("the restore of backup {id} is unfinished"))
    );
    assert!(rig.windlass(&restore).ok().contains("Resume restoring"));

    assert_secret_is_back(&rig);
    rig.kubectl("get deployment later")
        .fails_with(&["NotFound"]);
    assert!(revision() > seen);
    assert_eq!(
        rig.kubectl("get nodes --no-headers")
            .ok()
            .matches(" Ready ")
            .count(),
        5
    );
    let after = rig.instances("address");
    assert_eq!(after[3..], before[3..]);
    let mut served: Vec<String> = rig
        .kubectl("get endpointslice kubernetes -o jsonpath={.endpoints[*].addresses[0]}")
        .ok()
        .split(' ')
        .map(String::from)
        .collect();
    served.retain(|address| !after.contains(address));
    assert_eq!(served, [""; 0]);
    assert_eq!(
        rig.on(CONTROL_PLANES[2], &etcd("member list"))
            .ok()
            .matches(", false")
            .count(),
        3
    );
    rig.deploy("client", 1, on_node("nodes-2"));
    reaches(&rig, "client", "web");
    assert_eq!(rig.windlass("up").ok(), "No changes.\n");

    // When quorum is lost, the restore first saves the last member's data.
    rig.kubectl("delete secret kept").ok();
    CONTROL_PLANES[1..]
        .iter()
        .for_each(|name| rig.kill_machine(name));
    assert!(
        rig.windlass("status")
            .fails_with(&["[lost-quorum]", "DOES NOT ANSWER"])
            .code
            == Some(2)
    );
    rig.windlass(&restore).ok();
    assert_secret_is_back(&rig);
    assert_eq!(backups(&rig).pop().unwrap()["reason"], "before-restore");
    rig.windlass(&format!(
        "backup verify {}",
        backups(&rig).pop().unwrap()["id"].as_str().unwrap()
    ))
    .ok();
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn scheduled_backups_outlive_their_cluster_and_its_state_and_recreate_it() {
    let bucket = TestStore::minio();
    let baseline = Baseline::take();
    let location = bucket.location.clone();
    let rig = rig("reborn")
        .with_store(bucket)
        .with("WINDLASS_PASSPHRASE", "right");
    let main = "--set spec.etcdClusters[0]";
    let settings = format!(
        "{main}.backups.backupStore={location} {main}.manager.backupInterval=5s --set spec.keyEncryption.passphrase="
    );
    rig.windlass(&format!(
        "create cluster --cloud local --etcd-clusters main --node-count 1 --isolated {settings}"
    ))
    .ok();
    rig.windlass("up --yes").ok();
    rig.kubectl("create secret generic kept --from-literal=a=before")
        .ok();
    let count = backups(&rig).len();
    eventually(|| {
        Some(())
            .filter(|()| backups(&rig).len() > count + 1)
            .ok_or("no scheduled backups")
    });
    assert!(
        backups(&rig)
            .iter()
            .all(|backup| backup["reason"] == "scheduled")
    );

    rig.on("control-plane-1", "systemctl stop windlass-agent")
        .ok();
    eventually(|| {
        Some(rig.windlass("validate cluster"))
            .filter(|output| output.stderr.contains("the cluster has no recent backup"))
            .ok_or("no warning")
    });
    baseline.delete_and_compare(&rig);
    fs::remove_dir_all(rig.path(".local/share/windlass/state")).unwrap();

    let restore = format!("backup restore latest --backup-store {location} --yes");
    let mut wrong = rig.bare(&format!("{restore} --name reborn"));
    windlass_testkit::run(wrong.env("WINDLASS_PASSPHRASE", "wrong"), "")
        .fails_with(&["passphrase"]);
    assert!(!rig.state().join("lock.json").exists());
    assert!(rig.windlass(&restore).ok().contains("recreate the cluster"));
    assert_secret_is_back(&rig);
    assert_eq!(
        rig.kubectl("get nodes --no-headers")
            .ok()
            .matches(" Ready ")
            .count(),
        2
    );

    // A practice cluster of the same name, in another state store, must leave this cluster's
    // backups and keys alone.
    let id = rig.id();
    let backup = back_up(&rig);
    let drill = |words: &str| {
        windlass_testkit::run(
            rig.bare(&format!("{words} --name reborn --state drill"))
                .env("KUBECONFIG", rig.path("drill.conf")),
            "",
        )
    };
    rig.kill_machine("control-plane-1");
    drill(&format!(
        "create cluster --cloud local --etcd-clusters main --node-count 0 --isolated {settings}"
    ))
    .ok();
    drill("up --yes").ok();
    assert!(
        drill("delete cluster --delete-backups --yes")
            .stderr
            .contains("may still exist")
    );
    rig.windlass(&format!("backup verify {backup}")).ok();

    rig.windlass("delete cluster --delete-backups --yes").ok();
    rig.windlass(&format!("backup list --backup-store {location}"))
        .fails_with(&["there is no cluster"]);
    assert_eq!(host::traces(&id), [""; 0]);
}
