//! The real file system, and the changes to it that only this implementation makes.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};

use crate::host::Files;

pub(super) static FILES: Files = Files { root: None };

/// Removes the lines for which `is_ours` is true. Edits the file where it is, so that it keeps its
/// owner, its mode and its SELinux label.
pub(super) fn remove_lines(path: &str, is_ours: impl Fn(&str) -> bool) -> Result<()> {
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

pub(super) fn link(target: &Path, path: &Path) -> Result<()> {
    if fs::read_link(path).is_ok_and(|found| found == target) {
        return Ok(());
    }
    let staging = path.with_added_extension("new");
    let _ = fs::remove_file(&staging);
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| symlink(target, &staging))
        .and_then(|()| fs::rename(&staging, path))
        .with_context(|| format!("can't create the symbolic link {}", path.display()))
}
