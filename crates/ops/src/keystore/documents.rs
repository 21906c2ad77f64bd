//! Storing, opening and removing the cluster's private documents.
//!
//! Each is written once under a new name, and counts from when the inventory names it. So a move or
//! a change of encryption that is killed leaves the old copy in use.

use anyhow::{Context, Result, ensure};
use windlass_pki::{Guarded, random};
use windlass_spec::{KeySettings, Revision, Secret};
use windlass_state::documents::Item;
use windlass_state::{Prefix, documents};

use super::inventory::change_inventory;
use crate::session::Session;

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

pub(crate) fn home_of(session: &Session, item: &Item) -> Result<Prefix> {
    Ok(match &item.store {
        Some(location) => session.store.open_other(location)?.keys_of(&session.name),
        None => session.state(),
    })
}

/// Asked for once, and checked against what it has encrypted before, so that a cluster never has two.
pub(crate) async fn passphrase(session: &Session) -> Result<&Secret> {
    if let Some(passphrase) = session.passphrase.get() {
        return Ok(passphrase);
    }
    let inventory = super::inventory::inventory(session).await?;
    let earlier = inventory.items().find(|item| item.has_passphrase);
    let passphrase = session.ui.passphrase(earlier.is_none())?;
    if let Some(item) = earlier {
        open_with(session, item, Some(&passphrase)).await?;
    }
    Ok(session.passphrase.get_or_init(|| passphrase))
}

async fn open_with(session: &Session, item: &Item, passphrase: Option<&Secret>) -> Result<Secret> {
    let guarded = home_of(session, item)?
        .require(&documents::private(item))
        .await?;
    guarded
        .open_by(session.store.kms(), item.version.as_str(), passphrase)
        .await
        .with_context(|| format!("can't open the keys of cluster {}", session.name))
}

pub(crate) async fn open(session: &Session, item: &Item) -> Result<Secret> {
    open_with(
        session,
        item,
        if item.has_passphrase {
            Some(self::passphrase(session).await?)
        } else {
            None
        },
    )
    .await
}

/// So that a machine can open it.
pub(crate) async fn seal_unattended(
    session: &Session,
    text: Secret,
    label: &str,
    kms_key: Option<&str>,
) -> Result<Guarded> {
    let Some(key) = kms_key else {
        return Ok(Guarded::None { text });
    };
    Ok(Guarded::seal_by(
        session
            .store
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
    session: &Session,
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
        true => Guarded::seal(
            text,
            item.version.as_str(),
            Some(self::passphrase(session).await?),
        )?,
        false => seal_unattended(session, text, item.version.as_str(), guard.kms_key).await?,
    };
    let home = home_of(session, &item)?;
    change_inventory(session, |inventory| inventory.pending.push(item.clone())).await?;
    if let Err(error) = home.write(&documents::private(&item), &guarded, None).await {
        // A store that refuses the write would refuse the removal too, and every later apply would fail on it.
        let _ = remove_item(session, &item).await;
        change_inventory(session, |inventory| {
            inventory.pending.retain(|pending| *pending != item)
        })
        .await?;
        return Err(error.into());
    }
    Ok(item)
}

pub(crate) async fn put_away_checked(
    session: &Session,
    text: Secret,
    version: Option<&Revision>,
    store: &Option<String>,
    guard: Guard<'_>,
) -> Result<Item> {
    let new = put_away(session, text.clone(), version, store, guard).await?;
    // A token that may write and not read would otherwise cost the only copy that can be read.
    let read = open(session, &new).await;
    if !read.as_ref().is_ok_and(|read| *read == text) {
        let _ = remove_item(session, &new).await;
        change_inventory(session, |inventory| {
            inventory.pending.retain(|pending| *pending != new)
        })
        .await?;
    }
    ensure!(
        read? == text,
        "the new copy of a key reads back differently"
    );
    Ok(new)
}

pub(crate) async fn remove_item(session: &Session, item: &Item) -> Result<()> {
    Ok(home_of(session, item)?
        .remove(&documents::private(item))
        .await?)
}
