//! The recovery bundle: the manifest, the lockfile and the keys that are kept beside the backups.

use anyhow::{Context, Result};
use windlass_pki::{EncryptionKey, Keyring};
use windlass_spec::{Revision, Secret, SecretName};
use windlass_state::documents;
use windlass_state::documents::backups::{Backup, RecoveryBundle};
use windlass_state::documents::{Inventory, Item, backups, checkpoint};

use crate::backup_location::backups_in;
use crate::keystore::{
    home_of, older_state, open, require_all_keys_of, require_not_behind, unless_lost,
};
use crate::manifest::missing::{known_revisions, read_manifest_or_loss};
use crate::session::Session;

/// In the backups' store and in the state's, where it says which that is.
pub(crate) async fn keep_kit(session: &Session) -> Result<()> {
    let (state, inventory) = (
        session.state(),
        Inventory {
            retired: Vec::new(),
            pending: Vec::new(),
            ..crate::keystore::inventory(session).await?
        },
    );
    let (Some(lock), Some(_)) = (session.stored_lock().await?, &inventory.keyring) else {
        return Ok(());
    };
    // The deletion wrote the kit before it began to remove the state.
    if inventory.is_being_erased {
        return Ok(());
    }
    let earlier = backups_in(session, None)?
        .read(&backups::kit(&lock.id))
        .await?;
    // A cluster that has lost its manifest can still be deleted, and its backups must stay usable.
    let manifest = match read_manifest_or_loss(session).await? {
        Ok(Some(stored)) => stored.value.documents,
        _ => known_revisions(session)
            .await?
            .pop()
            .map(|last| last.documents)
            .unwrap_or_default(),
    };
    let stores = earlier
        .into_iter()
        .flat_map(|kit| kit.former_stores.into_iter().chain(kit.lock.backup_store));
    let former_stores = stores
        .filter(|store| Some(store) != lock.backup_store.as_ref())
        .collect();
    let hosts = state.read(&checkpoint::document(checkpoint::HOSTS)).await?;
    let mut kit = RecoveryBundle {
        manifest,
        lock,
        inventory,
        private: [].into(),
        hosts,
        former_stores,
        is_deleted: false,
    };
    for item in kit.inventory.items().filter(|item| item.store.is_none()) {
        // A deletion that was killed has removed some, and wrote the kit before that.
        let Some(guarded) = state.read(&documents::private(item)).await? else {
            return Ok(());
        };
        kit.private.insert(item.copy.clone(), guarded);
    }
    let write = async |location| {
        let (store, key) = (backups_in(session, location)?, backups::kit(&kit.lock.id));
        let found = store.read_versioned(&key).await?;
        match &found {
            Some(found) if found.value == kit => return Ok(()),
            Some(found) => require_kit_replaceable(session, &found.value).await?,
            None => {}
        }
        store
            .write(&key, &kit, found.as_ref().map(|found| &found.version))
            .await?;
        anyhow::Ok(())
    };
    for location in [None]
        .into_iter()
        .chain(kit.lock.backup_store.as_ref().map(Some))
    {
        write(location).await?;
    }
    for location in &kit.former_stores {
        // One that is gone or emptied is left alone.
        if let Ok(shelf) = backups_in(session, Some(location))
            && let Ok(Some(_)) = shelf.read(&backups::kit(&kit.lock.id)).await
        {
            write(Some(location)).await?;
        }
    }
    Ok(())
}

pub(crate) async fn kit_of(session: &Session, backup: &Backup) -> Result<Option<RecoveryBundle>> {
    for shelf in super::stores::shelves(session).await?.stores {
        if let Some(kit) = shelf.read(&backups::kit(&backup.cluster_id)).await? {
            return Ok(Some(kit));
        }
    }
    Ok(None)
}

pub(crate) async fn require_kit(session: &Session, backup: &Backup) -> Result<RecoveryBundle> {
    kit_of(session, backup)
        .await?
        .with_context(|| format!("the keys of backup {} are not kept beside it", backup.id))
}

pub(crate) async fn open_kept(
    session: &Session,
    kit: &RecoveryBundle,
    item: &Item,
) -> Result<Secret> {
    let guarded = match kit.private.get(&item.copy) {
        Some(guarded) => guarded.clone(),
        None => {
            home_of(session, item)?
                .require(&documents::private(item))
                .await?
        }
    };
    let known = session.passphrase.get().cloned();
    let passphrase = if item.has_passphrase {
        Some(known.map_or_else(|| session.ui.passphrase(false), Ok)?)
    } else {
        None
    };
    let text = guarded
        .open_by(
            session.store.kms(),
            item.version.as_str(),
            passphrase.as_ref(),
        )
        .await
        .context("can't open the backup's keys")?;
    // A cluster that is made again keeps it.
    if let Some(passphrase) = passphrase
        && crate::keystore::inventory(session)
            .await
            .is_ok_and(|inventory| inventory.keyring.is_none())
    {
        session.passphrase.get_or_init(|| passphrase);
    }
    Ok(text)
}

pub(crate) async fn keyring_of(session: &Session, kit: &RecoveryBundle) -> Result<Keyring> {
    let text = open_kept(
        session,
        kit,
        kit.inventory
            .keyring
            .as_ref()
            .context("the backup's kit has no keys")?,
    )
    .await?;
    Ok(windlass_state::decode(
        "the backup's keyring",
        text.expose().as_bytes(),
    )?)
}

/// The keys that a backup's Secrets may be under: from the cluster's keyring, or from that of the cluster which took it.
pub(crate) async fn keys_for(session: &Session, backup: &Backup) -> Result<Vec<EncryptionKey>> {
    let from = |keyring: Keyring| {
        backup
            .encryption_keys
            .iter()
            .map(|key| keyring.find_encryption_key(key))
            .collect::<Option<Vec<_>>>()
    };
    if crate::keystore::inventory(session).await?.keyring.is_some()
        && let Some(keys) = from(crate::keystore::keyring(session).await?)
    {
        return Ok(keys);
    }
    from(keyring_of(session, &require_kit(session, backup).await?).await?)
        .with_context(|| format!("a key of backup {} is lost", backup.id))
}

/// One version of the secret `encryptionconfig`, likewise.
pub(crate) async fn encryption_config_for(
    session: &Session,
    backup: &Backup,
    version: &Revision,
) -> Result<Secret> {
    if let Some(item) = crate::keystore::inventory(session)
        .await?
        .items()
        .find(|item| item.version == *version)
    {
        return open(session, item).await;
    }
    let kit = require_kit(session, backup).await?;
    let item = kit.inventory.items().find(|item| item.version == *version);
    open_kept(
        session,
        &kit,
        item.with_context(|| format!("the encryptionconfig of backup {} is lost", backup.id))?,
    )
    .await
}

/// Opens keys only if the kit has another version of the keyring than the state.
pub(crate) async fn require_kit_replaceable(session: &Session, kit: &RecoveryBundle) -> Result<()> {
    let inventory = crate::keystore::inventory(session).await?;
    require_not_behind(
        session,
        kit.inventory.stamp.as_ref(),
        &inventory,
        "the backups",
    )?;
    let mut configs = kit
        .inventory
        .secrets
        .get(&SecretName::EncryptionConfig)
        .into_iter()
        .flatten();
    if kit.lock.has_encryption_config
        && configs.any(|kept| !inventory.items().any(|item| item.version == kept.version))
    {
        return Err(older_state(
            session,
            "the backups have a version of the secret encryptionconfig that it lacks",
        ));
    }
    let version =
        |inventory: &Inventory| inventory.keyring.as_ref().map(|item| item.version.clone());
    if version(&kit.inventory) == version(&inventory) {
        return Ok(());
    }
    match unless_lost(keyring_of(session, kit).await)? {
        Some(kept) => require_all_keys_of(session, &kept, "the backups").await,
        None => Ok(()),
    }
}
