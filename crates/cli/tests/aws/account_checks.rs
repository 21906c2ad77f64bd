//! The checks of quotas, zones and buckets before a cluster's first apply.

use serde_json::{Value, json};
use windlass_testkit::aws::Aws;

use crate::{account, assert_same, assert_settled};

const VCPUS: &str = "L-1216C47A";
const ELASTIC_IPS: &str = "L-0263D0A3";
const VPCS: &str = "L-F678F1CE";

fn set_quotas(aws: &Aws, values: Value) {
    aws.request(
        "servicequotas",
        "POST",
        "/rig/quotas",
        &[],
        &values.to_string(),
    )
    .unwrap();
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_first_apply_changes_nothing_in_an_account_that_cannot_hold_the_cluster() {
    let aws = account("checked");
    let rig = &aws.rig;
    rig.windlass(
        "create cluster --cloud aws --zones us-east-1a,us-east-1e --topology private \
             --networking calico",
    )
    .ok();
    // The account has a default VPC, and us-east-1e has no t3 instances.
    set_quotas(&aws, json!({ VCPUS: 5, ELASTIC_IPS: 1, VPCS: 1 }));
    let before = aws.account();
    rig.windlass("update cluster --yes").fails_with(&[
        "vCPUs of standard On-Demand instances: the cluster needs 6",
        "Elastic IPs: the cluster needs 2",
        "--service-code vpc --quota-code L-F678F1CE --desired-value 2",
        "t3.medium of group nodes-us-east-1e is not offered in us-east-1e",
    ]);
    assert_same(&before, &aws.account());

    // These quotas only just hold the cluster, so its own usage must not be counted twice.
    set_quotas(&aws, json!({ VCPUS: 6, ELASTIC_IPS: 2, VPCS: 2 }));
    rig.windlass("edit ig nodes-us-east-1e --set spec.machineType=m4.large")
        .ok();
    rig.windlass("update cluster --yes").ok();
    let findings = rig.windlass("doctor").ok();
    assert!(
        findings.contains("Bucket state has no versioning"),
        "{findings}"
    );
    assert!(!findings.contains("could not be checked"), "{findings}");

    aws.proxy().calls.clear();
    assert_settled(&aws);
    assert!(
        !aws.proxy()
            .calls
            .iter()
            .any(|call| call.starts_with("servicequotas:"))
    );
}
