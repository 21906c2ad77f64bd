//! Hosts that fail their preflight checks, become unreachable, or break during an update.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use windlass_testkit::metal::Metal;
use windlass_testkit::run;

use crate::{assert_serves, finished, metal, of_nodes, serve, up};

const CUT_SSH: &str = "systemctl stop ssh; pkill sshd || true";

#[track_caller]
fn assert_in_service(metal: &Metal) {
    assert_eq!(of_nodes(metal, "spec.unschedulable"), "");
    assert_serves(metal);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_problems_of_all_hosts_are_reported_together_and_nothing_is_changed() {
    let metal = metal("unfit", &["a", "b", "c", "d"]);
    metal.on("a", "mkdir /etc/kubernetes; touch /etc/kubernetes/admin.conf; systemd-run busybox httpd -f -p 2379").ok();
    metal
        .on(
            "b",
            "hostname a; sed -i 's/^ID=.*/ID=gentoo/' /etc/os-release",
        )
        .ok();
    metal.on("b", "nft 'table ip own { chain in { type filter hook input priority 0; tcp dport 10250 drop; }; }'").ok();
    metal.on("c", "rm /etc/sudoers.d/*").ok();
    metal.on("d", CUT_SSH).ok();
    let before = metal.host_snapshot("a");
    metal.write_manifest(json!({}), &["a"], &["b", "c", "d"]);
    let blocked = format!("can't reach {}:10250", metal.address("b"));
    let causes = [
        "Kubernetes is already installed",
        "port 2379",
        "the same hostname, \"a\"",
        "use Debian",
        &blocked,
        "sudo:",
        "Connection refused",
    ];
    up(&metal)
        .fails_with(&["4 of 4 hosts failed the preflight checks"])
        .fails_with(&causes);
    metal.assert_as_before("a", &before);
    assert!(!metal.rig.state().join("manifest.json").exists());
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn each_failure_ends_with_its_cause_named_and_the_cluster_serving() {
    let metal = metal("mishaps", &["a", "v", "w"]);
    let rig = &metal.rig;
    let before = metal.host_snapshot("v");
    let write = |version: &str, kubelet: Value, workers: &[&str]| {
        metal.write_manifest(json!({ "kubernetesVersion": version }), &["a"], workers);
        let text = fs::read_to_string(rig.path("cluster.yaml")).unwrap();
        fs::write(
            rig.path("cluster.yaml"),
            format!("{text}  kubelet: {kubelet}\n"),
        )
        .unwrap();
    };
    write("1.33.4", json!({}), &["w"]);
    up(&metal).ok();
    serve(&metal);

    // A failed preflight check, a rejected SSH key and a changed host key each stop `up`.
    metal
        .on("v", "systemd-run --unit=squatter busybox httpd -f -p 10250")
        .ok();
    write("1.33.4", json!({}), &["v", "w"]);
    up(&metal).fails_with(&["v:", "port 10250", "nothing was changed"]);
    metal
        .on("v", "systemctl stop squatter; systemctl reset-failed")
        .ok();
    metal.on("w", "mv /etc/ssh/authorized_keys /tmp").ok();
    up(&metal).fails_with(&["operator1@w over SSH", "Permission denied"]);
    metal.on("w", "mv /tmp/authorized_keys /etc/ssh").ok();
    let known = fs::read_to_string(rig.path("known_hosts")).unwrap();
    let other = format!(
        "{} {}",
        metal.address("w"),
        fs::read_to_string(rig.path("key.pub")).unwrap()
    );
    run(
        Command::new("ssh-keygen")
            .args(["-R", &metal.address("w").to_string(), "-f"])
            .arg(rig.path("known_hosts")),
        "",
    )
    .ok();
    fs::write(
        rig.path("known_hosts"),
        fs::read_to_string(rig.path("known_hosts")).unwrap() + &other,
    )
    .unwrap();
    up(&metal).fails_with(&["operator1@w over SSH", "its host key has changed"]);
    fs::write(rig.path("known_hosts"), known).unwrap();
    assert_in_service(&metal);

    // A host that changes in place keeps its volumes, so only its removal is refused.
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "data" },
        "spec": {
            "capacity": { "storage": "1Gi" }, "accessModes": ["ReadWriteOnce"], "hostPath": { "path": "/srv" },
            "claimRef": { "namespace": "default", "name": "data" },
        },
    });
    run(&mut rig.kubectl_command("create -f -"), &volume.to_string()).ok();
    write("1.33.4", json!({}), &[]);
    up(&metal).fails_with(&[
        "claim default/data may have data on w",
        "--delete-node-volumes",
    ]);

    // Only what has changed restarts, and a config that breaks kubelet is rolled back.
    let processes = || {
        metal
            .on(
                "w",
                "pidof kubelet; pidof containerd kube-proxy httpd || true",
            )
            .ok()
    };
    let earlier = processes();
    write("1.33.4", json!({ "logLevel": 3 }), &["w"]);
    let change = rig.windlass("up -f cluster.yaml --yes -o json");
    change.clone().ok();
    assert_eq!(
        (finished(&change, "swap"), finished(&change, "drain")),
        (vec!["w".into()], vec![])
    );
    assert!(
        earlier
            .lines()
            .zip(processes().lines())
            .map(|(before, now)| before == now)
            .eq([false, true])
    );
    write(
        "1.33.4",
        json!({ "extraArgs": { "no-such-flag": "1" } }),
        &["w"],
    );
    up(&metal).fails_with(&[
        "w failed",
        "unknown flag: --no-such-flag",
        "rolled back to its previous config",
    ]);
    assert!(
        rig.windlass("status")
            .ok()
            .contains("w rolled back its last in-place update")
    );
    assert_in_service(&metal);

    // The connection drops once the worker is drained, and stays down.
    write("1.34.3", json!({}), &["w"]);
    let mut command = rig.bare("up -f cluster.yaml --yes -o json");
    let mut upgrade = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut events = BufReader::new(upgrade.stdout.take().unwrap())
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert!(events.any(|event| event["node"] == "w" && event["step"] == "swap"));
    metal.on("w", CUT_SSH).ok();
    events.for_each(drop);
    let outcome = upgrade.wait_with_output().unwrap();
    let output = String::from_utf8_lossy(&outcome.stderr);
    assert!(
        !outcome.status.success() && output.contains("can't reach operator1@w over SSH"),
        "{output}"
    );
    assert_in_service(&metal);
    metal.on("w", "systemctl start ssh").ok();
    write("1.34.3", json!({}), &["v", "w"]);
    up(&metal).ok();
    assert_eq!(
        of_nodes(&metal, "status.nodeInfo.kubeletVersion"),
        ["v1.34.3"; 3].join(" ")
    );

    rig.kubectl("delete pv data").ok();

    // A host that is unreachable leaves only when it is given up, and can be cleaned later.
    rig.windlass("metal give-up v --yes")
        .fails_with(&["answers over SSH"]);
    rig.windlass("metal discard root@v --yes")
        .fails_with(&["is host v of cluster mishaps"]);
    metal.cut_power("v");
    write("1.34.3", json!({}), &["w"]);
    up(&metal).fails_with(&["must be cleaned are unreachable", "metal give-up"]);
    rig.windlass("metal give-up v --yes").ok();
    up(&metal).ok();
    assert_eq!(of_nodes(&metal, "metadata.name"), "a w");
    metal.power_on("v");
    rig.windlass("metal discard root@v --yes").ok();
    metal.assert_as_before("v", &before);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_worker_is_cleaned_without_the_api_only_with_cloudonly() {
    let metal = metal("undrained", &["a", "w"]);
    let before = metal.host_snapshot("w");
    metal.write_manifest(json!({}), &["a"], &["w"]);
    up(&metal).ok();

    metal.cut_power("a");
    metal.write_manifest(json!({}), &["a"], &[]);
    let advice = "update cluster --name undrained --cloudonly --yes";
    up(&metal).fails_with(&["w was not removed", advice]);
    metal.on("w", "pidof kubelet").ok();
    let output = run(&mut metal.rig.bare(advice), "");
    assert!(
        output.stderr.contains("w is terminated without a drain"),
        "{output:?}"
    );
    output.ok();
    metal.assert_as_before("w", &before);

    // The worker's Node is deleted once the control plane is back.
    metal.power_on("a");
    up(&metal).ok();
    assert_eq!(of_nodes(&metal, "metadata.name"), "a");
}
