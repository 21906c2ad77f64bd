use serde_json::Value;
use windlass_spec::{CgroupDriver, Role};

use super::*;
use crate::host::CgroupVersion;
use crate::join::tests::{config, config_with};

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
            node.config.settings.cgroup_driver = driver;
            let kubelet: Value = serde_json::from_str(&text(&node, "kubelet.json")).unwrap();
            assert_eq!(kubelet["cgroupDriver"], name);
            assert!(text(&node, "config.toml").contains(&format!("SystemdCgroup = {}", name == "systemd")));
            assert_eq!(kubelet["failCgroupV1"] == false, cgroups == CgroupVersion::V1);
        }
    }
}

/// A control plane of a cluster with these fields.
fn shaped(fields: &str) -> Node {
    Node { config: config_with(Role::ControlPlane, fields), ..node(Role::ControlPlane, CgroupVersion::V2) }
}

#[test]
fn the_manifests_flags_go_over_the_defaults_or_beside_them() {
    let node = shaped(
        "{kubeProxy: {proxyMode: iptables, cpuLimit: 1500m},
          kubeAPIServer: {enableAdmissionPlugins: [PodSecurity], oidcRequiredClaim: [a=b, c=d], env: [{name: A, value: $b 5%}]},
          kubelet: {memorySwapBehavior: LimitedSwap}}",
    );
    let unit = text(&node, "kube-proxy.service");
    assert!(
        unit.contains("\"--proxy-mode=iptables\"") && unit.contains("CPUQuota=150%") && !unit.contains("nftables"),
        "{unit}"
    );
    let unit = text(&node, "kube-apiserver.service");
    for part in
        ["plugins=NodeRestriction", "plugins=PodSecurity", "claim=a=b\"", "claim=c=d\"", "Environment=\"A=$b 5%%\""]
    {
        assert!(unit.contains(part), "{part}: {unit}");
    }
    assert!(text(&node, "kubelet.json").contains("\"swapBehavior\": \"LimitedSwap\""));
}

#[test]
fn containerd_gets_its_additions_and_mirrors_or_is_left_alone() {
    let config = |node: &Node| text(node, "config.toml").parse::<toml::Table>().unwrap();
    let node = shaped(
        "{containerd: {registryMirrors: {'*': ['https://b.test', 'https://a.test']}, configAdditions: {debug.level: warn}}}",
    );
    assert_eq!(config(&node)["debug"]["level"].as_str(), Some("warn"));
    let hosts = text(&node, "_default/hosts.toml");
    assert!(hosts.parse::<toml::Table>().is_ok() && hosts.find("b.test") < hosts.find("a.test"), "{hosts}");

    let node = shaped(
        r#"{containerd: {version: 2.1.5, configAdditions: {'plugins."io.containerd.cri.v1.runtime".x': 'true'}}}"#,
    );
    let runtime = config(&node)["plugins"]["io.containerd.cri.v1.runtime"].clone();
    assert!(
        config(&node)["version"].as_integer() == Some(3)
            && runtime["x"].as_bool() == Some(true)
            && runtime.get("cni").is_some()
    );

    let node = shaped("{containerd: {skipInstall: true}}");
    assert!(
        !node.files().iter().any(|file| file.path.contains("containerd")) && !node.config.assets.contains_key("runc")
    );
}

#[test]
fn kubelet_is_given_only_the_labels_that_it_may_set() {
    let mut node = node(Role::Node, CgroupVersion::V2);
    node.config.node_labels.extend([("team".into(), "a".into()), ("notkubernetes.io/b".into(), "c".into())]);
    assert!(text(&node, "kubelet.service").contains("\"--node-labels=notkubernetes.io/b=c,team=a\""));
}

#[test]
fn only_a_control_plane_refers_to_an_authoritys_key() {
    let refers = |role| node(role, CgroupVersion::V2).files().iter().any(|file| file.text.contains("ca.key"));
    assert!(refers(Role::ControlPlane) && !refers(Role::Node));
}
