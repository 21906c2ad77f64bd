//! Storing, decrypting and deleting the cluster's private documents: its keyring and its secrets.
//!
//! Each copy is written once under a new name, and is in use only when the *inventory*, the state's
//! list of these copies, names it. An `Item` is the inventory's entry for one copy. So an
//! interrupted move or change of encryption leaves the old copy in use.

use anyhow::{Context, Result, ensure};
use windlass_pki::{PrivateDocument, random};
use windlass_spec::{KeySettings, Revision, Secret};
use windlass_state::documents::Item;
use windlass_state::{Prefix, documents};

use super::inventory::{change_inventory, key_inventory};
use crate::session::Session;

/// How a private document is encrypted. With neither field set, it is stored as plain text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Encryption<'a> {
    has_passphrase: bool,
    kms_key: Option<&'a str>,
}

impl<'a> From<&'a KeySettings> for Encryption<'a> {
    fn from(settings: &'a KeySettings) -> Self {
        Self {
            has_passphrase: settings.has_passphrase,
            kms_key: settings.kms_key.as_deref(),
        }
    }
}

impl<'a> From<&'a Item> for Encryption<'a> {
    fn from(item: &'a Item) -> Self {
        Self {
            has_passphrase: item.has_passphrase,
            kms_key: item.kms_key.as_deref(),
        }
    }
}

/// Returns the store that holds `item`.
pub(crate) fn store_of(session: &Session, item: &Item) -> Result<Prefix> {
    Ok(match &item.store {
        Some(location) => session.store.open_other(location)?.keys_of(&session.name),
        None => session.state(),
    })
}

/// Asks the operator for the passphrase, once for each command. It is checked against a document
/// that is already encrypted, so that a cluster never has two passphrases.
pub(crate) async fn passphrase(session: &Session) -> Result<&Secret> {
    if let Some(passphrase) = session.passphrase.get() {
        return Ok(passphrase);
    }
    let inventory = key_inventory(session).await?;
    let earlier = inventory.items().find(|item| item.has_passphrase);
    // If nothing is encrypted yet, the passphrase is new, and the terminal asks for it twice.
    let passphrase = session.ui.passphrase(earlier.is_none())?;
    if let Some(item) = earlier {
        open_with(session, item, Some(&passphrase)).await?;
    }
    Ok(session.passphrase.get_or_init(|| passphrase))
}

async fn open_with(session: &Session, item: &Item, passphrase: Option<&Secret>) -> Result<Secret> {
    let document = store_of(session, item)?
        .require(&documents::private(item))
        .await?;
    document
        .open_with_kms(session.store.kms(), item.version.as_str(), passphrase)
        .await
        .with_context(|| format!("can't open the keys of cluster {}", session.name))
}

/// Reads and decrypts a private document.
pub(crate) async fn open(session: &Session, item: &Item) -> Result<Secret> {
    let passphrase = if item.has_passphrase {
        Some(self::passphrase(session).await?)
    } else {
        None
    };
    open_with(session, item, passphrase).await
}

/// Prepares a document for a machine, which can't ask for a passphrase. It is encrypted with the
/// KMS key if there is one, and is plain text otherwise. `label` is bound to the ciphertext, and is
/// needed again to decrypt it.
pub(crate) async fn seal_unattended(
    session: &Session,
    text: Secret,
    label: &str,
    kms_key: Option<&str>,
) -> Result<PrivateDocument> {
    let Some(key) = kms_key else {
        return Ok(PrivateDocument::None { text });
    };
    Ok(PrivateDocument::seal_with_kms(
        session
            .store
            .kms()
            .context("this build of Windlass has no KMS support")?,
        key,
        text,
        label,
    )
    .await?)
}

/// Writes a copy of a private document, and lists it as pending in the inventory. `version`
/// identifies the contents when this is another copy of an existing document, and is `None` for new
/// contents. `store` is the location of a separate key store, or `None` for the state store.
pub(crate) async fn store_private(
    session: &Session,
    text: Secret,
    version: Option<&Revision>,
    store: &Option<String>,
    encryption: Encryption<'_>,
) -> Result<Item> {
    let fresh = || Revision::from_random(random());
    let item = Item {
        version: version.cloned().unwrap_or_else(fresh),
        copy: fresh(),
        store: store.clone(),
        has_passphrase: encryption.has_passphrase,
        kms_key: encryption.kms_key.map(str::to_owned),
    };
    let label = item.version.as_str();
    let document = if encryption.has_passphrase {
        PrivateDocument::seal(text, label, Some(self::passphrase(session).await?))?
    } else {
        seal_unattended(session, text, label, encryption.kms_key).await?
    };
    let target = store_of(session, &item)?;
    change_inventory(session, |inventory| inventory.pending.push(item.clone())).await?;
    if let Err(error) = target
        .write(&documents::private(&item), &document, None)
        .await
    {
        discard_pending(session, &item).await?;
        return Err(error.into());
    }
    Ok(item)
}

/// Does what [`store_private`] does, and reads the copy back before it can replace another.
pub(crate) async fn store_private_verified(
    session: &Session,
    text: Secret,
    version: Option<&Revision>,
    store: &Option<String>,
    encryption: Encryption<'_>,
) -> Result<Item> {
    let new = store_private(session, text.clone(), version, store, encryption).await?;
    // Credentials that may write but not read would otherwise cost the only readable copy.
    let read = open(session, &new).await;
    if !read.as_ref().is_ok_and(|read| *read == text) {
        discard_pending(session, &new).await?;
    }
    ensure!(
        read? == text,
        "the new copy of a key differs from what was written, so it is not used"
    );
    Ok(new)
}

async fn discard_pending(session: &Session, item: &Item) -> Result<()> {
    // A store that refused the write may refuse the deletion too. The item is forgotten anyway, or
    // every later apply would fail on it.
    let _ = remove_item(session, item).await;
    change_inventory(session, |inventory| {
        inventory.pending.retain(|pending| pending != item)
    })
    .await
}

pub(crate) async fn remove_item(session: &Session, item: &Item) -> Result<()> {
    Ok(store_of(session, item)?
        .remove(&documents::private(item))
        .await?)
}
