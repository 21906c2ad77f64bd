//! The secrets that nodes use. A change reaches them with the next apply.

use anyhow::{Context, Result, bail, ensure};
use windlass_spec::{Secret, SecretName};
use windlass_state::Lease;

use super::retirement::remove_retired;
use crate::keystore::{change_inventory, open, put_away, read, reads_all_of};
use crate::manifest::stored::manifest;
use crate::session::Session;

pub async fn secret_names(session: &Session) -> Result<Vec<SecretName>> {
    manifest(session).await?;
    Ok(crate::keystore::inventory(session)
        .await?
        .secrets
        .into_keys()
        .collect())
}

pub async fn secret(session: &Session, name: SecretName) -> Result<Secret> {
    let inventory = crate::keystore::inventory(session).await?;
    open(
        session,
        inventory
            .secrets
            .get(&name)
            .and_then(|versions| versions.last())
            .with_context(|| no_secret(session, name))?,
    )
    .await
}

fn no_secret(session: &Session, name: SecretName) -> String {
    format!("cluster {} has no secret {name}", session.name)
}

pub async fn put_secret(
    session: &Session,
    name: SecretName,
    text: Secret,
    replace: bool,
    lease: &Lease,
) -> Result<()> {
    let settings = manifest(session).await?.key_settings()?;
    read(name, &text)?;
    if crate::keystore::inventory(session)
        .await?
        .secrets
        .contains_key(&name)
    {
        ensure!(
            replace,
            "the secret {name} exists already\nhint: add --force to replace it"
        );
        let old = secret(session, name).await?;
        if old == text {
            return Ok(());
        }
        if name == SecretName::EncryptionConfig && !reads_all_of(&text, &old)? {
            session.ui.warn("warning: this drops a key, and whatever etcd still holds under it will be unreadable");
        }
    }
    let item = put_away(
        session,
        text,
        None,
        &settings.secret_store,
        (&settings).into(),
    )
    .await?;
    lease.confirm().await?;
    change_inventory(session, |inventory| {
        inventory
            .secrets
            .entry(name)
            .or_default()
            .push(item.clone())
    })
    .await
}

/// Fails if the secret is not there, or must stay.
pub async fn check_secret_removal(session: &Session, name: SecretName) -> Result<()> {
    ensure!(
        secret_names(session).await?.contains(&name),
        no_secret(session, name)
    );
    let is_in_use = session
        .stored_lock()
        .await?
        .is_some_and(|lock| lock.has_encryption_config);
    if name == SecretName::EncryptionConfig && is_in_use {
        bail!(
            "etcd's contents are encrypted with the keys in {name}\nhint: store its successor with `create secret {name} --force -f`"
        );
    }
    Ok(())
}

pub async fn remove_secret(session: &Session, name: SecretName, lease: &Lease) -> Result<()> {
    check_secret_removal(session, name).await?;
    lease.confirm().await?;
    change_inventory(session, |inventory| {
        inventory
            .retired
            .extend(inventory.secrets.remove(&name).unwrap_or_default())
    })
    .await?;
    remove_retired(session).await
}
