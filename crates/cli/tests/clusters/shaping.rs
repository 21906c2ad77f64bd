//! The manifest's node settings, checked on real nodes.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use windlass_testkit::{Rig, eventually, run};

use crate::security::etcd;
use crate::{Baseline, rig};

/// Unless this value is escaped, systemd would split it, and expand `%` and `$HOME`.
const AWKWARD: &str = "an issuer with spaces, 100% and $HOME";

/// Returns file assets that form an apt repository with one package, `sample`, which needs no
/// network.
fn package_source(rig: &Rig) -> Vec<Value> {
    let script = r#"mkdir -p data/srv; echo packaged > data/srv/from-package
        printf 'Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@example.test>\nDescription: sample\n' > control
        echo 2.0 > debian-binary; tar -czf control.tar.gz ./control; tar -czf data.tar.gz -C data .
        ar rc sample.deb debian-binary control.tar.gz data.tar.gz
        cat control; echo "Filename: ./sample.deb"; echo "Size: $(wc -c < sample.deb)"; echo "SHA256: $(sha256sum < sample.deb | cut -c-64)""#;
    let index = run(rig.command("sh").args(["-euc", script]), "").ok();
    let package = BASE64_STANDARD.encode(fs::read(rig.path("sample.deb")).unwrap());
    vec![
        json!({ "name": "index", "path": "/srv/apt/Packages", "content": index, "mode": "0644" }),
        json!({ "name": "package", "path": "/srv/apt/sample.deb", "content": package, "isBase64": true, "mode": "0644" }),
        json!({ "name": "source", "path": "/etc/apt/sources.list", "content": "deb [trusted=yes] file:/srv/apt ./\n" }),
    ]
}

/// Returns settings that have no kubelet flag, and that have the same names in kubelet's config
/// file.
fn kubelet_settings() -> Value {
    json!({
        "imageMaximumGCAge": "7h0m0s",
        "imageMinimumGCAge": "7m0s",
        "shutdownGracePeriod": "30s",
        "shutdownGracePeriodCriticalPods": "7s",
        "maxParallelImagePulls": 1,
        "nodeLeaseDurationSeconds": 70,
        "eventRecordQPS": 7,
    })
}

fn declare(rig: &Rig, groups: &[(&str, Value)]) {
    let policy = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: RequestResponse, resources: [{resources: [configmaps]}]}]";
    let mut files = package_source(rig);
    files.push(json!({ "name": "audit.yaml", "content": policy, "roles": ["Master"] }));
    let mut kubelet = kubelet_settings();
    kubelet["maxPods"] = json!(30);
    kubelet["extraArgs"] = json!({ "max-open-files": 7777 });
    let spec = json!({
        "etcdClusters": [
            { "name": "main", "manager": { "listenMetricsURLs": ["http://0.0.0.0:2381"] } },
            { "name": "events", "cpuRequest": "100m", "manager": { "env": [{ "name": "ETCD_SNAPSHOT_COUNT", "value": "777" }] } },
        ],
        "kubeAPIServer": {
            "auditPolicyFile": "/srv/kubernetes/assets/audit.yaml",
            "auditLogPath": "/var/log/own audit.log",
            "serviceAccountIssuer": AWKWARD,
            "anonymousAuth": false,
            "requestheaderAllowedNames": ["aggregator"],
            "memoryLimit": "3Gi",
        },
        "kubeControllerManager": { "nodeCIDRMaskSize": 25 },
        "kubelet": kubelet,
        "masterKubelet": { "maxPods": 20 },
        "containerd": { "registryMirrors": { "registry.test": ["https://mirror.test"] }, "configAdditions": { "debug.level": "warn" } },
        "fileAssets": files,
        "packages": ["sample"],
        "updatePolicy": "external",
        "sysctlParameters": ["net.core.somaxconn = 7777", "vm.swappiness=7"],
        "hooks": [{
            "name": "first",
            "before": ["kubelet.service"],
            "manifest": "Type=oneshot\nExecStart=/bin/sh -c 'sleep 5; systemctl is-active kubelet >> /srv/kubelet-was || true'",
        }],
    });
    let control_plane = [("cp", json!({ "role": "ControlPlane" }))];
    rig.write_manifest(spec, &[&control_plane, groups].concat());
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn nodes_are_shaped_as_the_reviewed_plan_says() {
    let rig = rig("shaping");
    let baseline = Baseline::take();
    let runtime = json!({ "logLevel": "info", "address": "/run/own/own.sock", "state": "/run/own", "root": "/var/lib/containerd/own" });
    let kubelet = json!({
        "memorySwapBehavior": "NoSwap",
        "crashLoopBackOffMaxContainerRestartPeriod": "7s",
        "featureGates": { "KubeletCrashLoopBackOffMax": true },
    });
    let workers = (
        "nodes",
        json!({ "role": "Node", "minSize": 1, "containerd": runtime, "kubelet": kubelet }),
    );
    declare(&rig, std::slice::from_ref(&workers));
    rig.windlass("up -f cluster.yaml --save-plan plan.json")
        .ok();
    assert!(!rig.state().exists());
    rig.windlass("up --plan plan.json --yes").ok();
    rig.windlass("up --plan plan.json --yes")
        .fails_with(&["stale"]);
    assert_eq!(
        rig.windlass("up -f cluster.yaml --detailed-exitcode").ok(),
        "No changes.\n"
    );

    the_control_plane_has_its_settings(&rig);
    for node in ["cp-1", "nodes-1"] {
        let script = "cat /srv/kubelet-was /srv/from-package /proc/sys/net/core/somaxconn; apt-config dump APT::Periodic::Enable
                      containerd config dump | grep -c 'level = \"warn\"'; grep -c mirror.test /etc/containerd/certs.d/registry.test/hosts.toml";
        assert_eq!(
            rig.on(node, script).ok(),
            "inactive\npackaged\n7777\nAPT::Periodic::Enable \"0\";\n1\n1\n"
        );
    }
    rig.on("nodes-1", "test ! -e /srv/kubernetes/assets/audit.yaml")
        .ok();
    rig.on(
        "nodes-1",
        "test -S /run/own/own.sock -a -d /var/lib/containerd/own",
    )
    .ok();
    let config = |node| {
        rig.kubectl(&format!("get --raw /api/v1/nodes/{node}/proxy/configz"))
            .json()["kubeletconfig"]
            .take()
    };
    let control_plane = config("cp-1");
    let worker = config("nodes-1");
    kubelet_settings()
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(worker[key], *value, "{key}"));
    assert_eq!(
        json!([
            control_plane["maxPods"],
            worker["maxPods"],
            worker["maxOpenFiles"]
        ]),
        json!([20, 30, 7777])
    );
    assert_eq!(
        json!([
            worker["memorySwap"]["swapBehavior"],
            worker["crashLoopBackOff"]["maxContainerRestartPeriod"]
        ]),
        json!(["NoSwap", "7s"])
    );
    later_nodes_run_hooks_in_containers_and_their_own_containerd(&rig, workers);
    baseline.delete_and_compare(&rig);
}

fn the_control_plane_has_its_settings(rig: &Rig) {
    rig.kubectl("create configmap audited --from-literal=a=in-the-log")
        .ok();
    rig.on("cp-1", "grep -q in-the-log '/var/log/own audit.log'")
        .ok();
    assert_eq!(
        rig.on("cp-1", "stat -c %a /srv/kubernetes/assets/audit.yaml")
            .ok(),
        "440\n"
    );

    let token = rig.kubectl("create token default").ok();
    let claims = base64::prelude::BASE64_URL_SAFE_NO_PAD
        .decode(token.split('.').nth(1).unwrap())
        .unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&claims).unwrap()["iss"],
        AWKWARD
    );
    assert!(
        rig.kubectl("get node nodes-1 -o jsonpath={.spec.podCIDR}")
            .ok()
            .ends_with("/25")
    );

    let has = |port: &str, prefix: &str| {
        let listed = rig.on(
            "cp-1",
            &etcd(&format!("get --prefix --keys-only --limit 1 {prefix}")).replace("2379", port),
        );
        !listed.ok().trim().is_empty()
    };
    assert_eq!(
        [
            has("2382", "/registry/events"),
            has("2379", "/registry/events"),
            has("2382", "/registry/pods")
        ],
        [true, false, false]
    );
    // The slice has the sum of the default requests of the API server and both etcd members.
    let protected = rig
        .on(
            "cp-1",
            "systemctl show --value --property=MemoryLow system.slice",
        )
        .ok();
    assert_eq!(protected.trim(), ((512 + 256 + 128) << 20).to_string());
    let logind = rig
        .on(
            "cp-1",
            "systemd-analyze cat-config systemd/logind.conf | grep ^InhibitDelayMaxSec | tail -1",
        )
        .ok();
    assert_eq!(logind, "InhibitDelayMaxSec=30\n");
    rig.on(
        "cp-1",
        "journalctl -u etcd-events | grep -q '\"snapshot-count\":777'",
    )
    .ok();
}

fn later_nodes_run_hooks_in_containers_and_their_own_containerd(rig: &Rig, workers: (&str, Value)) {
    rig.load_busybox();
    let custom_config = "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nrestrict_oom_score_adj = true # mine\n";
    let container = json!({ "image": "busybox:test", "command": ["/busybox", "sh", "-c", "echo $WORDS > /rootfs/srv/ran"], "environment": { "WORDS": "in a container" } });
    let declare_group = |name: &str, hook: Value| {
        let spec = json!({
            "role": "Node",
            "minSize": 1,
            "taints": ["own:NoSchedule"],
            "containerd": { "skipInstall": true },
            "fileAssets": [{ "name": "config", "path": "/etc/containerd/config.toml", "content": custom_config }],
            "hooks": [{ "name": "containerd", "manifest": "Type=notify\nDelegate=yes\nExecStart=/usr/bin/containerd" }, hook],
        });
        declare(rig, &[workers.clone(), (name, spec)]);
    };
    declare_group(
        "bad",
        json!({ "name": "broken", "manifest": "Type=oneshot\nExecStart=/bin/sh -c 'echo no luck; exit 1'" }),
    );
    rig.windlass("up -f cluster.yaml --yes --wait 24h")
        .fails_with(&["bad-1: hook broken.service failed", "no luck"]);

    // The node can run pods in spite of its failed hook, so an apply must not replace it without a
    // rolling update.
    eventually(|| {
        rig.on("bad-1", "test -e /var/lib/windlass/was-healthy")
            .result()
    });
    declare_group("bad", json!({ "execContainer": container }));
    let plan = eventually(|| {
        let plan = rig.windlass("up -f cluster.yaml").ok();
        if plan.contains("replace instance") {
            Err(plan)
        } else {
            Ok(plan)
        }
    });
    assert!(plan.contains("bad-1"), "{plan}");

    rig.windlass("delete ig bad --yes").ok();
    declare_group("own", json!({ "execContainer": container }));
    rig.windlass("up -f cluster.yaml --yes").ok();
    assert_eq!(
        eventually(|| rig.on("own-1", "cat /srv/ran").result()),
        "in a container\n"
    );
    assert_eq!(
        rig.on(
            "own-1",
            "test ! -e /opt/windlass/bin/containerd; cat /etc/containerd/config.toml"
        )
        .ok(),
        custom_config
    );
}
