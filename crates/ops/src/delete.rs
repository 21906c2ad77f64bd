//! Deleting a cluster is a plan toward the empty graph.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use windlass_plan::{Observed, Plan, ResourceId, Step};
use windlass_state::Lease;

use crate::provider::{Observation, Unproven, Volume};
use crate::session::Session;
use crate::volumes::{ClusterVolume, PERSISTENT_VOLUME};

const STATE: &str = "state";
const BACKUPS: &str = "backups";

/// How much of a cluster goes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extent {
    /// All but the state is left alone.
    pub unregister: bool,
    /// Also those of earlier clusters of this name, and the keys that are kept for them.
    pub backups: bool,
    /// The disks of its PersistentVolumes, and of those of earlier clusters of this name.
    pub volumes: bool,
}

/// What a deletion removes, and what it leaves.
pub struct DeletionPreview {
    pub plan: Plan,
    /// The disks of PersistentVolumes that stay.
    pub kept_volumes: Vec<Volume>,
    /// These stay too, because nothing proves that they are this cluster's.
    pub unproven: Vec<Unproven>,
    deleted_volumes: Vec<ClusterVolume>,
    /// Those of this cluster, whether they stay or not.
    proven_volumes: Vec<Volume>,
}

impl Session {
    /// Needs only the lock, so a manifest that no longer passes the checks can still be deleted.
    pub async fn preview_deletion(&self, extent: Extent) -> Result<DeletionPreview> {
        let lock = self.stored_lock().await?;
        if !extent.unregister {
            self.require_whole_state().await?;
        }
        let has_state = lock.is_some() || self.state().holds_cluster().await?;
        let backups = if extent.backups {
            self.backups_to_delete().await?
        } else {
            None
        };
        let volumes = if extent.unregister {
            Vec::new()
        } else {
            self.find_volumes(lock.as_ref()).await?
        };
        if let Some(lock) = lock.as_ref().filter(|_| extent.volumes) {
            self.require_one_meaning(lock, &volumes)?;
        }
        if let Some(lock) = lock
            .as_ref()
            .filter(|_| !extent.volumes && !extent.unregister)
        {
            self.provider(lock.cloud)?
                .check_volumes_can_stay(lock)
                .await?;
        }
        let proven = volumes
            .iter()
            .filter(|found| found.volume.is_proven && Some(&found.lock) == lock.as_ref());
        let proven_volumes = proven.map(|found| found.volume.clone()).collect();
        let (deleted_volumes, kept_volumes): (Vec<_>, Vec<_>) = volumes
            .into_iter()
            .partition(|found| extent.volumes && found.volume.is_proven);
        ensure!(
            has_state || backups.is_some() || !deleted_volumes.is_empty(),
            self.not_found()
        );
        let observation = match &lock {
            Some(lock) if extent.unregister => {
                self.ui.warn(&format!(
                    "warning: the machines of cluster id {} stay, and Windlass can no longer manage them",
                    lock.id
                ));
                Observation::default()
            }
            Some(lock) => self.provider(lock.cloud)?.observe(lock).await?,
            None => Observation::default(),
        };

        // The state goes last: without it, nothing could prove what is ours. The backups and the volumes go before it,
        // once no machine can add a backup or hold a disk.
        let state = has_state.then(|| Observed::new(ResourceId::new(STATE, &self.name), json!({})));
        let data = backups
            .into_iter()
            .chain(deleted_volumes.iter().map(ClusterVolume::observed));
        let mut observed = Vec::from_iter(state.clone());
        observed.extend(
            data.map(|resource| resource.needs(state.iter().map(|state| state.id.clone()))),
        );
        let last: Vec<ResourceId> = observed
            .iter()
            .map(|resource| resource.id.clone())
            .collect();
        observed.extend(
            observation
                .resources
                .into_iter()
                .map(|resource| resource.needs(last.clone())),
        );
        let mut plan = windlass_plan::plan(&[], &observed)?;
        for step in plan
            .steps
            .iter_mut()
            .filter(|step| step.resource.kind == PERSISTENT_VOLUME)
        {
            if let Some(claim) = step.properties["claim"].as_str() {
                step.reason = format!("it holds the data of PersistentVolumeClaim {claim}");
            }
        }
        let kept_volumes = kept_volumes.into_iter().map(|found| found.volume).collect();
        Ok(DeletionPreview {
            plan,
            kept_volumes,
            unproven: observation.unproven,
            deleted_volumes,
            proven_volumes,
        })
    }

    async fn backups_to_delete(&self) -> Result<Option<Observed>> {
        let listed = self.backups().await?;
        let spared = self.namesakes().await?;
        let count = listed
            .iter()
            .filter(|listed| !spared.contains(&listed.backup.cluster_id))
            .count();
        if count < listed.len() {
            self.ui.warn(&format!(
                "warning: {} backups stay: they are of another cluster {}, which may still exist",
                listed.len() - count,
                self.name
            ));
        }
        Ok((count > 0).then(|| {
            Observed::new(
                ResourceId::new(BACKUPS, &self.name),
                json!({ "count": count }),
            )
        }))
    }

    /// Returns how many backups stay.
    pub async fn delete(
        &self,
        preview: &DeletionPreview,
        extent: Extent,
        lease: &Lease,
    ) -> Result<usize> {
        let plan = &preview.plan;
        if !extent.backups {
            match self.store_backups().await {
                Err(error) if extent.unregister => self.ui.warn(&format!(
                    "warning: the backups stay as they are: {}",
                    crate::first_line(&error)
                )),
                stored => stored.context(
                    "the backups can't be kept\nhint: fix that, or add --delete-backups",
                )?,
            }
            let stranded = self.stranded_backups().await?;
            ensure!(
                stranded == 0 || extent.unregister,
                "{stranded} backups are only with the machines, because Vault holds no files\nhint: set a backupStore and apply it, or add --delete-backups"
            );
        }
        let lock = self.stored_lock().await?;
        let provider = lock
            .as_ref()
            .map(|lock| self.provider(lock.cloud))
            .transpose()?;
        if let Some(provider) = &provider {
            provider.check(plan, &*self.ui).await?;
        }
        let mut of_cloud = None;
        if let Some((provider, lock)) = provider
            .as_ref()
            .zip(lock.as_ref())
            .filter(|_| !extent.unregister)
        {
            of_cloud = provider
                .control_plane(lock)
                .await?
                .map(|control_plane| control_plane.authority);
            lease.check().await?;
            provider
                .record_ownership(lock, plan, &preview.proven_volumes)
                .await?;
        }
        let run = async |step: &Step| {
            if let Some(found) = preview
                .deleted_volumes
                .iter()
                .find(|found| found.id() == step.resource)
            {
                return self
                    .provider(found.lock.cloud)?
                    .delete_volume(&found.lock, &found.volume)
                    .await;
            }
            match provider.as_ref().zip(lock.as_ref()) {
                _ if step.resource.kind == BACKUPS => self.erase_backups().await,
                Some((provider, lock)) if step.resource.kind != STATE => {
                    provider.execute(step, lock, None).await
                }
                _ => {
                    if !extent.unregister {
                        self.record_remaining_volumes(lock.as_ref()).await?;
                    }
                    self.erase(extent, of_cloud.clone(), lease).await
                }
            }
        };
        self.carry_out(
            plan,
            provider.as_ref().and_then(|provider| provider.engine()),
            lease,
            run,
        )
        .await?;
        if extent.volumes && !plan.steps.iter().any(|step| step.resource.kind == STATE) {
            self.record_remaining_volumes(None).await?;
        }
        Ok(self.backups().await?.len())
    }

    /// A cluster that still runs keeps its kubeconfig entries, which are the last way into it.
    async fn erase(&self, extent: Extent, of_cloud: Option<String>, lease: &Lease) -> Result<()> {
        let (inventory, still_runs) = (self.inventory().await?, extent.unregister);
        let (authority, needs_keys) = (
            inventory
                .all_authorities()
                .or(of_cloud)
                .filter(|_| !still_runs),
            self.leave_kit(extent).await?,
        );
        for error in authority
            .iter()
            .flat_map(|authority| self.kubeconfigs.remove(&self.name, authority))
        {
            self.ui.warn(&format!(
                "warning: a kubeconfig may keep the cluster's entries: {:#}",
                anyhow::Error::new(error)
            ));
        }
        self.change_inventory(|inventory| inventory.is_being_erased = true)
            .await?;
        let unused = inventory.retired.iter().chain(&inventory.pending);
        for item in inventory
            .items()
            .filter(|_| !needs_keys)
            .chain(unused)
            .filter(|item| item.store.is_some())
        {
            match self.remove_item(item).await {
                Err(error) if still_runs => self
                    .ui
                    .warn(&format!("warning: a key or secret stays: {error:#}")),
                removed => removed?,
            }
        }
        Ok(self.store.erase(&self.name, lease).await?)
    }
}
