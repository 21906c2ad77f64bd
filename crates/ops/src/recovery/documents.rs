//! Putting back the documents of the state that are missing, damaged or out of date.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use windlass_plan::etcd::{Phase, Record};
use windlass_protocol::requests;
use windlass_spec::Lockfile;
use windlass_state::documents::backups::{self, RecoveryBundle};
use windlass_state::documents::checkpoint::{self, Checkpoint};
use windlass_state::documents::{self, ETCD_CLUSTERS, Inventory, discovery};
use windlass_state::{Lease, StoredManifest};

use crate::backup::keyring_of;
use crate::backup_location::{backups_in, kits_of};
use crate::checkpoint::{has_unknown_manifest, lost_documents, returned_checkpoint};
use crate::keystore::{lacking_keys, unless_lost};
use crate::manifest::missing::known_revisions;
use crate::manifest::stored::not_applied;
use crate::session::Session;

pub(super) struct DocumentRepair {
    /// The lock that the state has afterwards.
    pub lock: Lockfile,
    /// The cluster's kits, whose keys must all be kept.
    pub kits: Vec<RecoveryBundle>,
    /// Of the state and all of its copies.
    pub highest_serial: u64,
    /// Where the documents come from, as the operator is told.
    source: &'static str,
    /// Whether the source is newer than the state. Otherwise only lost documents are put back.
    is_newer: bool,
    /// The data to write, by path.
    documents: BTreeMap<String, Value>,
    manifest: Option<Vec<Value>>,
    pub inventory: Option<Inventory>,
    /// The epoch to give etcd's records that are lost or behind.
    epoch: Option<u32>,
}

impl DocumentRepair {
    pub fn is_empty(&self) -> bool {
        self.documents.is_empty()
            && self.manifest.is_none()
            && self.inventory.is_none()
            && self.epoch.is_none()
    }

    pub fn describe(&self) -> Vec<String> {
        let mut repairs: Vec<String> = self
            .documents
            .keys()
            .map(|path| format!("write {path}, from {}", self.source))
            .collect();
        if self.manifest.is_some() {
            repairs.push(format!(
                "store the manifest from {} as a new revision",
                self.source
            ));
        }
        if self.inventory.is_some() {
            repairs.push(format!("use the keys and secrets from {}", self.source));
        }
        repairs.extend(
            self.epoch
                .map(|epoch| format!("record that etcd is in epoch {epoch}")),
        );
        repairs
    }
}

/// What a kit has of a checkpoint.
fn checkpoint_from(kit: &RecoveryBundle) -> Checkpoint {
    let mut documents = BTreeMap::from([
        (
            documents::manifest().into_path(),
            json!({ "documents": kit.manifest }),
        ),
        (documents::lock().into_path(), json!(kit.lock)),
    ]);
    documents.extend(
        kit.hosts
            .clone()
            .map(|hosts| (checkpoint::HOSTS.to_owned(), hosts)),
    );
    for item in kit.inventory.items() {
        documents.extend(
            kit.private
                .get(&item.copy)
                .map(|data| (documents::private(item).into_path(), json!(data))),
        );
    }
    Checkpoint {
        cluster_id: kit.lock.id.clone(),
        inventory: kit.inventory.clone(),
        epoch: 0,
        documents,
        published: Vec::new(),
    }
}

fn serial(inventory: &Inventory) -> u64 {
    inventory.stamp.as_ref().map_or(0, |stamp| stamp.serial)
}

pub(super) async fn plan_document_repair(session: &Session) -> Result<DocumentRepair> {
    let state = session.state();
    let lock = any_lock(session).await?;
    let stored = unless_lost(state.require(&documents::inventory()).await)?;
    let kits = kits_of(session, &lock).await?;

    let copies = copies_of_state(session, &lock, &kits).await?;
    let highest_serial = copies
        .iter()
        .map(|(_, copy)| &copy.inventory)
        .chain(&stored)
        .map(serial)
        .max()
        .unwrap_or(0);
    // Of equal ones this takes the last, and the control planes' is the more complete.
    let newest = copies
        .into_iter()
        .max_by_key(|(_, copy)| serial(&copy.inventory));
    let (source, copy) = newest.unwrap_or_else(|| {
        let documents = [(documents::lock().into_path(), json!(lock))].into();
        let inventory = stored.clone().unwrap_or_default();
        let copy = Checkpoint {
            cluster_id: lock.id.clone(),
            inventory,
            epoch: 0,
            documents,
            published: Vec::new(),
        };
        ("its copy in the history", copy)
    });
    let is_newer = copy.is_ahead_of(stored.as_ref().and_then(|stored| stored.stamp.as_ref()))
        || kit_is_newer(session, &copy, &kits, stored.as_ref()).await?;

    let mut repair = DocumentRepair {
        lock,
        kits,
        highest_serial,
        source,
        is_newer,
        documents: BTreeMap::new(),
        manifest: None,
        inventory: Some(copy.inventory)
            .filter(|copy| copy.keyring.is_some() && (is_newer || stored.is_none())),
        epoch: None,
    };
    for (path, data) in copy
        .documents
        .into_iter()
        .chain(copy.published)
        .filter(|(path, _)| checkpoint::is_recoverable(path))
    {
        let found = unless_lost(state.require(&checkpoint::document(&path)).await)?;
        if found.is_some() && !is_newer {
            continue;
        }
        if path == documents::manifest().into_path() {
            let differs = found.is_none_or(|found| found["documents"] != data["documents"]);
            repair.manifest = data["documents"].as_array().filter(|_| differs).cloned();
        } else if found.as_ref() != Some(&data) {
            if path == documents::lock().into_path() {
                repair.lock = serde_json::from_value(data.clone())
                    .context("the copy of the lock is damaged")?;
            }
            repair.documents.insert(path, data);
        }
    }
    for path in lost_documents(
        session,
        &repair.lock,
        Some(&stored.clone().unwrap_or_default()).filter(|_| !is_newer),
    )
    .await?
    {
        anyhow::ensure!(
            repair.documents.contains_key(path),
            without_copy(session, &state.place(&checkpoint::document(path)))
        );
    }
    // The history may have an edit that came after the last checkpoint.
    if !is_newer && repair.manifest.is_some() {
        repair.manifest = known_revisions(session)
            .await?
            .pop()
            .map(|last| last.documents)
            .or(repair.manifest);
    }
    if !repair.lock.platform.is_managed() {
        for cluster in ETCD_CLUSTERS {
            let record = unless_lost(state.require(&documents::etcd(cluster)).await)?;
            if copy.epoch > record.map_or(0, |record| record.epoch) {
                repair.epoch = Some(copy.epoch);
            }
        }
    }
    Ok(repair)
}

/// Each comes with the name of its place, as the operator is told.
async fn copies_of_state(
    session: &Session,
    lock: &Lockfile,
    kits: &[RecoveryBundle],
) -> Result<Vec<(&'static str, Checkpoint)>> {
    let mut copies: Vec<_> = kits
        .iter()
        .map(|kit| ("the kit beside the backups", checkpoint_from(kit)))
        .collect();
    if !lock.platform.is_managed() {
        let handed = unless_lost(
            session
                .node_storage(lock)?
                .keys
                .require(&checkpoint::key())
                .await,
        )?;
        let held = handed
            .into_iter()
            .chain(returned_checkpoint(session, lock).await?);
        copies.extend(
            held.filter(|held| held.cluster_id == lock.id)
                .map(|held| ("the control planes' checkpoint", held)),
        );
    }
    Ok(copies)
}

/// A state from before the first checkpoint has no serial, so only the contents tell whether its kit is newer.
async fn kit_is_newer(
    session: &Session,
    copy: &Checkpoint,
    kits: &[RecoveryBundle],
    stored: Option<&Inventory>,
) -> Result<bool> {
    let (Some(kit), Some(stored)) = (
        kits.iter().find(|kit| kit.inventory == copy.inventory),
        stored,
    ) else {
        return Ok(false);
    };
    if kit
        .inventory
        .secrets
        .values()
        .flatten()
        .any(|kept| !stored.items().any(|item| item.version == kept.version))
        && serial(&kit.inventory) == serial(stored)
        && kit.lock.has_encryption_config
    {
        return Ok(true);
    }
    if has_unknown_manifest(session, kit, stored).await? {
        return Ok(true);
    }
    if kit.inventory.keyring == stored.keyring {
        return Ok(false);
    }
    let Some(kept) = unless_lost(keyring_of(session, kit).await)? else {
        return Ok(false);
    };
    Ok(unless_lost(crate::keystore::keyring(session).await)?
        .is_none_or(|keyring| !lacking_keys(&keyring, stored, &kept).is_empty()))
}

/// The stored lock or a copy of it, whose id leads to the cluster's machines and its kit.
async fn any_lock(session: &Session) -> Result<Lockfile> {
    let state = session.state();
    for key in [documents::lock(), documents::lock_copy()] {
        if let Some(lock) = unless_lost(state.require(&key).await)? {
            return Ok(lock);
        }
    }
    if let Some(trust) = state.discovery().read(&discovery::trust()).await?
        && let Some(kit) = backups_in(session, None)?
            .read(&backups::kit(&trust.cluster_id))
            .await?
    {
        return Ok(kit.lock);
    }
    if matches!(documents::stored_lock(&state).await, Ok(None)) {
        return Err(not_applied(session).await);
    }
    Err(without_copy(session, &state.place(&documents::lock())))
}

fn without_copy(session: &Session, place: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "{place} is lost, and Windlass can reach no copy of it\n\
             hint: put it back from a copy of the store, or from an earlier version in its bucket\n\
             hint: to give the cluster up instead, delete its machines and then {} yourself",
        session.state()
    )
}

/// The inventory goes last, because its stamp says that the state is current.
pub(super) async fn repair_documents(
    session: &Session,
    repair: &DocumentRepair,
    lease: &Lease,
) -> Result<()> {
    let state = session.state();
    for (path, data) in &repair.documents {
        lease.confirm().await?;
        state.overwrite(&checkpoint::document(path), data).await?;
    }
    if let Some(documents) = &repair.manifest {
        state.set_damaged_manifest_aside().await?;
        let base = state
            .read_versioned::<StoredManifest>(&documents::manifest())
            .await?;
        state
            .revise(base.as_ref(), documents.clone(), &session.author)
            .await?;
    }
    if let Some(epoch) = repair.epoch {
        for key in ETCD_CLUSTERS.map(documents::etcd) {
            let found = unless_lost(state.require(&key).await)?;
            // A cluster that has never started, such as `events`, must still be able to.
            let phase = found.map_or(Phase::Initialized, |found| found.phase);
            state
                .overwrite(
                    &key,
                    &Record {
                        epoch,
                        phase,
                        backup: None,
                    },
                )
                .await?;
        }
    }
    if repair.is_newer {
        // What the older state had under way was finished or given up long ago.
        let machines_state = session.machines_state(&repair.lock)?;
        state.remove(&documents::restore()).await?;
        state.remove(&documents::forced_roll()).await?;
        machines_state
            .remove(&windlass_protocol::agent_request_key())
            .await?;
        machines_state.discovery().remove(&requests::key()).await?;
    }
    if let Some(inventory) = &repair.inventory {
        lease.confirm().await?;
        state.overwrite(&documents::inventory(), inventory).await?;
        session.keyring.take();
    }
    Ok(())
}
