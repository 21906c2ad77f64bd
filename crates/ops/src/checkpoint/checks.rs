//! Noticing that the state is older than the cluster, or incomplete, before anything is changed.

use anyhow::{Result, bail};
use windlass_pki::Keyring;
use windlass_provider::NodeStorage;
use windlass_spec::Lockfile;
use windlass_state::documents;
use windlass_state::documents::backups::RecoveryBundle;
use windlass_state::documents::checkpoint::Checkpoint;
use windlass_state::documents::{Inventory, checkpoint, handover};

use crate::backup::require_kit_replaceable;
use crate::backup_location::kits_of;
use crate::keystore::{older_state, require_all_keys_of, require_not_behind, unless_lost};
use crate::manifest::missing::read_manifest_or_loss;
use crate::session::Session;

/// Fails if the control planes or the backups have seen a newer state. It needs no key, and only reads.
pub(crate) async fn require_current_state(session: &Session) -> Result<()> {
    let Some(lock) = session
        .stored_lock()
        .await?
        .filter(|lock| !lock.platform.is_managed())
    else {
        return Ok(());
    };
    let site = session.node_storage(&lock)?;
    let handed = async { anyhow::Ok(site.keys.read(&checkpoint::stamp()).await?) };
    // The inventory comes last, because a command that runs meanwhile raises its serial before the others.
    let (handed, returned, kits) = tokio::try_join!(
        handed,
        returned_checkpoint(session, &lock),
        kits_of(session, &lock)
    )?;
    let inventory = crate::keystore::inventory(session).await?;
    if inventory.is_being_erased {
        return Ok(());
    }
    for stamp in [
        handed.as_ref(),
        returned.as_ref().and_then(Checkpoint::stamp),
    ] {
        require_not_behind(session, stamp, &inventory, "the control planes")?;
    }
    // A deletion that was killed has removed a part of the state.
    for kit in kits.iter().filter(|kit| !kit.is_deleted) {
        require_not_behind(
            session,
            kit.inventory.stamp.as_ref(),
            &inventory,
            "the backups",
        )?;
        if has_unknown_manifest(session, kit, &inventory).await? {
            return Err(older_state(
                session,
                "the backups have a manifest that is not in its history",
            ));
        }
    }
    Ok(())
}

/// For a state without a serial. A kit's manifest was once the stored one, so only an older state has never had it.
pub(crate) async fn has_unknown_manifest(
    session: &Session,
    kit: &RecoveryBundle,
    inventory: &Inventory,
) -> Result<bool> {
    if inventory.stamp.is_some() {
        return Ok(false);
    }
    let Ok(Some(stored)) = read_manifest_or_loss(session).await? else {
        return Ok(false);
    };
    if stored.value.documents == kit.manifest {
        return Ok(false);
    }
    let revisions = session.state().history().await?.revisions;
    let is_complete = revisions.len() == stored.value.revision as usize;
    Ok(is_complete
        && !revisions
            .iter()
            .any(|revision| revision.documents == kit.manifest))
}

/// Fails if a document is gone whose absence a plan or a deletion would take for "nothing was made yet".
pub(crate) async fn require_whole_state(session: &Session) -> Result<()> {
    let Some(lock) = session.stored_lock().await? else {
        return Ok(());
    };
    match lost_documents(
        session,
        &lock,
        Some(&crate::keystore::inventory(session).await?),
    )
    .await?
    .first()
    {
        None => Ok(()),
        Some(path) => bail!(
            "{} is missing, so nothing was changed\nhint: `windlass state recover --name {} --yes` recovers it",
            session.state().place(&checkpoint::document(path)),
            session.name
        ),
    }
}

pub(crate) async fn lost_documents(
    session: &Session,
    lock: &Lockfile,
    inventory: Option<&Inventory>,
) -> Result<Vec<&'static str>> {
    let state = session.state();
    let Some(inventory) = inventory.filter(|inventory| !inventory.is_being_erased) else {
        return Ok(Vec::new());
    };
    let mut expected = vec!["publication.json", checkpoint::HOSTS, checkpoint::OPENTOFU];
    expected.retain(|path| {
        inventory
            .stamp
            .iter()
            .flat_map(|stamp| &stamp.documents)
            .any(|stamped| stamped == path)
    });
    // A managed cluster has no checkpoint, but no apply of it succeeds without OpenTofu's state.
    if lock.platform.is_managed() && state.read(&documents::applied()).await?.is_some() {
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

/// Fails if any copy of the keyring has a key that the state lacks. The serials miss that when only the keys were
/// put back, or when no checkpoint was ever made.
pub(crate) async fn require_current_keys(session: &Session) -> Result<()> {
    if crate::keystore::inventory(session).await?.is_being_erased {
        bail!(
            "a deletion of cluster {0} was interrupted, and has removed a part of its state\n\
                 hint: run that `delete cluster` command again to finish it",
            session.name
        );
    }
    let Some(lock) = session
        .stored_lock()
        .await?
        .filter(|lock| !lock.platform.is_managed())
    else {
        return Ok(());
    };
    if crate::keystore::inventory(session).await?.keyring.is_none() {
        return Ok(());
    }
    for kit in kits_of(session, &lock).await? {
        require_kit_replaceable(session, &kit).await?;
    }
    require_handed_keys_replaceable(session, &session.node_storage(&lock)?).await
}

pub(crate) async fn require_handed_keys_replaceable(
    session: &Session,
    site: &NodeStorage,
) -> Result<()> {
    match handed_keyring(session, site).await? {
        Some(handed) => require_all_keys_of(session, &handed, "the control planes").await,
        None => Ok(()),
    }
}

pub(crate) async fn handed_keyring(
    session: &Session,
    site: &NodeStorage,
) -> Result<Option<Keyring>> {
    let Some(guarded) = unless_lost(site.keys.require(&handover::keyring()).await)? else {
        return Ok(None);
    };
    let text = guarded
        .open_by(session.store.kms(), handover::LABEL, None)
        .await?;
    Ok(Some(windlass_state::decode(
        "the control planes' keyring",
        text.expose().as_bytes(),
    )?))
}

/// Only control planes in a cloud put one back.
pub(crate) async fn returned_checkpoint(
    session: &Session,
    lock: &Lockfile,
) -> Result<Option<Checkpoint>> {
    if session
        .self_hosted(lock)?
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
        .filter(|returned| returned.cluster_id == lock.id))
}
