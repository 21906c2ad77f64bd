//! The parts of an apply's preview that concern its removals, and the rolling update (the *roll*)
//! that follows its plan.

use anyhow::Result;
use kube::ResourceExt;
use windlass_plan::nodes::StaleNode;
use windlass_plan::{Action, Plan, ResourceKind};
use windlass_provider::{Machine, Machines};
use windlass_spec::Lockfile;
use windlass_state::documents::{JoinState, NodeRecord};

use super::describe::describe_roll;
use super::outline::RollPreview;
use crate::api_client::api;
use crate::nodes::node_set::NodeSet;
use crate::nodes::read_node_set;
use crate::rollout::context::PlannedCluster;
use crate::rollout::forecast::{Forecast, Obstacle, ObstacleKind};
use crate::rollout::options::RollOptions;
use crate::session::Session;

/// Previews the roll that follows a plan. `stale_nodes` are the nodes that still need updating
/// after the plan, bastions included.
pub(crate) async fn preview_roll_after_plan(
    session: &Session,
    planned: PlannedCluster<'_>,
    stale_nodes: &[StaleNode],
    options: &RollOptions,
) -> Result<RollPreview> {
    let mut node_set = planned.node_set.clone();
    match session.self_hosted(planned.lockfile)?.machines {
        Machines::Named(_) | Machines::Hosts(_) => {
            add_workers_with_old_config(&mut node_set, planned)
        }
        Machines::ScalingGroups(_) => add_records_and_reports(
            &mut node_set,
            read_node_set(session, planned.lockfile).await?,
        ),
    }
    let mut preview = describe_roll(
        session,
        PlannedCluster {
            node_set: &node_set,
            ..planned
        },
        options,
    )
    .await?;
    let bastion_groups = planned.cluster.bastion_groups();
    let stale_bastions = stale_nodes
        .iter()
        .filter(|stale| bastion_groups.contains(&stale.group.as_str()));
    preview.add_bastions(stale_bastions.cloned().collect());
    Ok(preview)
}

/// Adds the workers that the plan launches with an old config, because the roll updates them too.
/// They get the old config while their group's new one is held back for the control planes'
/// upgrade.
fn add_workers_with_old_config(node_set: &mut NodeSet, planned: PlannedCluster<'_>) {
    let revisions = planned.active_revisions;
    for instance in planned.cluster.instances() {
        let name = &instance.name;
        let exists =
            node_set.node_records.contains_key(name) && node_set.machines.contains_key(name);
        if exists || !revisions.held.contains_key(&instance.group) {
            continue;
        }
        let record = NodeRecord {
            granted: revisions.groups.get(&instance.group).cloned(),
            ..NodeRecord::new(&instance.group, instance.role, JoinState::Closed)
        };
        node_set.node_records.insert(name.clone(), record);
        node_set
            .machines
            .insert(name.clone(), Machine::stopped(instance));
    }
}

/// Copies the nodes' stored records and their agents' reports from `complete`. On a cloud, planning
/// reads neither, but a roll needs both.
fn add_records_and_reports(node_set: &mut NodeSet, mut complete: NodeSet) {
    for (name, record) in &mut node_set.node_records {
        if let Some(stored) = complete.node_records.remove(name) {
            *record = stored;
        }
    }
    for (name, machine) in &mut node_set.machines {
        machine.report = complete
            .machines
            .remove(name)
            .and_then(|listed| listed.report);
    }
}

/// The pods that would block the removal of the plan's instances, or suffer from it.
pub(crate) async fn forecast_removals(
    session: &Session,
    lockfile: &Lockfile,
    plan: &Plan,
) -> Vec<Obstacle> {
    let instances = |action| {
        let steps = plan.steps.iter().filter(move |step| {
            step.resource.kind == ResourceKind::Instance && step.action == action
        });
        steps.map(|step| step.resource.name.as_str())
    };
    let removed: Vec<&str> = instances(Action::Delete).collect();
    if removed.is_empty() {
        return Vec::new();
    }
    let adds_nodes = instances(Action::Create).next().is_some();
    obstacles_to_removal(session, lockfile, &removed, adds_nodes)
        .await
        .unwrap_or_else(|error| {
            session.ui.warn(&format!(
                "warning: can't check which pods would block a drain: {error}"
            ));
            Vec::new()
        })
}

async fn obstacles_to_removal(
    session: &Session,
    lockfile: &Lockfile,
    removed: &[&str],
    adds_nodes: bool,
) -> Result<Vec<Obstacle>> {
    let client = api(session, lockfile).await?;
    let mut forecast = Forecast::read(&client).await?;
    // A removed node gets no replacement and no extra node, hence `false` here and below.
    let refusals = forecast.refusals(&client, removed, false).await?;
    forecast
        .nodes
        .retain(|node| !removed.contains(&node.name_any().as_str()));
    let mut obstacles: Vec<Obstacle> = removed
        .iter()
        .flat_map(|name| forecast.of_node(name, false))
        .collect();
    // A pod may find room on a node that the plan adds.
    obstacles.retain(|obstacle| !(adds_nodes && obstacle.kind == ObstacleKind::NowhereToGo));
    obstacles.extend(refusals);
    Ok(obstacles)
}
