//! The SDK's clients, bound to one cluster.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use aws_sdk_ec2::types::Filter;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use windlass_spec::{CloudLocation, ClusterId, ClusterName, Lockfile};

use crate::api::clients::Api;
use crate::api::ec2_requests::tagged;
use crate::tags;

/// A Route 53 zone.
pub(crate) struct HostedZone {
    pub id: String,
    pub name: String,
}

/// The clients for one cluster's account and region, and what the running command has found there.
pub(crate) struct ClusterClient {
    pub api: Api,
    pub cluster_name: ClusterName,
    pub cluster_id: ClusterId,
    pub location: CloudLocation,
    /// The zone of the cluster's DNS records, once it has been looked up.
    pub zone: OnceCell<HostedZone>,
    /// The properties of each of our resources that has been observed or created, with AWS's ids in
    /// them. The key is the resource's kind and name, as a plan shows them.
    pub known: RefCell<HashMap<String, Value>>,
}

impl ClusterClient {
    pub fn new(
        api: Api,
        cluster_name: ClusterName,
        cluster_id: ClusterId,
        location: CloudLocation,
    ) -> Self {
        Self {
            api,
            cluster_name,
            cluster_id,
            location,
            zone: OnceCell::new(),
            known: RefCell::default(),
        }
    }

    /// Returns an EC2 filter for the resources that are tagged with the cluster's name. It does not
    /// use the cluster's id, so that a conflict with another cluster of this name is seen.
    pub fn name_filter(&self) -> Filter {
        tagged(tags::CLUSTER, self.cluster_name.as_str())
    }

    pub fn is_ours(&self, tags: &Value) -> bool {
        tags[tags::ID] == self.cluster_id.as_str()
    }

    /// Returns made-up ownership tags for a resource that can't have tags, and is known to be ours
    /// in another way.
    pub fn implied_tags(&self, name: &str) -> Value {
        json!({ tags::ID: self.cluster_id, tags::RESOURCE: name })
    }
}

/// Holds a [`ClusterClient`] that is created on first use, because the region and the cluster's id
/// are in the lockfile, which a new cluster does not have yet.
pub(crate) struct LazyClient {
    cluster_name: ClusterName,
    client: OnceCell<ClusterClient>,
}

impl LazyClient {
    pub fn new(cluster_name: &ClusterName) -> Self {
        Self {
            cluster_name: cluster_name.clone(),
            client: OnceCell::new(),
        }
    }

    pub async fn get(&self, lockfile: &Lockfile) -> Result<&ClusterClient> {
        let connect = async || {
            let location = lockfile
                .location
                .clone()
                .context("the cluster's lockfile has no AWS region")?;
            let api = Api::connect(&location.region).await;
            anyhow::Ok(ClusterClient::new(
                api,
                self.cluster_name.clone(),
                lockfile.id.clone(),
                location,
            ))
        };
        let client = self.client.get_or_try_init(connect).await?;
        // A client serves one cluster id. With another lockfile, it would mistake one cluster's
        // resources for the other's.
        ensure!(
            client.cluster_id == lockfile.id,
            "the client of cluster id {} can't be used for {}",
            client.cluster_id,
            lockfile.id
        );
        Ok(client)
    }
}
