//! Moving backups from the machines to the store, and from there to this host.

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;
use windlass_state::documents::backups;
use windlass_state::documents::backups::Backup;
use windlass_state::{Prefix, documents};

use super::audit_logs::store_audit_logs;
use super::recovery_bundle::keep_kit;
use super::stores::{ListedBackup, backups, find_backup};
use crate::backup_location::backups_in;
use crate::session::Session;

#[derive(Debug)]
struct Corrupt(String);

impl std::fmt::Display for Corrupt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Stores the kit, and the backups that are only with the machines. There the command keeps to the retention.
pub(crate) async fn store_backups(session: &Session) -> Result<()> {
    keep_kit(session).await?;
    store_audit_logs(session).await?;
    let Some(lock) = session.stored_lock().await? else {
        return Ok(());
    };
    let (home, outbox) = (
        backups_in(session, lock.backup_store.as_ref())?,
        session.node_storage(&lock)?.outbox,
    );
    if !home.takes_files()
        || home.to_string() == outbox.to_string()
        || backups::ids(&outbox).await?.is_empty()
    {
        return Ok(());
    }
    let (listed, days) = (
        backups(session).await?,
        documents::published(&session.state())
            .await?
            .map(|own| own.upkeep.backup_retention_days),
    );
    let records: Vec<Backup> = listed.iter().map(|own| own.backup.clone()).collect();
    let expired = days
        .map(|days| backups::expired(&records, &lock.id, days))
        .unwrap_or_default();
    for own in listed
        .iter()
        .filter(|own| !own.is_stored && !expired.contains(&&own.backup))
    {
        session
            .ui
            .doing(&format!("storing backup {}", own.backup.id));
        match fetch_backup(session, own).await {
            Ok(file) => backups::put(&home, &own.backup, &file).await?,
            Err(error)
                if error.is::<Corrupt>()
                    || matches!(
                        error.downcast_ref(),
                        Some(windlass_state::Error::Missing(_))
                    ) =>
            {
                session
                    .ui
                    .warn(&format!("warning: {}", crate::first_line(&error)))
            }
            Err(error) => return Err(error),
        }
    }
    for backup in expired {
        for shelf in [&outbox, &home] {
            backups::remove(shelf, &backup.id).await?;
        }
    }
    Ok(())
}

/// How many would go with the machines, because their store takes no files.
pub(crate) async fn stranded_backups(session: &Session) -> Result<usize> {
    if backups_in(
        session,
        session
            .stored_lock()
            .await?
            .and_then(|lock| lock.backup_store)
            .as_ref(),
    )?
    .takes_files()
    {
        return Ok(0);
    }
    Ok(backups(session)
        .await?
        .iter()
        .filter(|backup| !backup.is_stored)
        .count())
}

pub(crate) async fn copy_backup(session: &Session, id: &str, to: &Prefix) -> Result<()> {
    let listed = find_backup(session, id).await?;
    if listed.shelf.to_string() == to.to_string() {
        return Ok(());
    }
    let file = fetch_backup(session, &listed).await?;
    // One that is there may be the corrupt twin of this one.
    backups::remove(to, id).await?;
    Ok(backups::put(to, &listed.backup, &file).await?)
}

/// A copy on this host, which has the recorded checksum.
pub(crate) async fn fetch_backup(session: &Session, listed: &ListedBackup) -> Result<TempPath> {
    let ListedBackup {
        backup: Backup { id, sha256, .. },
        place,
        shelf,
        ..
    } = listed;
    std::fs::create_dir_all(session.cache.root())
        .with_context(|| format!("can't make {}", session.cache.root().display()))?;
    windlass_state::remove_abandoned_files(session.cache.root(), "backup-");
    let file = tempfile::Builder::new()
        .prefix("backup-")
        .tempfile_in(session.cache.root())?
        .into_temp_path();
    shelf
        .get_file(&backups::file(id), &file)
        .await
        .with_context(|| format!("can't read backup {id}"))?;
    // Off this thread, which must go on renewing the lease.
    let path = file.to_path_buf();
    let found =
        tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&path)).await??;
    ensure!(
        found == *sha256,
        Corrupt(format!(
            "backup {id} is corrupt: {place} has the checksum {found}, and it should be {sha256}\nhint: use another"
        ))
    );
    Ok(file)
}
