//! `up` on an empty store.

use super::harness::{assert_converged, create, serials, succeed_with, survives_kills};
use crate::command::Command;
use crate::manifest::{ClusterSpec, MachineKind};
use crate::process::Schedule;
use crate::world::World;

fn creation_survives_kills(kind: MachineKind, control_planes: usize) {
    let spec = ClusterSpec::new(kind, control_planes);
    survives_kills(&mut World::new(spec.clone()), &Command::Up(spec));
}

#[test]
fn creating_named_machines_survives_kills() {
    creation_survives_kills(MachineKind::Named, 1);
}

#[test]
fn creating_scaling_groups_survives_kills() {
    creation_survives_kills(MachineKind::ScalingGroups, 3);
}

#[test]
fn creating_hosts_survives_kills() {
    creation_survives_kills(MachineKind::Hosts, 1);
}

#[test]
fn a_second_up_only_takes_the_lease_and_gives_it_back() {
    let spec = ClusterSpec::new(MachineKind::Named, 1);
    let mut world = create(&spec);
    let before = serials(&world);
    let outcome = succeed_with(&mut world, &Command::Up(spec), Schedule::default());
    assert_eq!(outcome.effects, 2, "{:#?}", world.history);
    assert_eq!(serials(&world), before);
    assert_converged(&mut world);
}
