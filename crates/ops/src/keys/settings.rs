//! Creating the keys, and keeping them where and how the manifest says.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use windlass_pki::Keyring;
use windlass_plan::cluster::key_properties;
use windlass_plan::etcd::{Phase, Record};
use windlass_plan::{Condition, Observed, ResourceId, ResourceKind};
use windlass_spec::{KeySettings, Lockfile};
use windlass_state::documents;
use windlass_state::documents::{ETCD_CLUSTERS, Inventory, Item, discovery};

use super::retirement::remove_retired;
use crate::keystore::{Guard, change_inventory, open, put_away_checked, text_of};
use crate::session::Session;

fn is_kept_as(item: &Item, store: &Option<String>, settings: &KeySettings) -> bool {
    item.store == *store && Guard::from(item) == settings.into()
}

/// Keys are made once. New ones for a cluster that has run would lock it out of its own Secrets and disks.
pub(crate) async fn observe_keys(
    session: &Session,
    inventory: &Inventory,
    settings: &KeySettings,
    is_published: bool,
) -> Result<Option<Observed>> {
    let state = session.state();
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
        ResourceId::new(ResourceKind::Keys, &session.name),
        key_properties(
            keyring.store.as_deref(),
            keyring.kms_key.as_deref(),
            keyring.has_passphrase,
        ),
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
pub(crate) async fn settle_keys(
    session: &Session,
    settings: &KeySettings,
    lock: &Lockfile,
) -> Result<()> {
    let (state, inventory) = (session.state(), crate::keystore::inventory(session).await?);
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
        let item = put_away_checked(
            session,
            text_of(&keyring)?,
            None,
            &settings.key_store,
            settings.into(),
        )
        .await?;
        change_inventory(session, |inventory| {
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
            move_item(session, old, store, settings.into()).await?;
        }
    }
    let bundle = crate::keystore::inventory(session)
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
    remove_retired(session).await
}

async fn move_item(
    session: &Session,
    old: &Item,
    store: &Option<String>,
    guard: Guard<'_>,
) -> Result<()> {
    let new = put_away_checked(
        session,
        open(session, old).await?,
        Some(&old.version),
        store,
        guard,
    )
    .await?;
    change_inventory(session, |inventory| {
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
