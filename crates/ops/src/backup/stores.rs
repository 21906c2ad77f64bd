//! The places where a cluster's backups are kept, and the list of backups in them.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use windlass_state::documents::backups;
use windlass_state::documents::backups::{Backup, Reason};
use windlass_state::{Prefix, documents};

use crate::backup_location::backups_in;
use crate::session::Session;

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedBackup {
    #[serde(flatten)]
    pub backup: Backup,
    pub place: String,
    /// Otherwise it is only with the machines, until the next command that changes the cluster.
    pub is_stored: bool,
    #[serde(skip)]
    pub(crate) shelf: Prefix,
}

/// The places where backups are.
pub(crate) struct BackupStores {
    pub(crate) stores: Vec<Prefix>,
    /// Where the control planes put them if they can't reach that.
    pub(crate) outbox: Option<Prefix>,
    /// Why each other store can't be read. None of them may hide the rest.
    pub(crate) gaps: Vec<String>,
}

impl BackupStores {
    pub(crate) fn all(&self) -> impl Iterator<Item = &Prefix> {
        self.stores.iter().chain(&self.outbox)
    }

    /// Each backup once, oldest first. The second part has the errors of the records that are damaged.
    pub(crate) async fn list(&self) -> Result<(Vec<ListedBackup>, Vec<windlass_state::Error>)> {
        let mut by_id = HashMap::new();
        let mut records = Vec::new();
        let mut all_damaged = Vec::new();
        let mut read_places = BTreeSet::new();
        for (index, shelf) in self
            .all()
            .enumerate()
            .filter(|(_, shelf)| read_places.insert(shelf.to_string()))
        {
            let (found, damaged) = backups::all(shelf).await?;
            all_damaged.extend(damaged);
            for backup in found {
                by_id.entry(backup.id.clone()).or_insert_with(|| {
                    records.push(backup.clone());
                    let place = shelf.place(&backups::file(&backup.id));
                    ListedBackup {
                        backup,
                        place,
                        is_stored: index < self.stores.len(),
                        shelf: shelf.clone(),
                    }
                });
            }
        }
        backups::sort(&mut records);
        Ok((
            records
                .iter()
                .filter_map(|backup| by_id.remove(&backup.id))
                .collect(),
            all_damaged,
        ))
    }
}

pub(crate) async fn shelves(session: &Session) -> Result<BackupStores> {
    let (lock, default, mut gaps) = (
        session.stored_lock().await?,
        backups_in(session, None)?,
        Vec::new(),
    );
    let mut locations = BTreeSet::from_iter(
        lock.iter()
            .flat_map(|lock| &lock.backup_store)
            .chain(&session.backup_store)
            .cloned(),
    );
    for cluster in backups::kits(&default).await? {
        match default.read(&backups::kit(&cluster)).await {
            Ok(kit) => locations.extend(
                kit.into_iter()
                    .flat_map(|kit| kit.former_stores.into_iter().chain(kit.lock.backup_store)),
            ),
            Err(error) => gaps.push(crate::first_line(&error.into())),
        }
    }
    let mut stores = vec![default];
    for location in &locations {
        let open = async {
            let shelf = backups_in(session, Some(location))?;
            backups::kits(&shelf).await?;
            anyhow::Ok(shelf)
        };
        match open.await {
            Ok(shelf)
                if stores
                    .iter()
                    .any(|other| other.to_string() == shelf.to_string()) => {}
            Ok(shelf) => stores.push(shelf),
            Err(error) => gaps.push(format!(
                "the backups in {location} can't be read: {}",
                crate::first_line(&error)
            )),
        }
    }
    let outbox = lock
        .map(|lock| anyhow::Ok(session.node_storage(&lock)?.outbox))
        .transpose()?;
    Ok(BackupStores {
        stores,
        outbox,
        gaps,
    })
}

/// Oldest first, with those of earlier clusters of this name.
pub async fn backups(session: &Session) -> Result<Vec<ListedBackup>> {
    let shelves = self::shelves(session).await?;
    shelves
        .gaps
        .iter()
        .for_each(|gap| session.ui.warn(&format!("warning: {gap}")));
    let (listed, damaged) = shelves.list().await?;
    for error in damaged {
        session
            .ui
            .warn(&format!("warning: {}", crate::first_line(&error.into())));
    }
    Ok(listed)
}

/// `latest` is the newest that no restore took, and the cluster's own if it has any.
pub async fn find_backup(session: &Session, id: &str) -> Result<ListedBackup> {
    let resumed = session
        .state()
        .read(&documents::restore())
        .await?
        .filter(|_| id == "latest")
        .map(|restore| restore.backup);
    let id = resumed.as_deref().unwrap_or(id);
    let is_meant = |own: &ListedBackup| {
        own.backup.id == id || (id == "latest" && own.backup.reason != Reason::BeforeRestore)
    };
    let living = session.stored_lock().await?.map(|lock| lock.id);
    let found = backups(session)
        .await?
        .into_iter()
        .filter(is_meant)
        .max_by_key(|own| Some(&own.backup.cluster_id) == living.as_ref());
    found.with_context(|| {
        format!(
            "cluster {0} has no backup {id:?}\nhint: `windlass backup list --name {0}` lists them",
            session.name
        )
    })
}

/// Starts a backup's retention again, so that it can't expire while it is being restored.
pub(crate) async fn hold_for_restore(session: &Session, listed: &ListedBackup) -> Result<()> {
    let records: Vec<Backup> = self::shelves(session)
        .await?
        .list()
        .await?
        .0
        .into_iter()
        .map(|other| other.backup)
        .collect();
    let restored_after = Some(backups::running_seconds(
        &records,
        &listed.backup.cluster_id,
    ));
    let held = |found: Option<Backup>| {
        Some(Backup {
            restored_at: Some(Timestamp::now()),
            restored_after,
            ..found?
        })
    };
    Ok(listed
        .shelf
        .update(&backups::record(&listed.backup.id), held)
        .await?)
}
