//! The phase that works out what the manifest asks for, whatever the cluster runs now.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use windlass_spec::{Cluster, NodeConfig, Revision};

use super::error::Error;
use super::snapshot::SelfHostedSnapshot;
use crate::configs::ConfigSet;

/// The configs and addons that the cluster ends up with, once every roll is over.
pub(super) struct Targets {
    /// The revision (the hash) of each instance group's NodeConfig.
    pub configs: BTreeMap<String, Revision>,
    /// The addon list: the core Kubernetes objects, and the Helm releases.
    pub addons: Vec<Value>,
    /// The hash of `addons`.
    pub addons_revision: Revision,
}

/// The stored documents that a snapshot refers to, and that can't be derived from the manifest.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct NeededDocuments {
    pub configs: BTreeSet<Revision>,
    pub addon_lists: BTreeSet<Revision>,
}

impl Targets {
    /// Works out the targets from the manifest, and adds each group's config to `configs`.
    pub fn new(cluster: &Cluster, snapshot: &SelfHostedSnapshot, configs: &mut ConfigSet) -> Self {
        let addons = addon_list(cluster, cluster.kubernetes_version.minor());
        Self {
            configs: Self::add_configs(cluster, snapshot, configs),
            addons_revision: Revision::of(&addons),
            addons,
        }
    }

    /// Adds each group's config to `configs`, and returns the revisions by group.
    pub fn add_configs(
        cluster: &Cluster,
        snapshot: &SelfHostedSnapshot,
        configs: &mut ConfigSet,
    ) -> BTreeMap<String, Revision> {
        let mut by_group = BTreeMap::new();
        for group in &cluster.groups {
            let config = NodeConfig::new(
                cluster,
                group,
                &snapshot.lockfile,
                snapshot.machine_traits,
                &snapshot.secrets,
            );
            by_group.insert(group.name.clone(), configs.add(config));
        }
        by_group
    }

    /// Returns the addon list that has this revision. A list is named by its hash, so if that is
    /// the target's, the stored copy is not needed.
    pub fn stored_addons(
        &self,
        snapshot: &SelfHostedSnapshot,
        revision: &Revision,
    ) -> Result<Vec<Value>, Error> {
        if *revision == self.addons_revision {
            return Ok(self.addons.clone());
        }
        let stored = snapshot.addon_lists.get(revision).cloned();
        stored.ok_or_else(|| Error::MissingAddons(revision.clone()))
    }
}

/// The core objects, and the Helm releases that suit API servers of this minor version.
pub(super) fn addon_list(cluster: &Cluster, minor: u32) -> Vec<Value> {
    let mut list = windlass_addons::core_objects(cluster);
    for addon in windlass_addons::addons(cluster, minor) {
        list.push(addon.release.to_item());
    }
    list
}

/// Says which documents must be read into the snapshot before it can be planned from. A cluster
/// that is up to date needs none.
pub fn needed_documents(cluster: &Cluster, snapshot: &SelfHostedSnapshot) -> NeededDocuments {
    let mut needed = NeededDocuments::default();
    if let Some(active) = &snapshot.active_revisions {
        needed.configs.extend(active.revisions().cloned());
        needed.addon_lists.insert(active.addons.clone());
        needed.addon_lists.insert(active.target_addons().clone());
    }
    for machine in snapshot.nodes.iter().flat_map(|node| &node.machine) {
        let revision = machine.booted_with.as_ref().or(machine.granted.as_ref());
        needed.configs.extend(revision.cloned());
    }
    let targets = Targets::new(cluster, snapshot, &mut ConfigSet::default());
    for revision in targets.configs.values() {
        needed.configs.remove(revision);
    }
    needed.addon_lists.remove(&targets.addons_revision);
    needed
}
