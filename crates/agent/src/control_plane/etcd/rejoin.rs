//! Finds out that etcd no longer has the member whose data is on the disk, and whether that member
//! may join again.
//!
//! A cloud deletes a control plane's etcd disks only after its group. If the operator puts the
//! group back before then, its next machine gets the data of a member that has left etcd, and etcd
//! never lets such a member start.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::sleep;
use windlass_plan::roll::Mark;
use windlass_state::documents;

use super::member::LocalMember;
use crate::control_plane::context::ControlPlane;
use crate::core::Wait;

const MEMBER_LIST_INTERVAL: Duration = Duration::from_secs(1);
/// Each check reads the record of every node, so it needs a longer pause than other waits.
const RECORDS_PAUSE: Duration = Duration::from_secs(5);

/// Returns once a quorum of the other members says that etcd does not have this member. Without a
/// quorum it never returns, because this disk may then be the one that etcd needs.
pub(super) async fn until_unlisted(local: &LocalMember<'_>) {
    let url = local.cluster.peer_url(&local.member.name);
    loop {
        if let Ok(members) = local.client.members().await
            && !members.iter().any(|listed| listed.peer_urls.contains(&url))
        {
            return;
        }
        sleep(MEMBER_LIST_INTERVAL).await;
    }
}

/// Waits for as long as the member's removal is meant to stand. If the member became a voter just
/// before its group is deleted, it could take etcd's quorum with it.
pub(super) async fn until_wanted(plane: ControlPlane<'_>) {
    let mut pause = Duration::ZERO;
    let is_wanted = async || {
        sleep(pause).await;
        pause = RECORDS_PAUSE;
        require_wanted(plane).await.map_err(Wait::EtcdMemberRemoved)
    };
    plane.agent.status.wait_until(is_wanted).await
}

/// A removal marks the node's record before the member leaves etcd, and deletes the member's pin
/// before that record. So reading the member list, the records and the pins in this order can't
/// miss a removal.
async fn require_wanted(plane: ControlPlane<'_>) -> Result<()> {
    let ControlPlane {
        storage,
        node,
        member,
        ..
    } = plane;
    for (name, record) in documents::node_records(&storage.state).await? {
        // The mark may be on an earlier machine of this member. Records of the first release name
        // no member, but in a cloud each control plane has a group to itself.
        let is_of_member =
            record.member.as_ref() == Some(&member.name) || record.group == node.config.group;
        match record.mark {
            Some(Mark::Removing) if is_of_member => {
                bail!("the removal of {name} is not finished; run `windlass up` to go on")
            }
            Some(Mark::Terminating) if name == node.name => {
                bail!("this machine is about to be replaced; run `windlass up` to go on")
            }
            _ => {}
        }
    }
    let revisions = documents::require_active_revisions(&storage.state).await?;
    ensure!(
        revisions.pins.contains_key(&member.name),
        "the cluster's state no longer lists it"
    );
    Ok(())
}
