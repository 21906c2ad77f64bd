//! Copies backups between SSH hosts, which store them on their own disks. Each control plane
//! fetches those of the others, so that any one of them has them all.

use std::future::pending;
use std::io::Write;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_protocol::join::{BackupPartRequest, Operation, View};
use windlass_state::Prefix;
use windlass_state::documents::backups::{self, Backup};
use windlass_state::documents::require_active_revisions;

use crate::control_plane::context::ControlPlane;
use crate::core::{checksum, credentials};
use crate::join::Client;
use crate::join::backup_parts::{PART_BYTES, is_backup_id};
use crate::paths;

const COPY_INTERVAL: Duration = Duration::from_secs(10);

struct Copier<'a> {
    plane: ControlPlane<'a>,
    /// The backups' bucket, if this host has credentials for it.
    bucket: Option<Prefix>,
    client: Client<'a>,
}

/// Every few seconds, fetches the backups that the other control planes have, and uploads the
/// newest to the bucket if there is one. Only hosts that are updated in place need this, because
/// the others write to a shared store.
///
/// A failed copy is only logged. A peer that is down has its own report, and `status` warns of a
/// bucket that is behind.
pub(crate) async fn keep_copying(
    plane: ControlPlane<'_>,
    ca_bundle: &str,
    view: Receiver<View>,
) -> Result<()> {
    let agent = plane.agent;
    let Some(in_place) = &agent.boot.in_place else {
        return pending().await;
    };
    let bucket = match &in_place.bucket {
        Some(url) if agent.files().exists(paths::VARIABLES) => Some(agent.open_store(url)?),
        _ => None,
    };
    let credential = credentials::read(agent.files(), credentials::AGENT)?;
    let client = Client::new(
        agent.host.network(),
        &agent.discovery,
        ca_bundle,
        Some(credential),
    );
    let copier = Copier {
        plane,
        bucket,
        client,
    };
    let mut logged = Vec::new();
    loop {
        sleep(COPY_INTERVAL).await;
        let peers: Vec<Ipv4Addr> = view.borrow().control_planes.values().copied().collect();
        let mut outcomes = Vec::new();
        for peer in peers {
            if peer != plane.node.facts.address {
                outcomes.push(copier.fetch_from(peer).await);
            }
        }
        outcomes.push(copier.upload().await);
        let errors: Vec<String> = outcomes
            .into_iter()
            .filter_map(Result::err)
            .map(|error| format!("{error:#}"))
            .collect();
        for error in errors.iter().filter(|error| !logged.contains(*error)) {
            tracing::warn!("can't copy backups: {error}");
        }
        logged = errors;
    }
}

impl Copier<'_> {
    /// Downloads the backups that `peer` has and this host lacks, and deletes the expired ones
    /// here.
    async fn fetch_from(&self, peer: Ipv4Addr) -> Result<()> {
        let ControlPlane { agent, storage, .. } = self.plane;
        let mut all = backups::all(&storage.backups).await?.0;
        let known: Vec<String> = all.iter().map(|backup| backup.id.clone()).collect();
        let missing: Vec<Backup> = self
            .client
            .call_at(peer, Operation::ListBackups, &known)
            .await?;
        all.extend(missing.iter().cloned());
        let days = require_active_revisions(&storage.state)
            .await?
            .maintenance
            .backup_retention_days;
        let expired = backups::expired(&all, &agent.boot.cluster_id, days);
        for backup in &expired {
            backups::remove(&storage.backups, &backup.id).await?;
        }
        let wanted = missing
            .iter()
            .rev()
            .filter(|backup| is_backup_id(&backup.id) && !expired.contains(backup));
        for backup in wanted {
            self.download(peer, backup).await?;
        }
        Ok(())
    }

    async fn download(&self, peer: Ipv4Addr, backup: &Backup) -> Result<()> {
        let mut file = self.plane.agent.files().temporary_in(paths::DATA)?;
        for offset in (0..backup.bytes).step_by(PART_BYTES as usize) {
            let request = BackupPartRequest {
                id: backup.id.clone(),
                offset,
            };
            let part: String = self
                .client
                .call_at(peer, Operation::ReadBackup, &request)
                .await?;
            file.write_all(&BASE64_STANDARD.decode(part)?)?;
        }
        ensure!(
            checksum(file.path()).await? == backup.sha256,
            "backup {} on control plane {peer} does not match its checksum",
            backup.id
        );
        backups::put(&self.plane.storage.backups, backup, file.path()).await?;
        Ok(())
    }

    /// Copies the newest backup to the bucket if it is missing there, and then deletes the bucket's
    /// expired backups.
    async fn upload(&self) -> Result<()> {
        let storage = self.plane.storage;
        let cluster_id = &self.plane.agent.boot.cluster_id;
        let Some(bucket) = &self.bucket else {
            return Ok(());
        };
        let Some(backup) = backups::newest(&storage.backups, cluster_id).await? else {
            return Ok(());
        };
        if bucket.read(&backups::record(&backup.id)).await?.is_some() {
            return Ok(());
        }
        let file = storage.backups.file(&backups::file(&backup.id))?;
        backups::put(bucket, &backup, &file).await?;
        let days = require_active_revisions(&storage.state)
            .await?
            .maintenance
            .backup_retention_days;
        for expired in backups::expired(&backups::all(bucket).await?.0, cluster_id, days) {
            backups::remove(bucket, &expired.id).await?;
        }
        Ok(())
    }
}
