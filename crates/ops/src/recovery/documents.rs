//! Restoring the documents of the state that are missing, damaged or out of date.
//!
//! The documents come from the newest copy of the state. A *checkpoint* is the copy of the state
//! that a command leaves with the control planes. The *recovery bundle* is the copy of the
//! manifest, lockfile and keys that is stored beside the backups. Each has a *serial*, a number
//! that rises with every change. The serial is part of the *stamp* in the *inventory*, the document
//! that lists the cluster's keys and secrets. etcd's *record* in the state says whether etcd has
//! been initialised, and gives its *epoch*, a number that each restore raises.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_plan::etcd::{Phase, Record};
use windlass_protocol::requests;
use windlass_spec::Lockfile;
use windlass_state::documents::backups::{self, RecoveryBundle};
use windlass_state::documents::checkpoint::{self, Checkpoint};
use windlass_state::documents::{self, ETCD_CLUSTERS, Inventory, discovery};
use windlass_state::{Lease, StoredManifest};

use crate::backup::keyring_in_bundle;
use crate::backup_location::{backups_in, bundles_of};
use crate::checkpoint::{has_unknown_manifest, lost_documents, returned_checkpoint};
use crate::keystore::{lacking_keys, unless_lost};
use crate::manifest::missing::known_revisions;
use crate::manifest::stored::not_applied;
use crate::session::Session;

/// The documents that a recovery will write.
pub(super) struct DocumentRepair {
    /// The lockfile that the state has afterwards.
    pub lockfile: Lockfile,
    /// The cluster's recovery bundles. None of their keys may be lost.
    pub bundles: Vec<RecoveryBundle>,
    /// The highest serial in the state or in any copy of it.
    pub highest_serial: u64,
    /// Where the documents come from, in words for the operator.
    source: &'static str,
    /// Whether the source is newer than the state. If it is not, only lost documents are restored.
    is_newer: bool,
    /// The data to write, by path.
    documents: BTreeMap<String, Value>,
    /// The manifest's documents, if the manifest must be stored again.
    manifest: Option<Vec<Value>>,
    /// The inventory to write, if the state's is lost or older.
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
        if let Some(epoch) = self.epoch {
            repairs.push(format!(
                "record that etcd is in epoch {epoch} (each restore starts a new epoch)"
            ));
        }
        repairs
    }
}

/// A copy of the state, with a description of where it was found.
struct StateCopy {
    source: &'static str,
    checkpoint: Checkpoint,
}

/// Builds a partial checkpoint from the documents in a recovery bundle.
fn checkpoint_from(bundle: &RecoveryBundle) -> Checkpoint {
    let mut documents = BTreeMap::from([
        (
            documents::manifest().into_path(),
            json!({ "documents": bundle.manifest }),
        ),
        (documents::lockfile().into_path(), json!(bundle.lockfile)),
    ]);
    if let Some(hosts) = &bundle.hosts {
        documents.insert(checkpoint::HOSTS.to_owned(), hosts.clone());
    }
    for item in bundle.inventory.items() {
        if let Some(data) = bundle.private.get(&item.copy) {
            documents.insert(documents::private(item).into_path(), json!(data));
        }
    }
    Checkpoint {
        cluster_id: bundle.lockfile.id.clone(),
        inventory: bundle.inventory.clone(),
        epoch: 0,
        documents,
        published: Vec::new(),
    }
}

fn serial(inventory: &Inventory) -> u64 {
    inventory.stamp.as_ref().map_or(0, |stamp| stamp.serial)
}

/// Compares the state with its newest copy, and works out what to write. It changes nothing.
pub(super) async fn plan_document_repair(session: &Session) -> Result<DocumentRepair> {
    let state = session.state();
    let lockfile = any_lockfile(session).await?;
    let stored = unless_lost(state.require(&documents::inventory()).await)?;
    let bundles = bundles_of(session, &lockfile).await?;

    let copies = copies_of_state(session, &lockfile, &bundles).await?;
    let highest_serial = copies
        .iter()
        .map(|copy| &copy.checkpoint.inventory)
        .chain(&stored)
        .map(serial)
        .max()
        .unwrap_or(0);
    // Of copies with the same serial this takes the last, which is the control planes' checkpoint.
    // That has more documents than a recovery bundle.
    let newest = copies
        .into_iter()
        .max_by_key(|copy| serial(&copy.checkpoint.inventory));
    let StateCopy {
        source,
        checkpoint: copy,
    } = newest.unwrap_or_else(|| {
        let documents = [(documents::lockfile().into_path(), json!(lockfile))].into();
        let inventory = stored.clone().unwrap_or_default();
        let copy = Checkpoint {
            cluster_id: lockfile.id.clone(),
            inventory,
            epoch: 0,
            documents,
            published: Vec::new(),
        };
        StateCopy {
            source: "its copy in the history",
            checkpoint: copy,
        }
    });
    let is_newer = copy.is_ahead_of(stored.as_ref().and_then(|stored| stored.stamp.as_ref()))
        || bundle_is_newer(session, &copy, &bundles, stored.as_ref()).await?;

    let mut repair = DocumentRepair {
        lockfile,
        bundles,
        highest_serial,
        source,
        is_newer,
        documents: BTreeMap::new(),
        manifest: None,
        inventory: Some(copy.inventory)
            .filter(|copy| copy.keyring.is_some() && (is_newer || stored.is_none())),
        epoch: None,
    };
    for (path, data) in copy.documents.into_iter().chain(copy.published) {
        if checkpoint::is_recoverable(&path) {
            plan_document(session, &mut repair, path, data).await?;
        }
    }
    // The stamp lists the documents that the state had, and each lost one must have a copy. This is
    // not checked for a newer copy, which brings its own stamp.
    if !is_newer {
        let inventory = stored.unwrap_or_default();
        for path in lost_documents(session, &repair.lockfile, Some(&inventory)).await? {
            if !repair.documents.contains_key(path) {
                return Err(without_copy(
                    session,
                    &state.place(&checkpoint::document(path)),
                ));
            }
        }
    }
    // The history may have an edit that came after the last checkpoint.
    if !is_newer && repair.manifest.is_some() {
        repair.manifest = known_revisions(session)
            .await?
            .pop()
            .map(|last| last.documents)
            .or(repair.manifest);
    }
    if !repair.lockfile.platform.is_managed() {
        for cluster in ETCD_CLUSTERS {
            let record = unless_lost(state.require(&documents::etcd(cluster)).await)?;
            if copy.epoch > record.map_or(0, |record| record.epoch) {
                repair.epoch = Some(copy.epoch);
            }
        }
    }
    Ok(repair)
}

/// Adds one document of the copy to `repair`, if the state has lost it or has an older version.
async fn plan_document(
    session: &Session,
    repair: &mut DocumentRepair,
    path: String,
    data: Value,
) -> Result<()> {
    let found = unless_lost(session.state().require(&checkpoint::document(&path)).await)?;
    if found.is_some() && !repair.is_newer {
        return Ok(());
    }
    if path == documents::manifest().into_path() {
        let differs = found.is_none_or(|found| found["documents"] != data["documents"]);
        repair.manifest = data["documents"].as_array().filter(|_| differs).cloned();
    } else if found.as_ref() != Some(&data) {
        if path == documents::lockfile().into_path() {
            repair.lockfile = serde_json::from_value(data.clone())
                .with_context(|| format!("the lockfile in {} is damaged", repair.source))?;
        }
        repair.documents.insert(path, data);
    }
    Ok(())
}

/// Returns every copy of the state that can be read, with the control planes' last.
async fn copies_of_state(
    session: &Session,
    lockfile: &Lockfile,
    bundles: &[RecoveryBundle],
) -> Result<Vec<StateCopy>> {
    let mut copies: Vec<_> = bundles
        .iter()
        .map(|bundle| StateCopy {
            source: "the recovery bundle beside the backups",
            checkpoint: checkpoint_from(bundle),
        })
        .collect();
    if !lockfile.platform.is_managed() {
        let synced = unless_lost(
            session
                .node_storage(lockfile)?
                .keys
                .require(&checkpoint::key())
                .await,
        )?;
        let held = synced
            .into_iter()
            .chain(returned_checkpoint(session, lockfile).await?);
        copies.extend(
            held.filter(|held| held.cluster_id == lockfile.id)
                .map(|checkpoint| StateCopy {
                    source: "the control planes' checkpoint",
                    checkpoint,
                }),
        );
    }
    Ok(copies)
}

/// Whether `copy` comes from a recovery bundle whose secrets, manifest or keys are newer than the
/// state's. A state from before the first checkpoint has no serial, so only the contents tell
/// whether its recovery bundle is newer.
async fn bundle_is_newer(
    session: &Session,
    copy: &Checkpoint,
    bundles: &[RecoveryBundle],
    stored: Option<&Inventory>,
) -> Result<bool> {
    let (Some(bundle), Some(stored)) = (
        bundles
            .iter()
            .find(|bundle| bundle.inventory == copy.inventory),
        stored,
    ) else {
        return Ok(false);
    };
    if bundle
        .inventory
        .secrets
        .values()
        .flatten()
        .any(|kept| !stored.items().any(|item| item.version == kept.version))
        && serial(&bundle.inventory) == serial(stored)
        && bundle.lockfile.has_encryption_config
    {
        return Ok(true);
    }
    if has_unknown_manifest(session, bundle, stored).await? {
        return Ok(true);
    }
    if bundle.inventory.keyring == stored.keyring {
        return Ok(false);
    }
    let Some(kept) = unless_lost(keyring_in_bundle(session, bundle).await)? else {
        return Ok(false);
    };
    Ok(unless_lost(crate::keystore::keyring(session).await)?
        .is_none_or(|keyring| !lacking_keys(&keyring, stored, &kept).is_empty()))
}

/// Returns the stored lockfile or a copy of it. Its cluster ID leads to the machines and the
/// recovery bundle.
async fn any_lockfile(session: &Session) -> Result<Lockfile> {
    let state = session.state();
    for key in [documents::lockfile(), documents::lockfile_copy()] {
        if let Some(lockfile) = unless_lost(state.require(&key).await)? {
            return Ok(lockfile);
        }
    }
    if let Some(trust) = state.discovery().read(&discovery::trust()).await?
        && let Some(bundle) = backups_in(session, None)?
            .read(&backups::bundle(&trust.cluster_id))
            .await?
    {
        return Ok(bundle.lockfile);
    }
    if matches!(documents::stored_lockfile(&state).await, Ok(None)) {
        return Err(not_applied(session).await);
    }
    Err(without_copy(session, &state.place(&documents::lockfile())))
}

fn without_copy(session: &Session, place: &str) -> anyhow::Error {
    let state = session.state();
    hinted(
        format!("{place} is lost, and Windlass can reach no copy of it"),
        "restore it from a copy of the state store, or from an earlier version in its bucket",
    )
    .and_hint(format!(
        "to give the cluster up instead, delete its machines and then {state} yourself"
    ))
    .into()
}

/// Writes the planned documents. The inventory is written last, because its stamp says that the
/// state is current.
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
            // An etcd cluster that has never started, as `events` may not have, must still be able
            // to.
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
        // The operations that were under way in the older state were finished or abandoned long
        // ago.
        let machines_state = session.machines_state(&repair.lockfile)?;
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
