//! What was resolved or assigned once, and must stay the same from then on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::asset::{Architecture, Asset};
use crate::cluster::{AssetSettings, Cloud, Cluster, Network};
use crate::names::{ClusterId, KubernetesVersion};
use crate::place::Place;

/// Stored beside the manifest by the first apply. A newer catalog or default never changes what it holds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lock {
    pub id: ClusterId,
    pub cloud: Cloud,
    pub kubernetes_version: KubernetesVersion,
    /// What `portable` means, while the manifest says that. `upgrade` moves it, and the next apply follows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub portable: Option<KubernetesVersion>,
    pub architecture: Architecture,
    /// The settings from which `assets` was resolved.
    pub asset_settings: AssetSettings,
    pub assets: Vec<Asset>,
    /// For the groups of the other architecture.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_assets: Vec<Asset>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub place: Option<Place>,
    pub network: Network,
    /// The name of each etcd member, by the instance that runs it.
    pub etcd_members: BTreeMap<String, String>,
    /// Once etcd may hold data under the operator's own keys, they must stay.
    pub has_encryption_config: bool,
    /// Absent if the backups are in the state store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup_store: Option<String>,
    /// The owner id under which external-dns keeps, and deletes, DNS records. It has the id that the cluster was first
    /// made with, and stays when the cluster is made again from a backup. Absent if the records go by the name alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_owner: Option<String>,
    /// The host that has the machines of a local cluster whose state is elsewhere.
    pub host: Option<String>,
    /// Where the operator reaches the API. It is empty if the cloud chooses it.
    pub api_host: String,
    pub api_port: u16,
}

impl Lock {
    pub fn new(
        cluster: &Cluster,
        id: ClusterId,
        architecture: Architecture,
        assets: Vec<Asset>,
        (api_host, api_port): (String, u16),
    ) -> Self {
        Self {
            id,
            cloud: cluster.cloud,
            kubernetes_version: cluster.kubernetes_version.clone(),
            portable: cluster
                .is_portable
                .then(|| cluster.kubernetes_version.clone()),
            architecture,
            asset_settings: cluster.assets.clone(),
            assets,
            other_assets: Vec::new(),
            place: cluster.place().cloned(),
            network: cluster.network.clone(),
            etcd_members: cluster.etcd_members.clone(),
            has_encryption_config: cluster.has_encryption_config,
            backup_store: cluster.backup_store.clone(),
            dns_owner: None,
            host: None,
            api_host,
            api_port,
        }
    }

    pub fn assets_for(&self, architecture: Architecture) -> &[Asset] {
        if architecture == self.architecture {
            &self.assets
        } else {
            &self.other_assets
        }
    }

    pub fn api_url(&self) -> String {
        format!("https://{}:{}", self.api_host, self.api_port)
    }
}
