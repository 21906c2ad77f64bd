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

/// Reaches one cluster's resources in its account, and remembers what one command has found.
pub(crate) struct ClusterClient {
    pub api: Api,
    pub cluster_name: ClusterName,
    pub cluster_id: ClusterId,
    pub location: CloudLocation,
    /// The zone of the cluster's DNS records, once it has been looked up.
    pub zone: OnceCell<HostedZone>,
    /// The properties of what was observed or created, by identity, with AWS's ids in them.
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

    /// Filters by the cluster's name and not by its id, so that a conflict with another cluster of
    /// this name is seen.
    pub fn name_filter(&self) -> Filter {
        tagged(tags::CLUSTER, self.cluster_name.as_str())
    }

    pub fn is_ours(&self, tags: &Value) -> bool {
        tags[tags::ID] == self.cluster_id.as_str()
    }

    /// Stands in for the tags of a resource that can't have any, and is known to be ours in another
    /// way.
    pub fn implied_tags(&self, name: &str) -> Value {
        json!({ tags::ID: self.cluster_id, tags::RESOURCE: name })
    }
}

/// Connects at the first call, because the region and the id are in a lock that may not exist yet.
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

    pub async fn get(&self, lock: &Lockfile) -> Result<&ClusterClient> {
        let connect = async || {
            let location = lock.location.clone().context("the lock names no region")?;
            let api = Api::connect(&location.region).await;
            anyhow::Ok(ClusterClient::new(
                api,
                self.cluster_name.clone(),
                lock.id.clone(),
                location,
            ))
        };
        let client = self.client.get_or_try_init(connect).await?;
        // It would take one cluster's resources for the other's.
        ensure!(
            client.cluster_id == lock.id,
            "the client of cluster id {} can't be used for {}",
            client.cluster_id,
            lock.id
        );
        Ok(client)
    }
}
