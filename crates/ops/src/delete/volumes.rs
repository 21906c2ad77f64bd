//! The cloud disks of PersistentVolumes, which outlive their cluster unless `--delete-volumes` is
//! given.

use std::rc::Rc;

use anyhow::Result;
use windlass_plan::deletion::Disk;
use windlass_plan::{ResourceId, ResourceKind};
use windlass_provider::{Backend, Volume};
use windlass_spec::Lockfile;
use windlass_state::documents::volumes;

use crate::session::Session;

/// A disk, with the lockfile and the backend of the cluster that it was created for.
pub(super) struct ClusterVolume {
    pub volume: Volume,
    pub lockfile: Lockfile,
    pub backend: Rc<Backend>,
}

impl ClusterVolume {
    pub fn id(&self) -> ResourceId {
        ResourceId::new(ResourceKind::PersistentVolume, &self.volume.id)
    }

    pub fn to_disk(&self) -> Disk {
        Disk {
            id: self.volume.id.clone(),
            claim: self.volume.claim.clone(),
            owner: self.volume.is_proven.then(|| self.lockfile.id.clone()),
        }
    }
}

/// Lists the disks of the cluster whose lockfile is `current`, and those that deleted clusters of
/// the same name have left.
pub(super) async fn find_volumes(
    session: &Session,
    current: Option<&Lockfile>,
) -> Result<Vec<ClusterVolume>> {
    let mut locks = volumes::lockfiles(&session.store.volumes_of(&session.name)).await?;
    locks.retain(|lockfile| current.is_none_or(|current| current.id != lockfile.id));
    locks.extend(current.cloned());
    let mut found = Vec::new();
    for lockfile in locks {
        let is_current = current.is_some_and(|current| current.id == lockfile.id);
        match list_disks(session, &lockfile, is_current).await {
            // The deleted cluster may have been in a cloud for which this command has no
            // credentials.
            Err(error) if current.is_some() && !is_current => session.ui.warn(&format!(
                "warning: the disks of the deleted cluster {} can't be listed: {error:#}",
                lockfile.id
            )),
            listed => found.extend(listed?),
        }
    }
    // A disk may be listed once for each cluster of this name. The entry that proves its owner
    // sorts first, and is the one that is kept.
    found.sort_by_key(|found| (found.volume.id.clone(), !found.volume.is_proven));
    found.dedup_by(|later, earlier| later.volume.id == earlier.volume.id);
    Ok(found)
}

async fn list_disks(
    session: &Session,
    lockfile: &Lockfile,
    is_current: bool,
) -> Result<Vec<ClusterVolume>> {
    let backend = if is_current {
        session.backend(lockfile.platform)?
    } else {
        session.separate_backend(lockfile.platform)?
    };
    let disks = backend.list_disks(lockfile).await?;
    let with_cluster = |volume| ClusterVolume {
        volume,
        lockfile: lockfile.clone(),
        backend: backend.clone(),
    };
    Ok(disks.into_iter().map(with_cluster).collect())
}

/// Keeps a copy of the lockfile of the cluster that is being `deleted`, if it leaves disks, because
/// only the id in that lockfile proves whose they are. Such a copy is removed once its cluster's
/// last disk has been deleted.
pub(super) async fn record_remaining_volumes(
    session: &Session,
    deleted: Option<&Lockfile>,
) -> Result<()> {
    let records = session.store.volumes_of(&session.name);
    let remaining = find_volumes(session, deleted).await?;
    let has_volumes = |lockfile: &Lockfile| {
        remaining
            .iter()
            .any(|found| found.volume.is_proven && found.lockfile.id == lockfile.id)
    };
    if let Some(lockfile) = deleted
        && has_volumes(lockfile)
    {
        records
            .create_once(&volumes::lockfile(&lockfile.id), lockfile)
            .await?;
    }
    for lockfile in volumes::lockfiles(&records).await? {
        // While a cluster is being deleted, an earlier one's disks may only seem gone because they
        // can't be listed.
        let was_listed = deleted.is_none_or(|deleted| deleted.id == lockfile.id);
        if was_listed && !has_volumes(&lockfile) {
            records.remove(&volumes::lockfile(&lockfile.id)).await?;
        }
    }
    records.tidy();
    Ok(())
}
