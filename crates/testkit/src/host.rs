//! Inspects the host, to show that a cluster leaves no trace on it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::{eventually, run};

/// These sysctls are writable, but they are a counter and a trigger rather than settings.
const NOT_SETTINGS: [&str; 2] = ["kernel/ns_last_pid", "vm/stat_refresh"];

/// The host's sysctls, links, routes, firewall rules and mounts, which no cluster may change even
/// while it runs.
#[derive(Debug, PartialEq, Eq)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    pub fn read() -> Self {
        let mut settings = BTreeMap::new();
        walk(Path::new("/proc/sys"), &mut |path, is_folder| {
            let is_writable = path
                .metadata()
                .is_ok_and(|found| found.permissions().mode() & 0o200 != 0);
            if !is_folder && is_writable && !NOT_SETTINGS.iter().any(|name| path.ends_with(name)) {
                settings.insert(
                    path.display().to_string(),
                    fs::read_to_string(path).unwrap_or_default(),
                );
            }
        });
        let commands = [
            "ip -brief link",
            "ip route show table all",
            "nft --stateless list ruleset",
            "findmnt --raw --output TARGET",
        ];
        for command in commands {
            settings.insert(
                command.into(),
                run(Command::new("sh").args(["-c", command]), "").ok(),
            );
        }
        settings.insert(
            "iptables".into(),
            fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default(),
        );
        Self(settings)
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let now = Self::read().0;
        let keys = self
            .0
            .keys()
            .chain(now.keys())
            .filter(|key| self.0.get(*key) != now.get(*key));
        let changes: BTreeMap<_, _> = keys
            .map(|key| (key, (self.0.get(key), now.get(key))))
            .collect();
        assert!(changes.is_empty(), "the host has changed: {changes:#?}");
    }
}

fn walk(folder: &Path, visit: &mut dyn FnMut(&Path, bool)) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
        visit(&entry.path(), is_folder);
        if is_folder {
            walk(&entry.path(), visit);
        }
    }
}

fn processes() -> impl Iterator<Item = (Pid, PathBuf)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        Some((
            Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?,
            entry.path(),
        ))
    })
}

/// Returns the network, mount, IPC and UTS namespaces of all processes.
pub fn namespaces() -> BTreeSet<PathBuf> {
    let of = |(_, process): (Pid, PathBuf)| {
        ["net", "mnt", "ipc", "uts"].map(|kind| fs::read_link(process.join("ns").join(kind)))
    };
    processes().flat_map(of).flatten().collect()
}

/// Returns the processes, mounts, cgroups and directories that still have a cluster's id.
pub fn traces(id: &str) -> Vec<String> {
    let mut traces = Vec::new();
    for (_, process) in processes() {
        let mentions = |file: &&str| {
            fs::read(process.join(file))
                .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(id))
        };
        // A zombie has no program, and only waits for init to notice it.
        if fs::read_link(process.join("exe")).is_ok() {
            traces.extend(
                ["cgroup", "cmdline", "mountinfo"]
                    .iter()
                    .find(|file| mentions(file))
                    .map(|file| process.join(file)),
            );
        }
    }
    walk(Path::new("/sys/fs/cgroup"), &mut |path, _| {
        traces.extend(
            path.file_name()
                .filter(|name| name.to_string_lossy().contains(id))
                .map(|_| path.to_owned()),
        );
    });
    traces.extend(
        ["/var/lib/windlass/clusters", "/run/windlass"]
            .map(|folder| Path::new(folder).join(id))
            .into_iter()
            .filter(|path| path.exists()),
    );
    traces
        .iter()
        .map(|path| path.display().to_string())
        .collect()
}

/// Kills the processes in the cgroup `windlass-<name>`. A name that ends in `-` is a prefix.
pub(crate) fn kill_cgroup(name: &str) {
    let wanted = format!("windlass-{name}");
    let is_wanted = |part: &str| {
        part.trim_end_matches(".scope") == wanted
            || (name.ends_with('-') && part.starts_with(&wanted))
    };
    let members = || -> Vec<Pid> {
        let is_member = |process: &Path| {
            fs::read_to_string(process.join("cgroup"))
                .is_ok_and(|text| text.split(['/', '\n']).any(is_wanted))
        };
        processes()
            .filter(|(_, process)| is_member(process) && fs::read_link(process.join("exe")).is_ok())
            .map(|(pid, _)| pid)
            .collect()
    };
    assert!(!members().is_empty(), "no process is in {wanted}");
    eventually(|| {
        let members = members();
        members
            .iter()
            .for_each(|pid| _ = kill_process(*pid, Signal::KILL));
        if members.is_empty() {
            Ok(())
        } else {
            Err(members)
        }
    });
}

/// Does to a cluster what a reboot of the host does.
pub fn reboot(id: &str) {
    kill_cgroup(&format!("{id}-"));
    fs::remove_dir_all(Path::new("/run/windlass").join(id)).expect("the runtime folder");
}

/// Kills a process that a test started and, with `group`, all of its process group.
pub fn kill(child: &mut std::process::Child, group: bool) {
    if group {
        let _ = rustix::process::kill_process_group(Pid::from_child(child), Signal::KILL);
    }
    let _ = child.kill();
    child.wait().expect("the killed process");
}

/// Does to a process that leads its group what Ctrl-C does in a terminal.
pub fn interrupt(child: &std::process::Child) {
    rustix::process::kill_process_group(Pid::from_child(child), Signal::INT).expect("the signal");
}
