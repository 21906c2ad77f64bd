//! Mounting the cloud's disks that hold etcd's data.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::cloud::{Attached, Cloud};
use crate::process::{command, run};
use crate::services::Member;
use crate::status::Status;

/// `blkid`'s code for a device on which it finds nothing at all.
const NOTHING: i32 = 2;

/// Whoever has a member's disk is that member, so this waits for as long as an earlier machine has it.
pub(crate) async fn mount(
    status: &Status,
    cloud: &dyn Cloud,
    member: &Member,
    etcd: &str,
) -> Result<()> {
    let folder = member.disk.join(etcd);
    let place = folder.to_string_lossy();
    if run("mountpoint", &["--quiet", &place]).await.is_err() {
        let attach = async || match cloud.attach(&member.name, etcd).await {
            Ok(Err(wait)) => {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                bail!(wait)
            }
            Ok(Ok(attached)) => Ok(Ok(attached)),
            Err(error) => Ok(Err(error)),
        };
        let Attached {
            device,
            was_formatted,
        } = status.until(attach).await?;
        let name = device.to_string_lossy();
        if is_blank(&device).await? {
            // It may only be that the disk can't be read just now.
            ensure!(
                !was_formatted,
                "the disk of etcd {etcd} has lost its file system, and is not formatted again"
            );
            run("mkfs.ext4", &["-q", "-m", "1", &name]).await?;
        }
        std::fs::create_dir_all(&folder).with_context(|| format!("can't make {place}"))?;
        run("mount", &["-o", "noatime", &name, &place]).await?;
        // The disk may have grown. If this fails, it serves on at its former size.
        let _ = run("resize2fs", &[&name]).await;
    }
    cloud.note_formatted(&member.name, etcd).await?;
    status.disks.borrow_mut().push(place.into_owned());
    Ok(())
}

async fn is_blank(device: &Path) -> Result<bool> {
    // `blkid` says "nothing" of a device that it can't read, too.
    let mut start =
        std::fs::File::open(device).with_context(|| format!("can't open {}", device.display()))?;
    std::io::Read::read_exact(&mut start, &mut vec![0; 1 << 20])
        .with_context(|| format!("can't read {}", device.display()))?;
    let output = command("blkid", &["--probe", &device.to_string_lossy()])
        .output()
        .await
        .context("can't run blkid")?;
    match output.status.code() {
        Some(0) => Ok(false),
        Some(NOTHING) if output.stderr.is_empty() => Ok(true),
        _ => bail!(
            "blkid failed ({}): {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        ),
    }
}
