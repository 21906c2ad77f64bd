//! Giving the machines what they can't fetch: the keys, and the state if the store is out of their
//! reach.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_plan::cluster::SyncedKeys;
use windlass_plan::etcd::{Phase, Record};
use windlass_provider::NodeStorage;
use windlass_spec::Lockfile;
use windlass_state::documents::{ETCD_CLUSTERS, discovery, handover};
use windlass_state::{Key, Prefix, documents};

use crate::backup::copy_backup;
use crate::checkpoint::{require_handed_keys_replaceable, save_checkpoint};
use crate::keystore::{open, seal_unattended};
use crate::session::Session;

/// What a key sync would copy to the control planes now.
pub(crate) async fn synced_keys(session: &Session, storage: &NodeStorage) -> Result<SyncedKeys> {
    let inventory = crate::keystore::inventory(session).await?;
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

/// Does the step `handover`, unless it is done.
pub(crate) async fn keep_handed_over(
    session: &Session,
    site: &NodeStorage,
    lock: &Lockfile,
) -> Result<()> {
    let active = documents::published(&session.state()).await?;
    let wanted = synced_keys(session, site)
        .await?
        .receipt(lock, active.as_ref());
    if site.keys.read(&handover::receipt()).await?.as_ref() == Some(&wanted) {
        session.has_changed_machines.set(true);
        return save_checkpoint(session, site, lock).await.map(drop);
    }
    require_handed_keys_replaceable(session, site).await?;
    session.has_changed_machines.set(true);
    // Before the keys, so that no machine ever runs with a key that its checkpoint lacks.
    save_checkpoint(session, site, lock).await?;
    let keyring = crate::keystore::keyring(session).await?;
    let trust = discovery::Trust {
        cluster_id: lock.id.clone(),
        bundle: keyring.bundle(),
    };
    session
        .state()
        .discovery()
        .update(&discovery::trust(), |found| {
            (found.as_ref() != Some(&trust)).then(|| trust.clone())
        })
        .await?;
    let inventory = crate::keystore::inventory(session).await?;
    let kms_key = inventory
        .keyring
        .as_ref()
        .and_then(|item| item.kms_key.as_deref());
    let guarded = seal_unattended(
        session,
        crate::keystore::text_of(&keyring)?,
        handover::LABEL,
        kms_key,
    )
    .await?;
    site.keys.overwrite(&handover::keyring(), &guarded).await?;
    let record = session
        .state()
        .require(&documents::etcd(ETCD_CLUSTERS[0]))
        .await?;
    if let Some(id) = record.backup.filter(|_| record.phase != Phase::Initialized) {
        copy_backup(session, &id, &site.backups).await?;
    }
    let present = handover::secret_versions(&site.keys).await?;
    let secrets = || inventory.secrets.values().flatten();
    for item in secrets() {
        let guarded = seal_unattended(
            session,
            open(session, item).await?,
            handover::LABEL,
            kms_key,
        )
        .await?;
        site.keys
            .overwrite(&handover::secret(&item.version), &guarded)
            .await?;
    }
    for deleted in present
        .iter()
        .filter(|version| !secrets().any(|item| item.version == **version))
    {
        site.keys.remove(&handover::secret(deleted)).await?;
    }
    if let Some(copy) = &site.copy {
        copy_state(&session.state(), copy).await?;
    }
    Ok(site
        .keys
        .update(&handover::receipt(), |_| Some(wanted.clone()))
        .await?)
}

async fn copy_state(state: &Prefix, copy: &Prefix) -> Result<()> {
    for key in ETCD_CLUSTERS.map(documents::etcd) {
        let record = state.require(&key).await?;
        copy.update(&key, |found: Option<Record>| {
            found
                .is_none_or(|own| own.epoch < record.epoch)
                .then(|| record.clone())
        })
        .await?;
        // From here on the machines keep the record. If their copy is ever lost, the next must not start an empty etcd.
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
    copy_document(state, copy, &documents::lock()).await?;
    let active_revisions = documents::require_published(state).await?;
    for key in active_revisions.revisions().map(documents::node_config) {
        if copy.read(&key).await?.is_none() {
            copy_document(state, copy, &key).await?;
        }
    }
    copy_document(state, copy, &documents::addons(&active_revisions.addons)).await?;
    Ok(copy
        .update(&documents::publication(), |_| {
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
