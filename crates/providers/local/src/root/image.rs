//! Making the node image, and keeping it unpacked for the clusters that share it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use windlass_assets::sha256_of_file;

use super::{caller_is_gone, system, tell};
use crate::image::{FINISH, PACKAGES, SUITE};
use crate::layout::{CLUSTERS, FolderRecord, IMAGES, Layout, entries, read_record};
use crate::request::Owner;

/// debootstrap verifies Debian's signatures, and is told to fail if it can't.
pub(super) fn build(archive: &Path, owner: Owner, proxies: &[(String, String)]) -> Result<()> {
    let work = Path::new(IMAGES).with_file_name("image-build");
    let _turn = system::lock(&work)?;
    fs::set_permissions(&work, fs::Permissions::from_mode(0o700))?;
    let root = work.join("root");
    system::remove_all(&root)?;
    let built = bootstrap(&root, proxies).and_then(|()| pack(&root, archive, owner));
    built.and(system::remove_all(&root))
}

fn bootstrap(root: &Path, proxies: &[(String, String)]) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    // In namespaces of its own, so that its mounts and its processes end with it.
    let mut child = system::command("unshare")
        .args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .args([
            "debootstrap",
            "--force-check-gpg",
            "--variant=minbase",
            &format!("--include={PACKAGES}"),
            SUITE,
        ])
        .arg(root)
        .envs(proxies.iter().cloned())
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()
        .context("can't run unshare")?;
    let group = Pid::from_child(&child);
    let watchdog = std::sync::Arc::new(());
    let is_running = std::sync::Arc::downgrade(&watchdog);
    std::thread::spawn(move || {
        if caller_is_gone(None) && is_running.upgrade().is_some() {
            let _ = kill_process_group(group, Signal::KILL);
        }
    });
    let mut complaints = Vec::new();
    for line in BufReader::new(reader).lines().map_while(Result::ok) {
        match line.strip_prefix("I: ") {
            Some(progress) => tell(progress),
            None => complaints.push(line),
        }
    }
    drop(watchdog);
    let lacks_key = complaints.iter().any(|line| line.contains("unknown key"));
    let hint = if lacks_key {
        "\nhint: install a debian-archive-keyring that is new enough for Debian 13"
    } else {
        ""
    };
    ensure!(
        child.wait()?.success(),
        "debootstrap failed: {}{hint}",
        complaints[complaints.len().saturating_sub(5)..].join("; ")
    );
    system::run(system::command("chroot").arg(root).arg("/bin/sh"), FINISH)
}

fn pack(root: &Path, archive: &Path, owner: Owner) -> Result<()> {
    tell("packing");
    let staging = archive.with_added_extension("partial");
    let checksum = archive.with_added_extension("sha256");
    let _ = fs::remove_file(&checksum);
    system::run(
        system::command("tar")
            .args(["--create", "--numeric-owner", "--file"])
            .arg(&staging)
            .arg("--directory")
            .arg(root)
            .arg("."),
        "",
    )?;
    File::open(&staging)?.sync_all()?;
    let sum = sha256_of_file(&staging)?;
    fs::rename(&staging, archive)?;
    fs::write(&staging, sum)?;
    [archive, &staging]
        .iter()
        .try_for_each(|path| chown(path, Some(owner.user), Some(owner.group)))?;
    Ok(fs::rename(staging, checksum)?)
}

/// The folder that holds the archive's contents.
pub(super) fn unpack(archive: &Path) -> Result<PathBuf> {
    let checksum = archive.with_added_extension("sha256");
    let sum = fs::read_to_string(&checksum)
        .with_context(|| format!("can't read {}", checksum.display()))?;
    // The outer folder is closed to users, because the image has programs that are setuid root.
    let folder = Path::new(IMAGES).join(windlass_spec::Revision::of(&sum).as_str());
    if folder.exists() {
        return Ok(folder);
    }
    if sha256_of_file(archive)? != sum {
        fs::remove_file(checksum)?;
        bail!(
            "the node image {} is corrupt\nhint: run the command again, which makes it anew",
            archive.display()
        );
    }
    let staging = Path::new(IMAGES).join("partial");
    system::remove_all(&staging)?;
    fs::create_dir_all(staging.join("root"))?;
    fs::set_permissions(&staging, fs::Permissions::from_mode(0o700))?;
    let mut tar = system::command("tar");
    system::run(
        tar.args(["--extract", "--numeric-owner", "--file"])
            .arg(archive)
            .arg("--directory")
            .arg(staging.join("root")),
        "",
    )?;
    rustix::fs::syncfs(File::open(&staging)?)?;
    fs::rename(staging, &folder)?;
    Ok(folder)
}

/// Removes the unpacked images that are neither `current` nor any cluster's.
pub(super) fn prune(current: &Path) -> Result<()> {
    let mut used = vec![current.to_owned()];
    for id in entries(Path::new(CLUSTERS))?
        .iter()
        .filter_map(|id| id.parse().ok())
    {
        // A record that can't be read may name any of them.
        let Ok(record) = read_record::<FolderRecord>(&Layout::new(&id).folder_record()) else {
            return Ok(());
        };
        used.extend(record.map(|record| record.image));
    }
    let partial = Path::new(IMAGES).join("partial");
    for image in entries(Path::new(IMAGES))?
        .iter()
        .map(|name| Path::new(IMAGES).join(name))
        .filter(|image| !used.contains(image))
    {
        // Under its own name, an image must be whole.
        if image != partial {
            system::remove_all(&partial)?;
            fs::rename(image, &partial)?;
        }
        system::remove_all(&partial)?;
    }
    Ok(())
}
