//! What the Terraform modules for EKS, GKE and AKS are made from, and the helpers that they share.

use serde_json::{Value, json};
use windlass_spec::managed::{Managed, Pool};
use windlass_spec::{Cluster, Lockfile, Revision, Taint, shortened};
use windlass_tofu::Attributes;

use crate::schema::Schema;

/// The label of a block that a module has only one of, such as the cluster's.
pub(crate) const MAIN: &str = "own";
/// The tag with the cluster's unique id, which proves that a resource is the cluster's. Its key has
/// no slash, because not every cloud allows one.
pub(crate) const CLUSTER_ID_TAG: &str = "windlass-cluster-id";

pub(crate) struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub managed: &'a Managed,
    pub lockfile: &'a Lockfile,
    pub schema: &'static Schema,
    /// The attributes of the resources that exist, by Terraform address. This is absent with
    /// `--target terraform` and in account checks, which don't read OpenTofu's state.
    pub known: Option<&'a Attributes>,
}

impl Inputs<'_> {
    /// The cluster's `spec`, with each value in its canonical form.
    pub fn spec(&self) -> &Value {
        &self.cluster.addons.spec
    }

    pub fn minor(&self) -> String {
        format!("1.{}", self.cluster.kubernetes_version.minor())
    }

    /// Returns the cluster's name in the cloud: with dashes for dots, and at most `limit`
    /// characters.
    pub fn name(&self, limit: usize) -> String {
        shortened(&self.cluster.name.dashed(), limit)
    }

    /// Returns the operator's extra settings for the Terraform provider.
    pub fn extra(&self) -> &Value {
        &self.spec()["target"]["terraform"]["providerExtraConfig"]
    }

    /// Returns a resource's tags: `spec.cloudLabels`, then `more`, and the cluster's id.
    pub fn tags(&self, more: Value) -> Value {
        let all = [&self.spec()["cloudLabels"], &more]
            .into_iter()
            .filter_map(Value::as_object)
            .flatten();
        all.map(|(key, value)| (key.as_str(), value.clone()))
            .chain([(CLUSTER_ID_TAG, json!(self.lockfile.id))])
            .collect()
    }

    /// Returns the time-out for updating or deleting a control plane or a pool. By default, the
    /// Terraform providers give up after about an hour, while the cloud goes on. GKE upgrades one
    /// node at a time and gives each an hour to drain, and one operation may have to wait for those
    /// on the other pools. So this allows an hour for each of the cluster's nodes, in whole days so
    /// that it seldom changes.
    pub fn rollout_timeout(&self) -> String {
        let nodes: u64 = self
            .managed
            .pools
            .iter()
            .map(|pool| u64::from(pool.max_size))
            .sum();
        format!("{}h", nodes.div_ceil(24).max(1) * 24)
    }

    /// The block `timeouts` of a control plane or a pool.
    pub fn timeouts(&self) -> Value {
        json!({ "create": "2h", "update": self.rollout_timeout(), "delete": self.rollout_timeout() })
    }

    pub fn has_private_nodes(&self) -> bool {
        self.managed.subnets.iter().any(|subnet| subnet.is_private)
    }

    /// The attributes of each resource of this type that exists.
    pub fn existing(&self, kind: &str) -> Vec<&Value> {
        let is_of_kind = |address: &str| address.split('.').next() == Some(kind);
        self.known
            .into_iter()
            .flatten()
            .filter(|(address, _)| is_of_kind(address))
            .map(|(_, found)| found)
            .collect()
    }

    /// Returns all attributes of the existing resource with this Terraform type and label, or null.
    pub fn attribute(&self, kind: &str, label: &str) -> &Value {
        self.known
            .and_then(|known| known.get(&format!("{kind}.{label}")))
            .unwrap_or(&Value::Null)
    }
}

/// Hashes the settings that a pool can't change. The hash is part of the pool's name, so that a
/// replacement can exist beside the old pool. Any change to what is hashed would replace the pools
/// of every cluster.
pub(crate) fn hash(pool: &Pool, fixed: &Value) -> String {
    format!("{:.6}", Revision::of(&(&pool.name, fixed)))
}

/// Returns the size of a node's root volume, in GiB.
pub(crate) fn root_size(pool: &Pool) -> u64 {
    pool.spec["rootVolumeSize"].as_u64().unwrap_or(128)
}

pub(crate) fn is_spot(pool: &Pool) -> bool {
    pool.spec["spot"] == true
}

/// Returns the reason that a plan shows for creating the pool.
pub(crate) fn purpose(pool: &Pool) -> String {
    format!("group {} has {} machines", pool.name, pool.machine_type)
}

/// A pool's taints, in the form that AWS and Google use.
pub(crate) fn taints(pool: &Pool) -> Vec<Value> {
    let effect = |taint: &Taint| {
        taint
            .effect
            .replace("No", "No_")
            .replace("Prefer", "Prefer_")
            .to_uppercase()
    };
    pool.taints
        .iter()
        .map(|taint| json!({ "key": taint.key, "value": taint.value, "effect": effect(taint) }))
        .collect()
}

pub(crate) fn merged(mut body: Value, more: Value) -> Value {
    more.as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| body[key] = value.clone());
    body
}
