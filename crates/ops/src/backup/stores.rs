//! Finding the stores that hold a cluster's backups, and listing the backups in them.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use windlass_hint::{ContextWithHint, hinted};
use windlass_state::documents::backups;
use windlass_state::documents::backups::{Backup, Reason};
use windlass_state::{Prefix, documents};

use crate::backup_location::backups_in;
use crate::session::Session;

/// A backup's record, with where it was found.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedBackup {
    #[serde(flatten)]
    pub backup: Backup,
    /// The path or URL of the snapshot file.
    pub place: String,
    /// This is false while the backup is only on the control planes. The next command that changes
    /// the cluster stores it.
    pub is_stored: bool,
    #[serde(skip)]
    pub(crate) store: Prefix,
}

/// Every location that may hold backups of a cluster.
pub(crate) struct BackupStores {
    /// The state store comes first, and then the current and former backup stores.
    pub(crate) stores: Vec<Prefix>,
    /// Control planes that can't reach the backup store put their backups here.
    pub(crate) outbox: Option<Prefix>,
    /// The error of each store that can't be read. Such a store must not hide the backups in the
    /// others.
    pub(crate) unreadable: Vec<String>,
}

impl BackupStores {
    pub(crate) fn all(&self) -> impl Iterator<Item = &Prefix> {
        self.stores.iter().chain(&self.outbox)
    }

    pub(crate) fn warn_about_unreadable(&self, session: &Session) {
        for problem in &self.unreadable {
            session.ui.warn(&format!("warning: {problem}"));
        }
    }

    /// Returns each backup once, oldest first, and the errors of the records that are damaged.
    pub(crate) async fn list(&self) -> Result<(Vec<ListedBackup>, Vec<windlass_state::Error>)> {
        let mut by_id = HashMap::new();
        let mut records = Vec::new();
        let mut all_damaged = Vec::new();
        let mut read_places = BTreeSet::new();
        for (index, store) in self
            .all()
            .enumerate()
            .filter(|(_, store)| read_places.insert(store.to_string()))
        {
            let (found, damaged) = backups::all(store).await?;
            all_damaged.extend(damaged);
            for backup in found {
                by_id.entry(backup.id.clone()).or_insert_with(|| {
                    records.push(backup.clone());
                    let place = store.place(&backups::file(&backup.id));
                    ListedBackup {
                        backup,
                        place,
                        is_stored: index < self.stores.len(),
                        store: store.clone(),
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

pub(crate) async fn backup_stores(session: &Session) -> Result<BackupStores> {
    let lockfile = session.stored_lockfile().await?;
    let default = backups_in(session, None)?;
    let mut unreadable = Vec::new();
    let mut locations = BTreeSet::from_iter(
        lockfile
            .iter()
            .flat_map(|lockfile| &lockfile.backup_store)
            .chain(&session.backup_store)
            .cloned(),
    );
    for cluster in backups::clusters_with_bundle(&default).await? {
        match default.read(&backups::bundle(&cluster)).await {
            Ok(bundle) => locations.extend(bundle.into_iter().flat_map(|bundle| {
                bundle
                    .former_stores
                    .into_iter()
                    .chain(bundle.lockfile.backup_store)
            })),
            Err(error) => unreadable.push(format!("{:#}", anyhow::Error::from(error))),
        }
    }
    let mut stores = vec![default];
    for location in &locations {
        let open = async {
            let store = backups_in(session, Some(location))?;
            backups::clusters_with_bundle(&store).await?;
            anyhow::Ok(store)
        };
        match open.await {
            Ok(store)
                if stores
                    .iter()
                    .any(|other| other.to_string() == store.to_string()) => {}
            Ok(store) => stores.push(store),
            Err(error) => unreadable.push(format!(
                "the backups in {location} can't be read: {error:#}"
            )),
        }
    }
    let outbox = lockfile
        .map(|lockfile| anyhow::Ok(session.node_storage(&lockfile)?.outbox))
        .transpose()?;
    Ok(BackupStores {
        stores,
        outbox,
        unreadable,
    })
}

/// Lists the backups oldest first, including those of earlier clusters with this name.
pub async fn backups(session: &Session) -> Result<Vec<ListedBackup>> {
    let backup_stores = self::backup_stores(session).await?;
    backup_stores.warn_about_unreadable(session);
    let (listed, damaged) = backup_stores.list().await?;
    for error in damaged {
        session
            .ui
            .warn(&format!("warning: {:#}", anyhow::Error::from(error)));
    }
    Ok(listed)
}

/// Finds a backup by its ID, or by the word `latest`.
///
/// `latest` is the backup of an unfinished restore, if there is one. Otherwise it is the newest
/// backup that was not taken just before a restore, and this cluster's backups win over those of
/// earlier clusters.
pub async fn find_backup(session: &Session, id: &str) -> Result<ListedBackup> {
    let resumed = session
        .state()
        .read(&documents::restore())
        .await?
        .filter(|_| id == "latest")
        .map(|restore| restore.backup);
    let id = resumed.as_deref().unwrap_or(id);
    let is_wanted = |listed: &ListedBackup| {
        listed.backup.id == id || (id == "latest" && listed.backup.reason != Reason::BeforeRestore)
    };
    let current_id = session.stored_lockfile().await?.map(|lockfile| lockfile.id);
    let found = backups(session)
        .await?
        .into_iter()
        .filter(is_wanted)
        .max_by_key(|listed| Some(&listed.backup.cluster_id) == current_id.as_ref());
    found.context_with_hint(|| {
        hinted(
            format!("cluster {} has no backup {id:?}", session.name),
            format!(
                "`windlass backup list --name {}` lists the backups",
                session.name
            ),
        )
    })
}

/// Restarts a backup's retention period, so that the backup can't expire while it is being
/// restored.
pub(crate) async fn hold_for_restore(session: &Session, listed: &ListedBackup) -> Result<()> {
    let records: Vec<Backup> = self::backup_stores(session)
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
        .store
        .update(&backups::record(&listed.backup.id), held)
        .await?)
}
