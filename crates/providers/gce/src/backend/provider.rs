//! What one command remembers about a cluster on GCE, and the small traits that only pass a call
//! on.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use serde_json::Value;
use windlass_hint::hinted;
use windlass_plan::Plan;
use windlass_protocol::PUBLIC_PORT;
use windlass_provider::{
    AccountCheck, AccountChecker, ApiAccess, ApiEndpoint, ApiLogin, PersistentDisks, PlanCheck,
    ProviderContext, Volume, api_address,
};
use windlass_spec::gce::Gce;
use windlass_spec::{Cluster, Lockfile};
use windlass_terraform::json::text_or_empty;
use windlass_tofu::{SpecialTypes, Tofu};

use crate::account;
use crate::api::cluster::ClusterClient;
use crate::deletion::persistent_volumes;
use crate::identity::token::GoogleKeys;
use crate::terraform_types::GRANT_TYPES;

pub(super) struct GceProvider {
    pub context: ProviderContext,
    pub tofu: Tofu,
    client: OnceCell<ClusterClient>,
    /// The launch settings of each instance template that has been read, by the template's name. A
    /// template never changes under its name.
    pub templates: RefCell<HashMap<String, Value>>,
    pub google_keys: GoogleKeys,
    /// The instances, listed once to check the signatures of all the logs that they upload for one
    /// `windlass toolbox dump`.
    pub uploading_instances: tokio::sync::OnceCell<Vec<Value>>,
    /// Whether this command has checked that the API's DNS record is still the cluster's.
    pub has_checked_dns_record: Cell<bool>,
}

pub(super) fn project(lockfile: &Lockfile) -> Result<&str> {
    let location = lockfile
        .location
        .as_ref()
        .context("the cluster's lockfile names no Google Cloud project")?;
    Ok(&location.project)
}

/// Returns the GCE part of the resolved manifest.
pub(super) fn settings(cluster: &Cluster) -> Result<&Gce> {
    cluster.gce().context("the cluster is not on GCE")
}

impl GceProvider {
    pub fn new(context: &ProviderContext) -> Self {
        Self {
            context: context.clone(),
            tofu: Tofu::new(
                context,
                SpecialTypes {
                    parts: &[],
                    grants: GRANT_TYPES,
                },
            ),
            client: OnceCell::new(),
            templates: RefCell::default(),
            google_keys: GoogleKeys::new(context.store.access()),
            uploading_instances: tokio::sync::OnceCell::new(),
            has_checked_dns_record: Cell::new(false),
        }
    }

    /// The client is created at the first call, because it needs a lockfile that may not exist yet.
    pub fn client(&self, lockfile: &Lockfile) -> Result<&ClusterClient> {
        if let Some(client) = self.client.get() {
            // A client serves one cluster id. With another lockfile, it would mistake one cluster's
            // resources for the other's.
            ensure!(
                client.cluster_id == lockfile.id,
                "the client of cluster id {} can't be used for {}",
                client.cluster_id,
                lockfile.id
            );
            return Ok(client);
        }
        let client = ClusterClient::new(self.context.store.access(), lockfile)?;
        Ok(self.client.get_or_init(|| client))
    }
}

#[async_trait(?Send)]
impl ApiAccess for GceProvider {
    fn endpoint(&self, cluster: &Cluster, _: Option<&Lockfile>) -> Result<ApiEndpoint> {
        Ok(ApiEndpoint {
            host: settings(cluster)?.api_name.clone().unwrap_or_default(),
            port: PUBLIC_PORT,
        })
    }

    /// Returns the address of the API's load balancer. If there are two, because it is changing
    /// between public and internal, this is the newer one.
    async fn find_host(&self, lockfile: &Lockfile) -> Result<String> {
        let client = self.client(lockfile)?;
        let addresses = client.addresses().await?;
        let created_at = |address: &&Value| {
            text_or_empty(&address["creationTimestamp"])
                .parse::<jiff::Timestamp>()
                .ok()
        };
        let Some(newest) = addresses.iter().max_by_key(created_at) else {
            bail!(hinted(
                format!(
                    "the API's load balancer has no address in {}",
                    client.region
                ),
                "run `windlass update cluster --yes` to create it"
            ));
        };
        Ok(text_or_empty(&newest["address"]).into())
    }

    async fn connect(&self, lockfile: &Lockfile, login: ApiLogin<'_>) -> Result<kube::Client> {
        api_address(self, lockfile).await?.connect(login)
    }
}

#[async_trait(?Send)]
impl AccountChecker for GceProvider {
    async fn check_account(&self, cluster: &Cluster, lockfile: &Lockfile) -> Vec<AccountCheck> {
        let state = self.context.state().to_string();
        account::check_cluster(self.context.store.access(), cluster, lockfile, &state).await
    }
}

#[async_trait(?Send)]
impl PlanCheck for GceProvider {
    async fn check_plan(&self, plan: &Plan) -> Result<()> {
        account::require_uniform_access(self.context.store.access(), plan).await
    }
}

#[async_trait(?Send)]
impl PersistentDisks for GceProvider {
    async fn list_disks(&self, lockfile: &Lockfile) -> Result<Vec<Volume>> {
        persistent_volumes::list(self.client(lockfile)?, &self.context.name).await
    }

    async fn delete_disk(&self, lockfile: &Lockfile, volume: &Volume) -> Result<()> {
        persistent_volumes::delete(self.client(lockfile)?, volume).await
    }
}
