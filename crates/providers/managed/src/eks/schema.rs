//! The types and attributes of AWS's provider for Terraform.

use serde_json::Value;
use windlass_spec::Lockfile;
use windlass_terraform::json::{items, text_or_empty};

use crate::schema::{CredentialPlugin, PoolSchema, Schema};

pub(crate) const CLUSTER: &str = "aws_eks_cluster";
pub(crate) const VPC: &str = "aws_vpc";
pub(crate) const POOL: &str = "aws_eks_node_group";
pub(crate) const ROLE: &str = "aws_iam_role";
pub(crate) const ADDON: &str = "aws_eks_addon";

/// EKS allows this many characters in a cluster's name.
pub(crate) const LONGEST_NAME: usize = 100;

pub(super) const POOLS: PoolSchema = PoolSchema {
    kind: POOL,
    name: "node_group_name",
    size: "/scaling_config/0/desired_size",
    labels: "/labels",
    node_label: "eks.amazonaws.com/nodegroup",
};

pub(crate) const SCHEMA: Schema = Schema {
    kind: CLUSTER,
    pools: POOLS,
    api_ranges: |cluster| items(&cluster["vpc_config"][0]["public_access_cidrs"]).collect(),
    server: "/endpoint",
    ca: "/certificate_authority/0/data",
    version: "/version",
    credential_plugin,
};

fn credential_plugin(cluster: &Value, lockfile: &Lockfile) -> CredentialPlugin {
    let name = text_or_empty(&cluster["name"]);
    let region = lockfile
        .location
        .as_ref()
        .map_or("", |location| &location.region);
    let arguments = [
        "--region",
        region,
        "eks",
        "get-token",
        "--cluster-name",
        name,
        "--output",
        "json",
    ];
    CredentialPlugin {
        binary: "aws",
        arguments: arguments.map(String::from).into(),
        install_hint: "install the AWS CLI",
        needs_cluster_info: false,
    }
}
