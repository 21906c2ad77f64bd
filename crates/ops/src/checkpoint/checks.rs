//! Noticing that the state is older than the cluster, or incomplete, before anything is changed.
//!
//! The state is compared with two copies of it. A *checkpoint* is the copy of the state that a
//! command leaves with the control planes. The *recovery bundle* is the copy of the manifest,
//! lockfile and keys that is stored beside the backups. A *stamp* is a serial number and a hash, by
//! which the state is compared with its copies. The state's stamp is in its *inventory*, the
//! document that lists the cluster's keys and secrets. *Synced* keys are those that were copied to
//! the control planes.

use anyhow::{Result, bail};
use windlass_hint::hinted;
use windlass_pki::Keyring;
use windlass_provider::NodeStorage;
use windlass_spec::Lockfile;
use windlass_state::documents;
use windlass_state::documents::backups::RecoveryBundle;
use windlass_state::documents::checkpoint::Checkpoint;
use windlass_state::documents::{Inventory, checkpoint, key_sync};

use crate::backup::require_bundle_replaceable;
use crate::backup_location::bundles_of;
use crate::keystore::{older_state, require_all_keys_of, require_not_behind, unless_lost};
use crate::manifest::missing::read_manifest_or_loss;
use crate::session::Session;

/// Fails if the control planes or the backups have seen a newer state. This check only reads, and
/// needs no key.
pub(crate) async fn require_current_state(session: &Session) -> Result<()> {
    let Some(lockfile) = session
        .stored_lockfile()
        .await?
        .filter(|lockfile| !lockfile.platform.is_managed())
    else {
        return Ok(());
    };
    let storage = session.node_storage(&lockfile)?;
    let synced = async { anyhow::Ok(storage.keys.read(&checkpoint::stamp()).await?) };
    // The inventory is read last, because a concurrent command raises its serial before it writes
    // the copies.
    let (synced, returned, bundles) = tokio::try_join!(
        synced,
        returned_checkpoint(session, &lockfile),
        bundles_of(session, &lockfile)
    )?;
    let inventory = crate::keystore::key_inventory(session).await?;
    if inventory.is_being_erased {
        return Ok(());
    }
    for stamp in [
        synced.as_ref(),
        returned.as_ref().and_then(Checkpoint::stamp),
    ] {
        require_not_behind(session, stamp, &inventory, "the control planes")?;
    }
    // The bundle of a deleted cluster is skipped, because an interrupted deletion has removed a
    // part of the state.
    for bundle in bundles.iter().filter(|bundle| !bundle.is_deleted) {
        require_not_behind(
            session,
            bundle.inventory.stamp.as_ref(),
            &inventory,
            "the backups",
        )?;
        if has_unknown_manifest(session, bundle, &inventory).await? {
            return Err(older_state(
                session,
                "the backups have a manifest that is not in the state's history",
            ));
        }
    }
    Ok(())
}

/// Whether the bundle has a manifest that is nowhere in the state's history. The bundle's manifest
/// was once the stored one, so the state must then be older than the bundle. This check is only for
/// a state that has no serial yet.
pub(crate) async fn has_unknown_manifest(
    session: &Session,
    bundle: &RecoveryBundle,
    inventory: &Inventory,
) -> Result<bool> {
    if inventory.stamp.is_some() {
        return Ok(false);
    }
    let Ok(Some(stored)) = read_manifest_or_loss(session).await? else {
        return Ok(false);
    };
    if stored.value.documents == bundle.manifest {
        return Ok(false);
    }
    let revisions = session.state().history().await?.revisions;
    let is_complete = revisions.len() == stored.value.revision as usize;
    Ok(is_complete
        && !revisions
            .iter()
            .any(|revision| revision.documents == bundle.manifest))
}

/// Fails if the state has lost a document. A plan or a deletion would take the document's absence
/// to mean that nothing was created yet.
pub(crate) async fn require_whole_state(session: &Session) -> Result<()> {
    let Some(lockfile) = session.stored_lockfile().await? else {
        return Ok(());
    };
    let inventory = crate::keystore::key_inventory(session).await?;
    if let Some(path) = lost_documents(session, &lockfile, Some(&inventory))
        .await?
        .first()
    {
        let place = session.state().place(&checkpoint::document(path));
        bail!(hinted(
            format!("{place} is missing, so nothing was changed"),
            format!(
                "`windlass state recover --name {} --yes` recovers it",
                session.name
            )
        ));
    }
    Ok(())
}

/// Returns the paths of the documents that the state is known to have had, and now lacks.
pub(crate) async fn lost_documents(
    session: &Session,
    lockfile: &Lockfile,
    inventory: Option<&Inventory>,
) -> Result<Vec<&'static str>> {
    let state = session.state();
    let Some(inventory) = inventory.filter(|inventory| !inventory.is_being_erased) else {
        return Ok(Vec::new());
    };
    // `publication.json` says which node configs are in effect.
    let mut expected = vec!["publication.json", checkpoint::HOSTS, checkpoint::OPENTOFU];
    expected.retain(|path| {
        inventory
            .stamp
            .iter()
            .flat_map(|stamp| &stamp.documents)
            .any(|stamped| stamped == path)
    });
    // A managed cluster has no checkpoint, but no apply of it succeeds without OpenTofu's state.
    if lockfile.platform.is_managed() && state.read(&documents::applied()).await?.is_some() {
        expected.push(checkpoint::OPENTOFU);
    }
    let mut lost = Vec::new();
    for path in expected {
        if state.bytes(path).await?.is_none() {
            lost.push(path);
        }
    }
    Ok(lost)
}

/// Fails if any copy of the keyring has a key that the state lacks. Comparing serials misses that
/// when only the keys were rolled back, or when no checkpoint was ever saved.
pub(crate) async fn require_current_keys(session: &Session) -> Result<()> {
    if crate::keystore::key_inventory(session)
        .await?
        .is_being_erased
    {
        let name = &session.name;
        bail!(hinted(
            format!(
                "a deletion of cluster {name} was interrupted, and has removed a part of its state"
            ),
            "to finish it, run `windlass delete cluster` again with the same flags"
        ));
    }
    let Some(lockfile) = session
        .stored_lockfile()
        .await?
        .filter(|lockfile| !lockfile.platform.is_managed())
    else {
        return Ok(());
    };
    if crate::keystore::key_inventory(session)
        .await?
        .keyring
        .is_none()
    {
        return Ok(());
    }
    for bundle in bundles_of(session, &lockfile).await? {
        require_bundle_replaceable(session, &bundle).await?;
    }
    require_synced_keys_replaceable(session, &session.node_storage(&lockfile)?).await
}

/// Fails if a key sync would overwrite a key that only the control planes have.
pub(crate) async fn require_synced_keys_replaceable(
    session: &Session,
    storage: &NodeStorage,
) -> Result<()> {
    match synced_keyring(session, storage).await? {
        Some(synced) => require_all_keys_of(session, &synced, "the control planes").await,
        None => Ok(()),
    }
}

/// Reads the control planes' copy of the keyring, unless it is missing or damaged.
pub(crate) async fn synced_keyring(
    session: &Session,
    storage: &NodeStorage,
) -> Result<Option<Keyring>> {
    let Some(document) = unless_lost(storage.keys.require(&key_sync::keyring()).await)? else {
        return Ok(None);
    };
    let text = document
        .open_with_kms(session.store.kms(), key_sync::LABEL, None)
        .await?;
    Ok(Some(windlass_state::decode(
        "the control planes' keyring",
        text.expose().as_bytes(),
    )?))
}

/// Reads the checkpoint that the control planes wrote into the state when they noticed a rollback.
/// Only control planes in a cloud do that.
pub(crate) async fn returned_checkpoint(
    session: &Session,
    lockfile: &Lockfile,
) -> Result<Option<Checkpoint>> {
    if session
        .self_hosted(lockfile)?
        .machines
        .scaling_groups()
        .is_none()
    {
        return Ok(None);
    }
    Ok(session
        .state()
        .read(&checkpoint::returned())
        .await?
        .filter(|returned| returned.cluster_id == lockfile.id))
}
