//! What becomes of a cluster's backups when the cluster is deleted.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use windlass_spec::ClusterId;
use windlass_state::documents;
use windlass_state::documents::backups;
use windlass_state::documents::backups::RecoveryBundle;

use super::stores::backups;

use crate::keystore::remove_item;
use crate::session::Session;

/// For a cluster that is being deleted. Returns whether it may have backups, which need its keys.
pub(crate) async fn leave_kit(session: &Session, deletes_backups: bool) -> Result<bool> {
    let Some(lock) = session.stored_lock().await? else {
        return Ok(false);
    };
    let (shelves, key) = (
        super::stores::shelves(session).await?,
        backups::kit(&lock.id),
    );
    let is_needed = !deletes_backups
        && (!shelves.gaps.is_empty()
            || backups(session)
                .await?
                .iter()
                .any(|own| own.backup.cluster_id == lock.id));
    let has_namesakes = !namesakes(session).await?.is_empty();
    for shelf in shelves.stores {
        // A control plane may have been terminated in the middle of an upload.
        if !has_namesakes {
            shelf.abort_uploads().await?;
        }
        if is_needed {
            shelf
                .update(&key, |kit| {
                    Some(RecoveryBundle {
                        is_deleted: true,
                        ..kit?
                    })
                })
                .await?;
        } else {
            documents::audit::erase(&shelf, &lock.id).await?;
            shelf.remove(&key).await?;
            shelf.tidy();
        }
    }
    Ok(is_needed)
}

/// The other clusters of this name that share a backup store, and are not known to be deleted.
pub(crate) async fn namesakes(session: &Session) -> Result<HashSet<ClusterId>> {
    let (living, mut is_deleted) = (
        session.stored_lock().await?.map(|lock| lock.id),
        HashMap::<ClusterId, bool>::new(),
    );
    for shelf in super::stores::shelves(session).await?.stores {
        for cluster in backups::kits(&shelf)
            .await?
            .into_iter()
            .filter(|cluster| Some(cluster) != living.as_ref())
        {
            let kit = shelf.read(&backups::kit(&cluster)).await;
            *is_deleted.entry(cluster).or_default() |=
                kit.is_ok_and(|kit| kit.is_some_and(|kit| kit.is_deleted));
        }
    }
    Ok(is_deleted
        .into_iter()
        .filter(|(_, is_deleted)| !is_deleted)
        .map(|(cluster, _)| cluster)
        .collect())
}

/// The kits go last, and the state store's after the others, since they say where the rest is.
pub(crate) async fn erase_backups(session: &Session) -> Result<()> {
    let (spared, living) = (
        namesakes(session).await?,
        session.stored_lock().await?.map(|lock| lock.id),
    );
    for shelf in super::stores::shelves(session).await?.stores.iter().rev() {
        if spared.is_empty() {
            shelf.abort_uploads().await?;
        }
        for id in backups::ids(shelf).await? {
            let owner = shelf
                .read(&backups::record(&id))
                .await
                .ok()
                .flatten()
                .map(|backup| backup.cluster_id);
            if owner.map_or(spared.is_empty(), |owner| !spared.contains(&owner)) {
                // The file first, so that a deletion which is killed still finds it.
                shelf.remove(&backups::file(&id)).await?;
                shelf.remove(&backups::record(&id)).await?;
            }
        }
        for cluster in backups::kits(shelf)
            .await?
            .iter()
            .filter(|cluster| Some(*cluster) != living.as_ref() && !spared.contains(cluster))
        {
            let kit = shelf.require(&backups::kit(cluster)).await?;
            for item in kit.inventory.items().filter(|item| item.store.is_some()) {
                remove_item(session, item).await?;
            }
            documents::audit::erase(shelf, cluster).await?;
            shelf.remove(&backups::kit(cluster)).await?;
        }
        shelf.tidy();
    }
    Ok(())
}
