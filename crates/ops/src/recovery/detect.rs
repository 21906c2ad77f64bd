//! Noticing that the state is older than the cluster, or incomplete, before anything is changed.

use anyhow::{Result, anyhow, bail};
use windlass_pki::{Keyring, Rotated};
use windlass_spec::{Lock, SecretName};
use windlass_state::documents::backups::{self, Kit};
use windlass_state::documents::checkpoint::{self, Checkpoint, Stamp};
use windlass_state::documents::{self, Inventory, Rotation, RotationStage, handover};

use crate::provider::Site;
use crate::session::Session;

impl Session {
    fn older_state(&self, evidence: &str) -> anyhow::Error {
        anyhow!(
            "the state in {} is older than the cluster, so nothing was changed: {evidence}\n\
             hint: `windlass state recover --name {} --yes` recovers the newer state",
            self.state(),
            self.name
        )
    }

    pub(super) fn require_not_behind(
        &self,
        theirs: Option<&Stamp>,
        ours: &Inventory,
        holder: &str,
    ) -> Result<()> {
        match theirs.filter(|theirs| theirs.is_ahead_of(ours.stamp.as_ref())) {
            Some(theirs) => Err(self.older_state(&format!(
                "it is at serial {}, and {holder} have seen serial {} with other contents",
                ours.stamp.as_ref().map_or(0, |stamp| stamp.serial),
                theirs.serial
            ))),
            None => Ok(()),
        }
    }

    /// Fails if the control planes or the backups have seen a newer state. It needs no key, and only reads.
    pub(crate) async fn require_current_state(&self) -> Result<()> {
        let Some(lock) = self
            .stored_lock()
            .await?
            .filter(|lock| !lock.cloud.is_managed())
        else {
            return Ok(());
        };
        let site = self.provider(lock.cloud)?.site(&lock);
        let handed = async { anyhow::Ok(site.keys.read(&checkpoint::stamp()).await?) };
        // The inventory comes last, because a command that runs meanwhile raises its serial before the others.
        let (handed, returned, kits) =
            tokio::try_join!(handed, self.returned_checkpoint(&lock), self.kits_of(&lock))?;
        let inventory = self.inventory().await?;
        if inventory.is_being_erased {
            return Ok(());
        }
        for stamp in [
            handed.as_ref(),
            returned.as_ref().and_then(Checkpoint::stamp),
        ] {
            self.require_not_behind(stamp, &inventory, "the control planes")?;
        }
        // A deletion that was killed has removed a part of the state.
        for kit in kits.iter().filter(|kit| !kit.is_deleted) {
            self.require_not_behind(kit.inventory.stamp.as_ref(), &inventory, "the backups")?;
            if self.has_unknown_manifest(kit, &inventory).await? {
                return Err(
                    self.older_state("the backups have a manifest that is not in its history")
                );
            }
        }
        Ok(())
    }

    /// For a state without a serial. A kit's manifest was once the stored one, so only an older state has never had it.
    pub(super) async fn has_unknown_manifest(
        &self,
        kit: &Kit,
        inventory: &Inventory,
    ) -> Result<bool> {
        if inventory.stamp.is_some() {
            return Ok(false);
        }
        let Ok(Some(stored)) = self.read_manifest_or_loss().await? else {
            return Ok(false);
        };
        if stored.value.documents == kit.manifest {
            return Ok(false);
        }
        let revisions = self.state().history().await?.revisions;
        let is_complete = revisions.len() == stored.value.revision as usize;
        Ok(is_complete
            && !revisions
                .iter()
                .any(|revision| revision.documents == kit.manifest))
    }

    /// Fails if a document is gone whose absence a plan or a deletion would take for "nothing was made yet".
    pub(crate) async fn require_whole_state(&self) -> Result<()> {
        let Some(lock) = self.stored_lock().await? else {
            return Ok(());
        };
        match self
            .lost_documents(&lock, Some(&self.inventory().await?))
            .await?
            .first()
        {
            None => Ok(()),
            Some(path) => bail!(
                "{} is missing, so nothing was changed\nhint: `windlass state recover --name {} --yes` recovers it",
                self.state().place(&checkpoint::document(path)),
                self.name
            ),
        }
    }

    pub(super) async fn lost_documents(
        &self,
        lock: &Lock,
        inventory: Option<&Inventory>,
    ) -> Result<Vec<&'static str>> {
        let state = self.state();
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
        if lock.cloud.is_managed() && state.read(&documents::applied()).await?.is_some() {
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
    pub(crate) async fn require_current_keys(&self) -> Result<()> {
        if self.inventory().await?.is_being_erased {
            bail!(
                "a deletion of cluster {0} was interrupted, and has removed a part of its state\n\
                 hint: run that `delete cluster` command again to finish it",
                self.name
            );
        }
        let Some(lock) = self
            .stored_lock()
            .await?
            .filter(|lock| !lock.cloud.is_managed())
        else {
            return Ok(());
        };
        if self.inventory().await?.keyring.is_none() {
            return Ok(());
        }
        for kit in self.kits_of(&lock).await? {
            self.require_kit_replaceable(&kit).await?;
        }
        self.require_handed_keys_replaceable(&self.provider(lock.cloud)?.site(&lock))
            .await
    }

    pub(crate) async fn require_handed_keys_replaceable(&self, site: &Site) -> Result<()> {
        match self.handed_keyring(site).await? {
            Some(handed) => {
                self.require_all_keys_of(&handed, "the control planes")
                    .await
            }
            None => Ok(()),
        }
    }

    /// Opens keys only if the kit has another version of the keyring than the state.
    pub(crate) async fn require_kit_replaceable(&self, kit: &Kit) -> Result<()> {
        let inventory = self.inventory().await?;
        self.require_not_behind(kit.inventory.stamp.as_ref(), &inventory, "the backups")?;
        let mut configs = kit
            .inventory
            .secrets
            .get(&SecretName::EncryptionConfig)
            .into_iter()
            .flatten();
        if kit.lock.has_encryption_config
            && configs.any(|kept| !inventory.items().any(|item| item.version == kept.version))
        {
            return Err(self.older_state(
                "the backups have a version of the secret encryptionconfig that it lacks",
            ));
        }
        let version =
            |inventory: &Inventory| inventory.keyring.as_ref().map(|item| item.version.clone());
        if version(&kit.inventory) == version(&inventory) {
            return Ok(());
        }
        match unless_lost(self.keyring_of(kit).await)? {
            Some(kept) => self.require_all_keys_of(&kept, "the backups").await,
            None => Ok(()),
        }
    }

    async fn require_all_keys_of(&self, copy: &Keyring, holder: &str) -> Result<()> {
        let Some(keyring) = unless_lost(self.keyring().await)? else {
            return Err(self.older_state(&format!(
                "the keyring that it names is lost, and {holder} have one"
            )));
        };
        match lacking_keys(&keyring, &self.inventory().await?, copy).first() {
            Some(kind) => Err(self.older_state(&format!("{holder} have a newer {kind}"))),
            None => Ok(()),
        }
    }

    pub(super) async fn handed_keyring(&self, site: &Site) -> Result<Option<Keyring>> {
        let Some(guarded) = unless_lost(site.keys.require(&handover::keyring()).await)? else {
            return Ok(None);
        };
        let text = guarded
            .open_by(self.store.kms(), handover::LABEL, None)
            .await?;
        Ok(Some(windlass_state::decode(
            "the control planes' keyring",
            text.expose().as_bytes(),
        )?))
    }

    /// Only control planes in a cloud put one back.
    pub(super) async fn returned_checkpoint(&self, lock: &Lock) -> Result<Option<Checkpoint>> {
        if self.provider(lock.cloud)?.groups().is_none() {
            return Ok(None);
        }
        Ok(self
            .state()
            .read(&checkpoint::returned())
            .await?
            .filter(|returned| returned.cluster_id == lock.id))
    }

    /// The cluster's kits that can be read now. One that can't is checked when it is about to be overwritten.
    pub(super) async fn kits_of(&self, lock: &Lock) -> Result<Vec<Kit>> {
        let mut kits = Vec::new();
        for location in [None]
            .into_iter()
            .chain(lock.backup_store.iter().chain(&self.backup_store).map(Some))
        {
            kits.extend(
                self.backups_in(location)?
                    .read(&backups::kit(&lock.id))
                    .await
                    .ok()
                    .flatten(),
            );
        }
        Ok(kits)
    }
}

/// The kinds of key that `copy` has, and that a state with this keyring and inventory has never had.
pub(super) fn lacking_keys(
    keyring: &Keyring,
    inventory: &Inventory,
    copy: &Keyring,
) -> Vec<Rotated> {
    let mut dropped = inventory.dropped_keys();
    // Format 1 has no list of dropped service-account keys. In a rotation's last stage, a copy that is one stage behind
    // shows which key that is.
    if let Some(Rotation {
        of,
        stage: RotationStage::DropOld,
        ..
    }) = inventory.rotation
    {
        let mut advanced = copy.clone();
        advanced.drop_old(of);
        if advanced == *keyring {
            dropped.record(copy, keyring);
        }
    }
    keyring.would_lose(copy, &dropped)
}

/// `None` if the document is missing or damaged. A store that fails, or a wrong passphrase, is still an error.
pub(super) fn unless_lost<T>(result: Result<T, impl Into<anyhow::Error>>) -> Result<Option<T>> {
    use windlass_state::Error::{Damaged, Missing};
    match result.map_err(Into::into) {
        Err(error) if matches!(error.downcast_ref(), Some(Missing(_) | Damaged { .. })) => Ok(None),
        result => result.map(Some),
    }
}
