//! Tests that steps survive AWS's eventual consistency and lost replies.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use windlass_plan::{Desired, Observed, Step};

use super::*;
use crate::api::fake;
use crate::api::fake::{CLUSTER_ID, Reply, ec2_error, ec2_reply};
use crate::kind::Kind;

fn deletion(kind: Kind) -> Step {
    let observed = Observed::new(kind.id("a"), json!({ "id": "id-1" }));
    windlass_plan::plan(&[], &[observed])
        .unwrap()
        .steps
        .remove(0)
}

fn creation(kind: Kind, properties: Value) -> Step {
    windlass_plan::plan(&[Desired::new(kind.id("a"), properties, "")], &[])
        .unwrap()
        .steps
        .remove(0)
}

/// Applies a step, and returns its calls. `script` gets each action, and how often that action was
/// called before.
async fn calls_of(step: Step, script: fn(&str, usize) -> Reply) -> Vec<String> {
    let calls = Arc::new(Mutex::new(Vec::<String>::new()));
    let log = calls.clone();
    let client = fake::client(move |action, _| {
        let mut log = log.lock().unwrap();
        let earlier = log.iter().filter(|call| *call == action).count();
        log.push(action.into());
        script(action, earlier)
    })
    .await;
    execute(&client, &step).await.unwrap();
    calls.lock().unwrap().clone()
}

#[tokio::test]
async fn an_address_is_released_once_its_nat_gateway_has_let_go_of_it() {
    let script = |action: &str, earlier: usize| match earlier {
        0 => ec2_error(400, "AuthFailure"),
        _ => ec2_reply(action, ""),
    };
    assert_eq!(
        calls_of(deletion(Kind::ElasticIp), script).await,
        ["ReleaseAddress"; 2]
    );
}

#[tokio::test]
async fn a_lost_reply_creates_no_duplicate_though_the_resource_is_listed_late() {
    let script = |action: &str, earlier: usize| match (action, earlier) {
        ("AllocateAddress", _) => ec2_error(500, "InternalError"),
        ("DescribeAddresses", 1..) => {
            let tags = format!(
                "<item><key>windlass/cluster-id</key><value>{CLUSTER_ID}</value></item>\
                 <item><key>windlass/resource</key><value>a</value></item>"
            );
            let address = format!(
                "<item><allocationId>eipalloc-1</allocationId><tagSet>{tags}</tagSet></item>"
            );
            ec2_reply(action, &format!("<addressesSet>{address}</addressesSet>"))
        }
        _ => ec2_reply(action, ""),
    };
    let calls = calls_of(creation(Kind::ElasticIp, json!({ "tags": {} })), script).await;
    assert_eq!(
        calls,
        ["AllocateAddress", "DescribeAddresses", "DescribeAddresses"]
    );
}

#[tokio::test]
async fn a_security_group_is_deleted_though_one_of_its_interfaces_has_just_gone() {
    let script = |action: &str, _: usize| match action {
        "DescribeNetworkInterfaces" => {
            let interface = "<networkInterfaceId>eni-1</networkInterfaceId><description>aws-K8S-i-1</description>";
            ec2_reply(
                action,
                &format!("<networkInterfaceSet><item>{interface}</item></networkInterfaceSet>"),
            )
        }
        "DeleteNetworkInterface" => ec2_error(400, "InvalidNetworkInterfaceID.NotFound"),
        _ => ec2_reply(action, ""),
    };
    assert_eq!(
        calls_of(deletion(Kind::SecurityGroup), script)
            .await
            .last()
            .unwrap(),
        "DeleteSecurityGroup"
    );
}

#[tokio::test]
async fn a_subnet_that_was_just_deleted_does_not_block_its_route_table() {
    let script = |action: &str, earlier: usize| match (action, earlier) {
        ("DescribeRouteTables", _) => {
            let associations =
                "<associationSet><item><subnetId>subnet-1</subnetId></item></associationSet>";
            ec2_reply(
                action,
                &format!("<routeTableSet><item>{associations}</item></routeTableSet>"),
            )
        }
        ("DeleteRouteTable", 0) => ec2_error(400, "DependencyViolation"),
        _ => ec2_reply(action, ""),
    };
    assert_eq!(
        calls_of(deletion(Kind::RouteTable), script)
            .await
            .last()
            .unwrap(),
        "DeleteRouteTable"
    );
}

#[tokio::test]
async fn a_new_nat_gateway_is_awaited_though_it_is_not_listed_at_first() {
    let script = |action: &str, earlier: usize| match (action, earlier) {
        ("CreateNatGateway", _) => ec2_reply(
            action,
            "<natGateway><natGatewayId>nat-1</natGatewayId></natGateway>",
        ),
        (_, 0) => ec2_error(400, "NatGatewayNotFound"),
        _ => ec2_reply(
            action,
            "<natGatewaySet><item><state>available</state></item></natGatewaySet>",
        ),
    };
    let calls = calls_of(creation(Kind::NatGateway, json!({ "tags": {} })), script).await;
    assert_eq!(
        calls,
        [
            "CreateNatGateway",
            "DescribeNatGateways",
            "DescribeNatGateways"
        ]
    );
}
