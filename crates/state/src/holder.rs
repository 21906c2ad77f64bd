//! Who changes a cluster, and whether they are still there.

use std::{fmt, fs};

use jiff::Timestamp;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    /// `user@host`. It is their own word.
    pub who: String,
    /// Its words, without the flags, which may hold anything.
    pub command: String,
}

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    #[serde(flatten)]
    pub(crate) author: Author,
    pub(crate) process: Process,
    pub(crate) since: Timestamp,
    pub(crate) expires: Timestamp,
    /// It only stores a document, so it is worth waiting for.
    pub(crate) is_brief: bool,
}

impl Holder {
    pub fn is_gone(&self) -> bool {
        self.expires < Timestamp::now() || self.process.is_known_dead()
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            author: Author { who, command },
            process,
            since,
            ..
        } = self;
        write!(
            f,
            "{who} since {since:.0}, for `{command}` (process {})",
            process.id
        )
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    /// Where the id means this process: one boot of one host, and one namespace there.
    scope: String,
    id: u32,
    /// Ids are used again.
    started: Option<u64>,
}

impl Process {
    pub fn current() -> Self {
        let id = std::process::id();
        Self {
            scope: scope(),
            id,
            started: stat(id).map(|(_, started)| started),
        }
    }

    fn is_known_dead(&self) -> bool {
        let is_missing = || {
            Pid::from_raw(self.id as i32)
                .is_none_or(|id| test_kill_process(id) == Err(rustix::io::Errno::SRCH))
        };
        self.scope == scope()
            && stat(self.id).map_or_else(is_missing, |(has_ended, started)| {
                has_ended || Some(started) != self.started
            })
    }
}

fn scope() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!(
        "{} {} {}",
        host_name(),
        boot.trim(),
        fs::read_link("/proc/self/ns/pid")
            .unwrap_or_default()
            .display()
    )
}

/// Whether a process has ended, and when it started.
fn stat(id: u32) -> Option<(bool, u64)> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((
        matches!(fields.next()?, "Z" | "X"),
        fields.nth(18)?.parse().ok()?,
    ))
}
