//! All that a rolling update (a *roll*) does differently for the three kinds of machines: *named*
//! machines, which Windlass launches itself, the machines of a cloud's *scaling groups*, and SSH
//! *hosts*, which are updated in place.
//!
//! Each function here is one decision, and matches exhaustively on [`Machines`]. The work itself is
//! in one file for each kind, and `launch` has what named machines and hosts share.

mod hosts;
mod launch;
mod named;
pub(super) mod scaling_groups;

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, bail};

use windlass_provider::{Launcher, Machines};
use windlass_spec::Instance;
use windlass_state::documents::ActiveRevisions;

use self::launch::NewMachine;
use super::context::{LeasedCluster, Roll};
use super::preview::outline::NodeUpdate;
use super::target::{StepOutcome, StepTarget};
use crate::nodes::configs::Configs;
use crate::nodes::node_set::NodeSet;
use crate::nodes::records::LaunchedBy;
use crate::wait::OnWait;

/// Finishes what a killed roll has left behind and the planner would not see.
pub(super) async fn resume_killed_roll(
    cluster: &LeasedCluster<'_>,
    timeout: Duration,
) -> Result<()> {
    match &cluster.backend.machines {
        // The planner sees a record without a machine, and launches the machine.
        Machines::Named(_) | Machines::Hosts(_) => Ok(()),
        Machines::ScalingGroups(groups) => {
            scaling_groups::await_pending_replacements(cluster, &**groups, timeout).await
        }
    }
}

/// Prepares the removal of these control planes, and returns the names of the nodes that are still
/// to be removed.
pub(super) async fn prepare_control_plane_removal(
    cluster: &LeasedCluster<'_>,
    node_set: &mut NodeSet,
    control_planes: &[&Instance],
) -> Result<HashSet<String>> {
    match &cluster.backend.machines {
        // A control plane keeps its name and its record, even while it has no machine.
        Machines::Named(_) | Machines::Hosts(_) => Ok(control_planes
            .iter()
            .map(|instance| instance.name.clone())
            .filter(|name| node_set.node_records.contains_key(name))
            .collect()),
        Machines::ScalingGroups(_) => {
            scaling_groups::restore_wanted_control_planes(cluster, node_set).await?;
            scaling_groups::find_nodes_of_members(cluster, node_set, control_planes).await
        }
    }
}

/// Gets the new binaries to the machines before any node is taken out of service.
pub(super) async fn stage_updates(
    cluster: &LeasedCluster<'_>,
    updates: &[NodeUpdate],
) -> Result<()> {
    match &cluster.backend.machines {
        // A new machine downloads its own binaries.
        Machines::Named(_) | Machines::ScalingGroups(_) => Ok(()),
        Machines::Hosts(hosts) => hosts::stage_updates(cluster, &**hosts, updates).await,
    }
}

/// Makes sure that a machine could be launched with the agent that has this checksum.
pub(super) async fn prepare_launches(
    cluster: &LeasedCluster<'_>,
    agent_checksum: &str,
) -> Result<()> {
    match &cluster.backend.machines {
        Machines::Named(machines) => {
            named::prepare_launches(cluster, &**machines, agent_checksum).await
        }
        // A group's template names its agent, and a host is sent the agent with its other binaries.
        Machines::ScalingGroups(_) | Machines::Hosts(_) => Ok(()),
    }
}

/// Fails if the node's update could not be carried out because its machine is unreachable.
pub(super) async fn require_reachable(
    cluster: &LeasedCluster<'_>,
    name: &str,
    on_wait: OnWait<'_>,
) -> Result<()> {
    match &cluster.backend.machines {
        // A machine can be terminated whether it is reachable or not.
        Machines::Named(_) | Machines::ScalingGroups(_) => Ok(()),
        Machines::Hosts(_) => hosts::require_reachable(cluster, name, on_wait).await,
    }
}

/// Gives a node that has no machine a new one, which the roll then validates.
pub(super) async fn launch_in_roll(
    roll: &Roll<'_>,
    target: &StepTarget,
    on_wait: OnWait<'_>,
) -> Result<StepOutcome> {
    let cluster = &roll.cluster;
    match &cluster.backend.machines {
        Machines::Named(_) | Machines::Hosts(_) => {
            let by = LaunchedBy::Roll {
                is_surge: target.record.is_surge,
            };
            let revisions = roll.active_revisions().await?;
            launch(
                cluster,
                &target.instance,
                by,
                &roll.agent_checksum,
                &revisions,
                &roll.configs,
            )
            .await?;
            launch::finish_inherited_intent(cluster, &target.instance).await?;
            Ok(StepOutcome::Done)
        }
        Machines::ScalingGroups(groups) => {
            scaling_groups::await_replacement(roll, &**groups, target, on_wait).await
        }
    }
}

/// Launches a machine under the instance's name, for a roll or for an apply.
pub(super) async fn launch(
    cluster: &LeasedCluster<'_>,
    instance: &Instance,
    by: LaunchedBy,
    agent_checksum: &str,
    revisions: &ActiveRevisions,
    configs: &Configs,
) -> Result<()> {
    let machine = NewMachine {
        instance,
        by,
        agent_checksum,
    };
    match &cluster.backend.machines {
        Machines::Named(machines) => named::launch(cluster, &**machines, machine).await,
        Machines::Hosts(hosts) => {
            hosts::launch(cluster, &**hosts, machine, revisions, configs).await
        }
        Machines::ScalingGroups(_) => bail!("only its scaling group can launch {}", instance.name),
    }
}

/// Starts a stopped machine for a roll.
pub(super) async fn start_in_roll(roll: &Roll<'_>, instance: &Instance) -> Result<()> {
    let cluster = &roll.cluster;
    launch::start_in_roll(
        cluster,
        require_launcher(cluster, instance)?,
        instance,
        &roll.agent_checksum,
    )
    .await?;
    launch::finish_inherited_intent(cluster, instance).await
}

/// Makes an existing machine run as the manifest's instance, for an apply.
pub(super) async fn start_in_apply(
    cluster: &LeasedCluster<'_>,
    instance: &Instance,
    agent_checksum: &str,
) -> Result<()> {
    launch::start_in_apply(
        cluster,
        require_launcher(cluster, instance)?,
        instance,
        agent_checksum,
    )
    .await
}

fn require_launcher<'a>(
    cluster: &'a LeasedCluster<'_>,
    instance: &Instance,
) -> Result<&'a dyn Launcher> {
    match cluster.backend.machines.launcher() {
        Some(launcher) => Ok(launcher),
        // A scaling group lists only machines that run, so no step should ever try to start one.
        None => bail!("only its scaling group can start {}", instance.name),
    }
}

pub(super) async fn update_in_place(
    roll: &Roll<'_>,
    target: &StepTarget,
    on_wait: OnWait<'_>,
) -> Result<()> {
    match &roll.cluster.backend.machines {
        Machines::Named(_) | Machines::ScalingGroups(_) => bail!(
            "{} is not a host, so it can't be updated in place",
            target.instance.name
        ),
        Machines::Hosts(hosts) => hosts::update_in_place(roll, &**hosts, target, on_wait).await,
    }
}

/// Runs when a node has passed its validation, and before the roll removes its mark from the node's
/// record in the state.
pub(super) async fn finish_update(roll: &Roll<'_>, target: &StepTarget) -> Result<()> {
    match &roll.cluster.backend.machines {
        // When the old machine was terminated, a control plane was pinned to its new config, and
        // the Node was deleted with its taint.
        Machines::Named(_) | Machines::ScalingGroups(_) => Ok(()),
        Machines::Hosts(_) => hosts::finish_update(roll, target).await,
    }
}

pub(super) async fn create_etcd_disk(cluster: &LeasedCluster<'_>, member: &str) -> Result<()> {
    match &cluster.backend.machines {
        Machines::Named(machines) => machines.create_etcd_disk(cluster.lockfile, member).await,
        Machines::Hosts(hosts) => hosts.create_etcd_disk(cluster.lockfile, member).await,
        // A cloud's etcd disks are resources of its plan.
        Machines::ScalingGroups(_) => Ok(()),
    }
}

pub(super) async fn delete_etcd_disk(cluster: &LeasedCluster<'_>, member: &str) -> Result<()> {
    match &cluster.backend.machines {
        Machines::Named(machines) => machines.delete_etcd_disk(cluster.lockfile, member).await,
        Machines::Hosts(hosts) => hosts.delete_etcd_disk(cluster.lockfile, member).await,
        // A cloud's etcd disks are resources of its plan, which deletes them after the machine.
        Machines::ScalingGroups(_) => Ok(()),
    }
}
