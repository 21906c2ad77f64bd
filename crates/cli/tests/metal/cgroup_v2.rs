//! A worker in a virtual machine, which has cgroup v2 and containerd 2.

use serde_json::json;
use windlass_testkit::metal::Metal;
use windlass_testkit::{eventually, run};

use crate::{metal, up};

/// The worker has a kernel of its own, so this is also where the settings of the kernel can be
/// seen.
#[test]
#[ignore = "needs root: see scripts/test"]
fn a_worker_on_cgroup_v2_with_containerd_2_runs_pods_within_their_limits() {
    Metal::prepare_virtual_machine(env!("CARGO_BIN_EXE_windlass"));
    let mut metal = metal("unified", &["a"]);
    let machine = metal.boot_virtual_machine("vm", "a");
    let rig = &metal.rig;
    let on_worker = |script: &str| metal.over_ssh("vm", script);
    let mut spec = machine.spec.clone();
    spec["kubeProxy"] =
        json!({ "extraArgs": { "masquerade-all": "true" }, "memoryRequest": "64Mi" });
    metal.write_manifest(spec, &["a"], &["vm"]);
    up(&metal).ok();

    assert_eq!(
        on_worker("stat --file-system --format=%T /sys/fs/cgroup").ok(),
        "cgroup2fs\n"
    );
    let runtime = rig
        .kubectl("get node vm -o jsonpath={.status.nodeInfo.containerRuntimeVersion}")
        .ok();
    assert!(runtime.starts_with("containerd://2."), "{runtime}");

    rig.load_busybox();
    rig.deploy("web", 1, json!({ "nodeName": "vm" }));
    assert!(
        eventually(|| rig
            .fetch_from("web", "http://web.default.svc.cluster.local")
            .result())
        .starts_with("web")
    );

    let script = "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max; tail /dev/zero";
    let limits = json!({ "limits": { "memory": "48Mi", "cpu": "500m" } });
    let container = json!({ "name": "greedy", "image": "busybox:test", "args": ["sh", "-c", script], "resources": limits });
    let spec = json!({ "nodeName": "vm", "restartPolicy": "Never", "containers": [container] });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "greedy" }, "spec": spec });
    run(&mut rig.kubectl_command("create -f -"), &pod.to_string()).ok();
    // containerd can miss the kernel's notice when a container ends this quickly, so the test asks
    // for the signal.
    let exit_code = eventually(|| {
        let code =
            rig.kubectl("get pod greedy -o jsonpath={.status.containerStatuses[0].state.terminated.exitCode}").ok();
        if code.is_empty() {
            Err("the container has not ended")
        } else {
            Ok(code)
        }
    });
    assert_eq!(exit_code, "137");
    assert_eq!(rig.kubectl("logs greedy").ok(), "50331648\n50000 100000\n");

    let oom_score =
        |unit: &str| format!("cat /proc/$(systemctl show --value -p MainPID {unit})/oom_score_adj");
    let turn_off_forwarding =
        "echo net.ipv4.ip_forward=0 >/etc/sysctl.d/60-off.conf; systemctl restart systemd-sysctl";
    let settings = [
        ("cat /proc/sys/fs/inotify/max_user_instances".into(), "8192"),
        ("cat /proc/sys/fs/inotify/max_user_watches".into(), "524288"),
        (
            format!("{turn_off_forwarding}; cat /proc/sys/net/ipv4/ip_forward"),
            "1",
        ),
        (
            "cat /sys/fs/cgroup/system.slice/memory.low".into(),
            "67108864",
        ),
        (oom_score("windlass-forwarder"), "-997"),
        (oom_score("containerd"), "-999"),
    ];
    for (script, expected) in settings {
        assert_eq!(on_worker(&script).ok().trim(), expected, "{script}");
    }
    // kubelet holds back a shutdown until its pods have stopped.
    eventually(|| {
        on_worker("systemd-inhibit --list --no-legend | grep '^kubelet .*delay'").result()
    });

    rig.windlass("delete cluster --yes").ok();
    on_worker("! pgrep kubelet").ok();
}
