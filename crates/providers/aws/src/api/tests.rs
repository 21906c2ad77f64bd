//! Tests the errors, retries and logs of calls to AWS.

use std::collections::HashMap;

use futures::future::try_join_all;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt as _;
use windlass_protocol::Explanation;

use super::fake;
use super::fake::{ec2_error, query_error, query_reply};
use crate::api::errors::{ErrorKind, error_kind, if_found, relist};

#[tokio::test]
async fn an_error_names_the_service_and_the_action() {
    let client = fake::client(|action, _| match action {
        "CreateVpc" => ec2_error(400, "VpcLimitExceeded"),
        "DescribeAutoScalingGroups" => {
            query_error(403, "AccessDenied", "The role was not found in the policy.")
        }
        _ => (400, "Bad Gateway".into()),
    })
    .await;

    let unreadable = all!(
        client
            .api
            .iam
            .list_instance_profile_tags()
            .instance_profile_name("a")
    )
    .unwrap_err();
    let expected = "IAM ListInstanceProfileTags failed with HTTP 400: the reply can't be read: ";
    assert!(unreadable.to_string().starts_with(expected), "{unreadable}");

    let refused = send_once!(client.api.ec2.create_vpc()).unwrap_err();
    let refused = Explanation::of(&refused);
    assert_eq!(
        refused.summary(),
        "EC2 CreateVpc failed with VpcLimitExceeded: No."
    );
    assert!(
        refused.hints[0].starts_with("the account has reached a quota"),
        "{refused}"
    );

    // The words "not found" in the message must not hide a denial as a missing resource.
    let denied = if_found(all!(client.api.scaling.describe_auto_scaling_groups())).unwrap_err();
    let denied = Explanation::of(&denied).to_string();
    assert!(
        denied.starts_with("Auto Scaling DescribeAutoScalingGroups failed with AccessDenied"),
        "{denied}"
    );
    assert!(
        denied.contains("hint: allow autoscaling:DescribeAutoScalingGroups"),
        "{denied}"
    );
}

#[tokio::test]
async fn a_call_that_is_sent_once_is_unsure_only_if_it_may_have_been_carried_out() {
    let cases = [
        (ec2_error(500, "InternalError"), ErrorKind::MaybeApplied),
        ((502, "Bad Gateway".into()), ErrorKind::MaybeApplied),
        (ec2_error(503, "RequestLimitExceeded"), ErrorKind::Throttled),
        (ec2_error(403, "UnauthorizedOperation"), ErrorKind::Denied),
        (ec2_error(400, "InvalidVpc.Range"), ErrorKind::Other),
    ];
    for (reply, expected) in cases {
        let client = fake::client(move |_, _| reply.clone()).await;
        let error = send_once!(client.api.ec2.create_vpc()).unwrap_err();
        assert_eq!(error_kind(&error), expected, "{error}");
        assert!(
            error.to_string().starts_with("EC2 CreateVpc failed"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn many_calls_that_are_throttled_together_are_all_retried() {
    let mut attempts = HashMap::<String, u32>::new();
    let client = fake::client(move |action, body| {
        let count = attempts.entry(body.into()).or_default();
        *count += 1;
        if *count <= 2 {
            query_error(400, "Throttling", "Rate exceeded")
        } else {
            query_reply(action, "")
        }
    })
    .await;
    let hooks = async |group: u32| {
        send!(
            client
                .api
                .scaling
                .describe_lifecycle_hooks()
                .auto_scaling_group_name(group.to_string())
        )
    };
    assert_eq!(try_join_all((0..120).map(hooks)).await.unwrap().len(), 120);
}

#[tokio::test]
async fn a_listing_starts_over_if_one_of_its_resources_has_gone() {
    let mut is_listed = true;
    let client = fake::client(move |action, _| {
        if std::mem::take(&mut is_listed) {
            query_error(
                400,
                "LoadBalancerNotFound",
                "One or more load balancers not found",
            )
        } else {
            query_reply(action, "")
        }
    })
    .await;
    relist(async || send!(client.api.elb.describe_tags().resource_arns("a")))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_call_is_logged_with_its_outcome_and_without_its_body() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let ours = Targets::new().with_target("windlass_aws", tracing::Level::TRACE);
    let lines = tracing_subscriber::fmt::layer().with_writer(log.reopen().unwrap());
    let subscriber = tracing_subscriber::registry().with(lines).with(ours);
    tracing::subscriber::set_global_default(subscriber).unwrap();

    let client = fake::client(|_, _| ec2_error(400, "InvalidParameterValue")).await;
    send!(client.api.ec2.run_instances().user_data("top-secret")).unwrap_err();

    let log = std::fs::read_to_string(log.path()).unwrap();
    let expected = r#"service="EC2" action="RunInstances" outcome="failed" status=400 request_id="id-of-RunInstances" attempts=1 duration="#;
    assert!(
        log.contains(expected) && !log.contains("top-secret"),
        "{log}"
    );
}
