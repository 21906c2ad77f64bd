//! The files of `--target terraform`, applied with OpenTofu.

use std::fs;

use windlass_testkit::aws::Aws;
use windlass_testkit::{Outcome, tofu};

use crate::resources::named;
use crate::{account, assert_settled, shapes};

/// Writes the Terraform files and returns their text. It asserts that this calls no service but S3.
fn write(aws: &Aws) -> String {
    let earlier = aws.proxy().calls.len();
    aws.rig
        .windlass("update cluster --target terraform --out out")
        .ok();
    assert_eq!(
        aws.proxy().calls[earlier..]
            .iter()
            .find(|call| !call.starts_with("s3:")),
        None
    );
    fs::read_to_string(aws.rig.path("out/kubernetes.tf")).unwrap()
}

fn run(aws: &Aws, words: &str) -> Outcome {
    tofu::run(aws.rig.command("env"), "aws", &aws.rig.path("out"), words)
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn terraform_builds_what_the_direct_target_builds_and_a_new_address_destroys_nothing() {
    tofu::fetch(&["aws"]);
    let aws = account("1.example.test");
    aws.create_zone("example.test");
    shapes::private(&aws);
    let settings = "--set spec.target.terraform.filesProviderExtraConfig=s3_use_path_style=true";
    aws.rig.windlass(&format!("edit cluster {settings}")).ok();
    let text = write(&aws);
    assert!(text == write(&aws) && !text.contains("PRIVATE KEY"));
    let is_published = || {
        aws.request(
            "s3",
            "GET",
            "/state/windlass/1.example.test/proposal.json",
            &[],
            "",
        )
        .is_ok()
    };
    assert!(!is_published());
    run(&aws, "fmt -check -diff").ok();
    run(&aws, "init").ok();
    run(&aws, "apply -auto-approve -parallelism=30").ok();
    assert!(is_published());
    assert_settled(&aws);

    let before = aws.account();
    aws.rig
        .windlass("edit cluster --set spec.subnets[3].name=renamed")
        .ok();
    assert!(write(&aws).contains("from = aws_subnet.utility-b-1-example-test\n"));
    let plan = run(&aws, "apply -auto-approve -refresh=false").ok();
    assert!(
        plan.contains("moved from aws_subnet.utility-b")
            && plan.contains("0 added")
            && plan.contains("0 destroyed"),
        "{plan}"
    );
    assert!(
        aws.account()["ec2"]
            .as_object()
            .unwrap()
            .keys()
            .eq(before["ec2"].as_object().unwrap().keys())
    );
    assert_settled(&aws);

    // Other people's tags stay, and a label that was removed from the manifest is removed.
    let vpc = named(&aws, "ec2", "vpc-", "1.");
    aws.answer(&format!(
        "ec2 CreateTags ResourceId.1={vpc} Tag.1.Key=foreign-on-vpc Tag.1.Value=1"
    ));
    aws.answer(
        "iam TagRole RoleName=nodes.1.example.test Tags.member.1.Key=foreign-on-role \
             Tags.member.1.Value=1",
    );
    aws.answer(
        "autoscaling CreateOrUpdateTags Tags.member.1.ResourceId=nodes.1.example.test Tags.member.1.ResourceType=auto-scaling-group \
         Tags.member.1.Key=foreign-on-group Tags.member.1.Value=1 Tags.member.1.PropagateAtLaunch=false",
    );
    aws.rig
        .windlass("edit cluster --unset spec.cloudLabels")
        .ok();
    write(&aws);
    let plan = run(
        &aws,
        "plan -target=aws_autoscaling_group.nodes-1-example-test",
    )
    .ok();
    let shown = [
        "aws_vpc.",
        "aws_iam_role.nodes",
        "aws_autoscaling_group.nodes",
        "- \"team\"",
    ];
    assert!(shown.iter().all(|part| plan.contains(part)), "{plan}");
    assert!(
        !plan
            .lines()
            .any(|line| line.trim_start().starts_with('-') && line.contains("foreign-on")),
        "{plan}"
    );

    run(&aws, "plan -destroy -refresh=false").fails_with(&["prevent_destroy"]);
}
