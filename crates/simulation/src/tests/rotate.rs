//! Rotating keys. At every tick, each node, pod and Secret must work with every API server.

use std::sync::Arc;

use windlass_pki::Rotated;
use windlass_state::documents;

use super::harness::{assert_converged, create, succeed, survives_kill_at, survives_kills_with};
use crate::command::Command;
use crate::documents::STATE;
use crate::keys::ControlPlaneKeys;
use crate::manifest::{ClusterSpec, MachineKind};
use crate::world::World;

fn keys_in_use(world: &World) -> Arc<ControlPlaneKeys> {
    let keys = world
        .control_planes()
        .find_map(|machine| machine.keys.clone());
    keys.expect("a running control plane")
}

/// `has_only_new_key` gets the keys from before the rotation, and then those from after it.
fn rotation_survives_kills(
    spec: &ClusterSpec,
    key: Rotated,
    has_only_new_key: impl Fn(&ControlPlaneKeys, &ControlPlaneKeys) -> bool,
) {
    let mut world = create(spec);
    let before = keys_in_use(&world);
    let command = Command::Rotate(key);
    let check = |world: &mut World| {
        assert_converged(world);
        assert!(has_only_new_key(&before, &keys_in_use(world)));
    };
    let finish = |world: &mut World| succeed(world, &command);
    survives_kills_with(&mut world, &command, finish, check);
}

fn is_replaced<T: PartialEq>(before: &[T], after: &[T]) -> bool {
    after.len() == 1 && !before.contains(&after[0])
}

#[test]
fn a_rotation_of_the_ca_survives_kills() {
    let spec = ClusterSpec::new(MachineKind::Named, 1);
    rotation_survives_kills(&spec, Rotated::Ca, |before, after| {
        is_replaced(&before.tls.trusted_cas, &after.tls.trusted_cas)
    });
}

#[test]
fn a_rotation_of_the_service_account_key_survives_kills() {
    let spec = ClusterSpec::new(MachineKind::Hosts, 1);
    rotation_survives_kills(&spec, Rotated::ServiceAccountKey, |before, after| {
        is_replaced(&before.token_keys, &after.token_keys)
    });
}

#[test]
fn a_rotation_of_the_encryption_key_survives_kills() {
    let spec = ClusterSpec::new(MachineKind::ScalingGroups, 3);
    rotation_survives_kills(&spec, Rotated::EncryptionKey, |before, after| {
        is_replaced(&before.encryption_keys, &after.encryption_keys)
    });
}

#[test]
fn three_control_planes_keep_their_quorum_while_etcd_restarts_for_a_new_ca() {
    let mut world = create(&ClusterSpec::new(MachineKind::Named, 3));
    succeed(&mut world, &Command::Rotate(Rotated::Ca));
    assert_converged(&mut world);
}

#[test]
fn a_rotation_that_is_killed_in_its_last_stage_still_deletes_the_old_keyring() {
    let mut world = create(&ClusterSpec::new(MachineKind::Named, 1));
    survives_kill_at(
        &mut world,
        &Command::Rotate(Rotated::EncryptionKey),
        |point| {
            let inventory = point.world.documents.read(STATE, documents::inventory());
            inventory.is_some_and(|inventory| !inventory.retired.is_empty())
        },
    );
}
