//! What the manifest says about addons. Their charts, values and needs are the `addons` crate's.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct Addons {
    /// The built-in releases that are switched on.
    pub enabled: BTreeSet<&'static str>,
    /// The cluster's `spec`, with each value in its one proper form.
    pub spec: Value,
    /// Each group's, likewise.
    pub groups: BTreeMap<String, Value>,
    /// The items of `spec.addons`, by name.
    pub items: BTreeMap<String, AddonItem>,
    /// The URL of the registry that mirrors every image.
    pub registry: Option<String>,
    /// The cluster's id, once it has one.
    pub id: String,
    /// As in the lock.
    pub dns_owner: Option<String>,
}

impl Addons {
    /// The release with the network policy that keeps pods from the cloud's metadata server.
    pub const METADATA_POLICY: &'static str = "windlass-metadata-policy";

    /// The values that an item of `spec.addons` gives a release.
    pub fn values_of(&self, release: &str) -> &Value {
        self.items
            .get(release)
            .map_or(&Value::Null, |item| &item.values)
    }

    /// Whether Cilium, if it is the pod network, serves Services and host ports with eBPF.
    pub fn cilium_replaces_kube_proxy(&self) -> bool {
        let value = &self.values_of("cilium")["kubeProxyReplacement"];
        self.spec["networking"]["cilium"]["enableNodePort"] == true
            || self.spec["kubeProxy"]["enabled"] == false
            || *value == true
            || *value == "true"
    }
}

/// Stands in a release for the cloud account, which the control plane that installs it knows.
pub const ACCOUNT: &str = "WINDLASS-ACCOUNT";

/// A release of the operator's, or changes to a built-in one.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct AddonItem {
    pub repository: Option<String>,
    pub chart: Option<String>,
    pub version: Option<String>,
    pub image: Option<String>,
    pub namespace: Option<String>,
    pub values: Value,
    pub objects: Vec<Value>,
    pub after: Vec<String>,
    pub is_pod_network: bool,
    pub timeout_seconds: Option<u32>,
}

/// Named as its section of `spec.networking`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PodNetwork {
    #[default]
    Kubenet,
    Cni,
    Calico,
    Cilium,
    AmazonVpc,
    Flannel,
    /// As kubenet, with each node's range an alias of its machine.
    Gce,
}

impl PodNetwork {
    /// Whether the agent itself gives pods their links.
    pub fn is_built_in(self) -> bool {
        matches!(self, Self::Kubenet | Self::Gce)
    }
}

impl std::fmt::Display for PodNetwork {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
