//! The toolbox is the node image, used as the root file system for the privileged helper's
//! commands. Its runc, `ip` and `nft` run with its own libraries, so the host does not need them
//! installed.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::mount::{
    MountPropagationFlags, UnmountFlags, mount_bind, mount_bind_recursive, mount_change, unmount,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::folder;
use crate::layout::{Layout, Process};

/// Where the host's root is mounted inside the toolbox.
const HOST: &str = "/mnt";
/// The toolbox has these folders of the host at their usual paths.
const SHARED: [&str; 4] = ["/proc", "/sys", "/dev", "/run"];

/// Joins `path` to `root`, even if `path` is absolute.
pub(super) fn below(root: impl AsRef<Path>, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    root.as_ref().join(path.strip_prefix("/").unwrap_or(path))
}

/// Returns what a path of the host is called inside the toolbox. Symbolic links are resolved first,
/// because an absolute link would point into the image there.
pub(super) fn host_path(path: &Path) -> PathBuf {
    let path = fs::canonicalize(path).unwrap_or(path.to_owned());
    if SHARED.iter().any(|shared| path.starts_with(shared)) {
        path
    } else {
        below(HOST, path)
    }
}

/// Moves this thread into a new mount namespace. What it mounts there does not show on the host,
/// and ends with the namespace's last process.
pub(super) fn use_private_mounts() -> Result<()> {
    // SAFETY: only unsharing the file table can break Rust's guarantees, and this unshares the
    // mounts.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
        .context("can't create a mount namespace")?;
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .context("can't make the mounts private")
}

/// Makes the node image this thread's root. The thread can't go back.
pub(super) fn enter(layout: &Layout) -> Result<()> {
    let root = folder::record(layout)?.root();
    use_private_mounts()?;
    let pivot = || -> rustix::io::Result<()> {
        mount_bind(&root, &root)?;
        SHARED
            .into_iter()
            .try_for_each(|shared| mount_bind_recursive(shared, below(&root, shared)))?;
        // chroot would not do, because a container made from inside one would have the host's root
        // above its own.
        rustix::process::pivot_root(&root, below(&root, HOST))?;
        rustix::process::chdir("/")?;
        // The second view of the host's `/sys` is removed, because runc takes the first cgroup
        // mounts that it finds.
        unmount(below(HOST, "/sys"), UnmountFlags::DETACH)
    };
    pivot().context("can't enter the node image")
}

/// Runs `work` in the toolbox, on a separate thread. If `network` is given, the thread also enters
/// that process's network namespace.
pub(super) fn with<T: Send>(
    layout: &Layout,
    network: Option<Process>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let inside = || {
        if let Some(process) = network {
            move_into_link_name_space(
                File::open(process.network_namespace())?.as_fd(),
                Some(LinkNameSpaceType::Network),
            )?;
        }
        enter(layout)?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|_| Err(anyhow!("a thread of the privileged helper panicked")))
}
