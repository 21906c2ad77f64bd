//! Containers' cgroups. They are named by the cluster's id, so all of a cluster's processes can be
//! found and killed without any record, however a command was interrupted.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use windlass_hint::{ContextWithHint, hinted};
use windlass_protocol::CgroupVersion;
use windlass_spec::ClusterId;

use super::system;

const ROOT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "windlass";
const KILL_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn version() -> Result<CgroupVersion> {
    CgroupVersion::detect(&fs::read_to_string("/proc/self/mounts")?).context_with_hint(|| {
        hinted(
            "local nodes need cgroups, and none are mounted at /sys/fs/cgroup",
            "`ip netns exec` hides them; enter a namespace with `nsenter --net` instead",
        )
    })
}

/// Whether the host runs systemd. If so, systemd owns the cgroups, and each container gets a scope
/// from it, which outlives the operator's session.
pub(super) fn host_has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The `cgroupsPath` of a container: a delegated scope, or else a cgroup below the caller's own.
pub(super) fn path(id: &ClusterId, container: &str, with_systemd: bool) -> String {
    if with_systemd {
        format!("system.slice:{PREFIX}:{id}-{container}")
    } else {
        format!("{PREFIX}-{id}-{container}")
    }
}

/// Whether a cgroup of this name is the container's or, without `container`, that of any of the
/// cluster's containers.
fn belongs(name: &str, id: &ClusterId, container: Option<&str>) -> bool {
    let Some(suffix) = name.strip_prefix(&format!("{PREFIX}-{id}-")) else {
        return false;
    };
    let found = suffix.strip_suffix(".scope").unwrap_or(suffix);
    container.is_none_or(|container| container == found)
}

/// Kills the processes of one container, or of all the cluster's, and removes their cgroups.
pub(super) fn destroy(id: &ClusterId, container: Option<&str>) -> Result<()> {
    version()?;
    let start = Instant::now();
    let mut cgroups = Vec::new();
    find(
        Path::new(ROOT),
        &|name| belongs(name, id, container),
        &mut cgroups,
    );
    let scopes: Vec<_> = cgroups
        .iter()
        .filter(|cgroup| cgroup.extension().is_some_and(|end| end == "scope"))
        .filter_map(|cgroup| cgroup.file_name())
        .collect();
    for cgroup in &cgroups {
        kill(cgroup);
    }
    if !scopes.is_empty() {
        // The scopes are stopped, because systemd might otherwise still have one when its container
        // starts again. A scope that no longer exists is no error.
        let _ = system::run(system::command("systemctl").arg("stop").args(&scopes), "");
    }
    for cgroup in &cgroups {
        while let Err(error) = remove(cgroup) {
            ensure!(
                start.elapsed() < KILL_TIMEOUT,
                "can't remove the cgroup {}, because its processes do not exit: {error}",
                cgroup.display()
            );
            system::pause_briefly();
            kill(cgroup);
        }
    }
    Ok(())
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

fn find(cgroup: &Path, is_wanted: &dyn Fn(&str) -> bool, found: &mut Vec<PathBuf>) {
    for child in children(cgroup) {
        match child.file_name().and_then(|name| name.to_str()) {
            Some(name) if is_wanted(name) => found.push(child),
            _ => find(&child, is_wanted, found),
        }
    }
}

fn kill(cgroup: &Path) {
    let processes = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in processes
        .lines()
        .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
    {
        let _ = kill_process(pid, Signal::KILL);
    }
    // On cgroup v1, a frozen process does not even die.
    if cgroup.join("freezer.state").exists() {
        let _ = fs::write(cgroup.join("freezer.state"), "THAWED");
    }
    children(cgroup).for_each(|child| kill(&child));
}

fn remove(cgroup: &Path) -> std::io::Result<()> {
    children(cgroup).try_for_each(|child| remove(&child))?;
    match fs::remove_dir(cgroup) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_clusters_cgroups_are_ours() {
        let id = ClusterId::from_random([1; 8]);
        let other = ClusterId::from_random([2; 8]);
        // runc names the scope of `slice:prefix:name` `prefix-name.scope`.
        let scope = path(&id, "node-a-1", true)
            .replace("system.slice:", "")
            .replace(':', "-")
            + ".scope";
        for name in [path(&id, "node-a-1", false), scope] {
            assert!(belongs(&name, &id, None) && belongs(&name, &id, Some("node-a-1")));
            assert!(
                !belongs(&name, &other, None)
                    && !belongs(&name, &id, Some("node-a-10"))
                    && !belongs(&name, &id, Some("node-a"))
            );
        }
        assert!(!belongs("system.slice", &id, None));
    }
}
