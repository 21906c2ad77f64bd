//! Where each cloud's Terraform provider keeps the attributes that all three services have.

use serde_json::Value;
use windlass_spec::Lockfile;

/// How a cloud's Terraform provider describes a cluster.
pub(crate) struct Schema {
    /// The Terraform type of the cluster itself.
    pub kind: &'static str,
    pub pools: PoolSchema,
    /// Reads the ranges that may reach the API from the cluster's attributes.
    pub api_ranges: fn(&Value) -> Vec<&Value>,
    /// JSON pointers into those attributes: to the API server, to its CA in Base64, and to its
    /// version.
    pub server: &'static str,
    pub ca: &'static str,
    pub version: &'static str,
    pub credential_plugin: fn(&Value, &Lockfile) -> CredentialPlugin,
}

/// How a cloud's Terraform provider describes a pool.
pub(crate) struct PoolSchema {
    pub kind: &'static str,
    /// The attribute with its name in the cloud.
    pub name: &'static str,
    /// JSON pointers into its attributes: to the number of its nodes, and to their labels.
    pub size: &'static str,
    pub labels: &'static str,
    /// The key of the label in which the cloud gives each node its pool's name.
    pub node_label: &'static str,
}

/// The binary that a kubeconfig runs to log in to the cluster.
pub(crate) struct CredentialPlugin {
    pub binary: &'static str,
    pub arguments: Vec<String>,
    pub install_hint: &'static str,
    /// Whether the plugin is told about the cluster, through `provideClusterInfo`.
    pub needs_cluster_info: bool,
}
