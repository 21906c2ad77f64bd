//! kubelet's unit, its config and its image credential provider.

use serde_json::json;
use windlass_protocol::CgroupVersion;

use super::File;
use super::{Node, Service, containerd, kubeconfig, resources, set_at, shutdown};
use crate::paths;

pub(super) fn files(node: &Node) -> Vec<File> {
    let mut settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {
            "anonymous": { "enabled": false },
            "webhook": { "enabled": true },
            "x509": { "clientCAFile": paths::certificate("ca") },
        },
        "authorization": { "mode": "Webhook" },
        "readOnlyPort": 0,
        "tlsCertFile": paths::certificate("kubelet-server"),
        "tlsPrivateKeyFile": paths::key("kubelet-server"),
        "containerRuntimeEndpoint": format!("unix://{}", containerd::socket(node)),
        "cgroupDriver": node.config.settings.cgroup_driver,
        "clusterDNS": [node.config.network.dns_service()],
        "clusterDomain": node.config.network.dns_domain,
        "resolvConf": node.facts.resolver,
        "registerWithTaints": node.config.taints,
    });
    if node.facts.cgroups == CgroupVersion::V1 {
        // From 1.35 on, kubelet refuses v1 unless it is told not to.
        settings["failCgroupV1"] = json!(false);
    }
    if !node.facts.can_measure_disk {
        settings["localStorageCapacityIsolation"] = json!(false);
    }
    if !node.facts.can_lower_oom_score {
        settings["oomScoreAdj"] = json!(0);
    }
    if let Some(bytes) = resources::memory_kept_from_pods(node) {
        settings["kubeReserved"] = json!({ "memory": bytes.to_string() });
    }
    for (name, period) in shutdown::kubelet_defaults(node) {
        settings[name] = json!(period);
    }
    for (path, value) in node.component(Service::Kubelet).config {
        set_at(&mut settings, path.split('.'), value);
    }
    let config = File::new(paths::config("kubelet.json"), format!("{settings:#}\n"));
    let kubeconfig = kubeconfig("kubelet");
    // The control plane registers the node with all its labels. These count if kubelet has to
    // register it again.
    let labels = node
        .config
        .node_labels
        .iter()
        .filter(|(key, _)| may_set_itself(key));
    let labels: Vec<String> = labels
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    let address = node.facts.address.to_string();
    let labels = labels.join(",");
    let login = registry_login(node);
    let mut flags = vec![
        ("config", config.path.as_str()),
        ("kubeconfig", &kubeconfig.path),
        ("hostname-override", &node.name),
        ("node-ip", &address),
        ("node-labels", &labels),
    ];
    if let Some(file) = &login {
        flags.extend([
            ("image-credential-provider-config", file.path.as_str()),
            ("image-credential-provider-bin-dir", agent().0),
        ]);
    }
    [node.unit(Service::Kubelet, &flags, &[]), config, kubeconfig]
        .into_iter()
        .chain(login)
        .collect()
}

/// The directory and the file name of the agent's binary.
fn agent() -> (&'static str, &'static str) {
    paths::AGENT.rsplit_once('/').unwrap_or_default()
}

/// Configures the agent as kubelet's credential provider for the cloud's registries, if there are
/// any.
fn registry_login(node: &Node) -> Option<File> {
    let registries = &node.config.settings.cloud_registries;
    let provider = json!({
        "name": agent().1, "args": ["node", "registry-login"], "matchImages": registries,
        "apiVersion": super::CREDENTIAL_PROVIDER_API, "defaultCacheDuration": "1m",
    });
    let settings = json!({ "apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider] });
    (!registries.is_empty()).then(|| {
        File::new(
            paths::config("registry-login.json"),
            format!("{settings:#}\n"),
        )
    })
}

/// Whether kubelet may set this label on its own Node. It does not start with most labels of
/// Kubernetes' own domains.
fn may_set_itself(label: &str) -> bool {
    let domain = format!(
        ".{}",
        label.split_once('/').map_or("", |(domain, _)| domain)
    );
    !domain.ends_with(".kubernetes.io") && !domain.ends_with(".k8s.io")
}
