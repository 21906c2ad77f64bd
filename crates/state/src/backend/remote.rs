//! Backends for machines that can't reach the store: one for files on those machines, and one that
//! forwards each change to them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{Backend, IfExists, Version, remove_each_file};
use crate::{Cause, Error};

/// A directory on other machines. Only the lease's holder writes there, so no write has a
/// condition.
#[async_trait]
pub trait Remote: Send + Sync {
    fn place(&self, path: &str) -> String;

    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>, Cause>;

    /// Writes a file, or deletes it if `bytes` is `None`.
    async fn set(&self, path: &str, bytes: Option<&[u8]>) -> Result<(), Cause>;

    /// Copies a file of any size to `target`, in bounded memory and in one step. Returns false if
    /// there is none.
    async fn get_file(&self, path: &str, target: &Path) -> Result<bool, Cause>;

    /// Sends a file of any size, in bounded memory.
    async fn put_file(&self, path: &str, source: &Path) -> Result<(), Cause>;

    /// Returns the names of the files in a directory.
    async fn list(&self, folder: &str) -> Result<Vec<String>, Cause>;
}

/// A listener that is told of each change to a prefix, after the store has accepted it.
#[async_trait]
pub trait Follower: Send + Sync {
    /// Reports a written document, or a deleted one if `bytes` is `None`.
    async fn changed(&self, path: &str, bytes: Option<&[u8]>) -> Result<(), Cause>;

    /// Reports a stored file of any size, whose contents are at `source`.
    async fn added_file(&self, path: &str, source: &Path) -> Result<(), Cause>;
}

pub(crate) struct RemoteBackend(pub Arc<dyn Remote>);

#[async_trait]
impl Backend for RemoteBackend {
    fn place(&self, path: &str) -> String {
        self.0.place(path)
    }

    async fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>, Error> {
        Ok(self
            .0
            .get(path)
            .await
            .map_err(Error::at(self.place(path)))?
            .map(|bytes| (bytes, Version(Vec::new()))))
    }

    async fn put(
        &self,
        path: &str,
        bytes: &[u8],
        _: Option<&Version>,
    ) -> Result<Option<Version>, Error> {
        self.overwrite(path, bytes)
            .await
            .map(|()| Some(Version(Vec::new())))
    }

    async fn overwrite(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        self.0
            .set(path, Some(bytes))
            .await
            .map_err(Error::at(self.place(path)))
    }

    async fn put_file(&self, path: &str, source: &Path, _: IfExists) -> Result<(), Error> {
        self.0
            .put_file(path, source)
            .await
            .map_err(Error::at(self.place(path)))
    }

    async fn get_file(&self, path: &str, target: &Path) -> Result<bool, Error> {
        self.0
            .get_file(path, target)
            .await
            .map_err(Error::at(self.place(path)))
    }

    async fn remove(&self, path: &str) -> Result<(), Error> {
        self.0
            .set(path, None)
            .await
            .map_err(Error::at(self.place(path)))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.0
            .list(folder)
            .await
            .map_err(Error::at(self.place(folder)))
    }

    fn on_this_host(&self, _path: &str) -> Option<PathBuf> {
        None
    }

    fn is_s3(&self) -> bool {
        false
    }

    fn takes_files(&self) -> bool {
        true
    }

    fn uploaded_bytes(&self) -> u64 {
        0
    }

    fn write_interval(&self) -> Duration {
        Duration::ZERO
    }

    async fn region(&self) -> Result<Option<String>, Error> {
        Ok(None)
    }

    async fn check_conditions(&self, _path: &str, _bytes: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    async fn remove_if(&self, _path: &str, _expected: &Version) -> Result<bool, Error> {
        Ok(false)
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), Error> {
        remove_each_file(self, folder).await
    }
}

/// A backend that passes each call to `inner`, and tells a [`Follower`] of each change.
pub(crate) struct Followed {
    pub inner: Arc<dyn Backend>,
    /// The follower is given paths relative to this path.
    pub root: String,
    pub follower: Arc<dyn Follower>,
}

impl Followed {
    async fn notify(&self, path: &str, bytes: Option<&[u8]>) -> Result<(), Error> {
        let below = path.strip_prefix(&self.root).unwrap_or(path);
        self.follower
            .changed(below, bytes)
            .await
            .map_err(Error::at(self.place(path)))
    }
}

#[async_trait]
impl Backend for Followed {
    fn place(&self, path: &str) -> String {
        self.inner.place(path)
    }

    fn on_this_host(&self, path: &str) -> Option<PathBuf> {
        self.inner.on_this_host(path)
    }

    fn is_s3(&self) -> bool {
        self.inner.is_s3()
    }

    fn takes_files(&self) -> bool {
        self.inner.takes_files()
    }

    async fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>, Error> {
        self.inner.get(path).await
    }

    async fn put(
        &self,
        path: &str,
        bytes: &[u8],
        expected: Option<&Version>,
    ) -> Result<Option<Version>, Error> {
        let version = self.inner.put(path, bytes, expected).await?;
        if version.is_some() {
            self.notify(path, Some(bytes)).await?;
        }
        Ok(version)
    }

    async fn put_file(&self, path: &str, source: &Path, if_exists: IfExists) -> Result<(), Error> {
        self.inner.put_file(path, source, if_exists).await?;
        let below = path.strip_prefix(&self.root).unwrap_or(path);
        self.follower
            .added_file(below, source)
            .await
            .map_err(Error::at(self.place(path)))
    }

    async fn get_file(&self, path: &str, target: &Path) -> Result<bool, Error> {
        self.inner.get_file(path, target).await
    }

    fn uploaded_bytes(&self) -> u64 {
        self.inner.uploaded_bytes()
    }

    fn write_interval(&self) -> Duration {
        self.inner.write_interval()
    }

    async fn remove(&self, path: &str) -> Result<(), Error> {
        self.inner.remove(path).await?;
        self.notify(path, None).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        self.inner.list(folder).await
    }

    async fn region(&self) -> Result<Option<String>, Error> {
        self.inner.region().await
    }

    async fn overwrite(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        self.inner.overwrite(path, bytes).await?;
        self.notify(path, Some(bytes)).await
    }

    async fn check_conditions(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        self.inner.check_conditions(path, bytes).await
    }

    async fn remove_if(&self, path: &str, expected: &Version) -> Result<bool, Error> {
        let is_removed = self.inner.remove_if(path, expected).await?;
        if is_removed {
            self.notify(path, None).await?;
        }
        Ok(is_removed)
    }

    /// The files are deleted one by one, because the follower must be told of each.
    async fn remove_folder(&self, folder: &str) -> Result<(), Error> {
        remove_each_file(self, folder).await
    }
}
