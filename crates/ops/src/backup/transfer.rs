//! Moving backups from the machines to the store, and from there to this host.
//!
//! The *outbox* is where control planes that can't reach the backup store leave their files for the
//! next command to collect. The *recovery bundle* is the copy of the manifest, lockfile and keys
//! that is stored beside the backups.

use anyhow::{Context, Result};
use tempfile::TempPath;
use windlass_hint::hinted;
use windlass_state::documents::backups;
use windlass_state::documents::backups::Backup;
use windlass_state::{Prefix, documents};

use super::audit_logs::store_audit_logs;
use super::recovery_bundle::save_recovery_bundle;
use super::stores::{ListedBackup, backups, find_backup};
use crate::backup_location::backups_in;
use crate::session::Session;

/// A backup's file does not have the checksum in its record.
#[derive(Debug)]
struct ChecksumMismatch {
    place: String,
    found: String,
    expected: String,
}

impl std::fmt::Display for ChecksumMismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            place,
            found,
            expected,
        } = self;
        write!(
            f,
            "{place} has the checksum {found}, and it should be {expected}"
        )
    }
}

impl std::error::Error for ChecksumMismatch {}

/// Stores the recovery bundle, and the backups that are still only on the control planes.
///
/// It also deletes expired backups, because those control planes can't reach the backup store to do
/// so.
pub(crate) async fn store_backups(session: &Session) -> Result<()> {
    save_recovery_bundle(session).await?;
    store_audit_logs(session).await?;
    let Some(lockfile) = session.stored_lockfile().await? else {
        return Ok(());
    };
    let backup_store = backups_in(session, lockfile.backup_store.as_ref())?;
    let outbox = session.node_storage(&lockfile)?.outbox;
    if !backup_store.takes_files()
        || backup_store.to_string() == outbox.to_string()
        || backups::ids(&outbox).await?.is_empty()
    {
        return Ok(());
    }
    let listed = backups(session).await?;
    let days = documents::read_active_revisions(&session.state())
        .await?
        .map(|active| active.maintenance.backup_retention_days);
    let records: Vec<Backup> = listed.iter().map(|entry| entry.backup.clone()).collect();
    let expired = days
        .map(|days| backups::expired(&records, &lockfile.id, days))
        .unwrap_or_default();
    for entry in listed
        .iter()
        .filter(|entry| !entry.is_stored && !expired.contains(&&entry.backup))
    {
        session
            .ui
            .doing(&format!("storing backup {}", entry.backup.id));
        match fetch_backup(session, entry).await {
            Ok(file) => backups::put(&backup_store, &entry.backup, &file).await?,
            // One bad backup must not keep the later ones from being stored.
            Err(error)
                if error.is::<ChecksumMismatch>()
                    || matches!(
                        error.downcast_ref(),
                        Some(windlass_state::Error::Missing(_))
                    ) =>
            {
                session.ui.warn(&format!("warning: {error:#}"));
            }
            Err(error) => return Err(error),
        }
    }
    for backup in expired {
        for store in [&outbox, &backup_store] {
            backups::remove(store, &backup.id).await?;
        }
    }
    Ok(())
}

/// Counts the backups that would be lost with the machines, because the backup store is Vault,
/// which can't hold files.
pub(crate) async fn stranded_backups(session: &Session) -> Result<usize> {
    let location = session
        .stored_lockfile()
        .await?
        .and_then(|lockfile| lockfile.backup_store);
    if backups_in(session, location.as_ref())?.takes_files() {
        return Ok(0);
    }
    Ok(backups(session)
        .await?
        .iter()
        .filter(|backup| !backup.is_stored)
        .count())
}

/// Copies a backup to the store `to`, after checking its checksum, unless it was found there.
pub(crate) async fn copy_backup(session: &Session, id: &str, to: &Prefix) -> Result<()> {
    let listed = find_backup(session, id).await?;
    if listed.store.to_string() == to.to_string() {
        return Ok(());
    }
    let file = fetch_backup(session, &listed).await?;
    // A copy that is already there may be corrupt, and `put` would keep it.
    backups::remove(to, id).await?;
    Ok(backups::put(to, &listed.backup, &file).await?)
}

/// Downloads a backup to a temporary file, and checks it against the recorded checksum.
pub(crate) async fn fetch_backup(session: &Session, listed: &ListedBackup) -> Result<TempPath> {
    let ListedBackup {
        backup: Backup { id, sha256, .. },
        place,
        store,
        ..
    } = listed;
    std::fs::create_dir_all(session.cache.root())
        .with_context(|| format!("can't create {}", session.cache.root().display()))?;
    windlass_state::remove_abandoned_files(session.cache.root(), "backup-");
    let file = tempfile::Builder::new()
        .prefix("backup-")
        .tempfile_in(session.cache.root())?
        .into_temp_path();
    store
        .get_file(&backups::file(id), &file)
        .await
        .with_context(|| format!("can't read backup {id}"))?;
    // Hashing runs on another thread, because this one must go on renewing the lease.
    let path = file.to_path_buf();
    let found =
        tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&path)).await??;
    if found != *sha256 {
        let mismatch = ChecksumMismatch {
            place: place.clone(),
            found,
            expected: sha256.clone(),
        };
        let error = hinted(
            format!("backup {id} is corrupt"),
            "use another backup; `windlass backup list` lists them",
        );
        return Err(error.caused_by(mismatch));
    }
    Ok(file)
}
