//! Preserves the API server's audit log when its machine is replaced.
//!
//! The API server writes an ordinary file, which log shippers can follow and which can't fill
//! etcd's disk. A control plane's agent copies each new line to the backup store, in compressed
//! pieces that are called segments. The stored log belongs to the control plane's etcd member,
//! whose name outlives the machine. The member's next machine puts the newest lines back into the
//! file.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::timeout;
use windlass_state::Prefix;
use windlass_state::documents::audit::{self, Segment};

/// The last segment is stored again whenever it has grown, so it must be small.
const SEGMENT_BYTES: u64 = 1 << 20;
/// How much of the log a new machine gets back. It is half of the size at which the API server
/// rotates its file by default.
const RESTORED_BYTES: u64 = 50 << 20;
/// The API server's start waits for the old lines, so a slow store must not hold it up for longer.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);
/// Where the last segment begins, on this machine and in the member's log.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cursor {
    /// The inode stays when the API server rotates the file by renaming it.
    inode: u64,
    /// The segment's offset in this machine's file.
    file_offset: u64,
    /// The segment's offset in the member's stored log, which spans all of its files and machines.
    start: u64,
}

/// One control plane's audit log file, with its copy in the backup store.
pub struct AuditLog {
    /// The path is absent if the manifest sends the log to standard output, or turns it off.
    path: Option<PathBuf>,
    cursor_file: PathBuf,
    store: Prefix,
    member: String,
    /// This is held during each copy and during the restore, because they share the cursor.
    cursor_lock: Mutex<()>,
}

impl AuditLog {
    /// The file that a value of `--audit-log-path` names, unless it is a device or standard output.
    pub fn file_at(flag: &str) -> Option<PathBuf> {
        Some(PathBuf::from(flag)).filter(|path| path.is_absolute() && !path.starts_with("/dev"))
    }

    pub fn new(path: Option<PathBuf>, cursor_file: PathBuf, store: Prefix, member: &str) -> Self {
        Self {
            path,
            cursor_file,
            store,
            member: member.into(),
            cursor_lock: Mutex::new(()),
        }
    }

    pub fn store(&self) -> &Prefix {
        &self.store
    }

    /// Stores every whole line that is not stored yet, also from files that were rotated meanwhile.
    pub async fn copy(&self) -> Result<()> {
        let Some(path) = self.path.as_deref().filter(|path| path.exists()) else {
            return Ok(());
        };
        let _guard = self.cursor_lock.lock().await;
        self.copy_files(open_oldest_first(path)?)
            .await
            .with_context(|| {
                format!(
                    "can't copy the audit log {} to the backup store",
                    path.display()
                )
            })
    }

    async fn copy_files(&self, mut log_files: Vec<(u64, File)>) -> Result<()> {
        let mut stored = self.stored_segments().await?;
        let saved: Option<Cursor> = fs::read(&self.cursor_file)
            .ok()
            .and_then(|bytes| windlass_state::decode(self.cursor_file.display(), &bytes).ok());
        // Skip the files before the one that the cursor points into. If rotation has deleted that
        // file, all the remaining files are newer, and none is skipped.
        let first = log_files
            .iter()
            .position(|(inode, _)| saved.is_some_and(|cursor| cursor.inode == *inode));
        log_files.drain(..first.unwrap_or(0));
        for (inode, mut file) in log_files {
            let size = file.metadata()?.len();
            let stored_length = |cursor: &Cursor| {
                stored
                    .iter()
                    .find(|segment| segment.start == cursor.start)
                    .map_or(0, |segment| segment.length)
            };
            // A file that is shorter than what was stored of it has been truncated.
            let resumes = |cursor: &Cursor| {
                cursor.inode == inode && cursor.file_offset + stored_length(cursor) <= size
            };
            let mut cursor = match saved.filter(resumes) {
                Some(cursor) => cursor,
                None => self.save_cursor(Cursor {
                    inode,
                    file_offset: 0,
                    start: next_start(&stored),
                })?,
            };
            loop {
                let mut lines = Vec::new();
                file.seek(SeekFrom::Start(cursor.file_offset))?;
                let is_full =
                    (&file).take(SEGMENT_BYTES).read_to_end(&mut lines)? as u64 == SEGMENT_BYTES;
                match lines.iter().rposition(|byte| *byte == b'\n') {
                    Some(last_newline) => lines.truncate(last_newline + 1),
                    // One line that is longer than a segment continues in the next.
                    None if is_full => {}
                    None => break,
                }
                let segment = Segment {
                    member: self.member.clone(),
                    start: cursor.start,
                    length: lines.len() as u64,
                };
                if !stored.contains(&segment) {
                    self.upload(&segment, &lines).await?;
                    stored.push(segment.clone());
                    stored = audit::prune(&self.store, stored).await?;
                }
                if !is_full {
                    break;
                }
                let file_offset = cursor.file_offset + segment.length;
                cursor = self.save_cursor(Cursor {
                    inode,
                    file_offset,
                    start: segment.end(),
                })?;
                // A long backlog must not keep the agent from reporting.
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    async fn upload(&self, segment: &Segment, lines: &[u8]) -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let mut encoder = GzEncoder::new(file.as_file(), Compression::fast());
        encoder.write_all(lines)?;
        encoder.finish()?;
        Ok(self.store.put_file(&segment.file(), file.path()).await?)
    }

    /// On a machine that has no log yet, starts it with the newest stored lines. A failure is only
    /// logged: the lines are still in the store, and the API server must start.
    pub async fn restore(&self) {
        let Some(path) = self.path.as_deref().filter(|path| !path.exists()) else {
            return;
        };
        let _guard = self.cursor_lock.lock().await;
        let outcome = timeout(RESTORE_TIMEOUT, self.restore_to(path))
            .await
            .context("the download from the backup store timed out")
            .flatten();
        if let Err(error) = outcome {
            tracing::warn!(
                "can't restore the previous machine's audit log to {}: {error:#}",
                path.display()
            );
        }
    }

    async fn restore_to(&self, path: &Path) -> Result<()> {
        let stored = self.stored_segments().await?;
        let mut bytes = 0;
        let is_too_old = |segment: &Segment| {
            bytes += segment.length;
            bytes > RESTORED_BYTES
        };
        let newest = &stored[stored
            .iter()
            .rposition(is_too_old)
            .map_or(0, |index| index + 1)..];
        if newest.is_empty() {
            return Ok(());
        }
        let folder = path
            .parent()
            .context("the audit log's path has no file name")?;
        fs::create_dir_all(folder)?;
        let mut log = tempfile::NamedTempFile::new_in(folder)?;
        let mut downloads = stream::iter(newest)
            .map(|segment| read_audit_segment(&self.store, segment))
            .buffered(4);
        while let Some(lines) = downloads.try_next().await? {
            log.write_all(&lines)?;
        }
        log.as_file().sync_all()?;
        // The cursor comes first, so that these lines are never taken for new ones.
        let metadata = log.as_file().metadata()?;
        self.save_cursor(Cursor {
            inode: metadata.ino(),
            file_offset: metadata.len(),
            start: next_start(&stored),
        })?;
        log.persist_noclobber(path)?;
        Ok(())
    }

    async fn stored_segments(&self) -> Result<Vec<Segment>> {
        let mut segments = audit::list(&self.store).await?;
        segments.retain(|segment| segment.member == self.member);
        Ok(audit::prune(&self.store, segments).await?)
    }

    fn save_cursor(&self, cursor: Cursor) -> Result<Cursor> {
        windlass_state::write_atomically(
            &self.cursor_file,
            windlass_state::encode(&cursor).as_slice(),
        )
        .with_context(|| format!("can't write {}", self.cursor_file.display()))?;
        Ok(cursor)
    }
}

/// Adds the log at `path`, with the rotated files beside it, to the member's log in `store`. A
/// command calls this for a log that it has copied from a machine.
pub async fn store_audit_log(path: &Path, store: Prefix, member: &str) -> Result<()> {
    AuditLog::new(
        AuditLog::file_at(&path.to_string_lossy()),
        path.with_file_name("cursor.json"),
        store,
        member,
    )
    .copy()
    .await
}

/// Returns the lines of a stored segment.
pub async fn read_audit_segment(store: &Prefix, segment: &Segment) -> Result<Vec<u8>> {
    let download = tempfile::NamedTempFile::new()?;
    let path = store.fetch_file(&segment.file(), download.path()).await?;
    let mut lines = Vec::new();
    let read = File::open(path).and_then(|file| GzDecoder::new(file).read_to_end(&mut lines));
    read.with_context(|| format!("can't read {}", store.place(&segment.file())))?;
    Ok(lines)
}

/// The offset of the next segment. A new log starts at the time in nanoseconds. An SSH host sees
/// only its own segments, and must not reuse the names of those that a command has stored from the
/// member's earlier host.
fn next_start(stored: &[Segment]) -> u64 {
    stored.last().map_or_else(
        || {
            jiff::Timestamp::now()
                .as_nanosecond()
                .try_into()
                .unwrap_or(0)
        },
        Segment::end,
    )
}

/// Opens the log's files, each with its inode. The API server rotates `audit.log` to a name like
/// `audit-2026-12-25T10-15-00.000.log`.
fn open_oldest_first(path: &Path) -> Result<Vec<(u64, File)>> {
    // The current file is opened before the listing, so that a rotation in between can't hide a
    // file.
    let current = File::open(path).with_context(|| format!("can't read {}", path.display()))?;
    let current_inode = current.metadata()?.ino();
    let prefix = format!(
        "{}-",
        path.file_stem().unwrap_or_default().to_string_lossy()
    );
    let suffix = path.extension().map_or(String::new(), |extension| {
        format!(".{}", extension.to_string_lossy())
    });
    let rotation_time = |name: &str| {
        let time = name.strip_prefix(&prefix)?.strip_suffix(&suffix)?;
        jiff::civil::DateTime::strptime("%Y-%m-%dT%H-%M-%S%.f", time).ok()
    };
    let mut rotated = Vec::new();
    for entry in fs::read_dir(path.parent().unwrap_or(path))? {
        let entry = entry?;
        if let Some(time) = rotation_time(&entry.file_name().to_string_lossy()) {
            rotated.push((time, entry.path()));
        }
    }
    rotated.sort();
    let mut log_files = Vec::new();
    for (_, path) in rotated {
        let file = File::open(&path).with_context(|| format!("can't read {}", path.display()))?;
        log_files.push((file.metadata()?.ino(), file));
    }
    log_files.retain(|(inode, _)| *inode != current_inode);
    log_files.push((current_inode, current));
    Ok(log_files)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine of member `a`, with the store that all of them share.
    fn machine(root: &Path, name: &str) -> (AuditLog, PathBuf) {
        fs::create_dir(root.join(name)).unwrap();
        let path = root.join(name).join("audit.log");
        let store = Prefix::in_folder(root.join("store"));
        (
            AuditLog::new(
                Some(path.clone()),
                root.join(name).join("cursor.json"),
                store,
                "a",
            ),
            path,
        )
    }

    fn append(path: &Path, text: &str) {
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    async fn stored_text(log: &AuditLog) -> String {
        let mut text = Vec::new();
        for segment in audit::list(&log.store).await.unwrap() {
            text.extend(read_audit_segment(&log.store, &segment).await.unwrap());
        }
        String::from_utf8(text).unwrap()
    }

    #[tokio::test]
    async fn each_line_is_stored_once_through_rotations_and_a_new_machine() {
        let root = tempfile::tempdir().unwrap();
        let (first, path) = machine(root.path(), "first");
        let rotated =
            |second: u8| path.with_file_name(format!("audit-2026-12-25T10-15-0{second}.000.log"));
        // An agent that did not store the log has left these.
        let many: String = (0..30_000)
            .map(|number| format!("{number:080}\n"))
            .collect();
        append(&rotated(0), &many);
        append(&path, "one\ntw");
        append(
            &path.with_file_name("audit-of-another-program.log"),
            "foreign\n",
        );
        first.copy().await.unwrap();
        assert!(stored_text(&first).await == format!("{many}one\n"));

        append(&path, "o\n");
        fs::rename(&path, rotated(1)).unwrap();
        append(&path, "three\n");
        first.copy().await.unwrap();
        first.copy().await.unwrap();
        let expected = format!("{many}one\ntwo\nthree\n");
        assert!(stored_text(&first).await == expected);

        let (second, path) = machine(root.path(), "second");
        second.restore().await;
        assert!(fs::read_to_string(&path).unwrap() == expected);
        append(&path, "four\n");
        second.restore().await;
        second.copy().await.unwrap();
        // This truncates the file, as `logrotate` does with `copytruncate`.
        fs::write(&path, "five\n").unwrap();
        second.copy().await.unwrap();
        assert!(stored_text(&second).await == format!("{expected}four\nfive\n"));
    }
}
