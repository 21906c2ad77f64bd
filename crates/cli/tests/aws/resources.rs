//! Creating, repairing and deleting every kind of resource, and leaving other people's resources
//! alone.

use serde_json::Value;
use windlass_testkit::aws::Aws;

use crate::{account, assert_same, assert_settled, shapes};

/// Returns the id of the first resource of `kind` whose id starts with `id` and whose tag `Name`
/// starts with `name`.
pub fn named(aws: &Aws, kind: &str, id: &str, name: &str) -> String {
    let has_name = |resource: &Value| {
        [resource, &resource["tags"]].iter().any(|tags| {
            tags["Name"]
                .as_str()
                .is_some_and(|tag| tag.starts_with(name))
        })
    };
    aws.account()[kind]
        .as_object()
        .unwrap()
        .iter()
        .find(|(listed, resource)| listed.starts_with(id) && has_name(resource))
        .unwrap()
        .0
        .clone()
}

/// Kills an apply that has created some resources, but no Auto Scaling group yet.
fn kill_apply(aws: &Aws) {
    let mut child = aws.run_until("update cluster --yes", "ec2:AuthorizeSecurityGroupIngress");
    windlass_testkit::host::kill(&mut child, false);
    aws.proxy().stalls_at = None;
    aws.rig.windlass("unlock --yes").ok();
}

/// Changes resources behind Windlass's back, and asserts that a plan shows each change.
fn drift(aws: &Aws) {
    let name = &aws.rig.name;
    let group = named(aws, "securityGroups", "sg-", "masters");
    let rule = aws.call(
        "ec2 DescribeSecurityGroupRules Filter.1.Name=tag:Name Filter.1.Value.1=masters*masters*",
        "securityGroupRuleId",
    );
    aws.call(
        &format!("ec2 RevokeSecurityGroupIngress GroupId={group} SecurityGroupRuleId.1={rule}"),
        "",
    );
    aws.call(
        &format!(
            "ec2 DeleteRoute RouteTableId={} DestinationCidrBlock=0.0.0.0/0",
            named(aws, "routeTables", "rtb-", name)
        ),
        "",
    );
    aws.call(
        &format!("iam DeleteRolePolicy RoleName=masters.{name} PolicyName=windlass"),
        "",
    );
    aws.call(
        &format!(
            "autoscaling UpdateAutoScalingGroup AutoScalingGroupName=cp.masters.{name} MaxSize=9"
        ),
        "",
    );
    aws.call(
        &format!("ec2 CreateTags ResourceId.1={group} Tag.1.Key=Name Tag.1.Value=other"),
        "",
    );
    let plan = aws.rig.windlass("update cluster").ok();
    for part in [
        "rule masters to masters all",
        "routes.0.0.0.0/0: (none)",
        "policies.windlass",
        "max_size: 9 -> 1",
        "tags.Name: other",
    ] {
        assert!(plan.contains(part), "{part}: {plan}");
    }
}

/// Applies, repairs and deletes a cluster twice: once undisturbed, and once after a kill and with
/// failing calls.
fn apply_repair_and_delete(shape: fn(&Aws)) {
    let aws = account("shape.example.test");
    aws.create_zone("example.test");
    shape(&aws);
    let before = aws.account();
    let manifest = aws.rig.windlass("get -o yaml").ok();
    for with_failures in [false, true] {
        if with_failures {
            std::fs::write(aws.rig.path("cluster.yaml"), &manifest).unwrap();
            aws.rig.windlass("create -f cluster.yaml").ok();
            kill_apply(&aws);
            assert!(aws.account() != before && aws.account()["groups"] == before["groups"]);
            aws.proxy().fails_one_in = Some(5);
        }
        aws.rig.windlass("update cluster --yes").ok();
        assert_settled(&aws);
        drift(&aws);
        aws.rig.windlass("update cluster --yes").ok();
        assert_settled(&aws);
        aws.rig.windlass("delete cluster --yes").ok();
        aws.proxy().fails_one_in = None;
        assert_same(&before, &aws.account());
    }
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_public_network_is_applied_repaired_and_deleted_whatever_fails() {
    apply_repair_and_delete(shapes::public);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_private_network_is_applied_repaired_and_deleted_whatever_fails() {
    apply_repair_and_delete(shapes::private);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_shared_network_is_applied_repaired_and_deleted_whatever_fails() {
    apply_repair_and_delete(shapes::shared);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn only_what_is_provably_the_clusters_is_changed_or_deleted() {
    let aws = account("own.example.test");
    let rig = &aws.rig;
    let name = &rig.name;
    aws.create_zone("example.test");
    let before = aws.account();
    shapes::public(&aws);
    aws.call(
        &format!("iam CreateRole RoleName=nodes.{name} AssumeRolePolicyDocument={{}}"),
        "",
    );
    rig.windlass("update cluster --yes")
        .fails_with(&["role nodes.own.example.test exists but does not belong"]);
    aws.call(&format!("iam DeleteRole RoleName=nodes.{name}"), "");
    assert_same(&before, &aws.account());
    rig.windlass("update cluster --yes").ok();

    // An autoscaler's size stays, a removed CIDR is revoked, and only a change of the machines'
    // settings makes them outdated.
    aws.call(
        &format!(
            "autoscaling SetDesiredCapacity AutoScalingGroupName=nodes.{name} DesiredCapacity=3"
        ),
        "",
    );
    rig.windlass("edit ig nodes --set spec.maxSize=4").ok();
    rig.windlass("edit cluster --unset spec.sshAccess").ok();
    let plan = rig.windlass("update cluster --yes -o json").json();
    assert!(
        plan["staleNodes"].as_array().unwrap().is_empty()
            && !aws.account().to_string().contains("198.51.100"),
        "{plan}"
    );
    assert_eq!(
        aws.account()["groups"][format!("nodes.{name}")]["desired"],
        3
    );
    rig.windlass("edit ig nodes --set spec.machineType=t3.large")
        .ok();
    assert!(
        rig.windlass("update cluster --yes")
            .ok()
            .contains("spec.machineType: t3.medium -> t3.large")
    );
    let instances = rig.windlass("get instances -o json").json();
    assert_eq!(
        instances
            .as_array()
            .unwrap()
            .iter()
            .filter(|instance| instance["needsUpdate"] == true)
            .count(),
        3
    );
    rig.windlass("edit ig nodes --set spec.machineType=t4g.large --set spec.image=ami-0a1")
        .ok();
    rig.windlass("update cluster --yes")
        .fails_with(&["ami-0a1 is for x86_64, and t4g.large is arm64"]);
    rig.windlass("edit ig nodes --unset spec.image").ok();
    rig.windlass("update cluster --yes")
        .fails_with(&["spec.assets.agents.urlArm64"]);

    // What the cluster's controllers have created is deleted. Another cluster's load balancer and
    // somebody's VPC peering are not.
    let vpc = named(&aws, "ec2", "vpc-", name);
    let subnet = named(&aws, "ec2", "subnet-", "a.");
    let nodes = named(&aws, "securityGroups", "sg-", "nodes");
    let group = aws.create_classic_load_balancer(name, "service", &subnet);
    aws.call(
        &format!(
            "ec2 AuthorizeSecurityGroupIngress GroupId={nodes} IpPermissions.1.IpProtocol=-1 \
             IpPermissions.1.Groups.1.GroupId={group}"
        ),
        "",
    );
    let their_group = aws.create_classic_load_balancer("another", "theirs", &subnet);
    let other = aws.call("ec2 CreateVpc CidrBlock=10.7.0.0/16", "vpcId");
    let peering = aws.call(
        &format!("ec2 CreateVpcPeeringConnection VpcId={other} PeerVpcId={vpc}"),
        "vpcPeeringConnectionId",
    );
    let preview = rig.windlass("delete cluster").ok();
    assert!(
        preview.contains(&group) && preview.contains("classic-balancer service"),
        "{preview}"
    );
    rig.windlass("delete cluster --yes").fails_with(&[
        "can't delete subnet",
        "still in use by load balancer theirs",
    ]);
    aws.call("elb DeleteLoadBalancer LoadBalancerName=theirs", "");
    aws.call(
        &format!("ec2 DeleteSecurityGroup GroupId={their_group}"),
        "",
    );
    rig.windlass("delete cluster --yes")
        .fails_with(&["can't delete vpc", &peering]);
    aws.call(
        &format!("ec2 DeleteVpcPeeringConnection VpcPeeringConnectionId={peering}"),
        "",
    );
    rig.windlass("delete cluster --yes").ok();
    aws.call(&format!("ec2 DeleteVpc VpcId={other}"), "");
    assert_same(&before, &aws.account());
}
