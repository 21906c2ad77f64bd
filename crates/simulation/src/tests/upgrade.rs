//! Moving to the next minor of Kubernetes, in which version skew decides the order.

use super::harness::{assert_converged, create, succeed, survives_kills};
use crate::clock;
use crate::command::Command;
use crate::faults::{Fault, inject};
use crate::invariants::TIME_TO_NOTICE;
use crate::manifest::{ClusterSpec, MachineKind, NEW_VERSION};

fn upgrade(spec: &ClusterSpec) -> Command {
    Command::Up(spec.with(|spec| spec.version = NEW_VERSION))
}

#[test]
fn an_upgrade_of_three_named_control_planes_survives_kills() {
    let spec = ClusterSpec::new(MachineKind::Named, 3);
    survives_kills(&mut create(&spec), &upgrade(&spec));
}

#[test]
fn an_upgrade_of_scaling_groups_survives_kills() {
    let spec = ClusterSpec::new(MachineKind::ScalingGroups, 1);
    survives_kills(&mut create(&spec), &upgrade(&spec));
}

#[test]
fn an_upgrade_of_hosts_survives_kills() {
    let spec = ClusterSpec::new(MachineKind::Hosts, 1);
    survives_kills(&mut create(&spec), &upgrade(&spec));
}

#[test]
fn a_worker_that_is_added_with_an_upgrade_starts_on_the_old_version() {
    let spec = ClusterSpec::new(MachineKind::Hosts, 3);
    let mut world = create(&spec);
    succeed(
        &mut world,
        &upgrade(&spec.with(|spec| spec.groups[0].size = 3)),
    );
    assert_converged(&mut world);
}

#[test]
fn a_member_that_has_lost_its_disk_is_replaced_before_the_others() {
    let spec = ClusterSpec::new(MachineKind::Named, 3);
    let mut world = create(&spec);
    inject(&mut world, "control-plane-3", Fault::EtcdDiskLost);
    clock::wait(&mut world, TIME_TO_NOTICE);
    succeed(&mut world, &upgrade(&spec));
    assert_converged(&mut world);
    let first = world
        .history
        .iter()
        .find(|line| line.contains("s terminate "));
    assert!(first.unwrap().ends_with("control-plane-3"), "{first:?}");
}
