//! Launching and starting the machines that Windlass names itself, hosts included.
//!
//! A node's *record* is its document in the state store. It gives a machine the right to join under
//! its name.

use anyhow::Result;
use windlass_plan::ResourceId;
use windlass_protocol::Assignment;
use windlass_provider::{LaunchRequest, Launcher, StartRequest};
use windlass_spec::Instance;

use crate::nodes::records::{self, LaunchedBy};
use crate::rollout::context::LeasedCluster;

#[derive(Clone, Copy)]
pub(super) struct NewMachine<'a> {
    pub instance: &'a Instance,
    pub by: LaunchedBy,
    /// The checksum of the agent binary that the machine is to run.
    pub agent_checksum: &'a str,
}

/// Writes the node's record, and launches its machine. The record comes first, so that the state
/// knows every machine that runs. `assignment` is the first config of an SSH host.
pub(super) async fn launch(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    machine: NewMachine<'_>,
    assignment: Option<&Assignment>,
) -> Result<()> {
    let NewMachine {
        instance,
        by,
        agent_checksum,
    } = machine;
    let token = records::admit(&cluster.state, instance, by).await?;
    // An apply has a step of its own for the disk.
    if by != LaunchedBy::Apply {
        ensure_etcd_disk(cluster, launcher, instance).await?;
    }
    let request = LaunchRequest {
        instance,
        agent_checksum,
        token: token.as_ref(),
        assignment,
    };
    launcher.launch(cluster.lockfile, request).await
}

/// Starts a stopped machine for a rolling update.
pub(super) async fn start_in_roll(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    instance: &Instance,
    agent_checksum: &str,
) -> Result<()> {
    records::change(&cluster.state, &instance.name, records::extend_invitation).await?;
    ensure_etcd_disk(cluster, launcher, instance).await?;
    launcher
        .start(
            cluster.lockfile,
            StartRequest {
                instance,
                agent_checksum,
            },
        )
        .await
}

/// Starts an existing machine for an apply. The manifest asks for this instance, so a surge node (a
/// rolling update's extra worker) of this name becomes a regular node of its group.
pub(super) async fn start_in_apply(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    instance: &Instance,
    agent_checksum: &str,
) -> Result<()> {
    records::change(&cluster.state, &instance.name, |record| {
        records::extend_invitation(record);
        record.is_surge = false;
        record.group.clone_from(&instance.group);
    })
    .await?;
    launcher
        .start(
            cluster.lockfile,
            StartRequest {
                instance,
                agent_checksum,
            },
        )
        .await
}

/// Clears the *intent* to terminate this instance, now that the instance runs again. An intent is a
/// note in the cluster's lease, which a command leaves behind if it is killed in that step.
pub(super) async fn finish_inherited_intent(
    cluster: &LeasedCluster<'_>,
    instance: &Instance,
) -> Result<()> {
    let intent = ResourceId::instance(&instance.name).to_string();
    if cluster.lease.inherited().contains(&intent) {
        cluster.lease.finish_intent(&intent).await?;
    }
    Ok(())
}

/// Creates a control plane's etcd disk if it is missing. A control plane whose disk was lost thus
/// gets a blank one, from which it joins etcd as a new member.
async fn ensure_etcd_disk(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    instance: &Instance,
) -> Result<()> {
    match &instance.etcd_member {
        Some(member) => launcher.create_etcd_disk(cluster.lockfile, member).await,
        None => Ok(()),
    }
}
