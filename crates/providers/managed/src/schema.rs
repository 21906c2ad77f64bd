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
    /// A JSON pointer into the cluster's attributes, to the API server's address.
    pub server: &'static str,
    /// A JSON pointer to the cluster's CA certificate, in Base64.
    pub ca: &'static str,
    /// A JSON pointer to the control plane's Kubernetes version.
    pub version: &'static str,
    /// Builds the login command from the cluster's attributes and its lockfile.
    pub credential_plugin: fn(&Value, &Lockfile) -> CredentialPlugin,
}

/// How a cloud's Terraform provider describes a pool.
pub(crate) struct PoolSchema {
    /// The Terraform type of a pool.
    pub kind: &'static str,
    /// The attribute that holds the pool's name in the cloud.
    pub name: &'static str,
    /// A JSON pointer into the pool's attributes, to its number of nodes.
    pub size: &'static str,
    /// A JSON pointer to the Kubernetes labels of the pool's nodes.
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
