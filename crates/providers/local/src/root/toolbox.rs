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

pub(super) fn below(root: impl AsRef<Path>, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    root.as_ref().join(path.strip_prefix("/").unwrap_or(path))
}

/// What a path of the host is called inside the toolbox. Links are resolved first, since absolute
/// ones would mislead.
pub(super) fn host_path(path: &Path) -> PathBuf {
    let path = fs::canonicalize(path).unwrap_or(path.to_owned());
    if SHARED.iter().any(|shared| path.starts_with(shared)) {
        path
    } else {
        below(HOST, path)
    }
}

/// Gives this thread mounts of its own, which end with the last process that has them.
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

/// Makes the image this thread's root, for good.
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
        // runc takes the first cgroup mounts that it finds.
        unmount(below(HOST, "/sys"), UnmountFlags::DETACH)
    };
    pivot().context("can't enter the node image")
}

/// Runs `work` in the toolbox, and in the network namespace of `network` if given, on a thread of
/// its own.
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
