//! Running something on a platform's machines, and trusting what they upload.

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use windlass_protocol::Contents;
use windlass_spec::{Asset, Lockfile, Revision};

/// A way into the machines that does not depend on their agents.
#[async_trait(?Send)]
pub trait Shell {
    /// Runs a command on a machine with this process's standard streams, and returns its exit code.
    async fn exec(&self, lock: &Lockfile, instance: &str, command: &[String]) -> Result<u8>;
}

/// For a platform whose store lets one node write under another's name.
#[async_trait(?Send)]
pub trait UploadVerifier {
    /// Checks that `node` has made this upload for the dump or the `exec` session `id`. The inner
    /// error says why it has not, and the outer one why that could not be checked.
    async fn verify_upload(
        &self,
        lock: &Lockfile,
        id: &Revision,
        node: &str,
        upload: &[u8],
    ) -> Result<Result<()>>;
}

#[async_trait(?Send)]
pub trait SnapshotExaminer {
    /// Restores a snapshot into a scratch etcd that can reach nothing, and reads it. The cluster
    /// need not exist.
    async fn examine_snapshot(&self, etcd: &Asset, snapshot: &Path) -> Result<Contents>;
}
