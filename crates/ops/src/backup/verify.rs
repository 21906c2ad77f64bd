//! Proving that a backup can be restored.

use anyhow::{Context, Result, bail};
use serde::Serialize;
use windlass_protocol::Contents;

use super::recovery_bundle::{bundle_of, keys_for};
use super::stores::ListedBackup;
use super::transfer::fetch_backup;
use crate::session::Session;

/// What a backup was found to contain.
#[derive(Debug, Clone, Serialize)]
pub struct Verified {
    pub id: String,
    #[serde(flatten)]
    pub contents: Contents,
    /// The PersistentVolumes in the backup.
    #[serde(skip)]
    pub(crate) volumes: Vec<serde_json::Value>,
}

/// Checks a backup's checksum and its keys, restores it into a temporary etcd, and reads its
/// objects.
pub async fn verify_backup(session: &Session, listed: &ListedBackup) -> Result<Verified> {
    let backup = &listed.backup;
    let id = &backup.id;
    session.ui.doing(&format!("verifying backup {id}"));
    let file = fetch_backup(session, listed).await?;
    let keys = keys_for(session, backup).await?;
    let lockfile = match bundle_of(session, backup).await? {
        Some(bundle) => bundle.lockfile,
        None => crate::manifest::stored::self_hosted_lockfile(session).await?,
    };
    let etcd = lockfile
        .assets
        .iter()
        .find(|asset| asset.name == "etcd")
        .context("the cluster's lockfile names no etcd binary to read the backup with")?;
    let examined = session
        .self_hosted(&lockfile)?
        .examine_snapshot(etcd, &file)
        .await;
    let mut contents = examined.with_context(|| format!("backup {id} can't be restored"))?;
    if let Some(name) = contents
        .key_names
        .iter()
        .find(|name| !keys.iter().any(|key| key.name == **name))
    {
        bail!("backup {id} has Secrets that are encrypted with the key {name}, which is lost");
    }
    Ok(Verified {
        id: id.clone(),
        volumes: std::mem::take(&mut contents.volumes),
        contents,
    })
}
