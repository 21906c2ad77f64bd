//! Tests the termination of instances against scripted states of EC2 and Auto Scaling.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::*;
use crate::api::fake;
use crate::api::fake::{CLUSTER_ID, Reply, ec2_reply, query_error, query_reply};
use crate::api::instances::AUTO_SCALING_GROUP_TAG;
use crate::machines::listing;
use crate::tags;

const WORKER: &str = "k8s.io/role/node";

/// Describes a group of size 1 with the instance `i-1`, which has the tag `role` and these states
/// in EC2 and in Auto Scaling.
fn describe(action: &str, role: &str, (state, lifecycle): (&str, &str)) -> Reply {
    let tags = [
        (tags::ID, CLUSTER_ID),
        (tags::GROUP, "nodes"),
        (AUTO_SCALING_GROUP_TAG, "nodes.prod"),
        (role, "1"),
    ];
    if action == "DescribeInstances" {
        let tags = tags
            .map(|(key, value)| format!("<item><key>{key}</key><value>{value}</value></item>"))
            .concat();
        let instance = format!(
            "<instanceId>i-1</instanceId><privateIpAddress>10.0.0.1</privateIpAddress>\
             <instanceState><name>{state}</name></instanceState><tagSet>{tags}</tagSet>"
        );
        let reservation =
            format!("<item><instancesSet><item>{instance}</item></instancesSet></item>");
        return ec2_reply(
            action,
            &format!("<reservationSet>{reservation}</reservationSet>"),
        );
    }
    let tags = tags
        .map(|(key, value)| format!("<member><Key>{key}</Key><Value>{value}</Value></member>"))
        .concat();
    let member = format!(
        "<member><InstanceId>i-1</InstanceId><LifecycleState>{lifecycle}</LifecycleState></member>"
    );
    let group = format!(
        "<DesiredCapacity>1</DesiredCapacity><Instances>{member}</Instances><Tags>{tags}</Tags>"
    );
    query_reply(
        action,
        &format!("<AutoScalingGroups><member>{group}</member></AutoScalingGroups>"),
    )
}

/// Terminates an instance that moves on to its next pair of states at each look. Auto Scaling is
/// busy at first. Returns the states that were seen, and the calls that change something.
async fn events(
    role: &'static str,
    states: &'static [(&'static str, &'static str)],
) -> Result<Vec<String>> {
    let events = Arc::new(Mutex::new(Vec::<String>::new()));
    let log = events.clone();
    let mut reads = 0;
    let mut is_busy = true;
    let client = fake::client(move |action, _| {
        if action == "DescribeInstances" {
            log.lock().unwrap().push(states[reads].0.into());
            reads += 1;
        }
        if action.starts_with("Describe") {
            return describe(action, role, states[reads - 1]);
        }
        log.lock().unwrap().push(action.into());
        if action == "TerminateInstanceInAutoScalingGroup" && std::mem::take(&mut is_busy) {
            return query_error(
                400,
                "ScalingActivityInProgress",
                "An activity is in progress.",
            );
        }
        query_reply(action, "")
    })
    .await;
    terminate(&client, "i-1", false).await?;
    Ok(events.lock().unwrap().clone())
}

#[tokio::test]
async fn a_worker_is_gone_only_once_it_has_stopped_running() {
    let states = &[
        ("running", "InService"),
        ("running", "InService"),
        ("running", "InService"),
        ("running", "Terminating:Wait"),
        ("running", "Terminating:Wait"),
        ("shutting-down", "Terminating:Proceed"),
        ("terminated", "Terminated"),
    ];
    assert_eq!(
        events(WORKER, states).await.unwrap().join(" "),
        "running TerminateInstanceInAutoScalingGroup running TerminateInstanceInAutoScalingGroup running \
         running CompleteLifecycleAction running shutting-down terminated"
    );
}

#[tokio::test]
async fn a_control_plane_is_gone_before_its_disks_are_free() {
    let states = &[
        ("running", "Terminating"),
        ("shutting-down", "Terminating:Proceed"),
    ];
    assert_eq!(
        events(tags::MEMBER, states).await.unwrap(),
        ["running", "shutting-down"]
    );
}

#[tokio::test]
async fn an_instance_that_auto_scaling_retains_is_left_to_the_operator() {
    let error = events(WORKER, &[("running", "Terminating:Retained")])
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("Auto Scaling has retained i-1"),
        "{error}"
    );
}

#[tokio::test]
async fn an_instance_that_runs_is_a_machine_but_fills_its_group_only_while_in_service() {
    let cases = [
        ("Pending:Wait", false, true),
        ("InService", false, true),
        ("Standby", false, false),
        ("Detaching", false, false),
        ("Terminating:Wait", true, false),
        ("Terminating:Retained", true, false),
    ];
    for (lifecycle, is_terminating, is_full) in cases {
        let client =
            fake::client(move |action, _| describe(action, WORKER, ("running", lifecycle))).await;
        let (listed, groups) = listing::with_groups(&client).await.unwrap();
        let machines = listing::machines(&listed, &groups, &[]);
        assert_eq!(machines[0].is_terminating(), is_terminating, "{lifecycle}");
        assert_eq!(
            listing::shortfall(&client, "nodes")
                .await
                .unwrap()
                .is_none(),
            is_full,
            "{lifecycle}"
        );
    }
}
