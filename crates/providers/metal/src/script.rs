//! A script for a host, out of the functions in `host.sh`, with the files that it takes.

use std::borrow::Cow;
use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use windlass_node::paths;

pub(crate) const STATE: &str = paths::HANDED[0];
pub(crate) const KEYS: &str = paths::HANDED[1];
pub(crate) const BACKUPS: &str = paths::HANDED[2];
pub(crate) const DISK: &str = paths::HANDED[3];
pub(crate) const DUMPS: &str = "/var/lib/windlass/dumps";
pub(crate) const REPORTS: &str = "/run/windlass/report";
pub(crate) const AGENTS: &str = "/opt/windlass/agents";
/// Its first line says whose the host is.
pub(crate) const MARKER: &str = "/etc/windlass/host";
/// The exit code of a script that has found another marker, or none.
pub(crate) const NOT_OURS: u8 = 77;

/// What a new connection's shell reads first. It then says `mark` and a full stop, as after each script.
pub(crate) fn prelude(mark: &str) -> String {
    let variables = [
        ("MARK", mark),
        ("MARKER", MARKER),
        ("AGENT", paths::AGENT),
        ("AGENTS", AGENTS),
        ("BOOT", paths::BOOT),
        ("UNIT", paths::AGENT_UNIT),
        ("CACHE", paths::CACHE),
        ("DATA", paths::DATA),
        ("STATE", STATE),
        ("DISK", DISK),
        ("REPORTS", REPORTS),
    ];
    let variables: String = variables
        .iter()
        .map(|(name, value)| format!("{name}={value}\n"))
        .collect();
    let folders = "FOLDERS=($DATA $CACHE ${AGENTS%/*} ${REPORTS%/*} ${MARKER%/*})";
    format!(
        "{variables}NOT_OURS={NOT_OURS}\n{folders}\n{}\nserve; exit\n",
        include_str!("host.sh")
    )
}

pub(crate) fn quoted(word: &str) -> Cow<'_, str> {
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "/-_.:".contains(character);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")).into(),
    }
}

#[derive(Clone)]
pub(crate) enum Content {
    Bytes(Arc<[u8]>),
    /// With its length.
    File(PathBuf, u64),
}

/// It stops at its first error, and must be safe to repeat.
#[derive(Clone, Default)]
pub(crate) struct Script {
    pub text: String,
    pub files: Vec<Content>,
}

impl Script {
    pub fn new(command: &str, words: impl IntoIterator<Item = impl Display>) -> Self {
        Self::default().then(command, words)
    }

    pub fn plain(command: &str) -> Self {
        Self::new(command, None::<&str>)
    }

    pub fn then(mut self, command: &str, words: impl IntoIterator<Item = impl Display>) -> Self {
        self.text += command;
        words
            .into_iter()
            .for_each(|word| self.text += &format!(" {}", quoted(&word.to_string())));
        self.text.push('\n');
        self
    }

    pub fn and(mut self, other: Self) -> Self {
        self.text += &other.text;
        self.files.extend(other.files);
        self
    }

    /// A file that only root reads, and that outlives a power cut.
    pub fn put(self, path: &str, bytes: impl Into<Arc<[u8]>>) -> Self {
        self.put_as(path, "600", bytes)
    }

    pub fn put_as(mut self, path: &str, mode: &str, bytes: impl Into<Arc<[u8]>>) -> Self {
        let bytes = bytes.into();
        self.files.push(Content::Bytes(bytes.clone()));
        self.then("put", [path, mode, &bytes.len().to_string(), "conv=fsync"])
    }

    /// As [`Script::put`], for a file that may not fit in memory.
    pub fn put_file(mut self, path: &str, source: &Path) -> Result<Self> {
        let length = source
            .metadata()
            .with_context(|| format!("can't read {}", source.display()))?
            .len();
        self.files.push(Content::File(source.into(), length));
        Ok(self.then("put", [path, "600", &length.to_string(), "conv=fsync"]))
    }

    /// `None` removes it.
    pub fn set(self, path: &str, bytes: Option<Arc<[u8]>>) -> Self {
        match bytes {
            Some(bytes) => self.put(path, bytes),
            None => self.then("rm -f", [path]),
        }
    }

    /// A large file, with its mode and its time. It is not flushed, since its checksum tells whether it is whole.
    pub fn copy(mut self, source: &Path, path: &str) -> Result<Self> {
        let found = source
            .metadata()
            .with_context(|| format!("can't read {}", source.display()))?;
        self.files.push(Content::File(source.into(), found.len()));
        let mode = if found.mode() & 0o100 == 0 {
            "600"
        } else {
            "755"
        };
        let time = format!("--date=@{}.{:09}", found.mtime(), found.mtime_nsec());
        Ok(self
            .then("put", [path, mode, &found.len().to_string()])
            .then("touch", [&time, path]))
    }
}

/// What `get` or `report` has printed.
pub(crate) fn found(mut output: Vec<u8>) -> Option<Vec<u8>> {
    (!output.is_empty())
        .then(|| output.remove(0))
        .map(|_| output)
}
