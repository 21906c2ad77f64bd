//! Tests the versions that new clusters get, and how `windlass get versions` lists them.

use serde_json::{Value, json};
use windlass_spec::catalog::{self, Components, Support};
use windlass_spec::{Architecture, Cluster, Code, Manifest};
use windlass_testkit::{Home, variants};

fn home() -> Home {
    Home::new(env!("CARGO_BIN_EXE_windlass"))
}

fn cluster_on(cloud: &str) -> Cluster {
    variants::resolve(&variants::documents(json!({ "cloudProvider": cloud }))).unwrap()
}

fn components(cluster: &Cluster) -> Value {
    let architecture = if cfg!(target_arch = "aarch64") {
        Architecture::Arm64
    } else {
        Architecture::Amd64
    };
    json!(Components::of(
        &catalog::assets(&cluster.kubernetes_version, &cluster.assets, architecture).unwrap()
    ))
}

fn default_row(listed: &Value) -> &Value {
    listed["minors"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["recommended"] == listed["default"])
        .unwrap()
}

#[test]
fn production_gets_a_supported_minor_with_current_components_and_addons_that_support_it() {
    let catalog_date = "2026-12-31".parse().unwrap();
    for cloud in ["aws", "gce", "metal"] {
        let cluster = cluster_on(cloud);
        let minor = catalog::minor(&cluster.kubernetes_version).unwrap();
        assert_eq!(
            Support::on(catalog_date, minor.end_of_life),
            Support::Supported,
            "{cloud}"
        );
        assert_eq!(cluster.kubernetes_version, minor.newest_patch);
        assert_eq!(components(&cluster), json!(minor.components));
    }
    let minor = cluster_on("aws").kubernetes_version.minor();
    for (spec, _) in variants::all() {
        let cluster = variants::resolve(&variants::documents(spec.clone())).unwrap();
        for addon in windlass_addons::addons(&cluster, minor) {
            assert!(
                addon.compatibility_warning.is_none(),
                "{spec}: {:?}",
                addon.compatibility_warning
            );
        }
    }
}

#[test]
fn an_old_coredns_is_reported_outside_local_clusters() {
    let is_reported = |cloud: &str| {
        let documents = variants::documents(
            json!({ "cloudProvider": cloud, "kubeDNS": { "version": "1.8.4" } }),
        );
        let (_, warnings) = Manifest::from_values("sample", &documents)
            .unwrap()
            .resolve(None)
            .unwrap();
        warnings
            .0
            .iter()
            .any(|warning| warning.code == Code::Risky && warning.path == "spec.kubeDNS.version")
    };
    assert_eq!(["aws", "local"].map(is_reported), [true, false]);
}

#[test]
fn the_list_shows_what_new_clusters_get() {
    let home = home();
    let listed = home.windlass("get versions -o json").json();
    for (part, cloud) in [(&listed, "aws"), (&listed["local"], "local")] {
        let cluster = cluster_on(cloud);
        assert_eq!(part["default"], json!(cluster.kubernetes_version));
        assert_eq!(default_row(part)["components"], components(&cluster));
    }
    let text = home.windlass("get versions").ok();
    assert!(
        text.contains("In local clusters:") && text.contains("The tests boot Kubernetes 1.32.3"),
        "{text}"
    );
}

#[test]
fn the_list_for_one_cluster_follows_its_cloud_and_its_manifest() {
    let home = home();
    home.windlass("create cluster dev --cloud local --set spec.containerd.version=2.0.11")
        .ok();
    let listed = home.windlass("get versions --name dev -o json").json();
    assert_eq!(listed["default"], json!(catalog::default_version()));
    assert_eq!(default_row(&listed)["components"]["containerd"], "2.0.11");
    assert!(listed["local"].is_null());
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs qemu-user: see scripts/test"]
fn the_pause_program_for_arm64_leaves_orphans_to_the_kernel_and_exits_when_told() {
    use std::os::unix::fs::PermissionsExt;

    use rustix::process::{Pid, Signal, kill_process};

    let home = home();
    home.write("pause", windlass_assets::arm64_pause_binary());
    std::fs::set_permissions(home.path("pause"), std::fs::Permissions::from_mode(0o755)).unwrap();
    for signal in [Signal::TERM, Signal::INT] {
        let mut pause = std::process::Command::new("qemu-aarch64")
            .arg(home.path("pause"))
            .arg("-P")
            .spawn()
            .unwrap();
        windlass_testkit::eventually(|| {
            let status = std::fs::read_to_string(format!("/proc/{}/status", pause.id())).unwrap();
            let field = |name: &str| {
                status
                    .lines()
                    .find_map(|line| line.strip_prefix(name))
                    .unwrap()
                    .trim()
            };
            let ignored = u64::from_str_radix(field("SigIgn:"), 16).unwrap();
            let ignores_children = ignored & (1 << (Signal::CHILD.as_raw() - 1)) != 0;
            if ignores_children && field("State:").starts_with('S') {
                Ok(())
            } else {
                Err(status.clone())
            }
        });
        kill_process(Pid::from_child(&pause), signal).unwrap();
        assert_eq!(pause.wait().unwrap().code(), Some(0));
    }
}
