//! Running commands on a platform's machines, and verifying what they upload.

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use windlass_protocol::Contents;
use windlass_spec::{Asset, Lockfile, Revision};

/// Runs commands on machines without going through their agents.
#[async_trait(?Send)]
pub trait Shell {
    /// Runs a command on a machine with this process's standard streams, and returns its exit code.
    async fn exec(&self, lockfile: &Lockfile, instance: &str, command: &[String]) -> Result<u8>;
}

/// A platform implements this if its store lets one node write under another node's name.
#[async_trait(?Send)]
pub trait UploadVerifier {
    /// Checks that `node` is the author of this upload. `id` names the diagnostic dump or the
    /// `exec` session that the upload is for. The inner error says why the upload is rejected, and
    /// the outer error why it could not be checked.
    async fn verify_upload(
        &self,
        lockfile: &Lockfile,
        id: &Revision,
        node: &str,
        upload: &[u8],
    ) -> Result<Result<()>>;
}

/// Verifies backups of etcd.
#[async_trait(?Send)]
pub trait SnapshotExaminer {
    /// Restores a snapshot into a scratch etcd that has no network, and reads it. The cluster need
    /// not exist. `etcd` is the release of etcd to run.
    async fn examine_snapshot(&self, etcd: &Asset, snapshot: &Path) -> Result<Contents>;
}
