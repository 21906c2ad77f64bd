//! Adding and removing workers, groups and control planes.

use std::time::Duration;

use super::harness::{assert_converged, create, fail, succeed, succeed_with, survives_kills};
use crate::clock;
use crate::command::{self, Command};
use crate::manifest::{ClusterSpec, MachineKind, WorkerGroup};
use crate::process::{KillPoint, Schedule};
use crate::world::World;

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

/// Kills the change from `before` control planes to one at each stage of the first member's
/// removal, and then asks for three.
fn revert_removal_in_a_cloud(before: usize) {
    let spec = ClusterSpec::new(MachineKind::ScalingGroups, before);
    let up = |count| Command::Up(spec.with(|spec| spec.control_planes = count));
    let mut world = create(&spec);
    let groups = world.scaling_groups.len();
    let schedule = Schedule {
        records_kill_points: true,
        ..Schedule::default()
    };
    let kill_points = succeed_with(&mut world, &up(1), schedule).kill_points;
    assert_converged(&mut world);

    let has_left_etcd = |point: &KillPoint| point.world.etcd.as_ref().unwrap().voters() < before;
    let is_terminated = |point: &KillPoint| point.after.starts_with("terminate ");
    let has_no_pin =
        |point: &KillPoint| point.world.active_revisions().unwrap().pins.len() < before;
    let has_no_group = |point: &KillPoint| point.world.scaling_groups.len() < groups;
    let stages: [&dyn Fn(&KillPoint) -> bool; 4] =
        [&has_left_etcd, &is_terminated, &has_no_pin, &has_no_group];
    for is_reached in stages {
        let point = kill_points.iter().find(|point| is_reached(point)).unwrap();
        let mut world = point.world.clone();
        assert_eq!(world.etcd_disks.len(), before);
        world.note(&format!("KILLED after {}", point.after));
        command::expire_lease(&mut world);
        succeed(&mut world, &up(3));
        assert_converged(&mut world);
    }
}

#[test]
fn a_cloud_control_plane_whose_removal_is_reverted_joins_again_from_its_old_disk() {
    revert_removal_in_a_cloud(3);
}

#[test]
fn a_cloud_control_plane_comes_back_while_others_are_still_removed() {
    revert_removal_in_a_cloud(5);
}

/// Returns a cluster with three control planes in a cloud, the last `lost` of which have lost
/// their zones.
fn cloud_with_lost_zones(lost: usize) -> (ClusterSpec, World) {
    let spec = ClusterSpec::new(MachineKind::ScalingGroups, 3);
    let mut world = create(&spec);
    for (group, _) in spec.control_plane_groups().into_iter().rev().take(lost) {
        world
            .machines
            .retain(|_, machine| machine.instance.group != group);
        world.groups_without_capacity.insert(group);
    }
    world.last_fault_at = Some(world.now);
    clock::wait(&mut world, Duration::from_secs(120));
    (spec, world)
}

#[test]
fn a_cloud_control_plane_without_a_machine_leaves_etcd_before_its_group_is_deleted() {
    let (spec, mut world) = cloud_with_lost_zones(1);
    survives_kills(
        &mut world,
        &Command::Up(spec.with(|spec| spec.control_planes = 1)),
    );
}

#[test]
fn the_disks_of_cloud_control_planes_without_machines_stay_while_etcd_has_no_quorum() {
    let (spec, mut world) = cloud_with_lost_zones(2);
    fail(
        &mut world,
        &Command::Up(spec.with(|spec| spec.control_planes = 1)),
    );
    assert_eq!(world.etcd_disks.len(), 3);
    let records = world.node_record_names();
    assert!(
        !records.iter().any(|name| name.starts_with("etcd-member-")),
        "{records:?}"
    );

    world.groups_without_capacity.clear();
    clock::wait(&mut world, Duration::from_secs(120));
    succeed(&mut world, &Command::Up(spec));
    assert_converged(&mut world);
}

#[test]
fn those_disks_also_stay_when_their_groups_were_deleted_by_hand() {
    let (spec, mut world) = cloud_with_lost_zones(2);
    let lost = world.groups_without_capacity.clone();
    world.scaling_groups.retain(|name, _| !lost.contains(name));
    let one = spec.with(|spec| spec.control_planes = 1);

    fail(&mut world, &Command::Up(one));
    assert_eq!(world.etcd_disks.len(), 3);
}
