//! The files of a node, each replaced in one step.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::services::File;

/// A node's file system. Every method takes a path as the node's own services see it.
///
/// This is a struct around a directory, and not a trait, because the store, the asset cache and the
/// audit log need real files. A simulated node keeps all of its files below a root of its own.
#[derive(Debug, Clone)]
pub(crate) struct Files {
    /// The node's `/` is this folder. Without one, it is the real `/`.
    pub(super) root: Option<PathBuf>,
}

impl Files {
    /// Where this process finds the node's `path`.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        match &self.root {
            Some(root) => root.join(path.strip_prefix("/").unwrap_or(path)),
            None => path.into(),
        }
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.locate(path).exists()
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<String> {
        let path = path.as_ref();
        fs::read_to_string(self.locate(path))
            .with_context(|| format!("can't read {}", path.display()))
    }

    /// Reads a document that has a format version.
    pub fn read_document<T: DeserializeOwned>(&self, path: impl AsRef<Path>) -> Result<T> {
        let text = self.read(&path)?;
        Ok(windlass_state::decode(
            path.as_ref().display(),
            text.as_bytes(),
        )?)
    }

    /// Writes a file that need not survive a crash, and returns whether it has changed.
    pub fn write(&self, path: impl AsRef<Path>, bytes: &[u8], mode: u32) -> Result<bool> {
        let path = path.as_ref();
        replace(&self.locate(path), bytes, mode)
            .with_context(|| format!("can't write {}", path.display()))
    }

    /// Writes a unit or a config file with mode 0644, and returns whether the file has changed.
    pub fn write_generated(&self, file: &File) -> Result<bool> {
        self.write(&file.path, file.text.as_bytes(), 0o644)
    }

    /// Writes a 0600 file that survives a crash.
    pub fn write_durably(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        let path = path.as_ref();
        windlass_state::write_atomically(&self.locate(path), bytes)
            .with_context(|| format!("can't write {}", path.display()))
    }

    /// Writes a document with a format version, as [`Self::write_durably`] does.
    pub fn write_document(&self, path: impl AsRef<Path>, document: &impl Serialize) -> Result<()> {
        self.write_durably(path, &windlass_state::encode(document))
    }

    pub fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        fs::remove_file(self.locate(path))
    }

    pub fn temporary_in(&self, folder: &str) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.locate(folder))
    }
}

fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<bool> {
    if fs::read(path).is_ok_and(|found| found == bytes)
        && fs::metadata(path)?.permissions().mode() & 0o7777 == mode
    {
        return Ok(false);
    }
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(true)
}
