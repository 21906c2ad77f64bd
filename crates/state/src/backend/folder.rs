//! The backend for a directory on this host. A conditional write holds an `flock` on its file's
//! directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;

use super::{Backend, IfExists, Version, overwrite_by_put};
use crate::Error;
use crate::files::{copy_atomically, if_present, make_folder, write_atomically};

pub(crate) struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.join(path).components().collect()
    }

    fn with<T>(&self, path: &str, act: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Error> {
        act(&self.path(path)).map_err(Error::at(self.place(path)))
    }
}

/// Locks the directory of `path`, and returns the lock if the file is at the `expected` version.
fn lock_if_unchanged(path: &Path, expected: Option<&Version>) -> io::Result<Option<File>> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    loop {
        // The previous holder of the lock may have removed the directory.
        let Some(lock) = if_present(make_folder(folder).and_then(|()| File::open(folder)))? else {
            continue;
        };
        lock.lock()?;
        if if_present(fs::metadata(folder))?.map(|found| found.ino())
            != Some(lock.metadata()?.ino())
        {
            continue;
        }
        let found = if_present(fs::read(path))?.map(Version);
        return Ok((found.as_ref() == expected).then_some(lock));
    }
}

#[async_trait]
impl Backend for Folder {
    fn place(&self, path: &str) -> String {
        self.path(path).display().to_string()
    }

    fn on_this_host(&self, path: &str) -> Option<PathBuf> {
        Some(self.path(path))
    }

    async fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Version)>, Error> {
        Ok(self
            .with(path, |path| if_present(fs::read(path)))?
            .map(|bytes| (bytes.clone(), Version(bytes))))
    }

    async fn put(
        &self,
        path: &str,
        bytes: &[u8],
        expected: Option<&Version>,
    ) -> Result<Option<Version>, Error> {
        self.with(path, |path| {
            let Some(_lock) = lock_if_unchanged(path, expected)? else {
                return Ok(None);
            };
            write_atomically(path, bytes).map(|()| Some(Version(bytes.into())))
        })
    }

    async fn put_file(&self, path: &str, source: &Path, if_exists: IfExists) -> Result<(), Error> {
        let file = File::open(source).map_err(Error::at(source.display()))?;
        let target = self.path(path);
        if if_exists == IfExists::Keep && target.exists() {
            return Ok(());
        }
        copy_atomically(file, &target)
            .await
            .map_err(Error::at(target.display()))
    }

    async fn get_file(&self, path: &str, target: &Path) -> Result<bool, Error> {
        let Some(file) = self.with(path, |path| if_present(File::open(path)))? else {
            return Ok(false);
        };
        copy_atomically(file, target)
            .await
            .map(|()| true)
            .map_err(Error::at(target.display()))
    }

    async fn remove(&self, path: &str) -> Result<(), Error> {
        self.with(path, |path| if_present(fs::remove_file(path)).map(drop))
    }

    async fn remove_if(&self, path: &str, expected: &Version) -> Result<bool, Error> {
        self.with(path, |path| {
            let Some(_lock) = lock_if_unchanged(path, Some(expected))? else {
                return Ok(false);
            };
            fs::remove_file(path)?;
            // As in a bucket, a directory disappears with its last file.
            let _ = path.parent().map(fs::remove_dir);
            Ok(true)
        })
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        let name = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok(format!(
                "{}{}",
                entry.file_name().to_string_lossy(),
                if entry.path().is_dir() { "/" } else { "" }
            ))
        };
        self.with(folder, |folder| match fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory && self.root.is_dir() => {
                Ok(Vec::new())
            }
            listed => if_present(listed)?
                .into_iter()
                .flatten()
                .map(name)
                .collect(),
        })
    }

    async fn remove_folder(&self, folder: &str) -> Result<(), Error> {
        self.with(folder, |folder| {
            if_present(fs::remove_dir_all(folder)).map(drop)
        })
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

    async fn overwrite(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        overwrite_by_put(self, path, bytes).await
    }

    async fn check_conditions(&self, _path: &str, _bytes: &[u8]) -> Result<(), Error> {
        Ok(())
    }
}
