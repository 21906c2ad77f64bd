//! What `status` and `toolbox dump` show of a broken cluster.

use std::fs;
use std::process::Command;

use serde_json::Value;
use windlass_testkit::{Rig, eventually, run};

use crate::security::etcd;
use crate::{reaches, rig};

/// Waits until the first problem has this cause, and returns the whole status.
#[track_caller]
pub fn await_problem(rig: &Rig, cause: &str, parts: &[&str]) -> Value {
    eventually(|| {
        let outcome = rig.windlass("status -o json");
        let status: Value = serde_json::from_str(&outcome.stdout).map_err(|_| outcome.stderr)?;
        let first = &status["problems"][0];
        let is_named =
            first["cause"] == cause && parts.iter().all(|part| first.to_string().contains(part));
        if is_named && outcome.code == Some(2) {
            Ok(status)
        } else {
            Err(status["problems"].to_string())
        }
    })
}

#[track_caller]
pub fn await_healthy(rig: &Rig) {
    eventually(|| rig.windlass("status").result());
}

/// Runs the first command that the first problem advises, exactly as it is printed.
#[track_caller]
pub fn run_suggested_fix(rig: &Rig, status: &Value) {
    let command = status["problems"][0]["next"]
        .as_str()
        .unwrap()
        .split('`')
        .nth(1)
        .unwrap();
    run(
        &mut rig.bare(command.strip_prefix("windlass ").unwrap()),
        "",
    )
    .ok();
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn status_names_each_problem_and_its_suggested_command_fixes_it() {
    let rig = rig("faults");
    rig.windlass("up --isolated --yes").ok();
    assert!(eventually(|| rig.windlass("status").result()).contains("is healthy"));

    rig.on("nodes-1", "mount -t tmpfs -o size=1m none /var/log")
        .ok();
    run_suggested_fix(
        &rig,
        &await_problem(&rig, "full-disk", &["nodes-1", "/var/log"]),
    );
    rig.on("nodes-1", "umount --lazy /var/log").ok();
    await_healthy(&rig);

    rig.on(
        "nodes-2",
        "mount -t tmpfs none /var/cache/windlass; systemctl restart windlass-agent",
    )
    .ok();
    await_problem(&rig, "failed-download", &["nodes-2"]);
    // The agent has a file open there during each attempt.
    rig.on("nodes-2", "umount --lazy /var/cache/windlass").ok();
    await_healthy(&rig);

    rig.on(
        "nodes-2",
        "rm /etc/kubernetes/pki/kubelet.key /etc/kubernetes/pki/kubelet-server.crt; systemctl restart windlass-agent",
    )
    .ok();
    run_suggested_fix(
        &rig,
        &await_problem(
            &rig,
            "refused-join",
            &["nodes-2", "delete instance nodes-2"],
        ),
    );
    await_healthy(&rig);

    let quota = "mkdir /run/systemd/system/etcd.service.d; cd $_; printf '[Service]\\nEnvironment=ETCD_QUOTA_BACKEND_BYTES=1000\\n' > small.conf";
    rig.on(
        "control-plane-1",
        &format!("{quota}; systemctl daemon-reload; systemctl restart etcd"),
    )
    .ok();
    let status = await_problem(&rig, "etcd-alarm", &["NOSPACE"]);
    eventually(|| rig.windlass("etcd defragment").result());
    rig.windlass("etcd defragment --yes")
        .fails_with(&["still over its quota"]);
    rig.on(
        "control-plane-1",
        "rm -r /run/systemd/system/etcd.service.d; systemctl daemon-reload; systemctl restart etcd",
    )
    .ok();
    eventually(|| rig.on("control-plane-1", &etcd("alarm list")).result());
    eventually(|| rig.windlass("etcd defragment").result());
    run_suggested_fix(&rig, &status);
    await_healthy(&rig);

    rig.on("control-plane-1", "systemctl stop kube-apiserver")
        .ok();
    let status = await_problem(
        &rig,
        "stopped-service",
        &["restart --service kube-apiserver"],
    );
    assert_eq!(status["apiAnswers"], false);
    run_suggested_fix(&rig, &status);
    await_healthy(&rig);

    rig.windlass("edit cluster --set spec.kubeAPIServer.extraArgs.no-such-flag=1")
        .ok();
    rig.windlass("up --yes").fails_with(&["has failed"]);
    assert_eq!(
        await_problem(&rig, "rejected-flag", &["kube-apiserver", "no-such-flag"])["apiAnswers"],
        false
    );
    rig.windlass("edit cluster --unset spec.kubeAPIServer").ok();
    rig.windlass("up --yes").ok();

    let started = || {
        ["control-plane-1", "nodes-1", "nodes-2"]
            .map(|node| rig.on(node, "systemctl show -P InvocationID kubelet").ok())
    };
    let before = started();
    rig.on("nodes-1", "systemctl stop kube-proxy; nft add chain ip kube-proxy endpoint-A-a/b/tcp/__10.0.0.1/80; systemctl start kube-proxy").ok();
    assert!(
        !rig.on("nodes-1", "nft list table ip kube-proxy")
            .ok()
            .contains("endpoint-A-a")
    );
    rig.windlass("restart --service kubelet --instance-group nodes --yes")
        .ok();
    assert!(
        started()
            .iter()
            .zip(&before)
            .map(|(a, b)| a == b)
            .eq([true, false, false])
    );

    let block = "nft 'add table ip fault; add chain ip fault on { type filter hook forward priority 0; }; add rule ip fault on tcp dport 8080 drop'";
    rig.on("control-plane-1", block).ok();
    // A kubelet that has restarted calls its pods not ready until it has probed them again, some
    // time after its Node is Ready.
    rig.windlass("validate cluster --wait 2m --count 3 --interval 1s")
        .ok();
    rig.windlass("validate cluster --wait 2m --smoke")
        .fails_with(&["can't reach the test pod on"]);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn status_names_nodes_that_are_too_small() {
    let rig = rig("small");
    let reserved = format!(
        "{}m",
        std::thread::available_parallelism().unwrap().get() * 1000 - 1
    );
    rig.windlass(&format!(
        "create cluster --cloud local --node-count 1 --isolated --set spec.kubelet.kubeReserved.cpu={reserved}"
    ))
    .ok();
    rig.windlass("update cluster --yes --admin").ok();
    await_problem(&rig, "nodes-too-small", &["coredns"]);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_dump_holds_every_kubelets_journal_and_no_secret_also_with_the_api_down() {
    let rig = rig("dump");
    rig.windlass("create cluster --cloud local --isolated --node-count 3")
        .ok();
    let logins = r#"{"auths": {"registry.test": {"auth": "dXNlcjpzd29yZGZpc2g="}}}"#;
    run(
        &mut rig.bare("create secret dockerconfig --name dump -f -"),
        logins,
    )
    .ok();
    rig.windlass("up --yes").ok();
    rig.load_busybox();
    rig.deploy("web", 1, crate::on_node("nodes-1"));
    rig.kubectl("create secret generic kept --from-literal=a=swordfish-4711")
        .ok();
    rig.kubectl("set env deployment/web PLAIN=swordfish-4711")
        .ok();
    reaches(&rig, "web", "web");
    // This writes a key and a token to the journal, as a careless service would.
    let token = rig.kubectl("create token default").ok();
    let leak = format!(
        "ExecStartPost=/bin/sh -c 'cat /etc/kubernetes/pki/kubelet.key; echo leaked {}; sleep 1'",
        token.trim()
    );
    let script = format!(
        "mkdir /run/systemd/system/kubelet.service.d; cd $_; echo \"[Service]\n{leak}\" > leak.conf; systemctl daemon-reload; systemctl restart kubelet"
    );
    rig.on("nodes-1", &script).ok();

    let keys = rig
        .on("control-plane-1", "cat /etc/kubernetes/pki/*.key")
        .ok()
        + &rig.on("nodes-1", "cat /etc/kubernetes/pki/*.key").ok();
    let encryption = rig
        .on("control-plane-1", "cat /etc/kubernetes/pki/encryption.json")
        .json();
    let encryption_key =
        encryption["resources"][0]["providers"][0]["secretbox"]["keys"][0]["secret"]
            .as_str()
            .unwrap();
    let words = [
        "PRIVATE KEY",
        "swordfish",
        "c3dvcmRmaXNo",
        "dXNlcjpzd29yZGZpc2g",
        encryption_key,
        token.trim().rsplit('.').next().unwrap(),
    ];
    fs::write(
        rig.path("secrets"),
        keys.lines()
            .filter(|line| line.len() > 30)
            .chain(words)
            .collect::<Vec<_>>()
            .join("\n"),
    )
    .unwrap();
    let dump = |folder: &str, flags: &str| {
        let dumped = rig
            .windlass(&format!("toolbox dump --dir {folder} -o json {flags}"))
            .json();
        let found = run(
            Command::new("grep")
                .args(["-rFf", "secrets", folder])
                .current_dir(rig.path("")),
            "",
        );
        assert_eq!((found.code, found.stdout.as_str()), (Some(1), ""));
        dumped
    };
    let read = |path: &str| fs::read_to_string(rig.path(path)).unwrap();

    rig.windlass("validate cluster --wait 2m").ok();
    let sample = dump("sample", "--max-nodes 2");
    assert!(
        sample["nodes"][0] == "control-plane-1" && sample["passedOver"] == 2,
        "{sample}"
    );
    assert!(
        read("sample/cluster/secrets.json").contains("kept")
            && read("sample/cluster/pods.json").contains("PLAIN")
    );

    rig.on("control-plane-1", "systemctl stop kube-apiserver")
        .ok();
    let all = dump("all", "");
    assert!(
        all["apiError"].is_string() && all["missing"] == serde_json::json!({}),
        "{all}"
    );
    for node in rig.instances("name") {
        assert!(
            read(&format!("all/nodes/{node}/journals/kubelet.log")).contains("Started kubelet"),
            "{node}"
        );
    }
    assert!(read("all/nodes/nodes-1/journals/kubelet.log").contains("leaked <redacted>"));

    rig.kill_machine("nodes-2");
    rig.on("nodes-3", "systemctl stop windlass-agent").ok();
    let missing = dump("some", "--wait 5s")["missing"].take();
    assert_eq!(
        missing,
        serde_json::json!({ "nodes-2": "the machine is stopped", "nodes-3": "the node's agent did not answer" })
    );
}
