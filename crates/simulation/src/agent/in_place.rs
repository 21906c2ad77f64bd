//! In-place updates of simulated SSH hosts. A host is handed each node configuration as an
//! assignment, and goes back to the last healthy assignment if the new one fails.

use std::sync::Arc;

use windlass_plan::InPlaceUpdate;
use windlass_protocol::{Assignment, AssignmentFailure, Stage};

use crate::invariants::{self, Disruption};
use crate::machine::{Assignments, Machine};
use crate::world::World;

/// Hands a running host a config, and restarts its agent.
pub fn assign(world: &mut World, name: &str, assignment: &Assignment) {
    let update = match world.machines[name].node_config() {
        Some(running) if !assignment.restarts_all => {
            InPlaceUpdate::between(running, &assignment.config)
        }
        _ => InPlaceUpdate::restart_all(),
    };
    let disruption = Disruption {
        stops_etcd: update.restarts.contains("etcd"),
        stops_kubelet: update.restarts.contains("kubelet"),
        needs_drain: update.drains,
        changes_config: true,
    };
    invariants::check_disruption(world, name, disruption);

    let now = world.now;
    let machine = world.machine_mut(name);
    machine.assignments.newest = Some(Arc::new(assignment.clone()));
    machine.assignments.assignment_failure = None;
    stop_services(machine, &update);
    machine.is_running = true;
    machine.restart_agent(now);
}

fn stop_services(machine: &mut Machine, update: &InPlaceUpdate) {
    machine.services.etcd &= !update.restarts.contains("etcd");
    machine.services.api_server &= !update.restarts.contains("kube-apiserver");
    machine.services.kubelet &= !update.restarts.contains("kubelet");
    machine.services.kubelet_crashes = false;
}

/// Returns the newest assignment or, if that has failed, the last healthy one.
fn in_effect(assignments: &Assignments) -> Arc<Assignment> {
    let assignment = match assignments.assignment_failure {
        Some(_) => &assignments.last_healthy,
        None => &assignments.newest,
    };
    assignment.clone().expect("a host has an assignment")
}

pub fn install_config(world: &mut World, name: &str) {
    let machine = world.machine_mut(name);
    let config = in_effect(&machine.assignments).config.clone();
    machine.config = Some((config.revision(), Arc::new(config)));
}

/// Accepts a new assignment once the node is Ready, or rolls it back if the agent is stuck. It puts
/// the outcome into the agent's report.
pub fn judge_config(world: &mut World, name: &str) {
    let machine = &world.machines[name];
    let assignment = in_effect(&machine.assignments);
    let last_healthy = machine.assignments.last_healthy.clone();
    let mut is_validating = last_healthy
        .as_ref()
        .is_none_or(|last| last.id != assignment.id);
    let is_ready = is_validating
        && machine.agent.report.stage == Stage::Running
        && World::connect(machine, &world.api_servers()).is_some()
        && world
            .objects()
            .nodes
            .get(name)
            .is_some_and(|node| node.is_ready);

    let now = world.now;
    let machine = world.machine_mut(name);
    if is_ready {
        machine.assignments.last_healthy = Some(assignment);
        is_validating = false;
    } else if let Some(last_healthy) = last_healthy
        && is_validating
        && machine.agent.report.is_stuck()
    {
        machine.assignments.assignment_failure = Some(AssignmentFailure {
            assignment: assignment.id.clone(),
            cause: "a service keeps failing".into(),
            log: Vec::new(),
            has_rolled_back: true,
        });
        let update = InPlaceUpdate::between(&assignment.config, &last_healthy.config);
        stop_services(machine, &update);
        machine.restart_agent(now);
        is_validating = false;
    }
    let report = &mut machine.agent.report;
    let newest = machine.assignments.newest.as_ref();
    report.assignment = newest.map(|newest| newest.id.clone());
    report
        .assignment_failure
        .clone_from(&machine.assignments.assignment_failure);
    report.is_validating = is_validating;
}
