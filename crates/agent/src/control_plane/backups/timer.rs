//! Measures the time since the last backup by the monotonic clock. The schedule and the retention
//! both use this, so a wrong wall clock neither stops backups nor deletes them.
//!
//! Every control plane has a timer, because any may lead etcd next. It is saved on the member's
//! disk, so that backups are still taken if agents restart, or machines are replaced, more often
//! than the backup interval.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use windlass_spec::ClusterId;
use windlass_state::documents::backups;
use windlass_state::{Error, Prefix};

use crate::host::Files;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved {
    elapsed: Duration,
    /// The ids of the backups that were in the store at the last look.
    seen_ids: BTreeSet<String>,
}

pub(super) struct BackupTimer {
    files: Files,
    file: PathBuf,
    /// What had elapsed at `counting_since`.
    carried_over: Cell<Duration>,
    counting_since: Cell<Instant>,
    seen_ids: RefCell<BTreeSet<String>>,
}

impl BackupTimer {
    /// Starts from zero if `file` is missing or damaged.
    pub fn load(files: &Files, file: PathBuf) -> Self {
        let saved: Saved = files.read_document(&file).unwrap_or_default();
        Self {
            files: files.clone(),
            file,
            carried_over: saved.elapsed.into(),
            counting_since: Instant::now().into(),
            seen_ids: saved.seen_ids.into(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.carried_over
            .get()
            .saturating_add(self.counting_since.get().elapsed())
    }

    /// Resets the timer if the cluster has a backup that was not there at the last look.
    pub async fn look_for_new_backups(&self, store: &Prefix, cluster: &ClusterId) -> Result<()> {
        let ids = BTreeSet::from_iter(backups::ids(store).await?);
        let new_ids = &ids - &*self.seen_ids.borrow();
        for id in new_ids {
            match store.read(&backups::record(&id)).await {
                Ok(Some(backup)) if backup.cluster_id == *cluster => {
                    self.restart_at(Instant::now());
                    break;
                }
                Ok(_) | Err(Error::Damaged { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.seen_ids.replace(ids);
        self.save();
        Ok(())
    }

    pub fn record_backup(&self, id: &str, began_at: Instant) {
        self.seen_ids.borrow_mut().insert(id.into());
        self.restart_at(began_at);
        self.save();
    }

    fn restart_at(&self, moment: Instant) {
        self.carried_over.set(Duration::ZERO);
        self.counting_since.set(moment);
    }

    /// A full disk must not stop the backups, so a failure is only logged.
    fn save(&self) {
        // If the file's directory is missing, the etcd disk is lost or not set up yet. Writing the
        // file would create the directory, and hide that.
        if !self
            .file
            .parent()
            .is_some_and(|folder| self.files.locate(folder).is_dir())
        {
            return;
        }
        let saved = Saved {
            elapsed: self.elapsed(),
            seen_ids: self.seen_ids.borrow().clone(),
        };
        if let Err(error) = self.files.write_document(&self.file, &saved) {
            tracing::warn!("{error:#}");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_spec::Role;

    use super::*;
    use crate::host::Host;
    use crate::host::linux::Linux;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn only_a_new_backup_of_the_cluster_restarts_the_timer_whatever_its_date() {
        let folder = tempfile::tempdir().unwrap();
        let store = Prefix::in_folder(folder.path().join("backups"));
        let [ours, other] = [1, 2].map(|byte| ClusterId::from_random([byte; 8]));
        let config = crate::fixtures::config(Role::ControlPlane);
        let add = async |id: &str, when: &str, cluster: &ClusterId| {
            let record = json!({
                "id": id, "when": when, "reason": "scheduled", "sha256": "", "bytes": 0, "clusterId": cluster, "epoch": 1,
                "kubernetesVersion": config.kubernetes_version, "network": config.network,
                "encryptionKeys": [], "encryptionConfigs": [],
            });
            store
                .create_once(
                    &backups::record(id),
                    &serde_json::from_value(record).unwrap(),
                )
                .await
                .unwrap();
        };
        let load = || BackupTimer::load(Linux.files(), folder.path().join("timer.json"));

        for (id, when) in [
            ("future", "2099-01-01T00:00:00Z"),
            ("past", "1971-01-01T00:00:00Z"),
        ] {
            let timer = load();
            timer.carried_over.set(HOUR);
            add(id, when, &ours).await;
            timer.look_for_new_backups(&store, &ours).await.unwrap();
            assert_eq!(timer.carried_over.get(), Duration::ZERO);

            timer.carried_over.set(HOUR);
            add(&format!("other-{id}"), when, &other).await;
            timer.look_for_new_backups(&store, &ours).await.unwrap();
            let after_restart = load();
            after_restart
                .look_for_new_backups(&store, &ours)
                .await
                .unwrap();
            assert!(after_restart.elapsed() >= HOUR);
        }
    }
}
