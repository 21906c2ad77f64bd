use super::*;
use crate::diff::Change;
use crate::roll::Mark;

fn with_workers(count: u32) -> Cluster {
    cluster(
        LOCAL,
        &[
            CONTROL_PLANE,
            ("nodes", &format!("role: Node, minSize: {count}")),
        ],
    )
}

fn with_control_planes(count: u32) -> Cluster {
    cluster(
        LOCAL,
        &[
            (
                "control-plane",
                &format!("role: ControlPlane, minSize: {count}"),
            ),
            TWO_WORKERS,
        ],
    )
}

fn kept_names(planned: &ClusterPlan) -> Vec<&str> {
    let kept = &planned.nodes.as_ref().unwrap().kept_nodes;
    kept.iter()
        .map(|node| node.instance.name.as_str())
        .collect()
}

#[test]
fn scaling_changes_only_the_machines_that_come_or_go() {
    let world = World::running(&with_workers(2));
    // With fewer than two workers the addon list changes too, because CoreDNS gets fewer replicas.
    let cases = [
        (3, vec!["create instance nodes-3"]),
        (1, vec!["update config dev", "delete instance nodes-2"]),
        (
            0,
            vec![
                "update config dev",
                "delete instance nodes-2",
                "delete instance nodes-1",
            ],
        ),
    ];
    for (count, expected) in cases {
        let planned = world.plan(&with_workers(count));
        assert_eq!(outline(&planned.plan), expected, "{count} workers");
        assert!(planned.stale_nodes.is_empty(), "{count} workers");
        assert_eq!(kept_names(&planned).len() as u32, 1 + count.min(2));
    }
}

#[test]
fn a_wanted_instance_is_repaired_or_replaced_for_what_is_wrong_with_it() {
    type Fault = fn(&mut World);
    let cases: [(Fault, &str); 9] = [
        (
            |world| world.machine("nodes-1").join_failure = Some("the token has expired".into()),
            "replace instance nodes-1: it could not join: the token has expired",
        ),
        (
            |world| world.machine("control-plane-1").join_failure = Some("no keys".into()),
            "",
        ),
        (
            |world| world.node("nodes-1").mark = Some(Mark::Removing),
            "replace instance nodes-1: an earlier command began to remove it, which can't be \
             undone",
        ),
        (
            |world| {
                world.node("nodes-1").mark = Some(Mark::Removing);
                world.lose_machine("nodes-1");
            },
            "replace instance nodes-1: an earlier command began to remove it, which can't be \
             undone",
        ),
        (
            |world| world.lose_machine("nodes-1"),
            "create instance nodes-1: group nodes has minSize 2",
        ),
        (
            |world| world.node("nodes-1").is_cordoned = true,
            "update instance nodes-1: an interrupted drain left it cordoned",
        ),
        (
            |world| {
                world.node("nodes-1").is_cordoned = true;
                world.node("nodes-1").mark = Some(Mark::Terminating);
            },
            "",
        ),
        (
            |world| world.node("nodes-1").instance.group = "old".into(),
            "update instance nodes-1: it moves out of group old",
        ),
        (
            |world| world.node("nodes-1").is_surge = true,
            "update instance nodes-1: it was a surge node, and its group has grown to include it",
        ),
    ];
    let cluster = local("");
    for (fault, expected) in cases {
        let mut world = World::running(&cluster);
        fault(&mut world);
        let planned = world.plan(&cluster);
        let describe = |step: &Step| format!("{} {}: {}", step.action, step.resource, step.reason);
        assert_eq!(
            planned.plan.steps.iter().map(describe).collect::<String>(),
            expected
        );
        let is_replaced = expected.starts_with("replace");
        assert_eq!(
            planned.plan.steps.iter().any(|step| step.destructive),
            is_replaced,
            "{expected}"
        );
        assert_eq!(
            kept_names(&planned).contains(&"nodes-1"),
            !is_replaced,
            "{expected}"
        );
        for node in planned.nodes.unwrap().kept_nodes {
            assert!(!node.is_surge && node.instance.group != "old");
        }
    }
}

#[test]
fn an_interrupted_removal_is_finished_before_the_members_disk_goes() {
    let before = with_control_planes(3);
    let member = &before.etcd_members["control-plane-3"];
    let mut world = World::running(&before);
    world.lose_machine("control-plane-3");
    let planned = world.plan(&with_control_planes(1));
    assert!(step(&planned.plan, "instance control-plane-3").destructive);
    assert!(
        waits_for(&planned.plan, &format!("disk {member}"))
            .contains(&"instance control-plane-3".into())
    );
    assert!(
        planned
            .nodes
            .unwrap()
            .active_revisions
            .pins
            .contains_key(member)
    );
}

#[test]
fn a_surge_node_is_left_to_its_roll_unless_its_group_is_empty() {
    let mut world = World::running(&with_workers(3));
    world.node("nodes-3").is_surge = true;
    let planned = world.plan(&with_workers(2));
    assert!(planned.plan.steps.is_empty());
    assert!(kept_names(&planned).contains(&"nodes-3"));
    assert!(
        outline(&world.plan(&with_workers(0)).plan).contains(&"delete instance nodes-3".into())
    );
}

#[test]
fn an_etcd_member_stays_with_its_instance() {
    let cluster = local("");
    let mut has_other_member = World::running(&cluster);
    has_other_member
        .node("control-plane-1")
        .instance
        .etcd_member = Some("other".into());
    let mut has_other_name = World::running(&cluster);
    has_other_name.node("control-plane-1").instance.name = "master-1".into();
    for (world, name) in [
        (has_other_member, "control-plane-1"),
        (has_other_name, "master-1"),
    ] {
        let Err(Error::RivalEtcdMember { wanted, existing }) = world.try_plan(&cluster) else {
            panic!("{name} was not refused");
        };
        assert_eq!(
            (wanted.as_str(), existing.as_str()),
            ("control-plane-1", name)
        );
    }
}

#[test]
fn outdated_agents_are_updated_before_a_new_machine_joins() {
    let mut world = World::running(&with_workers(2));
    world.machine("nodes-2").agent = RunningAgent::FirstRelease;
    world.machine("nodes-1").agent = RunningAgent::Unknown;
    world.machine("control-plane-1").agent = RunningAgent::Build {
        architecture: Architecture::Amd64,
        sha256: "older".into(),
    };
    let planned = world.plan(&with_workers(3));
    assert_eq!(waits_for(&planned.plan, "instance nodes-3"), ["agents dev"]);
    let outdated = planned.nodes.unwrap().outdated_agents;
    let names: Vec<&str> = outdated
        .iter()
        .map(|instance| instance.name.as_str())
        .collect();
    assert_eq!(names, ["control-plane-1", "nodes-2"]);
}

#[test]
fn the_agents_of_scaling_groups_update_themselves_from_the_active_revisions() {
    let cluster = cluster(GCE, &[CONTROL_PLANE, TWO_WORKERS]);
    let mut world = World::running(&cluster);
    world.snapshot.agent_checksum = "fedcba9876543210".into();
    let planned = world.plan(&cluster);
    assert_eq!(outline(&planned.plan), ["update config dev"]);
    let agents = planned.nodes.unwrap().active_revisions.agents;
    assert_eq!(agents[&Architecture::Amd64].sha256, "fedcba9876543210");
}

#[test]
fn the_machines_of_a_removed_scaling_group_are_drained_before_it_goes() {
    let world = World::running(&cluster(
        GCE,
        &[
            CONTROL_PLANE,
            TWO_WORKERS,
            ("batch", "role: Node, minSize: 1"),
        ],
    ));
    let planned = world.plan(&cluster(GCE, &[CONTROL_PLANE, TWO_WORKERS]));
    assert_eq!(
        outline(&planned.plan),
        [
            "update config dev",
            "delete instance batch-1",
            "delete scaling-group batch"
        ]
    );
    assert_eq!(
        waits_for(&planned.plan, "scaling-group batch"),
        ["config dev", "instance batch-1"]
    );
    assert_eq!(
        kept_names(&planned),
        ["control-plane-1", "nodes-1", "nodes-2"]
    );
}

#[test]
fn a_new_template_makes_nodes_and_bastions_stale() {
    let cluster = cluster(GCE, &[CONTROL_PLANE, TWO_WORKERS]);
    let new_image = vec![Change {
        path: "spec.image".into(),
        from: json!("old"),
        to: json!("new"),
    }];
    let bastion = |name: &str, template_changes| BastionState {
        name: name.into(),
        group: "bastions".into(),
        template_changes,
    };
    let mut world = World::running(&cluster);
    world.machine("nodes-2").template_changes = new_image.clone();
    world.snapshot.bastions = vec![bastion("current", Vec::new()), bastion("stale", new_image)];
    assert_eq!(stale_names(&world.plan(&cluster)), ["nodes-2", "stale"]);
}

#[test]
fn removing_a_group_leaves_other_pending_changes_out() {
    let batch = ["batch".to_owned()];
    let world = World::running(&cluster(
        LOCAL,
        &[
            CONTROL_PLANE,
            TWO_WORKERS,
            ("batch", "role: Node, minSize: 1"),
        ],
    ));
    assert_eq!(
        narrow_to_removal_of(&world.plan(&with_workers(2)).plan, &batch),
        Ok(None)
    );

    let narrowed = narrow_to_removal_of(&world.plan(&with_workers(3)).plan, &batch)
        .unwrap()
        .unwrap();
    assert_eq!(outline(&narrowed), ["delete instance batch-1"]);
    assert!(narrowed.steps[0].after.is_empty());
}

#[test]
fn control_planes_are_not_removed_while_their_successors_do_not_exist() {
    let instance = |name: &str| Instance {
        name: name.into(),
        group: name.into(),
        role: windlass_spec::Role::ControlPlane,
        etcd_member: Some(name.into()),
    };
    let plan = crate::steps::plan(
        &[Desired::instance(&instance("new"))],
        &[Observed::instance(&instance("old"))],
    );
    assert_eq!(
        narrow_to_removal_of(&plan.unwrap(), &["old".into()]),
        Err(EtcdWouldShrink)
    );
}
