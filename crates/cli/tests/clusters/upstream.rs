//! Clusters that are built from upstream release files, which a test mirror serves.

use std::fs;

use serde_json::json;
use windlass_testkit::{Mirror, link_cache};

use crate::{reaches, rig};

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_mirror_of_upstream_gives_a_cluster_and_a_corrupt_file_gives_none() {
    let rig = rig("upstream");
    let mirror = Mirror::start();
    let cache = rig.path("cache");
    link_cache(&cache, &["images"], 0);
    let rig = rig
        .with("WINDLASS_CACHE", &cache)
        .with("WINDLASS_OFFLINE", "");
    let groups = [
        ("cp", json!({ "role": "ControlPlane" })),
        ("nodes", json!({ "role": "Node", "minSize": 1 })),
    ];
    let mut spec = mirror.spec();

    spec["kubernetesVersion"] = json!("1.34.99");
    rig.write_manifest(spec.clone(), &groups);
    rig.windlass("up -f cluster.yaml --yes")
        .fails_with(&["Kubernetes 1.34.99", "does not exist"]);
    assert!(!rig.state().exists());

    spec = mirror.spec();
    // No other scenario's cluster has these settings.
    spec["kubelet"] = json!({ "cgroupDriver": "cgroupfs" });
    spec["additionalSans"] = json!(["api.example.test"]);
    spec["networkCIDR"] = json!("192.168.77.0/24");
    spec["nonMasqueradeCIDR"] = json!("10.64.0.0/14");
    rig.write_manifest(spec, &groups);
    let runc = mirror.file("opencontainers/runc/releases/download/v1.1.15/runc.amd64");
    let intact = fs::read(&runc).unwrap();
    fs::write(&runc, &intact[1..]).unwrap();
    rig.windlass("up -f cluster.yaml --yes")
        .fails_with(&["runc.amd64 is corrupt", "it should be"]);
    assert!(rig.instances("name").is_empty());

    fs::write(&runc, &intact).unwrap();
    rig.windlass("up -f cluster.yaml --yes").ok();
    let links = rig
        .on("cp-1", "readlink /opt/windlass/bin/* /opt/cni/bin/*")
        .ok();
    assert!(
        links.lines().count() == 21
            && links
                .lines()
                .all(|link| link.starts_with("/var/cache/windlass/")),
        "{links}"
    );
    rig.load_busybox();
    rig.deploy("web", 1, json!({}));
    reaches(&rig, "web", "web");
    assert!(
        rig.kubectl("get pods -o jsonpath={.items[0].status.podIP}")
            .ok()
            .starts_with("10.66.")
    );
    rig.kubectl("--tls-server-name api.example.test get nodes")
        .ok();

    // The lockfile has the checksums now, so the mirror is no longer needed.
    drop(mirror);
    assert_eq!(
        rig.windlass("up -f cluster.yaml --yes").ok(),
        "No changes.\n"
    );
}
