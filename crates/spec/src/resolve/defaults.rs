//! A manifest with its defaults written out.

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::diagnostic::Diagnostics;
use crate::kind::Kind;
use crate::lockfile::Lockfile;
use crate::manifest::{Manifest, at};

impl Manifest {
    /// The result describes the same cluster, so storing it changes no plan.
    pub fn with_defaults(&self, lock: Option<&Lockfile>) -> Result<Self, Diagnostics> {
        let (cluster, _) = self.resolve(lock)?;
        let mut values = self.values();
        for (document, value) in self.documents.iter().zip(&mut values) {
            let group = cluster
                .groups
                .iter()
                .find(|group| group.name == document.name());
            let defaults = match (document.kind(), group) {
                (Kind::Cluster, _) => of_cluster(&cluster, lock, &value["spec"]),
                (Kind::InstanceGroup, Some(group)) if group.hosts.is_none() => {
                    vec![
                        ("minSize", json!(group.size)),
                        ("maxSize", json!(group.max_size)),
                    ]
                }
                _ => Vec::new(),
            };
            for (path, default) in defaults
                .into_iter()
                .filter(|(_, default)| !default.is_null())
            {
                if let Some(field) = at(&mut value["spec"], path).filter(|field| field.is_null()) {
                    *field = default;
                }
            }
        }
        Self::from_values("the manifest, with its defaults", &values)
    }
}

fn of_cluster(
    cluster: &Cluster,
    lock: Option<&Lockfile>,
    spec: &Value,
) -> Vec<(&'static str, Value)> {
    let network = &cluster.network;
    let is_local = cluster.platform.traits().is_local;
    if cluster.platform.is_managed() {
        return vec![(
            "kubernetesVersion",
            json!(format!("1.{}", cluster.kubernetes_version.minor())),
        )];
    }
    let is_rbac = spec["authorization"]["alwaysAllow"].is_null();
    vec![
        ("kubernetesVersion", json!(cluster.kubernetes_version)),
        (
            "local.isolated",
            json!(cluster.local().map(|local| local.isolated)),
        ),
        (
            "local.apiPort",
            json!(lock.filter(|_| is_local).map(|lock| lock.api_port)),
        ),
        (
            "networkCIDR",
            json!(Some(network.nodes).filter(|range| range.prefix_len() > 0)),
        ),
        ("nonMasqueradeCIDR", json!(network.non_masquerade)),
        ("podCIDR", json!(network.pods)),
        ("serviceClusterIPRange", json!(network.services)),
        ("clusterDNSDomain", json!(network.dns_domain)),
        ("networking", json!({ network.provider.to_string(): {} })),
        (
            if is_rbac {
                "authorization.rbac"
            } else {
                "authorization.alwaysAllow"
            },
            json!({}),
        ),
        ("etcdClusters", json!([{ "name": "main" }])),
        ("kubeDNS.provider", json!("CoreDNS")),
        ("kubelet.cgroupDriver", json!("systemd")),
        ("encryptionConfig", json!(cluster.has_encryption_config)),
    ]
}
