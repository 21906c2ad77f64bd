//! Making sure that the next API servers can decrypt the backup's Secrets.

use anyhow::{Result, ensure};
use windlass_hint::hinted;
use windlass_spec::SecretName;
use windlass_state::Lease;
use windlass_state::documents::backups::Backup;

use crate::backup::{encryption_config_for, keys_for};
use crate::keys::replace_keyring;
use crate::keys::{put_secret, secret};
use crate::keystore::{key_inventory, keyring};
use crate::keystore::{reads_all_of, reads_plain};
use crate::session::Session;

pub(super) async fn add_keys_of_backup(
    session: &Session,
    backup: &Backup,
    lease: &Lease,
) -> Result<()> {
    add_encryption_keys(session, backup, lease).await?;
    restore_encryption_config(session, backup, lease).await
}

/// Adds the backup's encryption keys to the cluster's keyring, for decrypting only. A rotation
/// since the backup may have dropped the keys that the backup's Secrets are encrypted with.
async fn add_encryption_keys(session: &Session, backup: &Backup, lease: &Lease) -> Result<()> {
    let before = keyring(session).await?;
    let mut after = before.clone();
    for key in keys_for(session, backup).await? {
        after.read_with(key);
    }
    if after != before {
        replace_keyring(session, &after, lease, |_| ()).await?;
    }
    Ok(())
}

/// Puts the operator's secret `encryptionconfig` back to the backup's version, but only if the
/// current version can't read the backup.
async fn restore_encryption_config(
    session: &Session,
    backup: &Backup,
    lease: &Lease,
) -> Result<()> {
    let name = SecretName::EncryptionConfig;
    let has_config = key_inventory(session).await?.secrets.contains_key(&name);
    if has_config && backup.encryption_configs.is_empty() {
        ensure!(
            reads_plain(&secret(session, name).await?)?,
            hinted(
                format!(
                    "the backup is from before the secret {name}, which can't read the \
                     backup's unencrypted objects"
                ),
                "add the provider `identity` to each of its rules"
            )
        );
    }
    for version in &backup.encryption_configs {
        let needed = encryption_config_for(session, backup, version).await?;
        if !has_config || !reads_all_of(&secret(session, name).await?, &needed)? {
            session.ui.warn(
                "warning: reverting the secret encryptionconfig to the version that the \
                 backup needs",
            );
            put_secret(session, name, needed, true, lease).await?;
        }
    }
    Ok(())
}
