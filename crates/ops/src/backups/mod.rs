//! Finding, taking, storing and checking backups.

mod audit_logs;
mod kit;
mod restore;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
pub use restore::RestorePreview;
use serde::Serialize;
use tempfile::TempPath;
use windlass_node::Contents;
use windlass_plan::roll::MemberState;
use windlass_spec::{Instance, Lock};
use windlass_state::documents::backups::{self, Backup, Reason};
use windlass_state::documents::{self, Duty, ETCD_CLUSTERS};
use windlass_state::{Lease, Prefix};

use crate::roll::Commander;
use crate::session::Session;

/// A restore must go on without its backup of the present, and a member that has no quorum may never answer.
const BEFORE_RESTORE_STALL_LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedBackup {
    #[serde(flatten)]
    pub backup: Backup,
    pub place: String,
    /// Otherwise it is only with the machines, until the next command that changes the cluster.
    pub is_stored: bool,
    #[serde(skip)]
    shelf: Prefix,
}

#[derive(Debug, Clone, Serialize)]
pub struct Verified {
    pub id: String,
    #[serde(flatten)]
    pub contents: Contents,
    #[serde(skip)]
    pub(crate) volumes: Vec<serde_json::Value>,
}

/// The places where backups are.
struct Shelves {
    stores: Vec<Prefix>,
    /// Where the control planes put them if they can't reach that.
    outbox: Option<Prefix>,
    /// Why each other store can't be read. None of them may hide the rest.
    gaps: Vec<String>,
}

#[derive(Debug)]
struct Corrupt(String);

impl std::fmt::Display for Corrupt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Shelves {
    fn all(&self) -> impl Iterator<Item = &Prefix> {
        self.stores.iter().chain(&self.outbox)
    }

    /// Each backup once, oldest first. The second part has the errors of the records that are damaged.
    async fn list(&self) -> Result<(Vec<ListedBackup>, Vec<windlass_state::Error>)> {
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

fn wrong_dates_warning(misdated: &[&Backup]) -> Option<String> {
    const NAMED: usize = 5;
    let mut ids = misdated
        .iter()
        .take(NAMED)
        .map(|backup| backup.id.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    if misdated.len() > NAMED {
        ids += &format!(" and {} more", misdated.len() - NAMED);
    }
    let cause = "are dated in the future or out of order, so the clock of a control plane or of this host is or was wrong";
    (!misdated.is_empty()).then(|| format!("these backups {cause}: {ids}"))
}

impl Session {
    pub(crate) fn backups_in(&self, location: Option<&String>) -> Result<Prefix> {
        Ok(location
            .map_or(Ok(self.store.clone()), |location| {
                self.store.open_other(location)
            })?
            .backups_of(&self.name))
    }

    async fn shelves(&self) -> Result<Shelves> {
        let (lock, default, mut gaps) = (
            self.stored_lock().await?,
            self.backups_in(None)?,
            Vec::new(),
        );
        let mut locations = BTreeSet::from_iter(
            lock.iter()
                .flat_map(|lock| &lock.backup_store)
                .chain(&self.backup_store)
                .cloned(),
        );
        for cluster in backups::kits(&default).await? {
            match default.read(&backups::kit(&cluster)).await {
                Ok(kit) => locations
                    .extend(kit.into_iter().flat_map(|kit| {
                        kit.former_stores.into_iter().chain(kit.lock.backup_store)
                    })),
                Err(error) => gaps.push(crate::first_line(&error.into())),
            }
        }
        let mut stores = vec![default];
        for location in &locations {
            let open = async {
                let shelf = self.backups_in(Some(location))?;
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
            .map(|lock| anyhow::Ok(self.provider(lock.cloud)?.site(&lock).outbox))
            .transpose()?;
        Ok(Shelves {
            stores,
            outbox,
            gaps,
        })
    }

    /// Oldest first, with those of earlier clusters of this name.
    pub async fn backups(&self) -> Result<Vec<ListedBackup>> {
        let shelves = self.shelves().await?;
        shelves
            .gaps
            .iter()
            .for_each(|gap| self.ui.warn(&format!("warning: {gap}")));
        let (listed, damaged) = shelves.list().await?;
        for error in damaged {
            self.ui
                .warn(&format!("warning: {}", crate::first_line(&error.into())));
        }
        Ok(listed)
    }

    /// `latest` is the newest that no restore took, and the cluster's own if it has any.
    pub async fn find_backup(&self, id: &str) -> Result<ListedBackup> {
        let resumed = self
            .state()
            .read(&documents::restore())
            .await?
            .filter(|_| id == "latest")
            .map(|restore| restore.backup);
        let id = resumed.as_deref().unwrap_or(id);
        let is_meant = |own: &ListedBackup| {
            own.backup.id == id || (id == "latest" && own.backup.reason != Reason::BeforeRestore)
        };
        let living = self.stored_lock().await?.map(|lock| lock.id);
        let found = self
            .backups()
            .await?
            .into_iter()
            .filter(is_meant)
            .max_by_key(|own| Some(&own.backup.cluster_id) == living.as_ref());
        found.with_context(|| {
            format!("cluster {0} has no backup {id:?}\nhint: `windlass backup list --name {0}` lists them", self.name)
        })
    }

    /// Starts a backup's retention again, so that it can't expire while it is being restored.
    async fn hold_for_restore(&self, listed: &ListedBackup) -> Result<()> {
        let records: Vec<Backup> = self
            .shelves()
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

    /// The cluster's newest, with warnings if that is older than its schedule allows, or if a clock was wrong.
    pub(crate) async fn last_backup(&self, lock: &Lock) -> Result<(Option<Backup>, Vec<String>)> {
        let shelves = self.shelves().await?;
        let mut listed = shelves.list().await?.0;
        listed.retain(|listed| listed.backup.cluster_id == lock.id);
        let records: Vec<Backup> = listed.iter().map(|listed| listed.backup.clone()).collect();
        let misdated = backups::misdated(&records, &lock.id);
        let last = records.last().cloned();
        let stored = listed
            .iter()
            .rfind(|listed| listed.is_stored)
            .map(|listed| listed.backup.clone());
        let name = &self.name;
        let interval = i64::from(self.publication().await?.upkeep.backup_interval_seconds);
        let authority =
            windlass_pki::Facts::from_pem(&self.inventory().await?.authority.unwrap_or_default())?
                .validity;
        let is_old = |backup: &Option<Backup>| {
            // Its age is not known, and it has a warning of its own.
            if backup
                .as_ref()
                .is_some_and(|backup| misdated.contains(&backup))
            {
                return false;
            }
            let since = backup
                .as_ref()
                .map_or(authority.not_after - authority.lifetime(), |backup| {
                    backup.when
                });
            // Without a schedule, a day is as long as one should go.
            Timestamp::now().duration_since(since).as_secs()
                > if interval == 0 {
                    86_400
                } else {
                    2 * interval + 10
                }
        };
        let age = |backup: &Option<Backup>| {
            backup.as_ref().map_or("there is none".into(), |own| {
                format!("the newest is from {:.0}", own.when)
            })
        };
        let warning = match (is_old(&last), is_old(&stored)) {
            (false, _) if stored.is_none() && self.provider(lock.cloud)?.hosts().is_some() => {
                Some(format!(
                    "no backup has left the control planes yet; `windlass backup fetch --name {name}` stores them"
                ))
            }
            (true, _) => Some(format!(
                "the backups are old: {}; `windlass backup create --name {name}` takes one",
                age(&last)
            )),
            (false, true) => Some(format!(
                "the newer backups are only with the machines, and in the store {}; `windlass backup fetch --name {name}` stores them",
                age(&stored)
            )),
            (false, false) => None,
        };
        Ok((
            last,
            warning
                .into_iter()
                .chain(wrong_dates_warning(&misdated))
                .chain(shelves.gaps)
                .collect(),
        ))
    }

    /// From a healthy member or, without one, from any that runs. Returns its id.
    pub async fn take_backup(&self, reason: Reason, lease: &Lease) -> Result<String> {
        let lock = self.lock().await?;
        let provider = self.provider(lock.cloud)?;
        let mut commander = Commander::new(&*provider, &lock, self.machines_state(&lock)?, lease);
        if reason == Reason::BeforeRestore {
            commander.task_limit = BEFORE_RESTORE_STALL_LIMIT;
        }
        self.ui.doing("taking a backup");
        let (machines, answers) = commander.ask(None).await?;
        let is_in = |wanted, instance: &Instance| {
            answers
                .get(&instance.name)
                .and_then(|own| own.members.get(ETCD_CLUSTERS[0]))
                .is_some_and(|own| own.state == wanted)
        };
        let source = |wanted| {
            machines
                .iter()
                .map(|machine| &machine.instance)
                .find(|instance| is_in(wanted, instance))
        };
        let source = source(MemberState::Healthy).or(source(MemberState::Lagging));
        let source = source.with_context(|| {
            format!(
                "no etcd member runs\nhint: `windlass status --name {}` says why",
                self.name
            )
        })?;
        self.backup_on(&commander, source, reason).await
    }

    pub(crate) async fn backup_on(
        &self,
        commander: &Commander<'_>,
        source: &Instance,
        reason: Reason,
    ) -> Result<String> {
        let member = source.etcd_member.as_deref().unwrap_or_default();
        let id = commander
            .assign(&source.name, member, Duty::Backup { reason })
            .await?;
        self.store_backups().await?;
        self.fetch_backup(&self.find_backup(&id).await?)
            .await
            .map(|_| id)
    }

    /// Stores the backups that are only with the machines, or a new one if the cluster has none. Returns their ids.
    pub async fn fetch_backups(&self, lease: &Lease) -> Result<Vec<String>> {
        let (lock, before) = (self.lock().await?, self.backups().await?);
        ensure!(
            self.backups_in(lock.backup_store.as_ref())?.takes_files(),
            "Vault holds no files\nhint: set a backupStore, and apply it"
        );
        if !before.iter().any(|own| own.backup.cluster_id == lock.id) {
            return self
                .take_backup(Reason::Manual, lease)
                .await
                .map(|id| vec![id]);
        }
        self.store_backups().await?;
        let is_new = |own: &ListedBackup| {
            own.is_stored
                && !before
                    .iter()
                    .any(|old| old.is_stored && old.backup.id == own.backup.id)
        };
        Ok(self
            .backups()
            .await?
            .into_iter()
            .filter(is_new)
            .map(|own| own.backup.id)
            .collect())
    }

    /// Stores the kit, and the backups that are only with the machines. There the command keeps to the retention.
    pub(crate) async fn store_backups(&self) -> Result<()> {
        self.keep_kit().await?;
        self.store_audit_logs().await?;
        let Some(lock) = self.stored_lock().await? else {
            return Ok(());
        };
        let (home, outbox) = (
            self.backups_in(lock.backup_store.as_ref())?,
            self.provider(lock.cloud)?.site(&lock).outbox,
        );
        if !home.takes_files()
            || home.to_string() == outbox.to_string()
            || backups::ids(&outbox).await?.is_empty()
        {
            return Ok(());
        }
        let (listed, days) = (
            self.backups().await?,
            documents::published(&self.state())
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
            self.ui.doing(&format!("storing backup {}", own.backup.id));
            match self.fetch_backup(own).await {
                Ok(file) => backups::put(&home, &own.backup, &file).await?,
                Err(error)
                    if error.is::<Corrupt>()
                        || matches!(
                            error.downcast_ref(),
                            Some(windlass_state::Error::Missing(_))
                        ) =>
                {
                    self.ui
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
    pub(crate) async fn stranded_backups(&self) -> Result<usize> {
        if self
            .backups_in(
                self.stored_lock()
                    .await?
                    .and_then(|lock| lock.backup_store)
                    .as_ref(),
            )?
            .takes_files()
        {
            return Ok(0);
        }
        Ok(self
            .backups()
            .await?
            .iter()
            .filter(|backup| !backup.is_stored)
            .count())
    }

    pub(crate) async fn copy_backup(&self, id: &str, to: &Prefix) -> Result<()> {
        let listed = self.find_backup(id).await?;
        if listed.shelf.to_string() == to.to_string() {
            return Ok(());
        }
        let file = self.fetch_backup(&listed).await?;
        // One that is there may be the corrupt twin of this one.
        backups::remove(to, id).await?;
        Ok(backups::put(to, &listed.backup, &file).await?)
    }

    /// A copy on this host, which has the recorded checksum.
    async fn fetch_backup(&self, listed: &ListedBackup) -> Result<TempPath> {
        let ListedBackup {
            backup: Backup { id, sha256, .. },
            place,
            shelf,
            ..
        } = listed;
        std::fs::create_dir_all(self.cache.root())
            .with_context(|| format!("can't make {}", self.cache.root().display()))?;
        windlass_state::remove_abandoned_files(self.cache.root(), "backup-");
        let file = tempfile::Builder::new()
            .prefix("backup-")
            .tempfile_in(self.cache.root())?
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

    /// Checks its checksum and its keys, restores it into a scratch etcd, and reads from that.
    pub async fn verify_backup(&self, listed: &ListedBackup) -> Result<Verified> {
        let (backup, id) = (&listed.backup, &listed.backup.id);
        self.ui.doing(&format!("verifying backup {id}"));
        let (file, keys) = (
            self.fetch_backup(listed).await?,
            self.keys_for(backup).await?,
        );
        let lock = match self.kit_of(backup).await? {
            Some(kit) => kit.lock,
            None => self.lock().await?,
        };
        let etcd = lock
            .assets
            .iter()
            .find(|asset| asset.name == "etcd")
            .context("the lock has no etcd")?;
        let examined = self
            .provider(lock.cloud)?
            .examine_snapshot(etcd, &file, &*self.ui)
            .await;
        let mut contents = examined.with_context(|| format!("backup {id} can't be restored"))?;
        if let Some(name) = contents
            .key_names
            .iter()
            .find(|name| !keys.iter().any(|key| key.name == **name))
        {
            bail!("backup {id} has Secrets under the key {name}, which is not kept");
        }
        Ok(Verified {
            id: id.clone(),
            volumes: std::mem::take(&mut contents.volumes),
            contents,
        })
    }
}
