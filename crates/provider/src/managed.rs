//! The traits for managed clusters (EKS, GKE and AKS), whose cloud runs the control plane and boots
//! the nodes.

use anyhow::Result;
use async_trait::async_trait;
use serde_json::Value;
use windlass_plan::{Plan, Step};
use windlass_spec::{Cluster, KubernetesVersion, Lockfile};

use crate::account::AccountCheck;
use crate::disks::Volume;
use crate::infrastructure::Observation;

/// How the Kubernetes API of a managed cluster is found.
#[async_trait(?Send)]
pub trait ManagedApi {
    /// Returns the cluster's control plane, once the cloud has created it.
    async fn control_plane(&self, lockfile: &Lockfile) -> Result<Option<ControlPlane>>;
}

/// A control plane that a cloud runs.
#[derive(Debug, Clone)]
pub struct ControlPlane {
    /// The URL of the API.
    pub server: String,
    /// The CA certificate, in PEM.
    pub ca: String,
    /// The `exec` section of a kubeconfig, which gets a credential from the cloud's own tool.
    pub exec_plugin: Value,
    /// The cloud chooses the patch version, so it is always 0 here.
    pub version: KubernetesVersion,
}

impl ControlPlane {
    pub fn client(&self) -> Result<kube::Client> {
        windlass_k8s::client_through(&self.server, &self.ca, &self.exec_plugin)
    }
}

/// What is left of a managed cluster that is being deleted.
pub struct ManagedRemains {
    /// The cluster's name in its cloud.
    pub name: String,
    /// The id of the network that was created for it, unless it uses a shared one.
    pub dedicated_network: Option<String>,
    /// Whether the control plane still exists. As long as it does, no other cluster can have
    /// `name`.
    pub has_control_plane: bool,
}

/// The cloud account of a managed cluster, in which the cluster's controllers create load balancers
/// and disks that OpenTofu does not know. The provider for self-hosted clusters in the same cloud
/// implements this, because it already has a client for the cloud's API.
#[async_trait(?Send)]
pub trait CloudAccount {
    /// Checks that the account can hold this cluster. It changes nothing.
    async fn check_account(&self, cluster: &Cluster, lockfile: &Lockfile) -> Vec<AccountCheck>;

    /// Finds the load balancers that the cluster's controllers have created, with their target
    /// groups and security groups.
    async fn find_load_balancers(
        &self,
        lockfile: &Lockfile,
        cluster: &ManagedRemains,
    ) -> Result<Observation>;

    /// Deletes one of the resources that were found. This is safe to repeat.
    async fn delete_load_balancer(&self, lockfile: &Lockfile, step: &Step) -> Result<()>;

    /// Finds the disks that are tagged with the cluster's id or `name`, and those of `in_api` that
    /// exist. `in_api` lists the disks that the cluster's PersistentVolumes name.
    async fn find_volumes(
        &self,
        lockfile: &Lockfile,
        name: &str,
        in_api: &[Volume],
    ) -> Result<Vec<Volume>>;

    async fn delete_disk(&self, lockfile: &Lockfile, volume: &Volume) -> Result<()>;

    /// Tags the plan's load balancers and these disks with the cluster's id.
    async fn tag_with_cluster_id(
        &self,
        lockfile: &Lockfile,
        plan: &Plan,
        volumes: &[Volume],
    ) -> Result<()>;
}
