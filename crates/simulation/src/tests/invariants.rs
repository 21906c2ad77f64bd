//! The invariants have teeth: each of these does real harm on purpose, and must be caught.

use std::time::Duration;

use windlass_pki::Rotated;
use windlass_state::documents;

use super::harness::{create, succeed};
use crate::clock;
use crate::command::{self, Command};
use crate::documents::STATE;
use crate::invariants::{self, Disruption};
use crate::manifest::{ClusterSpec, MachineKind, NEW_VERSION};
use crate::process::Schedule;
use crate::world::World;

const ROLLING_UPDATE: Command = Command::RollingUpdate {
    force: true,
    is_cloud_only: false,
};

#[track_caller]
fn assert_caught(world: &World, violation: &str) {
    let violations = &world.violations;
    let is_caught = violations.iter().any(|found| found.contains(violation));
    assert!(is_caught, "{violation:?} is not among {violations:?}");
}

#[test]
fn a_roll_without_drains_is_caught() {
    let mut world = create(&ClusterSpec::new(MachineKind::Named, 1));
    let cloud_only = Command::RollingUpdate {
        force: true,
        is_cloud_only: true,
    };
    command::run(&mut world, &cloud_only, Schedule::default());
    assert_caught(&world, "nodes-1 was not drained");
}

#[test]
fn a_roll_with_wider_limits_than_were_asked_for_is_caught() {
    let spec = ClusterSpec::new(MachineKind::Named, 1).with(|spec| {
        spec.groups[0].size = 3;
        spec.groups[0].max_surge = 1;
        spec.groups[0].max_unavailable = 2;
    });
    let mut world = create(&spec);
    world.spec.groups[0].max_surge = 0;
    world.spec.groups[0].max_unavailable = 0;
    world.spec.max_concurrent_nodes = 1;
    command::run(&mut world, &ROLLING_UPDATE, Schedule::default());
    assert_caught(&world, "exceeds maxSurge");
    assert_caught(&world, "exceeds maxUnavailable");
    assert_caught(&world, "is cordoned while");
}

#[test]
fn stopping_an_etcd_member_while_another_lags_is_caught() {
    let mut world = create(&ClusterSpec::new(MachineKind::Named, 3));
    let lag_ends = world.now + Duration::from_secs(60);
    world
        .machine_mut("control-plane-2")
        .troubles
        .etcd_lags_until = lag_ends;
    invariants::check_disruption(&mut world, "control-plane-1", Disruption::TERMINATION);
    assert_caught(&world, "takes etcd's quorum");
}

#[test]
fn releasing_the_workers_new_version_too_early_is_caught() {
    let spec = ClusterSpec::new(MachineKind::ScalingGroups, 1);
    let mut world = create(&spec);
    let upgraded = spec.with(|spec| spec.version = NEW_VERSION);
    succeed(&mut world, &Command::Update(upgraded));

    let mut active = (*world.active_revisions().unwrap()).clone();
    active.groups.append(&mut active.held);
    world
        .documents
        .write(STATE, documents::active_revisions(), &active);
    world
        .machines
        .retain(|_, machine| machine.member().is_some());
    clock::wait(&mut world, Duration::from_secs(10));
    assert_caught(&world, "is newer than");
}

#[test]
fn what_a_rotation_leaves_on_the_old_keys_is_caught() {
    let mut world = create(&ClusterSpec::new(MachineKind::Named, 1));
    let old_secrets = world.objects().secrets.clone();
    let old_certificates = world.machines["nodes-1"].tls.clone();
    succeed(&mut world, &Command::Rotate(Rotated::EncryptionKey));
    succeed(&mut world, &Command::Rotate(Rotated::Ca));

    world.objects_mut().secrets = old_secrets;
    world.machine_mut("nodes-1").tls = old_certificates;
    clock::tick(&mut world);
    assert_caught(&world, "can't decrypt");
    assert_caught(&world, "refuses nodes-1");
}
