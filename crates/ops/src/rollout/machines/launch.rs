//! Launching and starting the machines that Windlass names itself, hosts included.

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
    /// The checksum of its agent.
    pub agent: &'a str,
}

/// The record comes first, so that no machine ever runs which the state does not know.
pub(super) async fn launch(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    machine: NewMachine<'_>,
    assignment: Option<&Assignment>,
) -> Result<()> {
    let NewMachine {
        instance,
        by,
        agent,
    } = machine;
    let token = records::admit(&cluster.state, instance, by).await?;
    // An apply has a step of its own for the disk.
    if by != LaunchedBy::Apply {
        ensure_etcd_disk(cluster, launcher, instance).await?;
    }
    let request = LaunchRequest {
        instance,
        agent,
        token: token.as_ref(),
        assignment,
    };
    launcher.launch(cluster.lock, request).await
}

pub(super) async fn start_in_roll(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    instance: &Instance,
    agent: &str,
) -> Result<()> {
    records::change(&cluster.state, &instance.name, records::extend_invitation).await?;
    ensure_etcd_disk(cluster, launcher, instance).await?;
    launcher
        .start(cluster.lock, StartRequest { instance, agent })
        .await
}

/// The manifest asks for this instance, so a surge node of its name becomes a regular node of the manifest's group.
pub(super) async fn start_in_apply(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    instance: &Instance,
    agent: &str,
) -> Result<()> {
    records::change(&cluster.state, &instance.name, |record| {
        records::extend_invitation(record);
        record.is_surge = false;
        record.group.clone_from(&instance.group);
    })
    .await?;
    launcher
        .start(cluster.lock, StartRequest { instance, agent })
        .await
}

/// A command that was killed while it terminated this instance has left its intent in the lease. That is now done with.
pub(super) async fn settle_inherited_intent(
    cluster: &LeasedCluster<'_>,
    instance: &Instance,
) -> Result<()> {
    let intent = ResourceId::instance(&instance.name).to_string();
    if cluster.lease.inherited().contains(&intent) {
        cluster.lease.finish_intent(&intent).await?;
    }
    Ok(())
}

/// A control plane whose disk was lost gets a blank one, from which it joins etcd as a new member.
async fn ensure_etcd_disk(
    cluster: &LeasedCluster<'_>,
    launcher: &dyn Launcher,
    instance: &Instance,
) -> Result<()> {
    match &instance.etcd_member {
        Some(member) => launcher.create_etcd_disk(cluster.lock, member).await,
        None => Ok(()),
    }
}
