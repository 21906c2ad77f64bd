use serde_json::Value;
use windlass_spec::{CgroupDriver, Role};

use super::*;
use crate::host::CgroupVersion;
use crate::join::tests::config;

fn node(role: Role, cgroups: CgroupVersion) -> Node {
    let host = Host {
        address: [10, 0, 0, 5].into(),
        mtu: 1500,
        cgroups,
        can_lower_oom_score: true,
        can_measure_disk: true,
        resolver: "/r",
    };
    let member = (role == Role::ControlPlane).then(|| Member { name: "a".into(), disk: "/disk".into() });
    Node { name: "node-1".into(), host, config: config(role), member }
}

fn text(node: &Node, name: &str) -> String {
    node.files().into_iter().find(|file| file.path.ends_with(name)).unwrap().text
}

#[test]
fn kubelet_and_containerd_share_a_driver_on_both_cgroup_versions() {
    for cgroups in [CgroupVersion::V1, CgroupVersion::V2] {
        for (driver, name) in [(CgroupDriver::Systemd, "systemd"), (CgroupDriver::Cgroupfs, "cgroupfs")] {
            let mut node = node(Role::Node, cgroups);
            node.config.cgroup_driver = driver;
            let kubelet: Value = serde_json::from_str(&text(&node, "kubelet.json")).unwrap();
            assert_eq!(kubelet["cgroupDriver"], name);
            assert!(text(&node, "config.toml").contains(&format!("SystemdCgroup = {}", name == "systemd")));
            assert_eq!(kubelet["failCgroupV1"] == false, cgroups == CgroupVersion::V1);
        }
    }
}

#[test]
fn the_configs_flags_go_over_the_defaults() {
    let mut node = node(Role::Node, CgroupVersion::V2);
    node.config.flags.insert("kube-proxy".into(), [("proxy-mode".into(), "iptables".into())].into());
    let unit = text(&node, "kube-proxy.service");
    assert!(unit.contains("\"--proxy-mode=iptables\"") && !unit.contains("nftables"), "{unit}");
}

#[test]
fn kubelet_is_given_only_the_labels_that_it_may_set() {
    let mut node = node(Role::Node, CgroupVersion::V2);
    node.config.labels.extend([("team".into(), "a".into()), ("notkubernetes.io/b".into(), "c".into())]);
    assert!(text(&node, "kubelet.service").contains("\"--node-labels=notkubernetes.io/b=c,team=a\""));
}

#[test]
fn only_a_control_plane_refers_to_an_authoritys_key() {
    let refers = |role| node(role, CgroupVersion::V2).files().iter().any(|file| file.text.contains("ca.key"));
    assert!(refers(Role::ControlPlane) && !refers(Role::Node));
}
