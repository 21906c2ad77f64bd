//! What one command knows about a managed cluster, and how it reaches the cluster's API.

use std::rc::Rc;

use anyhow::Result;
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use windlass_provider::{ControlPlane, DriverVolume, ManagedApi, ProviderContext};
use windlass_spec::{KubernetesVersion, Lockfile, shortened};
use windlass_state::documents;
use windlass_tofu::Tofu;

use crate::eks;
use crate::inputs::MAIN;
use crate::schema::Schema;
use crate::service::Service;

pub(super) struct ManagedProvider {
    pub context: ProviderContext,
    pub service: Service,
    pub tofu: Rc<Tofu>,
}

impl ManagedProvider {
    pub fn new(context: &ProviderContext, service: Service) -> Self {
        Self {
            context: context.clone(),
            tofu: Rc::new(Tofu::new(context, service.special_types())),
            service,
        }
    }

    pub fn name_on_eks(&self) -> String {
        shortened(&self.context.name.dashed(), eks::LONGEST_NAME)
    }

    /// Returns whether the state store still holds the cluster of this lockfile. `lockfile` may
    /// belong to a deleted cluster, while the store holds a newer cluster of the same name.
    async fn is_in_state(&self, lockfile: &Lockfile) -> Result<bool> {
        let stored = self.context.state().read(&documents::lockfile()).await?;
        Ok(stored.is_some_and(|stored| stored.id == lockfile.id))
    }

    /// Returns the attributes that OpenTofu has for the EKS, GKE or AKS cluster resource, if it has
    /// any.
    async fn cluster_attributes(&self, lockfile: &Lockfile) -> Result<Option<Value>> {
        let address = format!("{}.{MAIN}", self.service.schema().kind);
        self.tofu.attributes(&lockfile.id, &address).await
    }

    /// Returns the same as `cluster_attributes`, but `None` if the state store no longer holds the
    /// cluster of this lockfile.
    pub async fn cluster_in_state(&self, lockfile: &Lockfile) -> Result<Option<Value>> {
        if !self.is_in_state(lockfile).await? {
            return Ok(None);
        }
        self.cluster_attributes(lockfile).await
    }

    /// Lists the CSI volumes that the cluster's PersistentVolumes name. The list is empty if the
    /// cluster has been deleted.
    pub async fn volumes_in_api(&self, lockfile: &Lockfile) -> Result<Vec<DriverVolume>> {
        if !self.is_in_state(lockfile).await? {
            return Ok(Vec::new());
        }
        match self.control_plane(lockfile).await? {
            Some(control_plane) => control_plane.driver_volumes().await,
            None => Ok(Vec::new()),
        }
    }
}

/// Reads the API's address, CA and version from OpenTofu's attributes of the `cluster`. Returns
/// `None` for a cluster that is still being created, which lacks some of the attributes.
fn read_control_plane(
    schema: &Schema,
    cluster: &Value,
    lockfile: &Lockfile,
) -> Option<ControlPlane> {
    let text = |pointer: &str| {
        cluster
            .pointer(pointer)?
            .as_str()
            .filter(|text| !text.is_empty())
    };
    let minor = text(schema.version)?.split('.').nth(1)?.parse().ok()?;
    let plugin = (schema.credential_plugin)(cluster, lockfile);
    Some(ControlPlane {
        server: format!(
            "https://{}",
            text(schema.server)?.trim_start_matches("https://")
        ),
        ca: String::from_utf8(BASE64_STANDARD.decode(text(schema.ca)?).ok()?).ok()?,
        version: KubernetesVersion::first_of(minor),
        exec_plugin: json!({
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "command": plugin.binary,
            "args": plugin.arguments,
            "installHint": plugin.install_hint,
            "provideClusterInfo": plugin.needs_cluster_info,
        }),
    })
}

#[async_trait(?Send)]
impl ManagedApi for ManagedProvider {
    async fn control_plane(&self, lockfile: &Lockfile) -> Result<Option<ControlPlane>> {
        let cluster = self.cluster_attributes(lockfile).await?;
        Ok(cluster
            .and_then(|cluster| read_control_plane(self.service.schema(), &cluster, lockfile)))
    }
}
