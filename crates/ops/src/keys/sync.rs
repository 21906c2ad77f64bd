//! The key sync, which gives the machines what they can't fetch themselves: the control planes'
//! copy of the keys, and a copy of the state if they can't reach the state store.
//!
//! The *receipt* is a hash of everything that the last finished sync copied. The *discovery* prefix
//! is the part of the state that nodes may read, and its *trust* document has the CA certificates.
//! A *checkpoint* is the copy of the state that a command leaves with the control planes. The
//! *inventory* is the state's list of the stored copies of the cluster's keyring and secrets. Each
//! copy is an `Item`.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_plan::cluster::SyncedKeys;
use windlass_plan::etcd::{Phase, Record};
use windlass_provider::NodeStorage;
use windlass_spec::Lockfile;
use windlass_state::documents::{ETCD_CLUSTERS, discovery, key_sync};
use windlass_state::{Key, Prefix, documents};

use crate::backup::copy_backup;
use crate::checkpoint::{require_synced_keys_replaceable, save_checkpoint};
use crate::keystore::{open, seal_unattended};
use crate::session::Session;

/// Describes what a key sync would copy to the control planes now.
pub(crate) async fn synced_keys(session: &Session, storage: &NodeStorage) -> Result<SyncedKeys> {
    let inventory = crate::keystore::key_inventory(session).await?;
    let etcd_record = session
        .state()
        .read(&documents::etcd(ETCD_CLUSTERS[0]))
        .await?;
    Ok(SyncedKeys {
        versions: inventory
            .items()
            .map(|item| (item.version.clone(), item.kms_key.clone()))
            .collect(),
        etcd_epoch: etcd_record.map_or(1, |record| record.epoch),
        includes_state: storage.copy.is_some(),
    })
}

/// Runs the key sync, unless its receipt shows that it is up to date. The plan calls this step
/// `handover`.
pub(crate) async fn sync_keys(
    session: &Session,
    storage: &NodeStorage,
    lockfile: &Lockfile,
) -> Result<()> {
    let active = documents::read_active_revisions(&session.state()).await?;
    let wanted = synced_keys(session, storage)
        .await?
        .receipt(lockfile, active.as_ref());
    if storage.keys.read(&key_sync::receipt()).await?.as_ref() == Some(&wanted) {
        session.has_changed_machines.set(true);
        save_checkpoint(session, storage, lockfile).await?;
        return Ok(());
    }
    require_synced_keys_replaceable(session, storage).await?;
    session.has_changed_machines.set(true);
    // The checkpoint is saved before the keys, so that no machine ever runs with a key that its
    // checkpoint lacks.
    save_checkpoint(session, storage, lockfile).await?;
    let keyring = crate::keystore::keyring(session).await?;
    let trust = discovery::Trust {
        cluster_id: lockfile.id.clone(),
        bundle: keyring.bundle(),
    };
    session
        .state()
        .discovery()
        .update(&discovery::trust(), |found| {
            (found.as_ref() != Some(&trust)).then(|| trust.clone())
        })
        .await?;
    let inventory = crate::keystore::key_inventory(session).await?;
    let kms_key = inventory
        .keyring
        .as_ref()
        .and_then(|item| item.kms_key.as_deref());
    let document = seal_unattended(
        session,
        crate::keystore::text_of(&keyring)?,
        key_sync::LABEL,
        kms_key,
    )
    .await?;
    storage
        .keys
        .overwrite(&key_sync::keyring(), &document)
        .await?;
    let record = session
        .state()
        .require(&documents::etcd(ETCD_CLUSTERS[0]))
        .await?;
    // The control planes need the backup of an unfinished restore to start from.
    if let Some(id) = record.backup.filter(|_| record.phase != Phase::Initialized) {
        copy_backup(session, &id, &storage.backups).await?;
    }
    sync_secrets(session, storage, &inventory, kms_key).await?;
    if let Some(copy) = &storage.copy {
        copy_state(&session.state(), copy).await?;
    }
    // The receipt is written last, so that an interrupted sync is repeated.
    Ok(storage
        .keys
        .update(&key_sync::receipt(), |_| Some(wanted.clone()))
        .await?)
}

/// Copies every version of every secret to the control planes, and removes the deleted versions.
async fn sync_secrets(
    session: &Session,
    storage: &NodeStorage,
    inventory: &documents::Inventory,
    kms_key: Option<&str>,
) -> Result<()> {
    let present = key_sync::secret_versions(&storage.keys).await?;
    let secrets = || inventory.secrets.values().flatten();
    for item in secrets() {
        let text = open(session, item).await?;
        let document = seal_unattended(session, text, key_sync::LABEL, kms_key).await?;
        storage
            .keys
            .overwrite(&key_sync::secret(&item.version), &document)
            .await?;
    }
    for version in &present {
        if !secrets().any(|item| item.version == *version) {
            storage.keys.remove(&key_sync::secret(version)).await?;
        }
    }
    Ok(())
}

/// Updates the machines' copy of the state. The active revisions are written last, because they
/// name the other documents. The *active revisions* are the document that says which node configs
/// are in effect, by their hashes.
///
/// etcd's *record* in the state says whether etcd has been initialised, and gives its *epoch*, a
/// number that each restore raises. The machines' record is overwritten only by one of a later
/// epoch.
async fn copy_state(state: &Prefix, copy: &Prefix) -> Result<()> {
    for key in ETCD_CLUSTERS.map(documents::etcd) {
        let record = state.require(&key).await?;
        copy.update(&key, |found: Option<Record>| {
            found
                .is_none_or(|copied| copied.epoch < record.epoch)
                .then(|| record.clone())
        })
        .await?;
        // From here on the machines maintain the record. If their copy is ever lost, the next copy
        // must not let them start an empty etcd.
        if record.phase != Phase::Initialized {
            state
                .update(&key, |_| {
                    Some(Record {
                        phase: Phase::Initialized,
                        ..record.clone()
                    })
                })
                .await?;
        }
    }
    copy_document(&state.discovery(), &copy.discovery(), &discovery::trust()).await?;
    copy_document(state, copy, &documents::lockfile()).await?;
    let active_revisions = documents::require_active_revisions(state).await?;
    for key in active_revisions.revisions().map(documents::node_config) {
        if copy.read(&key).await?.is_none() {
            copy_document(state, copy, &key).await?;
        }
    }
    copy_document(state, copy, &documents::addons(&active_revisions.addons)).await?;
    Ok(copy
        .update(&documents::active_revisions(), |_| {
            Some(active_revisions.clone())
        })
        .await?)
}

async fn copy_document<T: Serialize + DeserializeOwned + Clone>(
    from: &Prefix,
    to: &Prefix,
    key: &Key<T>,
) -> Result<()> {
    let value = from.require(key).await?;
    Ok(to.update(key, |_| Some(value.clone())).await?)
}
