//! The manifest, the lock and the keys that are kept beside a cluster's backups.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use windlass_pki::{EncryptionKey, Keyring};
use windlass_spec::{ClusterId, Revision, Secret};
use windlass_state::documents::backups::{self, Backup, Kit};
use windlass_state::documents::{self, Inventory, Item, checkpoint};

use crate::delete::Extent;
use crate::session::Session;

impl Session {
    /// In the backups' store and in the state's, where it says which that is.
    pub(crate) async fn keep_kit(&self) -> Result<()> {
        let (state, inventory) = (
            self.state(),
            Inventory {
                retired: Vec::new(),
                pending: Vec::new(),
                ..self.inventory().await?
            },
        );
        let (Some(lock), Some(_)) = (self.stored_lock().await?, &inventory.keyring) else {
            return Ok(());
        };
        // The deletion wrote the kit before it began to remove the state.
        if inventory.is_being_erased {
            return Ok(());
        }
        let earlier = self.backups_in(None)?.read(&backups::kit(&lock.id)).await?;
        // A cluster that has lost its manifest can still be deleted, and its backups must stay usable.
        let manifest = match self.read_manifest_or_loss().await? {
            Ok(Some(stored)) => stored.value.documents,
            _ => self
                .known_revisions()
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
        let mut kit = Kit {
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
            let (store, key) = (self.backups_in(location)?, backups::kit(&kit.lock.id));
            let found = store.read_versioned(&key).await?;
            match &found {
                Some(found) if found.value == kit => return Ok(()),
                Some(found) => self.require_kit_replaceable(&found.value).await?,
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
            if let Ok(shelf) = self.backups_in(Some(location))
                && let Ok(Some(_)) = shelf.read(&backups::kit(&kit.lock.id)).await
            {
                write(Some(location)).await?;
            }
        }
        Ok(())
    }

    /// For a cluster that is being deleted. Returns whether it may have backups, which need its keys.
    pub(crate) async fn leave_kit(&self, extent: Extent) -> Result<bool> {
        let Some(lock) = self.stored_lock().await? else {
            return Ok(false);
        };
        let (shelves, key) = (self.shelves().await?, backups::kit(&lock.id));
        let is_needed = !extent.backups
            && (!shelves.gaps.is_empty()
                || self
                    .backups()
                    .await?
                    .iter()
                    .any(|own| own.backup.cluster_id == lock.id));
        let has_namesakes = !self.namesakes().await?.is_empty();
        for shelf in shelves.stores {
            // A control plane may have been terminated in the middle of an upload.
            if !has_namesakes {
                shelf.abort_uploads().await?;
            }
            if is_needed {
                shelf
                    .update(&key, |kit| {
                        Some(Kit {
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
    pub(crate) async fn namesakes(&self) -> Result<HashSet<ClusterId>> {
        let (living, mut is_deleted) = (
            self.stored_lock().await?.map(|lock| lock.id),
            HashMap::<ClusterId, bool>::new(),
        );
        for shelf in self.shelves().await?.stores {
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
    pub(crate) async fn erase_backups(&self) -> Result<()> {
        let (spared, living) = (
            self.namesakes().await?,
            self.stored_lock().await?.map(|lock| lock.id),
        );
        for shelf in self.shelves().await?.stores.iter().rev() {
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
                    self.remove_item(item).await?;
                }
                documents::audit::erase(shelf, cluster).await?;
                shelf.remove(&backups::kit(cluster)).await?;
            }
            shelf.tidy();
        }
        Ok(())
    }

    pub(super) async fn kit_of(&self, backup: &Backup) -> Result<Option<Kit>> {
        for shelf in self.shelves().await?.stores {
            if let Some(kit) = shelf.read(&backups::kit(&backup.cluster_id)).await? {
                return Ok(Some(kit));
            }
        }
        Ok(None)
    }

    pub(super) async fn require_kit(&self, backup: &Backup) -> Result<Kit> {
        self.kit_of(backup)
            .await?
            .with_context(|| format!("the keys of backup {} are not kept beside it", backup.id))
    }

    pub(super) async fn open_kept(&self, kit: &Kit, item: &Item) -> Result<Secret> {
        let guarded = match kit.private.get(&item.copy) {
            Some(guarded) => guarded.clone(),
            None => {
                self.home_of(item)?
                    .require(&documents::private(item))
                    .await?
            }
        };
        let known = self.passphrase.get().cloned();
        let passphrase = if item.has_passphrase {
            Some(known.map_or_else(|| self.ui.passphrase(false), Ok)?)
        } else {
            None
        };
        let text = guarded
            .open_by(self.store.kms(), item.version.as_str(), passphrase.as_ref())
            .await
            .context("can't open the backup's keys")?;
        // A cluster that is made again keeps it.
        if let Some(passphrase) = passphrase
            && self
                .inventory()
                .await
                .is_ok_and(|inventory| inventory.keyring.is_none())
        {
            self.passphrase.get_or_init(|| passphrase);
        }
        Ok(text)
    }

    pub(crate) async fn keyring_of(&self, kit: &Kit) -> Result<Keyring> {
        let text = self
            .open_kept(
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
    pub(super) async fn keys_for(&self, backup: &Backup) -> Result<Vec<EncryptionKey>> {
        let from = |keyring: Keyring| {
            backup
                .encryption_keys
                .iter()
                .map(|key| keyring.find_encryption_key(key))
                .collect::<Option<Vec<_>>>()
        };
        if self.inventory().await?.keyring.is_some()
            && let Some(keys) = from(self.keyring().await?)
        {
            return Ok(keys);
        }
        from(self.keyring_of(&self.require_kit(backup).await?).await?)
            .with_context(|| format!("a key of backup {} is lost", backup.id))
    }

    /// One version of the secret `encryptionconfig`, likewise.
    pub(super) async fn encryption_config_for(
        &self,
        backup: &Backup,
        version: &Revision,
    ) -> Result<Secret> {
        if let Some(item) = self
            .inventory()
            .await?
            .items()
            .find(|item| item.version == *version)
        {
            return self.open(item).await;
        }
        let kit = self.require_kit(backup).await?;
        let item = kit.inventory.items().find(|item| item.version == *version);
        self.open_kept(
            &kit,
            item.with_context(|| format!("the encryptionconfig of backup {} is lost", backup.id))?,
        )
        .await
    }
}
