//! Tags that other people add, for instance for billing or backups, survive an apply.

use serde_json::{Value, json};
use windlass_testkit::aws::{ACCOUNT, Aws, REGION};

use crate::resources::named;
use crate::{account, assert_settled, shapes};

const NAME: &str = "tagged.example.test";
const BILLING: &str = "Tags.member.1.Key=billing Tags.member.1.Value=42";

fn json_call(aws: &Aws, service: &str, target: &str, body: Value) -> String {
    let headers = [
        ("x-amz-target", target),
        ("content-type", "application/x-amz-json-1.0"),
    ];
    aws.request(service, "POST", "/", &headers, &body.to_string())
        .unwrap()
}

/// Returns the names in a list, or the keys of an object.
fn names(listed: &Value) -> Vec<String> {
    match listed {
        Value::Object(entries) => entries.keys().cloned().collect(),
        _ => serde_json::from_value(listed.clone()).unwrap(),
    }
}

/// Returns AWS's reply about the tags of resources of every service. With `adds_tag`, it first adds
/// the tag `billing` to each.
fn read_tags(aws: &Aws, adds_tag: bool) -> Vec<String> {
    let account = aws.account();
    let mut calls = Vec::new();
    for kind in ["ec2", "securityGroups", "routeTables", "volumes"] {
        let resources = account[kind].as_object().unwrap().iter();
        for (id, _) in
            resources.filter(|(_, facts)| facts.to_string().contains("windlass/resource"))
        {
            let read = format!("ec2 DescribeTags Filter.1.Name=resource-id Filter.1.Value.1={id}");
            calls.push((
                format!("ec2 CreateTags ResourceId.1={id} Tag.1.Key=billing Tag.1.Value=42"),
                read,
            ));
        }
    }
    for arn in [
        names(&account["balancers"]),
        names(&account["targetGroups"]),
    ]
    .concat()
    {
        let resource = format!("ResourceArns.member.1={arn}");
        calls.push((
            format!("elbv2 AddTags {resource} {BILLING}"),
            format!("elbv2 DescribeTags {resource}"),
        ));
    }
    for group in names(&account["groups"]) {
        let resource = format!(
            "Tags.member.1.ResourceId={group} Tags.member.1.ResourceType=auto-scaling-group"
        );
        calls.push((
            format!(
                "autoscaling CreateOrUpdateTags {resource} {BILLING} \
                     Tags.member.1.PropagateAtLaunch=false"
            ),
            format!("autoscaling DescribeAutoScalingGroups AutoScalingGroupNames.member.1={group}"),
        ));
    }
    let issuer = names(&account["iam"])
        .into_iter()
        .find(|arn| arn.contains("oidc-provider"))
        .unwrap();
    for (kind, resource) in [
        ("Role", format!("RoleName=nodes.{NAME}")),
        (
            "InstanceProfile",
            format!("InstanceProfileName=nodes.{NAME}"),
        ),
        (
            "OpenIDConnectProvider",
            format!("OpenIDConnectProviderArn={issuer}"),
        ),
    ] {
        calls.push((
            format!("iam Tag{kind} {resource} {BILLING}"),
            format!("iam List{kind}Tags {resource}"),
        ));
    }
    let queue = format!(
        "http://127.0.0.1/{ACCOUNT}/{}",
        names(&account["queues"])[0]
    );
    let rule = format!(
        "arn:aws:events:{REGION}:{ACCOUNT}:rule/{}",
        names(&account["rules"])[0]
    );
    if adds_tag {
        for (tag, _) in &calls {
            aws.answer(tag);
        }
        json_call(
            aws,
            "sqs",
            "AmazonSQS.TagQueue",
            json!({ "QueueUrl": queue, "Tags": { "billing": "42" } }),
        );
        let tags = json!({ "ResourceARN": rule, "Tags": [{ "Key": "billing", "Value": "42" }] });
        json_call(aws, "events", "AWSEvents.TagResource", tags);
    }
    let mut answers: Vec<String> = calls.iter().map(|(_, read)| aws.answer(read)).collect();
    answers.push(json_call(
        aws,
        "sqs",
        "AmazonSQS.ListQueueTags",
        json!({ "QueueUrl": queue }),
    ));
    answers.push(json_call(
        aws,
        "events",
        "AWSEvents.ListTagsForResource",
        json!({ "ResourceARN": rule }),
    ));
    answers
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn an_apply_removes_only_the_tags_that_windlass_has_set() {
    let aws = account(NAME);
    aws.create_zone("example.test");
    shapes::private(&aws);
    aws.rig
        .windlass("edit cluster --set spec.cloudLabels=retired=soon")
        .ok();
    aws.rig.windlass("update cluster --yes").ok();
    for answer in read_tags(&aws, true) {
        assert!(
            answer.contains("billing") && answer.contains("retired"),
            "{answer}"
        );
    }
    assert_settled(&aws);

    // The VPC is now as Windlass 0.1.0 created it, without the list of its tags.
    let vpc = named(&aws, "ec2", "vpc-", NAME);
    aws.answer(&format!(
        "ec2 DeleteTags ResourceId.1={vpc} Tag.1.Key=windlass/managed-tags"
    ));
    aws.rig
        .windlass("edit cluster --unset spec.cloudLabels.retired")
        .ok();
    aws.rig.windlass("update cluster --yes").ok();
    for answer in read_tags(&aws, false) {
        assert!(
            answer.contains("billing") && answer.contains("team") && !answer.contains("retired"),
            "{answer}"
        );
    }

    // The key is now free for others.
    aws.answer(&format!(
        "ec2 CreateTags ResourceId.1={vpc} Tag.1.Key=retired Tag.1.Value=soon"
    ));
    assert!(
        aws.rig
            .windlass("update cluster")
            .ok()
            .starts_with("No changes.\n")
    );
}
