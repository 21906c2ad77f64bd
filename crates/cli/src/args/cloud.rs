//! The flags for clouds, and for Terraform.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use windlass_spec::{CloudShape, Platform};

/// Reads `--cloud`, which takes the platforms for which flags are enough to make a manifest.
pub fn platform_parser() -> impl TypedValueParser<Value = Platform> {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        let platforms = Platform::ALL
            .iter()
            .filter(|platform| platform.can_be_created_from_flags());
        platforms.map(Platform::to_string).collect()
    });
    PossibleValuesParser::new(NAMES.iter().map(String::as_str))
        .try_map(|name| Platform::named(&name).ok_or("it is not a platform"))
}

#[derive(Debug, Args)]
pub struct TargetFlags {
    /// How to apply: direct calls the cloud, and terraform only writes Terraform files
    #[arg(long, value_parser = ["direct", "terraform"], default_value = "direct")]
    target: String,
    /// The directory for the Terraform files [default: out/terraform]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

impl TargetFlags {
    pub fn is_terraform(&self) -> Result<bool> {
        ensure!(
            self.target == "terraform" || self.out.is_none(),
            "--out needs --target terraform"
        );
        Ok(self.target == "terraform")
    }
}

#[derive(Debug, Args, Default, PartialEq)]
#[command(next_help_heading = "Clouds")]
pub struct CloudFlags {
    /// The region (GKE and AKS)
    #[arg(long)]
    region: Option<String>,
    /// The project ID (GCE and GKE)
    #[arg(long)]
    project: Option<String>,
    /// The subscription ID (AKS)
    #[arg(long, alias = "azure-subscription-id", value_name = "ID")]
    subscription: Option<String>,
    /// An existing service account for all machines (GCE)
    #[arg(long, value_name = "ADDRESS")]
    gce_service_account: Option<String>,
    /// The zones to run workers in
    #[arg(long, value_delimiter = ',')]
    zones: Vec<String>,
    /// The zones to run control planes in [default: spread over --zones]
    #[arg(
        long,
        alias = "master-zones",
        value_name = "ZONES",
        value_delimiter = ','
    )]
    control_plane_zones: Vec<String>,
    /// The network topology; with private, machines have no public address and reach the internet
    /// through NAT [default: public, or private on AKS with --admin-access]
    #[arg(short, long, value_parser = ["public", "private"])]
    topology: Option<String>,
    /// Add a bastion host for SSH access
    #[arg(long)]
    bastion: bool,
    /// The kind of DNS zone for the API's name [default: none, or public with --dns-zone]
    #[arg(long, value_parser = ["public", "private", "none"], ignore_case = true)]
    dns: Option<String>,
    /// The name or ID of the DNS zone for the API's name
    #[arg(long, value_name = "ZONE")]
    dns_zone: Option<String>,
    /// The DNS name of the Kubernetes API
    #[arg(long, alias = "master-public-name", value_name = "NAME")]
    api_public_name: Option<String>,
    /// Whether the API's load balancer is public or internal [default: public]
    #[arg(long, value_parser = ["public", "internal"], ignore_case = true)]
    api_loadbalancer_type: Option<String>,
    /// The ARN of a certificate for the API's load balancer
    #[arg(long, value_name = "ARN")]
    api_ssl_certificate: Option<String>,
    /// The CIDRs that may reach the API [default: everybody]
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    admin_access: Vec<String>,
    /// The CIDRs that may reach SSH [default: those of the API, if --admin-access names ranges or
    /// --ssh-public-key is given; otherwise nobody]
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    ssh_access: Vec<String>,
    /// The ID of an existing network (VPC) to use as a shared network
    #[arg(long, alias = "vpc", value_name = "ID")]
    network_id: Option<String>,
    /// The IDs of existing subnets to use, in the order of --zones
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    subnets: Vec<String>,
    /// The IDs of existing subnets for load balancers and NAT, in the order of --zones
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    utility_subnets: Vec<String>,
    /// Do not add the tags by which the load balancers of Services find subnets
    #[arg(long)]
    disable_subnet_tags: bool,
    /// Tags for every resource
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = pair)]
    cloud_labels: Vec<(String, String)>,
    /// A public s3:// location for the OIDC discovery documents, so that service accounts can
    /// assume IAM roles
    #[arg(long, value_name = "STORE")]
    discovery_store: Option<String>,
    /// Whether machines in public subnets get public addresses [default: true]
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    associate_public_ip: Option<bool>,
    /// The machine image for all nodes
    #[arg(long)]
    image: Option<String>,
    /// The machine image for control planes
    #[arg(long, alias = "master-image", value_name = "IMAGE")]
    control_plane_image: Option<String>,
    /// The machine image for workers
    #[arg(long, value_name = "IMAGE")]
    node_image: Option<String>,
    /// The machine type for control planes
    #[arg(long, alias = "master-size", value_name = "TYPE")]
    control_plane_size: Option<String>,
    /// The machine type for workers
    #[arg(long, value_name = "TYPE")]
    node_size: Option<String>,
    /// The size of a control plane's root disk
    #[arg(long, alias = "master-volume-size", value_name = "GIB")]
    control_plane_volume_size: Option<u32>,
    /// The size of a worker's root disk
    #[arg(long, value_name = "GIB")]
    node_volume_size: Option<u32>,
    /// Additional security groups for control planes
    #[arg(
        long,
        alias = "master-security-groups",
        value_name = "IDS",
        value_delimiter = ','
    )]
    control_plane_security_groups: Option<Vec<String>>,
    /// Additional security groups for workers
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    node_security_groups: Option<Vec<String>>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("write KEY=VALUE")
}

fn capitalised(word: &str) -> String {
    word[..1].to_uppercase() + &word[1..].to_lowercase()
}

impl CloudFlags {
    pub fn shape(&self, network: Option<Ipv4Net>, has_ssh_key: bool) -> CloudShape {
        let dns = self
            .dns
            .as_deref()
            .or(self.dns_zone.as_ref().map(|_| "public"));
        let labels: Value = self.cloud_labels.iter().cloned().collect();
        let cluster = [
            ("project", json!(self.project)),
            ("cloudConfig.azure.subscriptionId", json!(self.subscription)),
            (
                "cloudConfig.gceServiceAccount",
                json!(self.gce_service_account),
            ),
            ("topology.dns.type", json!(dns.map(capitalised))),
            ("dnsZone", json!(self.dns_zone)),
            ("masterPublicName", json!(self.api_public_name)),
            (
                "api.loadBalancer.type",
                json!(self.api_loadbalancer_type.as_deref().map(capitalised)),
            ),
            (
                "api.loadBalancer.sslCertificate",
                json!(self.api_ssl_certificate),
            ),
            ("networkID", json!(self.network_id)),
            (
                "DisableSubnetTags",
                json!(self.disable_subnet_tags.then_some(true)),
            ),
            (
                "cloudLabels",
                json!((!self.cloud_labels.is_empty()).then_some(labels)),
            ),
            (
                "serviceAccountIssuerDiscovery",
                json!(self.discovery_store.as_ref().map(
                    |store| json!({ "discoveryStore": store, "enableAWSOIDCProvider": true })
                )),
            ),
        ];
        let group = |image: &Option<String>,
                     size: &Option<String>,
                     disk: Option<u32>,
                     groups: &Option<Vec<String>>| {
            BTreeMap::from([
                ("image", json!(image.as_ref().or(self.image.as_ref()))),
                ("machineType", json!(size)),
                ("rootVolumeSize", json!(disk)),
                ("additionalSecurityGroups", json!(groups)),
                ("associatePublicIp", json!(self.associate_public_ip)),
            ])
        };
        CloudShape {
            zones: self.zones.clone(),
            region: self.region.clone(),
            control_plane_zones: self.control_plane_zones.clone(),
            is_private: self.topology.as_ref().map(|topology| topology == "private"),
            has_bastion: self.bastion,
            network,
            subnets: self.subnets.clone(),
            utility_subnets: self.utility_subnets.clone(),
            admin_access: self.admin_access.clone(),
            ssh_access: self.ssh_access.clone(),
            has_ssh_key,
            cluster_fields: cluster.into(),
            control_plane_fields: group(
                &self.control_plane_image,
                &self.control_plane_size,
                self.control_plane_volume_size,
                &self.control_plane_security_groups,
            ),
            worker_fields: group(
                &self.node_image,
                &self.node_size,
                self.node_volume_size,
                &self.node_security_groups,
            ),
        }
    }
}
