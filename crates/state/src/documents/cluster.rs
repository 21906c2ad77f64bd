//! The documents that describe the cluster as a whole: its manifest, its lockfile and etcd's
//! records.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_plan::etcd;
use windlass_spec::Lockfile;

use crate::file_names::{APPLIED, LOCKFILE, MANIFEST};
use crate::{Author, Error, Key, Prefix};

/// All of a cluster's documents as the user wrote them, in one document so that they change
/// together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredManifest {
    /// The first revision is 1.
    pub revision: u32,
    #[serde(flatten)]
    pub author: Author,
    pub when: Timestamp,
    pub documents: Vec<Value>,
}

/// The manifest as it was last stored, which may not have been applied yet. See [`applied`].
pub fn manifest() -> Key<StoredManifest> {
    Key::new(MANIFEST)
}

/// The lockfile, which records the cluster's ID, versions and address ranges. It keeps no command
/// out: the lease does that. Read it with [`stored_lockfile`] to notice that it was lost.
pub fn lockfile() -> Key<Lockfile> {
    Key::new(LOCKFILE)
}

/// A second copy of the lockfile. Without the cluster ID in it, nothing could prove which cloud
/// resources are the cluster's.
pub fn lockfile_copy() -> Key<Lockfile> {
    Key::new("history/lock.json")
}

/// Reads the lockfile. It returns `None` only if the cluster was never applied, and fails if an
/// applied cluster has lost it.
pub async fn stored_lockfile(state: &Prefix) -> Result<Option<Lockfile>, Error> {
    if let Some(lockfile) = state.read(&lockfile()).await? {
        return Ok(Some(lockfile));
    }
    // Only an apply writes these, and only after the lockfile. A deletion removes them before it.
    let applied = [
        "publication.json",
        "proposal.json",
        "terraform.json",
        "hosts.json",
        APPLIED,
    ];
    let entries = state.list().await?;
    let mut was_applied = entries
        .iter()
        .any(|entry| applied.contains(&entry.as_str()));
    for (folder, name) in [
        ("discovery/", "trust.json"),
        ("private/", "tofu.json"),
        ("history/", LOCKFILE),
    ] {
        if !was_applied && entries.iter().any(|entry| entry == folder) {
            was_applied = state.bytes(&format!("{folder}{name}")).await?.is_some();
        }
    }
    if !was_applied {
        return Ok(None);
    }
    // A concurrent apply may have written the lockfile since the first read.
    match state.read(&lockfile()).await? {
        Some(lockfile) => Ok(Some(lockfile)),
        None => Err(Error::LockfileMissing(state.place(&lockfile()))),
    }
}

/// The manifest's documents as of the last apply.
pub fn applied() -> Key<Vec<Value>> {
    Key::new(APPLIED)
}

/// The record of whether an etcd cluster has started, and in which epoch. `cluster` is one of
/// [`ETCD_CLUSTERS`].
pub fn etcd(cluster: &str) -> Key<etcd::Record> {
    Key::new(format!("etcd/{cluster}.json"))
}

pub const ETCD_CLUSTERS: [&str; 2] = ["main", "events"];

/// The resource addresses in the Terraform files that Windlass has written for the operator so far.
/// This is not the state of the OpenTofu that Windlass runs itself.
pub fn terraform<T>() -> Key<T> {
    Key::new("terraform.json")
}
