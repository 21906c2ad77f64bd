//! The holder of a cluster's lease: who is changing the cluster, and whether their process still
//! runs.

use std::{fmt, fs};

use jiff::Timestamp;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    /// The user and host, as `user@host`. Nothing verifies this.
    pub who: String,
    /// The command's name without its flags, which may hold secrets.
    pub command: String,
}

pub fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

/// The command that holds a cluster's lease, and so is the only one that may change the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    #[serde(flatten)]
    pub(crate) author: Author,
    pub(crate) process: Process,
    pub(crate) since: Timestamp,
    pub(crate) expires: Timestamp,
    /// Whether the command only stores a document, and so is worth waiting for.
    pub(crate) is_brief: bool,
}

impl Holder {
    /// Whether the holder's lease has expired, or its process is known to have ended.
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
    /// Identifies where `id` is valid: one PID namespace, in one boot of one host.
    scope: String,
    id: u32,
    /// The process's start time, which tells it from a later process with the same ID.
    started: Option<u64>,
}

impl Process {
    pub fn current() -> Self {
        let id = std::process::id();
        Self {
            scope: scope(),
            id,
            started: stat(id).map(|stat| stat.started),
        }
    }

    /// A process on another host is never known to be dead. Its lease has to expire.
    fn is_known_dead(&self) -> bool {
        let is_missing = || {
            Pid::from_raw(self.id as i32)
                .is_none_or(|id| test_kill_process(id) == Err(rustix::io::Errno::SRCH))
        };
        self.scope == scope()
            && stat(self.id).map_or_else(is_missing, |stat| {
                stat.has_ended || Some(stat.started) != self.started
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

/// What `/proc/PID/stat` says about a process.
struct Stat {
    has_ended: bool,
    started: u64,
}

fn stat(id: u32) -> Option<Stat> {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some(Stat {
        has_ended: matches!(fields.next()?, "Z" | "X"),
        started: fields.nth(18)?.parse().ok()?,
    })
}
