//! The whole life of a cluster on SSH hosts: creation, upgrade, backup, restore and deletion.

use serde_json::json;
use windlass_testkit::eventually;
use windlass_testkit::metal::ADDRESS;

use crate::{assert_serves, finished, metal, of_nodes, serve, up};

#[test]
#[ignore = "needs root: see scripts/test"]
fn bare_hosts_become_a_cluster_that_upgrades_in_place_and_are_restored_when_it_is_deleted() {
    let hosts = ["a", "b", "c", "w"];
    let metal = metal("hosts", &hosts);
    let rig = &metal.rig;
    metal.on("w", "! type -P kubelet containerd etcd runc; mkdir -p /opt/cni/bin; echo mine >/opt/cni/bin/ptp").ok();
    let before = hosts.map(|host| metal.host_snapshot(host));
    let write = |version: &str, control_planes| {
        metal.write_manifest(
            json!({ "kubernetesVersion": version }),
            control_planes,
            &["w"],
        )
    };
    write("1.33.4", &hosts[..3]);
    up(&metal).ok();
    serve(&metal);

    let logins = hosts.map(|host| metal.logins(host) + 1);
    assert_eq!(up(&metal).ok(), "No changes.\n");
    assert_eq!(hosts.map(|host| metal.logins(host)), logins);
    metal
        .on(
            "w",
            "! grep -r 'PRIVATE KEY' /var/lib/windlass/state; [ ! -e /var/lib/windlass/keys ]",
        )
        .ok();

    // From here on the worker is behind a jump host.
    metal.configure_ssh("Host w\nProxyJump root@c");
    write("1.34.3", &hosts[..3]);
    let node_uids = of_nodes(&metal, "metadata.uid");
    let load = metal.load("web");
    let upgrade = rig.windlass("up -f cluster.yaml --yes -o json");
    let tally = load.stop();
    upgrade.clone().ok();
    assert_eq!(tally.failed_requests, [""; 0]);
    assert!(
        tally.requests as f64 / tally.seconds >= 20.0,
        "the load was too light: {}",
        tally.requests
    );
    assert!(
        tally.skews.contains(&(34, 34)) && tally.skews.iter().all(|(kubelet, api)| kubelet <= api),
        "{:?}",
        tally.skews
    );
    let config_maps = rig.kubectl("get configmaps -o name").ok();
    assert!(
        !tally.acknowledged.is_empty()
            && tally
                .acknowledged
                .iter()
                .all(|name| config_maps.contains(name))
    );
    assert_eq!(finished(&upgrade, "swap"), ["a", "b", "c", "a", "b", "w"]);
    assert_eq!(finished(&upgrade, "drain"), ["c", "a", "b", "w"]);
    assert_eq!(
        of_nodes(&metal, "status.nodeInfo.kubeletVersion"),
        ["v1.34.3"; 4].join(" ")
    );
    assert_eq!(of_nodes(&metal, "metadata.uid"), node_uids);
    for host in &hosts[..3] {
        eventually(|| {
            metal
                .on(host, "ls /var/lib/windlass/backups/*.json")
                .result()
        });
    }

    // The API stays reachable without the first control plane, although there is no load balancer.
    metal.cut_power("a");
    metal.cut_power("w");
    rig.windlass("status")
        .fails_with(&["can't reach root@a over SSH"]);
    rig.windlass("export kubeconfig --admin").ok();
    eventually(|| rig.kubectl("create configmap meanwhile").result());
    metal.power_on("a");
    metal.power_on("w");
    rig.windlass("validate cluster --wait 3m").ok();
    assert_serves(&metal);

    metal.configure_ssh("");
    write("1.34.3", &["a"]);
    up(&metal).ok();
    assert_eq!(of_nodes(&metal, "metadata.name"), "a w");
    assert_eq!(
        rig.windlass("status -o json").json()["etcd"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    metal.assert_as_before("b", &before[1]);

    rig.windlass("delete cluster --yes").ok();
    hosts
        .iter()
        .zip(&before)
        .for_each(|(host, before)| metal.assert_as_before(host, before));
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_host_keeps_its_own_containerd_through_backups_a_rotation_and_a_restore() {
    let metal = metal("kept", &["a"]);
    let rig = &metal.rig;
    metal.install(
        "a",
        &[
            "/usr/bin/containerd",
            "/usr/bin/containerd-shim-runc-v2",
            "/usr/bin/ctr",
            "/usr/sbin/runc",
        ],
    );
    let config = r#"# Mine.
version = 2
[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
disable_hugetlb_controller = true
sandbox_image = "localhost/windlass/catatonit:node"
cni.bin_dir = "/opt/cni/bin"
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true }
"#;
    let unit =
        "[Service]\nType=notify\nDelegate=yes\nKillMode=process\nExecStart=/usr/bin/containerd";
    let install_containerd = "mkdir /etc/containerd; printf %s 'CONFIG' >/etc/containerd/config.toml
        echo 'UNIT' >/etc/systemd/system/containerd.service; systemctl start containerd; ctr namespaces create mine";
    metal
        .on(
            "a",
            &install_containerd
                .replace("CONFIG", config)
                .replace("UNIT", unit),
        )
        .ok();
    metal.write_manifest(json!({}), &["a"], &[]);
    up(&metal).fails_with(&["containerd is already installed", "skipInstall"]);

    let fields = json!({
        "containerd": { "skipInstall": true, "version": null, "runc": null },
        "metal": { "apiAddress": ADDRESS, "apiPort": 7443 },
        "etcdClusters": [{ "name": "main", "version": "3.5.16", "manager": { "backupInterval": "20s" } }],
    });
    metal.write_manifest(fields, &["a"], &[]);
    up(&metal).ok();
    metal.balance(7443);
    assert!(
        rig.kubectl("config view --minify")
            .ok()
            .contains(&format!("https://{ADDRESS}:7443"))
    );
    serve(&metal);

    let warnings = || rig.windlass("status -o json").json()["warnings"].to_string();
    assert!(warnings().contains("backup fetch"));
    eventually(|| {
        metal
            .on("a", "ls /var/lib/windlass/backups/*.json")
            .result()
    });
    assert!(!rig.windlass("backup fetch").ok().trim().is_empty());
    assert_eq!(warnings(), "[]");
    let backup = rig.windlass("backup create").ok();
    rig.windlass("rotate ca --yes").ok();
    rig.kubectl("create configmap later").ok();
    rig.windlass(&format!("backup restore {backup} --yes")).ok();
    eventually(|| rig.kubectl("get deployment web").result());
    rig.kubectl("get configmap later").fails_with(&["NotFound"]);
    assert_serves(&metal);
    rig.windlass("toolbox dump --dir dump").ok();
    assert!(rig.path("dump/nodes/a").read_dir().unwrap().count() > 2);

    rig.windlass("delete cluster --yes").ok();
    assert_eq!(
        metal.on("a", "cat /etc/containerd/config.toml").ok(),
        config
    );
    assert_eq!(
        metal
            .on(
                "a",
                "ctr --namespace k8s.io containers ls -q; ctr --namespace k8s.io images ls -q; pgrep -c shim || true"
            )
            .ok(),
        "0\n"
    );
    assert!(metal.on("a", "ctr namespaces ls -q").ok().contains("mine"));
}
