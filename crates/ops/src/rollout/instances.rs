//! Launching and starting the instances of an apply's plan, with the same code as a rolling update
//! (a *roll*).
//!
//! A node's *record* is its document in the state store. The *mark* in a node's record says how far
//! a rolling update has come with the node. A *pin* is the revision (the hash) of the node config
//! that one control plane boots with.

use anyhow::Result;
use windlass_plan::Action;
use windlass_plan::roll::Mark;
use windlass_spec::Instance;
use windlass_state::{Lease, documents};

use super::context::{LeasedCluster, PlannedCluster};
use super::options::DrainOptions;
use super::volumes::guard::guard_replacement;
use super::{machines, taints};
use crate::api_client::api;
use crate::drain::Drain;
use crate::nodes::records::LaunchedBy;
use crate::nodes::revisions::{active_revisions, publish};
use crate::session::Session;
use crate::wait::wait_until;

/// A plan's step that creates, updates or replaces an instance.
#[derive(Clone, Copy)]
pub(crate) struct InstanceChange<'a> {
    pub instance: &'a Instance,
    pub action: Action,
    /// The checksum of the agent that the machine is to run.
    pub agent_checksum: &'a str,
    pub drain: DrainOptions,
}

/// Starts the instance's machine for an update, and otherwise launches a new one.
///
/// If an earlier command has begun to remove the instance, that can't be undone. `remove` then
/// finishes the removal first, and the instance comes back as a new one.
pub(crate) async fn apply_instance(
    session: &Session,
    planned: PlannedCluster<'_>,
    change: InstanceChange<'_>,
    remove: impl AsyncFnOnce() -> Result<()>,
    lease: &Lease,
) -> Result<()> {
    let InstanceChange {
        instance,
        action,
        agent_checksum,
        drain,
    } = change;
    let cluster = LeasedCluster::new(session, planned.lockfile, lease)?;
    let record = cluster
        .state
        .read(&documents::node_record(&instance.name))
        .await?;
    if record.is_some_and(|record| record.mark == Some(Mark::Removing)) {
        remove().await?;
        if let Some(member) = &instance.etcd_member {
            add_member_again(&cluster, planned, member).await?;
        }
    } else if action == Action::Replace {
        guard_replacement(session, planned.lockfile, &instance.name, drain).await?;
    }

    if action == Action::Update {
        machines::start_in_apply(&cluster, instance, agent_checksum).await?;
    } else {
        machines::launch(
            &cluster,
            instance,
            LaunchedBy::Apply,
            agent_checksum,
            planned.active_revisions,
            planned.configs,
        )
        .await?;
    }
    undo_interrupted_drain(&cluster, &instance.name, drain).await
}

/// Gives a control plane its pin and its etcd disk again. The removal has deleted both, after the
/// plan's own steps for them had run.
async fn add_member_again(
    cluster: &LeasedCluster<'_>,
    planned: PlannedCluster<'_>,
    member: &str,
) -> Result<()> {
    let mut revisions = active_revisions(cluster.session).await?;
    if let Some(pin) = planned.active_revisions.pins.get(member) {
        revisions.pins.insert(member.into(), pin.clone());
    }
    publish(cluster.session, &revisions, planned.configs, cluster.lease).await?;
    cluster.sync_keys().await?;
    machines::create_etcd_disk(cluster, member).await
}

/// Removes the cordon and the taints of a roll that was killed while it drained this node. If the
/// node no longer needs updating, no later roll would do that.
async fn undo_interrupted_drain(
    cluster: &LeasedCluster<'_>,
    name: &str,
    drain: DrainOptions,
) -> Result<()> {
    let record = cluster.state.read(&documents::node_record(name)).await?;
    // A marked node is left to its roll, because the API may be down until that node is replaced.
    if !record.is_some_and(|record| record.cordoned && record.mark.is_none()) {
        return Ok(());
    }
    let client = api(cluster.session, cluster.lockfile).await?;
    let show = |reason: &str| cluster.session.ui.doing(reason);
    wait_until(drain.timeout, &|wait| show(&wait.to_string()), async || {
        taints::clear(&client).await
    })
    .await?;
    Drain {
        state: &cluster.state,
        client: &client,
        node: name,
    }
    .undo_cordon(drain.timeout, &show)
    .await
}
