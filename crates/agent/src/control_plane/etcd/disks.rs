//! Mounting the cloud's disks that hold etcd's data.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::sleep;
use windlass_protocol::{AttachedDisk, CloudMachine};

use crate::core::{Agent, Wait};
use crate::services::Member;

/// Each check counts against the cloud's rate limit, so it needs a longer pause than other waits.
const ATTACH_PAUSE: Duration = Duration::from_secs(1);

/// Attaches and mounts the member's disk for the etcd cluster named `etcd`, and formats a new one.
/// The machine that has a member's disk is that member, so this waits for as long as an earlier
/// machine has the disk.
pub(crate) async fn mount(
    agent: &Agent,
    cloud: &dyn CloudMachine,
    member: &Member,
    etcd: &str,
) -> Result<()> {
    let disks = agent.host.disks();
    let folder = member.disk.join(etcd);
    if !disks.is_mounted(&folder).await {
        // An error of the cloud ends the wait, and fails the stage.
        let attach = async || match cloud.attach(&member.name, etcd).await {
            Ok(Err(reason)) => {
                sleep(ATTACH_PAUSE).await;
                Err(Wait::DiskAttachment(reason))
            }
            Ok(Ok(attached)) => Ok(Ok(attached)),
            Err(error) => Ok(Err(error)),
        };
        let AttachedDisk {
            device,
            was_formatted,
        } = agent.status.wait_until(attach).await?;
        if disks.is_blank(&device).await? {
            // It may only be that the disk can't be read just now.
            ensure!(
                !was_formatted,
                "the disk of etcd {etcd} was formatted before, but now shows no file system; the \
                 agent will not format it again, because it may still hold data"
            );
            disks.format(&device).await?;
        }
        disks.mount(&device, &folder).await?;
    }
    cloud.tag_formatted(&member.name, etcd).await?;
    agent.status.disks.borrow_mut().push(folder);
    Ok(())
}
