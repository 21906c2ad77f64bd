//! The cloud account of a managed cluster, in which its controllers make things that OpenTofu does not know.

use anyhow::Result;
use async_trait::async_trait;
use windlass_plan::{Plan, Step};
use windlass_spec::{Cluster, Lock};

use crate::AccountCheck;
use crate::provider::{Observation, Volume};

/// What is left of a managed cluster.
pub struct ManagedRemains {
    /// The cluster's name in its cloud.
    pub name: String,
    /// The id of the network that was made for it, unless it uses a shared one.
    pub own_network: Option<String>,
    /// While this holds, no other cluster can have `name`.
    pub has_control_plane: bool,
}

/// The provider of a cloud's self-hosted clusters lends its API client to the managed ones through this.
#[async_trait(?Send)]
pub trait CloudAccount {
    /// Whether the account can hold this cluster. It changes nothing.
    async fn check_account(&self, cluster: &Cluster, lock: &Lock) -> Vec<AccountCheck>;

    /// The load balancers that the cluster's controllers have made, with their parts.
    async fn find_load_balancers(
        &self,
        lock: &Lock,
        cluster: &ManagedRemains,
    ) -> Result<Observation>;

    /// Deletes one of those. It is safe to repeat.
    async fn delete_load_balancer(&self, lock: &Lock, step: &Step) -> Result<()>;

    /// The disks that have the cluster's id or `name`, and those of `in_api` that exist.
    async fn find_volumes(&self, lock: &Lock, name: &str, in_api: &[Volume])
    -> Result<Vec<Volume>>;

    async fn delete_disk(&self, lock: &Lock, volume: &Volume) -> Result<()>;

    /// Tags the plan's load balancers and these disks with the cluster's id.
    async fn tag_with_cluster_id(&self, lock: &Lock, plan: &Plan, volumes: &[Volume])
    -> Result<()>;
}
