//! Adding and removing workers, groups and control planes.

use super::harness::{create, survives_kills};
use crate::command::Command;
use crate::manifest::{ClusterSpec, MachineKind, WorkerGroup};

#[test]
fn adding_and_removing_a_worker_survives_kills() {
    let small = ClusterSpec::new(MachineKind::Named, 1);
    let large = small.with(|spec| spec.groups[0].size = 3);
    let mut world = create(&small);
    survives_kills(&mut world, &Command::Up(large));
    survives_kills(&mut world, &Command::Up(small));
}

#[test]
fn a_scaling_group_is_drained_before_it_is_deleted() {
    let without = ClusterSpec::new(MachineKind::ScalingGroups, 1);
    let with = without.with(|spec| spec.groups.push(WorkerGroup::new("batch", 1)));
    let mut world = create(&with);
    survives_kills(&mut world, &Command::Up(without));
}

#[test]
fn going_from_one_control_plane_to_three_survives_kills() {
    let one = ClusterSpec::new(MachineKind::Named, 1);
    let three = one.with(|spec| spec.control_planes = 3);
    survives_kills(&mut create(&one), &Command::Up(three));
}

#[test]
fn going_from_three_control_planes_to_one_survives_kills() {
    let three = ClusterSpec::new(MachineKind::Named, 3);
    let one = three.with(|spec| spec.control_planes = 1);
    survives_kills(&mut create(&three), &Command::Up(one));
}
