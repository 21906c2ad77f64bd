//! Leaving a checkpoint of the state with the control planes.
//!
//! A *checkpoint* is the copy of the state that a command leaves with the control planes. A *stamp*
//! is a serial number and a hash, by which the state is compared with its copies. The state's stamp
//! is in its *inventory*, the document that lists the cluster's keys and secrets. A stamp or key is
//! *synced* if it is the control planes' copy.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::Value;
use windlass_provider::NodeStorage;
use windlass_spec::{Lockfile, Revision};
use windlass_state::documents;
use windlass_state::documents::checkpoint::{Checkpoint, Stamp};
use windlass_state::documents::{ETCD_CLUSTERS, Inventory, checkpoint, key_sync};

use super::checks::require_whole_state;
use crate::backup::save_recovery_bundle;
use crate::keystore::{change_inventory, require_not_behind};
use crate::session::Session;

/// Nodes that have not been updated still run on earlier node configs. So a checkpoint has room for
/// the configs of this many applies.
const KEPT_APPLIES: usize = 8;

/// Saves a checkpoint at the end of a command that changed the cluster. It does nothing while the
/// machines have no keys, as before the first apply or after a deletion.
pub(crate) async fn finish_with_checkpoint(session: &Session) -> Result<()> {
    let Some(lockfile) = session
        .stored_lockfile()
        .await?
        .filter(|lockfile| !lockfile.platform.is_managed())
    else {
        return Ok(());
    };
    let storage = session.node_storage(&lockfile)?;
    // The receipt exists once the keys have been copied to the control planes.
    if storage.keys.read(&key_sync::receipt()).await?.is_some()
        && save_checkpoint(session, &storage, &lockfile).await?
    {
        save_recovery_bundle(session).await?;
    }
    Ok(())
}

/// Saves a checkpoint unless the control planes already have a current one. Returns whether the
/// state has changed since the last checkpoint.
pub(crate) async fn save_checkpoint(
    session: &Session,
    storage: &NodeStorage,
    lockfile: &Lockfile,
) -> Result<bool> {
    let stored = crate::keystore::key_inventory(session).await?;
    let synced = storage.keys.read(&checkpoint::stamp()).await?;
    require_not_behind(session, synced.as_ref(), &stored, "the control planes")?;
    // The last checkpoint may be the only copy of a lost document.
    require_whole_state(session).await?;

    let mut inventory = Inventory {
        stamp: None,
        pending: Vec::new(),
        retired: Vec::new(),
        ..stored.clone()
    };
    let mut documents =
        read_documents(session, checkpoint::DOCUMENTS.map(String::from).into()).await?;
    let present: Vec<String> = documents.keys().cloned().collect();
    // The epoch starts at 1, and each restore of etcd raises it.
    let epoch = session
        .state()
        .read(&documents::etcd(ETCD_CLUSTERS[0]))
        .await?
        .map_or(1, |record| record.epoch);
    let digest = Revision::of(&(&inventory, &documents, epoch));
    let unchanged = stored.stamp.clone().filter(|stamp| stamp.digest == digest);
    if unchanged.is_some() && unchanged == synced {
        return Ok(false);
    }
    let serial = stored.stamp.as_ref().map_or(0, |stamp| stamp.serial) + 1;
    let stamp = unchanged.clone().unwrap_or(Stamp {
        serial,
        digest,
        documents: present,
    });

    let in_state = inventory.items().filter(|item| item.store.is_none());
    documents.extend(
        read_documents(
            session,
            in_state
                .map(|item| documents::private(item).into_path())
                .collect(),
        )
        .await?,
    );
    let published = recent_configs(session, storage).await?;
    inventory.stamp = Some(stamp.clone());
    // The state is stamped first, so that an interruption never leaves the machines ahead of it.
    if unchanged.is_none() {
        change_inventory(session, |inventory| inventory.stamp = Some(stamp.clone())).await?;
    }
    let checkpoint = Checkpoint {
        cluster_id: lockfile.id.clone(),
        inventory,
        epoch,
        documents,
        published,
    };
    storage
        .keys
        .overwrite(&checkpoint::key(), &checkpoint)
        .await?;
    storage.keys.overwrite(&checkpoint::stamp(), &stamp).await?;
    Ok(unchanged.is_none())
}

/// Returns the active node configs and addon lists, followed by the older configs in the last
/// checkpoint.
async fn recent_configs(session: &Session, storage: &NodeStorage) -> Result<Vec<(String, Value)>> {
    let Some(active_revisions) = documents::read_active_revisions(&session.state()).await? else {
        return Ok(Vec::new());
    };
    // A held addon list waits until every control plane runs the new Kubernetes version.
    let addon_lists = [&active_revisions.addons].into_iter().chain(
        active_revisions
            .held_addons
            .iter()
            .map(|held| &held.revision),
    );
    let mut paths: Vec<String> = active_revisions
        .revisions()
        .map(|revision| documents::node_config(revision).into_path())
        .collect();
    paths.extend(addon_lists.map(|revision| documents::addons(revision).into_path()));
    paths.sort();
    paths.dedup();

    // A damaged checkpoint is no error here, because it is about to be replaced.
    let last = storage
        .keys
        .read(&checkpoint::key())
        .await
        .ok()
        .flatten()
        .map(|last| last.published);
    let (mut recent, earlier): (Vec<_>, Vec<_>) = last
        .unwrap_or_default()
        .into_iter()
        .partition(|(path, _)| paths.contains(path));
    let limit = paths.len() * KEPT_APPLIES;
    paths.retain(|path| !recent.iter().any(|(known, _)| known == path));
    recent.extend(read_documents(session, paths).await?);
    recent.extend(
        earlier
            .into_iter()
            .filter(|(path, _)| path.starts_with("configs/")),
    );
    recent.truncate(limit);
    Ok(recent)
}

/// Returns the data of those documents that exist, by path.
async fn read_documents(session: &Session, paths: Vec<String>) -> Result<BTreeMap<String, Value>> {
    let state = session.state();
    let read = async |path: String| {
        anyhow::Ok(
            state
                .read(&checkpoint::document(&path))
                .await?
                .map(|data| (path, data)),
        )
    };
    Ok(try_join_all(paths.into_iter().map(read))
        .await?
        .into_iter()
        .flatten()
        .collect())
}

/// Raises a recovered state's serial above that of every copy, so that it counts as the newest.
pub(crate) async fn raise_serial(session: &Session, highest_seen: u64) -> Result<()> {
    change_inventory(session, |inventory| {
        let stamp = inventory.stamp.take();
        let serial = stamp
            .as_ref()
            .map_or(0, |stamp| stamp.serial)
            .max(highest_seen)
            + 1;
        let documents = stamp.map(|stamp| stamp.documents).unwrap_or_default();
        inventory.stamp = Some(Stamp {
            serial,
            digest: Revision::of(&"recovered"),
            documents,
        });
    })
    .await
}
