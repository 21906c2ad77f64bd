//! The cluster's private documents: where they are kept, and under which passphrase.
//!
//! Each is written once under a new name, and counts from when the inventory names it. So a move or a change of
//! encryption that is killed leaves the old copy in use.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::json;
use windlass_pki::{Guarded, Keyring, random};
use windlass_plan::etcd::{Phase, Record};
use windlass_plan::{Condition, Observed, ResourceId};
use windlass_spec::{KeySettings, Lock, Revision, Secret};
use windlass_state::documents::{self, ETCD_CLUSTERS, Inventory, Item, discovery};
use windlass_state::{Lease, Prefix};

use crate::session::Session;

pub(crate) const KEYS: &str = "keys";

/// What guards a private document.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Guard<'a> {
    has_passphrase: bool,
    kms_key: Option<&'a str>,
}

impl<'a> From<&'a KeySettings> for Guard<'a> {
    fn from(settings: &'a KeySettings) -> Self {
        Self {
            has_passphrase: settings.has_passphrase,
            kms_key: settings.kms_key.as_deref(),
        }
    }
}

impl<'a> From<&'a Item> for Guard<'a> {
    fn from(item: &'a Item) -> Self {
        Self {
            has_passphrase: item.has_passphrase,
            kms_key: item.kms_key.as_deref(),
        }
    }
}

pub(crate) fn properties(store: Option<&String>, guard: Guard) -> serde_json::Value {
    json!({ "keyStore": store, "keyEncryption": guard.kms_key.or(guard.has_passphrase.then_some("passphrase")) })
}

pub(crate) fn text_of(keyring: &Keyring) -> Result<Secret> {
    Ok(Secret::new(String::from_utf8(windlass_state::encode(
        keyring,
    ))?))
}

fn is_kept_as(item: &Item, store: &Option<String>, settings: &KeySettings) -> bool {
    item.store == *store && Guard::from(item) == settings.into()
}

impl Session {
    pub(crate) async fn inventory(&self) -> Result<Inventory> {
        Ok(self
            .state()
            .read(&documents::inventory())
            .await?
            .unwrap_or_default())
    }

    /// A copy that `change` puts to use must still be pending. Otherwise another command has begun to remove it.
    pub(crate) async fn change_inventory(&self, change: impl Fn(&mut Inventory)) -> Result<()> {
        let mut is_overtaken = false;
        let changed = |stored: Option<Inventory>| {
            let before = stored.unwrap_or_default();
            let mut inventory = before.clone();
            change(&mut inventory);
            let in_use: Vec<Item> = inventory.items().cloned().collect();
            is_overtaken = in_use.iter().any(|new| {
                !before
                    .items()
                    .chain(&before.pending)
                    .any(|item| item == new)
            });
            inventory.pending.retain(|item| !in_use.contains(item));
            (!is_overtaken).then_some(inventory)
        };
        self.state()
            .update(&documents::inventory(), changed)
            .await?;
        ensure!(
            !is_overtaken,
            "another command has changed the cluster's keys meanwhile\nhint: run the command again"
        );
        Ok(())
    }

    pub(crate) fn home_of(&self, item: &Item) -> Result<Prefix> {
        Ok(match &item.store {
            Some(location) => self.store.open_other(location)?.keys_of(&self.name),
            None => self.state(),
        })
    }

    /// Asked for once, and checked against what it has encrypted before, so that a cluster never has two.
    pub(crate) async fn passphrase(&self) -> Result<&Secret> {
        if let Some(passphrase) = self.passphrase.get() {
            return Ok(passphrase);
        }
        let inventory = self.inventory().await?;
        let earlier = inventory.items().find(|item| item.has_passphrase);
        let passphrase = self.ui.passphrase(earlier.is_none())?;
        if let Some(item) = earlier {
            self.open_with(item, Some(&passphrase)).await?;
        }
        Ok(self.passphrase.get_or_init(|| passphrase))
    }

    async fn open_with(&self, item: &Item, passphrase: Option<&Secret>) -> Result<Secret> {
        let guarded = self
            .home_of(item)?
            .require(&documents::private(item))
            .await?;
        guarded
            .open_by(self.store.kms(), item.version.as_str(), passphrase)
            .await
            .with_context(|| format!("can't open the keys of cluster {}", self.name))
    }

    pub(crate) async fn open(&self, item: &Item) -> Result<Secret> {
        self.open_with(
            item,
            if item.has_passphrase {
                Some(self.passphrase().await?)
            } else {
                None
            },
        )
        .await
    }

    /// So that a machine can open it.
    pub(crate) async fn seal_unattended(
        &self,
        text: Secret,
        label: &str,
        kms_key: Option<&str>,
    ) -> Result<Guarded> {
        let Some(key) = kms_key else {
            return Ok(Guarded::None { text });
        };
        Ok(Guarded::seal_by(
            self.store
                .kms()
                .context("this Windlass was built without KMS")?,
            key,
            text,
            label,
        )
        .await?)
    }

    /// Writes a copy that is only pending yet. Without a `version`, it is a new document.
    pub(crate) async fn put_away(
        &self,
        text: Secret,
        version: Option<&Revision>,
        store: &Option<String>,
        guard: Guard<'_>,
    ) -> Result<Item> {
        let fresh = || Revision::from_random(random());
        let item = Item {
            version: version.cloned().unwrap_or_else(fresh),
            copy: fresh(),
            store: store.clone(),
            has_passphrase: guard.has_passphrase,
            kms_key: guard.kms_key.map(str::to_owned),
        };
        let guarded = match guard.has_passphrase {
            true => Guarded::seal(text, item.version.as_str(), Some(self.passphrase().await?))?,
            false => {
                self.seal_unattended(text, item.version.as_str(), guard.kms_key)
                    .await?
            }
        };
        let home = self.home_of(&item)?;
        self.change_inventory(|inventory| inventory.pending.push(item.clone()))
            .await?;
        if let Err(error) = home.write(&documents::private(&item), &guarded, None).await {
            // A store that refuses the write would refuse the removal too, and every later apply would fail on it.
            let _ = self.remove_item(&item).await;
            self.change_inventory(|inventory| inventory.pending.retain(|pending| *pending != item))
                .await?;
            return Err(error.into());
        }
        Ok(item)
    }

    pub(crate) async fn keyring(&self) -> Result<Keyring> {
        if let Some(keyring) = self.keyring.borrow().clone() {
            return Ok(keyring);
        }
        let Some(item) = self.inventory().await?.keyring else {
            return Err(self.not_applied().await);
        };
        let keyring =
            windlass_state::decode("the keyring", self.open(&item).await?.expose().as_bytes())?;
        Ok(self.keyring.borrow_mut().insert(keyring).clone())
    }

    /// Makes `keyring` the cluster's, in one write with whatever else `change` does to the inventory.
    pub(crate) async fn replace_keyring(
        &self,
        keyring: &Keyring,
        lease: &Lease,
        change: impl Fn(&mut Inventory),
    ) -> Result<()> {
        let mut dropped = self.inventory().await?.dropped_keys();
        dropped.record(&self.keyring().await?, keyring);
        self.switch_keyring(keyring, lease, |inventory| {
            inventory.set_dropped_keys(dropped.clone());
            change(inventory);
        })
        .await?;
        self.remove_retired().await
    }

    /// The write of [`Session::replace_keyring`] alone. It needs no old keyring that can be opened.
    pub(crate) async fn switch_keyring(
        &self,
        keyring: &Keyring,
        lease: &Lease,
        change: impl Fn(&mut Inventory),
    ) -> Result<()> {
        let new = match self.inventory().await?.keyring {
            Some(old) => {
                self.put_away_checked(text_of(keyring)?, None, &old.store, (&old).into())
                    .await?
            }
            None => {
                let settings = self.manifest().await?.key_settings()?;
                self.put_away_checked(
                    text_of(keyring)?,
                    None,
                    &settings.key_store,
                    (&settings).into(),
                )
                .await?
            }
        };
        lease.confirm().await?;
        self.change_inventory(|inventory| {
            inventory.authority = Some(keyring.bundle());
            inventory
                .retired
                .extend(inventory.keyring.replace(new.clone()));
            change(inventory);
        })
        .await?;
        self.keyring.replace(Some(keyring.clone()));
        Ok(())
    }

    /// Keys are made once. New ones for a cluster that has run would lock it out of its own Secrets and disks.
    pub(crate) async fn observe_keys(
        &self,
        inventory: &Inventory,
        settings: &KeySettings,
        is_published: bool,
    ) -> Result<Option<Observed>> {
        let state = self.state();
        let has_all = inventory.keyring.is_some()
            && state
                .read(&documents::etcd(ETCD_CLUSTERS[0]))
                .await?
                .is_some();
        ensure!(
            has_all || !is_published,
            "the keys or the etcd record of a cluster that has run are missing from {state}\nhint: `windlass state recover --yes` puts them back"
        );
        let has_trust = state.discovery().read(&discovery::trust()).await?.is_some();
        let Some(keyring) = inventory.keyring.as_ref().filter(|_| has_all && has_trust) else {
            return Ok(None);
        };
        let keys = Observed::new(
            ResourceId::new(KEYS, &self.name),
            properties(keyring.store.as_ref(), keyring.into()),
        );
        Ok(Some(
            if !inventory
                .secrets
                .values()
                .flatten()
                .all(|item| is_kept_as(item, &settings.secret_store, settings))
            {
                keys.condition(Condition::NeedsRepair(
                    "the secrets are not kept as secretStore and keyEncryption say".into(),
                ))
            } else if !inventory.retired.is_empty() || !inventory.pending.is_empty() {
                keys.condition(Condition::NeedsRepair("old copies are left".into()))
            } else {
                keys
            },
        ))
    }

    /// Makes the keys if there are none, and keeps them and the secrets as `settings` says.
    pub(crate) async fn settle_keys(&self, settings: &KeySettings, lock: &Lock) -> Result<()> {
        let (state, inventory) = (self.state(), self.inventory().await?);
        if inventory.keyring.is_none() {
            for cluster in ETCD_CLUSTERS {
                state
                    .create_once(
                        &documents::etcd(cluster),
                        &Record {
                            epoch: 1,
                            phase: Phase::Unclaimed,
                            backup: None,
                        },
                    )
                    .await?;
            }
            let keyring = Keyring::generate(Timestamp::now())?;
            let item = self
                .put_away_checked(
                    text_of(&keyring)?,
                    None,
                    &settings.key_store,
                    settings.into(),
                )
                .await?;
            self.change_inventory(|inventory| {
                if inventory.keyring.is_none() {
                    inventory.keyring = Some(item.clone());
                    inventory.authority = Some(keyring.cluster.certificate.clone());
                }
            })
            .await?;
        }
        let secrets = inventory
            .secrets
            .values()
            .flatten()
            .map(|item| (item, &settings.secret_store));
        for (old, store) in inventory
            .keyring
            .iter()
            .map(|item| (item, &settings.key_store))
            .chain(secrets)
        {
            if !is_kept_as(old, store, settings) {
                self.move_item(old, store, settings.into()).await?;
            }
        }
        let bundle = self
            .inventory()
            .await?
            .authority
            .context("the inventory has no authority")?;
        state
            .discovery()
            .create_once(
                &discovery::trust(),
                &discovery::Trust {
                    cluster_id: lock.id.clone(),
                    bundle,
                },
            )
            .await?;
        self.remove_retired().await
    }

    pub(crate) async fn put_away_checked(
        &self,
        text: Secret,
        version: Option<&Revision>,
        store: &Option<String>,
        guard: Guard<'_>,
    ) -> Result<Item> {
        let new = self.put_away(text.clone(), version, store, guard).await?;
        // A token that may write and not read would otherwise cost the only copy that can be read.
        let read = self.open(&new).await;
        if !read.as_ref().is_ok_and(|read| *read == text) {
            let _ = self.remove_item(&new).await;
            self.change_inventory(|inventory| inventory.pending.retain(|pending| *pending != new))
                .await?;
        }
        ensure!(
            read? == text,
            "the new copy of a key reads back differently"
        );
        Ok(new)
    }

    async fn move_item(&self, old: &Item, store: &Option<String>, guard: Guard<'_>) -> Result<()> {
        let new = self
            .put_away_checked(self.open(old).await?, Some(&old.version), store, guard)
            .await?;
        self.change_inventory(|inventory| {
            let items = inventory
                .keyring
                .iter_mut()
                .chain(inventory.secrets.values_mut().flatten());
            inventory.retired.extend(
                items
                    .filter(|item| *item == old)
                    .map(|item| std::mem::replace(item, new.clone())),
            );
        })
        .await
    }

    pub(crate) async fn remove_retired(&self) -> Result<()> {
        let mut inventory = self.inventory().await?;
        if !inventory.pending.is_empty() {
            self.change_inventory(|inventory| inventory.retired.append(&mut inventory.pending))
                .await?;
            inventory = self.inventory().await?;
        }
        let retired = inventory.retired;
        // The backups must name the new copies before the old ones go.
        if !retired.is_empty() {
            self.keep_kit().await?;
        }
        for item in retired {
            self.remove_item(&item).await?;
            self.change_inventory(|inventory| inventory.retired.retain(|other| *other != item))
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn remove_item(&self, item: &Item) -> Result<()> {
        Ok(self
            .home_of(item)?
            .remove(&documents::private(item))
            .await?)
    }
}
