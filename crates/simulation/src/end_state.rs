//! What must hold once a command has finished.

use std::collections::BTreeSet;

use serde_json::Value;
use windlass_spec::Revision;
use windlass_state::{Key, documents};

use crate::documents::{ON_MACHINES, STATE};
use crate::invariants::locked_out_client;
use crate::manifest::{CONTROL_PLANE_GROUP, max_pods_of};
use crate::objects::{FIRST_SECRET, WEB_REPLICAS};
use crate::world::World;

/// Taints and annotations with this prefix are Windlass's, and last only as long as a roll.
const OUR_PREFIX: &str = "windlass/";

/// Returns what is not as the operator has asked, and what a command has left behind.
pub fn unfinished_work(world: &World) -> Vec<String> {
    let mut found = unsafe_leftovers(world);
    check_machines(world, &mut found);
    check_kubernetes(world, &mut found);
    check_etcd(world, &mut found);
    check_state(world, &mut found);
    found
}

/// Returns what even an interrupted roll must not leave: a missing machine, or a cordon.
pub fn unsafe_leftovers(world: &World) -> Vec<String> {
    let mut found = Vec::new();
    for (group, size, _) in groups(world) {
        if world.machines_of(group).count() < size {
            found.push(format!("group {group} lacks a machine"));
        }
    }
    for (name, node) in &world.objects().nodes {
        if node
            .annotations
            .keys()
            .any(|key| key.starts_with(OUR_PREFIX))
        {
            found.push(format!("{name} is cordoned"));
        }
    }
    found
}

/// Returns each group's name, size and `maxPods`.
fn groups(world: &World) -> Vec<(&'static str, usize, u32)> {
    let spec = &world.spec;
    let max_pods = spec.control_plane_max_pods;
    let mut groups = vec![(CONTROL_PLANE_GROUP, spec.control_planes, max_pods)];
    groups.extend(
        spec.groups
            .iter()
            .map(|group| (group.name, group.size, group.max_pods)),
    );
    groups
}

fn check_machines(world: &World, found: &mut Vec<String>) {
    let groups = groups(world);
    if world.machines.len() != groups.iter().map(|(_, size, _)| size).sum::<usize>() {
        found.push(format!("the machines are {:?}", world.machines.keys()));
    }
    for (group, _, max_pods) in groups {
        for machine in world.machines_of(group) {
            let is_current = machine.node_config().is_some_and(|config| {
                max_pods_of(config) == max_pods
                    && config.kubernetes_version.to_string() == world.spec.version
                    && *config.kubelet() == config.kubernetes_version
            });
            if !is_current || !machine.services.kubelet || machine.is_surge {
                found.push(format!(
                    "{} does not run its group's config",
                    machine.instance.name
                ));
            }
        }
    }
    if world.api_servers().len() != world.spec.control_planes {
        found.push("an API server is out of service".into());
    }
}

fn check_kubernetes(world: &World, found: &mut Vec<String>) {
    let objects = world.objects();
    if !objects.nodes.keys().eq(world.machines.keys()) {
        found.push(format!("the Nodes are {:?}", objects.nodes.keys()));
    }
    for (name, node) in &objects.nodes {
        let is_tainted = node
            .taints
            .iter()
            .any(|taint| taint.key.starts_with(OUR_PREFIX));
        if node.is_cordoned || is_tainted || !node.is_ready {
            found.push(format!("{name} is not back in service: {node:?}"));
        }
    }
    if objects.healthy_replicas() != WEB_REPLICAS {
        found.push("the ReplicaSet lacks a ready pod".into());
    }
    if !objects.secrets.contains_key(FIRST_SECRET) {
        found.push("a Secret is lost".into());
    }
    found.extend(locked_out_client(world));
}

fn check_etcd(world: &World, found: &mut Vec<String>) {
    let etcd = world.etcd.as_ref().expect("etcd has started");
    let machines = world.control_planes();
    let wanted: BTreeSet<&str> = machines.filter_map(|machine| machine.member()).collect();
    if !etcd.members.keys().eq(&wanted) || etcd.has_learner() {
        found.push(format!("etcd's members are {:?}", etcd.members));
    }
    if !world.etcd_disks.keys().eq(&wanted) {
        found.push(format!("the etcd disks are {:?}", world.etcd_disks.keys()));
    }
    let active = world.active_revisions().expect("a published config");
    if !active.pins.keys().eq(&wanted) || !active.held.is_empty() {
        found.push(format!("the published configs are {active:?}"));
    }
}

fn check_state(world: &World, found: &mut Vec<String>) {
    let mut names = world.node_record_names();
    names.sort();
    if !names.iter().eq(world.machines.keys()) {
        found.push(format!("the node records are {names:?}"));
    }
    for name in names {
        let record = world.node_record(&name).expect("a listed record");
        if record.mark.is_some() || record.cordoned || record.is_surge {
            found.push(format!("a roll still has {name} in hand: {record:?}"));
        }
    }

    let documents = &world.documents;
    if documents.read(STATE, documents::forced_roll()).is_some() {
        found.push("a forced roll is unfinished".into());
    }
    if documents.read(STATE, documents::restore()).is_some() {
        found.push("a restore is unfinished".into());
    }
    let inventory = documents.read(STATE, documents::inventory());
    let inventory = inventory.expect("an inventory");
    if inventory.rotation.is_some() {
        found.push("a rotation is unfinished".into());
    }
    let copies = documents.document_names(&format!("{STATE}private/"));
    if copies.len() != inventory.items().count() {
        found.push(format!("the copies of the keyring are {copies:?}"));
    }
    let keyrings = world.control_planes().flat_map(|machine| &machine.keys);
    let keyrings: BTreeSet<&Revision> = keyrings.map(|keys| &keys.revision).collect();
    if keyrings.len() != 1 {
        found.push("the control planes run with different keys".into());
    }
    let lease = documents.read(STATE, Key::<Value>::new("lease.json"));
    if lease.is_some_and(|lease| !lease["holder"].is_null()) {
        found.push("the lease is still held".into());
    }
}

/// Returns what is left of a cluster that was deleted, apart from its backups and cloud disks.
pub fn remains(world: &World) -> Vec<String> {
    let mut found: Vec<String> = world.machines.keys().cloned().collect();
    found.extend(
        world
            .scaling_groups
            .keys()
            .map(|name| format!("group {name}")),
    );
    found.extend(world.etcd_disks.keys().map(|name| format!("disk {name}")));
    found.extend(world.resources.iter().map(ToString::to_string));
    for folder in [STATE, ON_MACHINES] {
        let paths = world.documents.paths_below(folder);
        found.extend(paths.into_iter().map(|path| format!("{folder}{path}")));
    }
    found
}
