//! Proving that a backup can be restored.

use anyhow::{Context, Result, bail};
use serde::Serialize;
use windlass_protocol::Contents;

use super::recovery_bundle::{keys_for, kit_of};
use super::stores::ListedBackup;
use super::transfer::fetch_backup;
use crate::session::Session;

#[derive(Debug, Clone, Serialize)]
pub struct Verified {
    pub id: String,
    #[serde(flatten)]
    pub contents: Contents,
    #[serde(skip)]
    pub(crate) volumes: Vec<serde_json::Value>,
}

/// Checks its checksum and its keys, restores it into a scratch etcd, and reads from that.
pub async fn verify_backup(session: &Session, listed: &ListedBackup) -> Result<Verified> {
    let (backup, id) = (&listed.backup, &listed.backup.id);
    session.ui.doing(&format!("verifying backup {id}"));
    let (file, keys) = (
        fetch_backup(session, listed).await?,
        keys_for(session, backup).await?,
    );
    let lock = match kit_of(session, backup).await? {
        Some(kit) => kit.lock,
        None => crate::manifest::stored::lock(session).await?,
    };
    let etcd = lock
        .assets
        .iter()
        .find(|asset| asset.name == "etcd")
        .context("the lock has no etcd")?;
    let examined = session
        .self_hosted(&lock)?
        .examine_snapshot(etcd, &file)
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
