//! Taking backups, and dropping those that have expired.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use windlass_spec::{ClusterId, Revision, SecretName};
use windlass_state::Prefix;
use windlass_state::documents::backups::{self, Backup, Reason};
use windlass_state::documents::{self};

use super::backup_timer::BackupTimer;
use super::certificates::AGENT_ETCD;
use super::etcd_client::{CORRUPT, EtcdClient};
use super::handed::Handed;
use crate::services::{Node, etcd};
use crate::{paths, process};

const SNAPSHOT: &str = "snapshot.db";

pub(crate) struct Keeper<'a> {
    pub state: &'a Prefix,
    pub handed: &'a Handed,
    pub backups: &'a Prefix,
    pub cluster_id: &'a ClusterId,
    pub node: &'a Node,
    /// One at a time, since they share a file.
    pub turn: tokio::sync::Mutex<()>,
}

impl Keeper<'_> {
    /// Takes one if the interval has passed since the last.
    pub(super) async fn keep_to_schedule(&self, timer: &BackupTimer) -> Result<()> {
        let interval = documents::require_published(self.state)
            .await?
            .upkeep
            .backup_interval_seconds;
        let is_due = || interval > 0 && timer.elapsed() >= Duration::from_secs(interval.into());
        if is_due() {
            // Another control plane may have taken one meanwhile.
            self.look_for_new_backups(timer).await?;
        }
        if is_due() {
            self.take(Reason::Scheduled, timer).await?;
        }
        Ok(())
    }

    pub(super) async fn look_for_new_backups(&self, timer: &BackupTimer) -> Result<()> {
        let _turn = self.turn.lock().await;
        timer
            .look_for_new_backups(self.backups, self.cluster_id)
            .await
    }

    /// A number that changes while a backup is being saved or uploaded.
    pub(super) fn progress(&self) -> u64 {
        // etcdctl writes to this file, and renames it at the end.
        let partial = format!("{}.part", paths::data(SNAPSHOT));
        std::fs::metadata(partial).map_or(0, |file| file.len()) + self.backups.uploaded_bytes()
    }

    /// Returns its id.
    pub(super) async fn take(&self, reason: Reason, timer: &BackupTimer) -> Result<String> {
        let _turn = self.turn.lock().await;
        let file = paths::data(SNAPSHOT);
        let taken = self
            .save(reason, Path::new(&file), timer)
            .await
            .context("can't take a backup");
        let _ = std::fs::remove_file(&file);
        let id = taken?;
        let days = documents::require_published(self.state)
            .await?
            .upkeep
            .backup_retention_days;
        for expired in backups::expired(&backups::all(self.backups).await?.0, self.cluster_id, days)
        {
            backups::remove(self.backups, &expired.id).await?;
        }
        Ok(id)
    }

    async fn save(&self, reason: Reason, file: &Path, timer: &BackupTimer) -> Result<String> {
        let client = EtcdClient::new(etcd::MAIN.client_port, Vec::new())?;
        // It would become the latest backup, just when a good one is needed.
        ensure!(
            !client.has_alarm(CORRUPT).await?,
            "etcd has the alarm CORRUPT, so this member's data may be wrong"
        );
        // The records are read before the timer looks, so that it never counts from an older backup than the last of them.
        let earlier = backups::all(self.backups).await?.0;
        timer
            .look_for_new_backups(self.backups, self.cluster_id)
            .await?;
        let revision = client.revision().await?;
        let position = backups::next_position(
            &earlier,
            self.cluster_id,
            revision,
            timer.elapsed().as_secs(),
        );
        let began_at = Instant::now();
        // Both those in use here and the newest, which other API servers may have.
        let rings = [
            crate::files::read_document(crate::restarts::KEYS_IN_USE)?,
            self.handed.keyring().await?,
        ];
        let mut encryption_keys: Vec<Revision> = rings
            .iter()
            .flat_map(|ring| ring.encryption_keys())
            .map(|key| key.fingerprint())
            .collect();
        let (when, config) = (Timestamp::now(), &self.node.config);
        let flags = [
            format!("--endpoints={}", etcd::MAIN.local_url()),
            format!("--cacert={}", paths::certificate("etcd-ca")),
            format!("--cert={}", paths::certificate(AGENT_ETCD)),
            format!("--key={}", paths::key(AGENT_ETCD)),
            "snapshot".into(),
            "save".into(),
            file.display().to_string(),
        ];
        process::run(
            &paths::program("etcdctl"),
            &flags.each_ref().map(String::as_str),
        )
        .await?;

        let (mut kubernetes_version, mut encryption_configs) =
            (config.kubernetes_version.clone(), Vec::new());
        for pin in documents::require_published(self.state)
            .await?
            .pins
            .values()
        {
            let mut pin = self.state.require(&documents::node_config(pin)).await?;
            encryption_configs.extend(pin.secrets.remove(&SecretName::EncryptionConfig));
            kubernetes_version = kubernetes_version.max(pin.kubernetes_version);
        }
        for list in [&mut encryption_keys, &mut encryption_configs] {
            list.sort();
            list.dedup();
        }
        let id = format!(
            "{}-{:.4}",
            when.strftime("%Y%m%d-%H%M%S"),
            Revision::from_random(windlass_pki::random())
        );
        let (path, cluster_id) = (file.to_owned(), self.cluster_id.clone());
        let backup = Backup {
            id: id.clone(),
            when,
            position: Some(position),
            reason,
            // Off this thread, which must go on reporting.
            sha256: tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&path))
                .await??,
            bytes: file.metadata()?.len(),
            cluster_id,
            epoch: self
                .state
                .require(&documents::etcd(etcd::MAIN.name))
                .await?
                .epoch,
            kubernetes_version,
            etcd_version: config.release_of("etcd"),
            network: config.network.clone(),
            encryption_keys,
            encryption_configs,
            restored_at: None,
            restored_after: None,
        };
        backups::put(self.backups, &backup, file).await?;
        timer.note_own_backup(&id, began_at);
        Ok(id)
    }
}
