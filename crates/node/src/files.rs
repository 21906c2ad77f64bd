//! Files on the node, replaced in one step.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};

/// A file that the agent makes again at every boot, so it need not survive a crash.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct File {
    pub path: String,
    pub text: String,
}

impl File {
    pub fn new(path: impl Into<String>, text: impl ToString) -> Self {
        Self {
            path: path.into(),
            text: text.to_string(),
        }
    }

    /// Returns whether the contents changed.
    pub fn write(&self) -> Result<bool> {
        write(Path::new(&self.path), self.text.as_bytes(), 0o644)
    }
}

pub(crate) fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<bool> {
    let replace = || -> std::io::Result<bool> {
        if fs::read(path).is_ok_and(|found| found == bytes)
            && fs::metadata(path)?.permissions().mode() & 0o7777 == mode
        {
            return Ok(false);
        }
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file()
            .set_permissions(Permissions::from_mode(mode))?;
        file.persist(path)?;
        Ok(true)
    };
    replace().with_context(|| format!("can't write {}", path.display()))
}

/// Writes a 0600 file that survives a crash.
pub(crate) fn keep(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    let path = path.as_ref();
    windlass_state::write_atomically(path, bytes)
        .with_context(|| format!("can't write {}", path.display()))
}

pub(crate) fn read(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    fs::read_to_string(path).with_context(|| format!("can't read {}", path.display()))
}

/// Reads a document with a format version.
pub(crate) fn read_document<T: serde::de::DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    Ok(windlass_state::decode(
        path.as_ref().display(),
        read(&path)?.as_bytes(),
    )?)
}

/// Where it is, so that the file keeps its owner, its mode and its label.
pub(crate) fn remove_lines(path: &str, is_ours: impl Fn(&str) -> bool) -> Result<()> {
    let Ok(text) = fs::read_to_string(path) else {
        return Ok(());
    };
    let kept: String = text
        .split_inclusive('\n')
        .filter(|line| !is_ours(line.trim_end_matches('\n')))
        .collect();
    if kept == text {
        Ok(())
    } else {
        fs::write(path, kept).with_context(|| format!("can't write {path}"))
    }
}

pub(crate) fn link(target: &Path, path: &Path) -> Result<()> {
    if fs::read_link(path).is_ok_and(|found| found == target) {
        return Ok(());
    }
    let staging = path.with_added_extension("new");
    let _ = fs::remove_file(&staging);
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| symlink(target, &staging))
        .and_then(|()| fs::rename(&staging, path))
        .with_context(|| format!("can't link {}", path.display()))
}
