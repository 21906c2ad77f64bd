//! The commands and file operations that the privileged helper runs on the host.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Pauses between two looks at `/proc` or `/sys`. The helper is synchronous, each look is cheap,
/// and every launch and termination of a machine waits for one, so the pause is short and fixed.
pub(super) fn pause_briefly() {
    std::thread::sleep(Duration::from_millis(10));
}

/// Returns a command with none of the operator's environment, so that it does the same with and
/// without sudo.
pub(super) fn command(binary: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(binary);
    command.env_clear().env("PATH", PATH);
    command
}

/// Runs a command with `input` on its standard input. If it fails, the error has its standard
/// error.
pub(super) fn run(command: &mut Command, input: &str) -> Result<()> {
    let binary = command.get_program().display().to_string();
    let child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn();
    let mut child = child.with_context(|| format!("can't run {binary}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the command has stopped reading, its exit status says why.
        let _ = stdin.write_all(input.as_bytes());
    }
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{binary} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

pub(super) fn remove_all(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("can't remove {}", folder.display())),
    }
}

/// Writes a file, and the folders that it is in.
pub(super) fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let written =
        fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::write(path, contents));
    written.with_context(|| format!("can't write {}", path.display()))
}

/// Writes a JSON file atomically, with a mode that lets the operator read it.
pub(super) fn write_record(path: &Path, record: &impl Serialize) -> Result<()> {
    let staging = path.with_added_extension("new");
    write(&staging, windlass_state::encode(record))?;
    fs::set_permissions(&staging, fs::Permissions::from_mode(0o644))?;
    File::open(&staging)?.sync_all()?;
    fs::rename(&staging, path).with_context(|| format!("can't write {}", path.display()))
}

/// Creates a folder and locks it exclusively. The lock is held until the returned file is dropped.
pub(super) fn lock(folder: &Path) -> Result<File> {
    let locked = fs::create_dir_all(folder)
        .and_then(|()| File::open(folder))
        .and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("can't lock {}", folder.display()))
}
