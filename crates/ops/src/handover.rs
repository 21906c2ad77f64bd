//! Giving the machines what they can't fetch: the keys, and the state if the store is out of their reach.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use windlass_plan::etcd::{Phase, Record};
use windlass_plan::{Condition, Observed, ResourceId};
use windlass_spec::{Lock, Revision};
use windlass_state::documents::{self, ETCD_CLUSTERS, Publication, discovery, handover};
use windlass_state::{Key, Prefix};

use crate::provider::Site;
use crate::session::Session;

pub(crate) const HANDOVER: &str = "handover";

impl Session {
    /// Changes when there is something new to hand over.
    pub(crate) async fn receipt(
        &self,
        site: &Site,
        lock: &Lock,
        publication: Option<&Publication>,
    ) -> Result<Revision> {
        let inventory = self.inventory().await?;
        let secrets: Vec<_> = inventory
            .items()
            .map(|item| (&item.version, &item.kms_key))
            .collect();
        let epoch = self
            .state()
            .read(&documents::etcd(ETCD_CLUSTERS[0]))
            .await?
            .map_or(1, |record| record.epoch);
        Ok(Revision::of(&(
            secrets,
            epoch,
            site.copy.as_ref().map(|_| (lock, publication)),
        )))
    }

    pub(crate) fn observed_handover(&self, is_current: bool) -> Observed {
        let behind = Condition::NeedsRepair("the machines' copy is behind the store".into());
        Observed::new(ResourceId::new(HANDOVER, &self.name), json!({})).condition(if is_current {
            Condition::Sound
        } else {
            behind
        })
    }

    /// Does the step `handover`, unless it is done.
    pub(crate) async fn keep_handed_over(&self, site: &Site, lock: &Lock) -> Result<()> {
        let wanted = self
            .receipt(
                site,
                lock,
                documents::published(&self.state()).await?.as_ref(),
            )
            .await?;
        if site.keys.read(&handover::receipt()).await?.as_ref() == Some(&wanted) {
            self.has_changed_machines.set(true);
            return self.save_checkpoint(site, lock).await.map(drop);
        }
        self.require_handed_keys_replaceable(site).await?;
        self.has_changed_machines.set(true);
        // Before the keys, so that no machine ever runs with a key that its checkpoint lacks.
        self.save_checkpoint(site, lock).await?;
        let keyring = self.keyring().await?;
        let trust = discovery::Trust {
            cluster_id: lock.id.clone(),
            bundle: keyring.bundle(),
        };
        self.state()
            .discovery()
            .update(&discovery::trust(), |found| {
                (found.as_ref() != Some(&trust)).then(|| trust.clone())
            })
            .await?;
        let inventory = self.inventory().await?;
        let kms_key = inventory
            .keyring
            .as_ref()
            .and_then(|item| item.kms_key.as_deref());
        let guarded = self
            .seal_unattended(crate::keys::text_of(&keyring)?, handover::LABEL, kms_key)
            .await?;
        site.keys.overwrite(&handover::keyring(), &guarded).await?;
        let record = self
            .state()
            .require(&documents::etcd(ETCD_CLUSTERS[0]))
            .await?;
        if let Some(id) = record.backup.filter(|_| record.phase != Phase::Initialized) {
            self.copy_backup(&id, &site.backups).await?;
        }
        let present = handover::secret_versions(&site.keys).await?;
        let secrets = || inventory.secrets.values().flatten();
        for item in secrets() {
            let guarded = self
                .seal_unattended(self.open(item).await?, handover::LABEL, kms_key)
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
            copy_state(&self.state(), copy).await?;
        }
        Ok(site
            .keys
            .update(&handover::receipt(), |_| Some(wanted.clone()))
            .await?)
    }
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
    let publication = documents::require_published(state).await?;
    for key in publication.revisions().map(documents::node_config) {
        if copy.read(&key).await?.is_none() {
            copy_document(state, copy, &key).await?;
        }
    }
    copy_document(state, copy, &documents::addons(&publication.addons)).await?;
    Ok(copy
        .update(&documents::publication(), |_| Some(publication.clone()))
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
