//! Collecting the planner's input from the store and the provider. Nothing is decided here, and
//! nothing is written.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use anyhow::Result;
use futures::future::try_join_all;
use windlass_plan::cluster::{
    self, BastionState, MachineKind, ManagedSnapshot, Resources, SelfHostedSnapshot, UpgradeAnswer,
};
use windlass_plan::configs::ConfigSet;
use windlass_plan::{Desired, ResourceId, diff};
use windlass_provider::{Backend, InventoryRequest, Machine, ResourceInventory, SelfHosted};
use windlass_spec::{Cluster, Lockfile};
use windlass_state::Prefix;
use windlass_state::documents::{self, ETCD_CLUSTERS, NodeRecord, discovery};

use super::image_checks::check_images;
use crate::keys::observe_keys;
use crate::keys::synced_keys;
use crate::keystore::inventory;
use crate::nodes::node_set::NodeSet;
use crate::session::Session;

/// Who plans the provider's resources.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Direct,
    /// The cloud is not asked what exists, so the plan has only the steps on the state.
    Terraform,
}

pub(super) struct Collector<'a> {
    pub session: &'a Session,
    pub backend: &'a Backend,
    pub cluster: &'a Cluster,
    pub stored_lock: Option<&'a Lockfile>,
    pub lock: &'a Lockfile,
    pub agent: &'a str,
    pub target: Target,
}

impl Collector<'_> {
    pub async fn managed(&self) -> Result<ManagedSnapshot> {
        let provider_inventory = self.inventory().await?;
        let locked_version = self.stored_lock.map(|lock| lock.kubernetes_version.clone());
        let is_upgrade = locked_version
            .as_ref()
            .is_some_and(|locked| *locked != self.cluster.kubernetes_version);
        let control_plane = if self.target == Target::Direct || is_upgrade {
            self.backend.control_plane(self.lock).await?
        } else {
            None
        };
        Ok(ManagedSnapshot {
            resources: Resources {
                desired: provider_inventory.desired,
                observed: provider_inventory.observation.resources,
            },
            locked_version,
            control_plane_version: control_plane.map(|control_plane| control_plane.version),
            upgrade_answer: UpgradeAnswer::default(),
        })
    }

    /// The node set has the whole records and reports, which a roll after the plan needs.
    pub async fn self_hosted(&self, backend: &SelfHosted) -> Result<(SelfHostedSnapshot, NodeSet)> {
        let state = self.session.state();
        let storage = backend.storage.node_storage(self.lock);
        let machines_state = storage.copy.as_ref().unwrap_or(&state);
        let inventory = inventory(self.session).await?;
        let active_revisions = documents::read_active_revisions(&state).await?;

        let receipt_key = documents::key_sync::receipt();
        let (provider_inventory, is_agent_available, key_sync_receipt) = tokio::try_join!(
            self.inventory(),
            self.is_agent_available(backend, machines_state),
            async { anyhow::Ok(storage.keys.read(&receipt_key).await?) },
        )?;
        if backend.machines.scaling_groups().is_some() {
            check_images(
                self.session,
                self.cluster,
                self.lock,
                backend,
                self.target == Target::Direct,
            )
            .await?;
        }
        let node_records = read_node_records(backend, machines_state, &provider_inventory).await?;
        let ResourceInventory {
            desired,
            mut observation,
        } = provider_inventory;
        set_next_templates(backend, &desired, &mut observation.machines);
        let node_set = NodeSet::new(
            node_records,
            observation.machines,
            self.stored_lock,
            self.backend,
        );

        let etcd_key = documents::etcd(ETCD_CLUSTERS[0]);
        let desired_ids = desired.iter().map(|resource| &resource.id);
        let mut snapshot = SelfHostedSnapshot {
            lock: self.lock.clone(),
            machine_kind: machine_kind(backend, &node_set),
            machine_traits: backend.machine_traits,
            node_storage: desired_ids
                .filter(|id| storage.is_in(id))
                .cloned()
                .collect(),
            nodes: node_set.node_states(),
            bastions: self.bastions(backend, &desired).await?,
            resources: Resources {
                desired,
                observed: observation.resources,
            },
            configs: ConfigSet::default(),
            addon_lists: BTreeMap::new(),
            etcd_record: machines_state.read(&etcd_key).await?,
            stored_etcd_record: state.read(&etcd_key).await?,
            keys: observe_keys(
                self.session,
                &inventory,
                &self.cluster.keys,
                active_revisions.is_some(),
            )
            .await?,
            active_revisions,
            secrets: inventory.current_secrets(),
            synced_keys: synced_keys(self.session, &storage).await?,
            key_sync_receipt,
            agent_checksum: self.agent.into(),
            is_agent_available,
            upgrade_answer: UpgradeAnswer::default(),
        };
        read_needed_documents(&state, self.cluster, &mut snapshot).await?;
        Ok((snapshot, node_set))
    }

    async fn inventory(&self) -> Result<ResourceInventory> {
        if self.target == Target::Terraform {
            return Ok(ResourceInventory::default());
        }
        let request = InventoryRequest {
            cluster: self.cluster,
            lock: self.lock,
            agent: self.agent,
        };
        self.backend.infrastructure().inventory(request).await
    }

    /// Hosts are sent the agent with their other binaries, and an agent that no group runs is not
    /// uploaded.
    async fn is_agent_available(
        &self,
        backend: &SelfHosted,
        machines_state: &Prefix,
    ) -> Result<bool> {
        if backend.machines.hosts().is_some()
            || cluster::unpinned_architectures(self.cluster, self.lock).is_empty()
        {
            return Ok(true);
        }
        Ok(machines_state
            .discovery()
            .has_file(&discovery::agent(self.agent))
            .await?)
    }

    /// This makes no call for a cluster without bastions.
    async fn bastions(
        &self,
        backend: &SelfHosted,
        desired: &[Desired],
    ) -> Result<Vec<BastionState>> {
        let (Some(bastions), Some(groups)) = (&backend.bastions, backend.machines.scaling_groups())
        else {
            return Ok(Vec::new());
        };
        if self.target == Target::Terraform
            || self.stored_lock.is_none()
            || self.cluster.bastion_groups().is_empty()
        {
            return Ok(Vec::new());
        }
        let mut states = Vec::new();
        for bastion in bastions.list_bastions(self.lock).await? {
            let template_changes = match groups.template(desired, &bastion.group) {
                Some(template) if !template.is_null() => {
                    diff("", &bastion.launched_with, &template)
                }
                _ => Vec::new(),
            };
            states.push(BastionState {
                name: bastion.name,
                group: bastion.group,
                template_changes,
            });
        }
        Ok(states)
    }
}

/// Scaling groups may have thousands of machines, and their records matter only to a plan that
/// deletes something.
async fn read_node_records(
    backend: &SelfHosted,
    machines_state: &Prefix,
    provider_inventory: &ResourceInventory,
) -> Result<BTreeMap<String, NodeRecord>> {
    let desired: HashSet<&ResourceId> = provider_inventory
        .desired
        .iter()
        .map(|resource| &resource.id)
        .collect();
    let deletes = provider_inventory
        .observation
        .resources
        .iter()
        .any(|resource| !desired.contains(&resource.id));
    if backend.machines.scaling_groups().is_some() && !deletes {
        return Ok(BTreeMap::new());
    }
    Ok(documents::node_records(machines_state).await?)
}

/// A machine is stale if it differs from the template that its group has after the plan, not from
/// the present one.
fn set_next_templates(backend: &SelfHosted, desired: &[Desired], machines: &mut [Machine]) {
    let Some(groups) = backend.machines.scaling_groups() else {
        return;
    };
    for machine in machines {
        if let Some(in_group) = &mut machine.in_group
            && let Some(template) = groups.template(desired, &machine.instance.group)
        {
            in_group.template = template;
        }
    }
}

fn machine_kind(backend: &SelfHosted, node_set: &NodeSet) -> MachineKind {
    let Some(groups) = backend.machines.scaling_groups() else {
        return MachineKind::Named;
    };
    let resources = node_set
        .node_records
        .values()
        .filter_map(|record| Some((record.group.clone(), groups.resource(&record.group)?)))
        .collect();
    MachineKind::ScalingGroups { resources }
}

/// A document that the store lacks is left out. The planner fails if it can't do without that.
async fn read_needed_documents(
    state: &Prefix,
    cluster: &Cluster,
    snapshot: &mut SelfHostedSnapshot,
) -> Result<()> {
    let needed = cluster::needed_documents(cluster, snapshot);
    let config_keys: Vec<_> = needed.configs.iter().map(documents::node_config).collect();
    let addon_keys: Vec<_> = needed.addon_lists.iter().map(documents::addons).collect();
    let (configs, addon_lists) = tokio::try_join!(
        try_join_all(config_keys.iter().map(|key| state.read(key))),
        try_join_all(addon_keys.iter().map(|key| state.read(key))),
    )?;
    for (revision, config) in needed.configs.into_iter().zip(configs) {
        if let Some(config) = config {
            snapshot.configs.insert(revision, Rc::new(config));
        }
    }
    for (revision, list) in needed.addon_lists.into_iter().zip(addon_lists) {
        if let Some(list) = list {
            snapshot.addon_lists.insert(revision, list);
        }
    }
    Ok(())
}
