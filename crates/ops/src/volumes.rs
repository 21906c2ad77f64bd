//! The cloud disks of PersistentVolumes, which outlive their cluster unless `--delete-volumes` is given.

use anyhow::Result;
use serde_json::json;
use windlass_plan::{Observed, ResourceId};
use windlass_spec::Lock;
use windlass_state::documents::volumes;

use crate::provider::Volume;
use crate::session::Session;

/// The kind of the steps that delete such a disk.
pub const PERSISTENT_VOLUME: &str = "persistent-volume";

/// A disk, with the lock of the cluster that it was made for.
#[derive(Debug, Clone)]
pub(crate) struct ClusterVolume {
    pub volume: Volume,
    pub lock: Lock,
}

impl ClusterVolume {
    pub fn id(&self) -> ResourceId {
        ResourceId::new(PERSISTENT_VOLUME, &self.volume.id)
    }

    pub fn observed(&self) -> Observed {
        Observed::new(self.id(), json!({ "claim": self.volume.claim }))
    }
}

impl Session {
    /// The disks of the cluster that `current` belongs to, and those that deleted clusters of this name have left.
    pub(crate) async fn find_volumes(&self, current: Option<&Lock>) -> Result<Vec<ClusterVolume>> {
        let mut locks = volumes::locks(&self.store.volumes_of(&self.name)).await?;
        locks.retain(|lock| current.is_none_or(|current| current.id != lock.id));
        locks.extend(current.cloned());
        let mut found = Vec::new();
        for lock in locks {
            let volumes = match async { self.provider(lock.cloud)?.volumes(&lock).await }.await {
                // The earlier cluster may have been in a cloud for which this command has no credentials.
                Err(error) if current.is_some_and(|current| current.id != lock.id) => {
                    let cause = crate::first_line(&error);
                    self.ui.warn(&format!(
                        "warning: the disks of the deleted cluster {} can't be listed: {cause}",
                        lock.id
                    ));
                    continue;
                }
                volumes => volumes?,
            };
            found.extend(volumes.into_iter().map(|volume| ClusterVolume {
                volume,
                lock: lock.clone(),
            }));
        }
        // A disk without a cluster's id looks like one of every cluster of this name.
        found.sort_by_key(|found| (found.volume.id.clone(), !found.volume.is_proven));
        found.dedup_by(|later, earlier| later.volume.id == earlier.volume.id);
        Ok(found)
    }

    /// With a cluster of this name running again, `--delete-volumes` could be meant for either one's disks.
    pub(crate) fn require_one_meaning(
        &self,
        current: &Lock,
        volumes: &[ClusterVolume],
    ) -> Result<()> {
        let has_earlier = volumes
            .iter()
            .any(|found| found.volume.is_proven && found.lock.id != current.id);
        anyhow::ensure!(
            !has_earlier,
            "nothing was deleted: a deleted cluster {0} has left disks, and another cluster {0} exists now\n\
             hint: to delete only the old disks, use the cloud's own tools; `windlass delete cluster {0}` lists them\n\
             hint: to delete the cluster and the disks of both, delete it without --delete-volumes, and then again with it",
            self.name
        );
        Ok(())
    }

    /// Keeps the lock of a cluster that is being deleted for as long as it has disks, because only its id proves
    /// whose they are. The locks of earlier clusters go once their last disk has.
    pub(crate) async fn record_remaining_volumes(&self, deleted: Option<&Lock>) -> Result<()> {
        let records = self.store.volumes_of(&self.name);
        let remaining = self.find_volumes(deleted).await?;
        let has_volumes = |lock: &Lock| {
            remaining
                .iter()
                .any(|found| found.volume.is_proven && found.lock.id == lock.id)
        };
        if let Some(lock) = deleted.filter(|lock| has_volumes(lock)) {
            records.create_once(&volumes::lock(&lock.id), lock).await?;
        }
        for lock in volumes::locks(&records).await? {
            if !has_volumes(&lock) && deleted.is_none_or(|deleted| deleted.id == lock.id) {
                records.remove(&volumes::lock(&lock.id)).await?;
            }
        }
        records.tidy();
        Ok(())
    }
}
