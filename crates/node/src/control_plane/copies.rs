//! Backups that are on the control planes' own disks. Each fetches those of the others, so that any one has them all.

use std::io::{Read, Seek, SeekFrom, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use tokio::sync::watch::Receiver;
use windlass_spec::ClusterId;
use windlass_state::Prefix;
use windlass_state::documents::backups::{self, Backup};
use windlass_state::documents::require_published;

use crate::join::{Client, View};
use crate::paths;

const EVERY: Duration = Duration::from_secs(10);
/// So that neither agent holds a whole snapshot in memory.
const PART: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct PartRequest {
    id: String,
    offset: u64,
}

/// In Base64.
pub(crate) fn read_part(shelf: &Prefix, PartRequest { id, offset }: PartRequest) -> Result<String> {
    ensure!(is_id(&id), "there is no such backup");
    let (mut file, mut part) = (
        std::fs::File::open(shelf.file(&backups::file(&id))?)?,
        Vec::new(),
    );
    file.seek(SeekFrom::Start(offset))?;
    file.take(PART).read_to_end(&mut part)?;
    Ok(BASE64_STANDARD.encode(part))
}

fn is_id(text: &str) -> bool {
    text.chars()
        .all(|character| character.is_ascii_alphanumeric() || character == '-')
}

pub(crate) struct Copier<'a> {
    pub state: &'a Prefix,
    pub shelf: &'a Prefix,
    /// The backups' store, if this host may reach it.
    pub bucket: Option<Prefix>,
    pub cluster_id: &'a ClusterId,
    pub address: Ipv4Addr,
    pub client: Client,
}

impl Copier<'_> {
    /// A failure is only logged. A peer that is down has its own report, and `status` warns of a store that is behind.
    pub async fn run(&self, view: Receiver<View>) -> ! {
        let mut said = Vec::new();
        loop {
            tokio::time::sleep(EVERY).await;
            let peers: Vec<Ipv4Addr> = view.borrow().control_planes.values().copied().collect();
            let mut outcomes = Vec::new();
            for peer in peers.into_iter().filter(|peer| *peer != self.address) {
                outcomes.push(self.fetch_from(peer).await);
            }
            outcomes.push(self.upload().await);
            let faults: Vec<String> = outcomes
                .into_iter()
                .filter_map(Result::err)
                .map(|error| format!("{error:#}"))
                .collect();
            faults
                .iter()
                .filter(|fault| !said.contains(*fault))
                .for_each(|fault| eprintln!("can't copy backups: {fault}"));
            said = faults;
        }
    }

    async fn fetch_from(&self, peer: Ipv4Addr) -> Result<()> {
        let mut all = backups::all(self.shelf).await?.0;
        let own: Vec<String> = all.iter().map(|backup| backup.id.clone()).collect();
        let lacking: Vec<Backup> = self.client.call_at(peer, "backups", &own).await?;
        all.extend(lacking.iter().cloned());
        let days = require_published(self.state)
            .await?
            .upkeep
            .backup_retention_days;
        let expired = backups::expired(&all, self.cluster_id, days);
        for backup in &expired {
            backups::remove(self.shelf, &backup.id).await?;
        }
        for backup in lacking
            .iter()
            .rev()
            .filter(|backup| is_id(&backup.id) && !expired.contains(backup))
        {
            let mut file = tempfile::NamedTempFile::new_in(paths::DATA)?;
            for offset in (0..backup.bytes).step_by(PART as usize) {
                let part: String = self
                    .client
                    .call_at(
                        peer,
                        "backup",
                        &PartRequest {
                            id: backup.id.clone(),
                            offset,
                        },
                    )
                    .await?;
                file.write_all(&BASE64_STANDARD.decode(part)?)?;
            }
            let path = file.path().to_owned();
            let found = tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&path))
                .await??;
            ensure!(
                found == backup.sha256,
                "backup {} is corrupt on {peer}",
                backup.id
            );
            backups::put(self.shelf, backup, file.path()).await?;
        }
        Ok(())
    }

    async fn upload(&self) -> Result<()> {
        let Some(bucket) = &self.bucket else {
            return Ok(());
        };
        let Some(backup) = backups::newest(self.shelf, self.cluster_id).await? else {
            return Ok(());
        };
        if bucket.read(&backups::record(&backup.id)).await?.is_some() {
            return Ok(());
        }
        backups::put(
            bucket,
            &backup,
            &self.shelf.file(&backups::file(&backup.id))?,
        )
        .await?;
        let days = require_published(self.state)
            .await?
            .upkeep
            .backup_retention_days;
        for expired in backups::expired(&backups::all(bucket).await?.0, self.cluster_id, days) {
            backups::remove(bucket, &expired.id).await?;
        }
        Ok(())
    }
}
