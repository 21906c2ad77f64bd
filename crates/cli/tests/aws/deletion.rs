//! Which of the resources that controllers create `delete cluster` deletes, and which it leaves.

use windlass_testkit::aws::Aws;
use windlass_testkit::host;

use crate::{account, assert_same, shapes};

const NAME: &str = "twin";

fn load_balancer_names(aws: &Aws) -> Vec<String> {
    let account = aws.account();
    let listed = account["balancers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|id| id.as_str().unwrap());
    // The name of a network load balancer is in its ARN.
    let mut names: Vec<String> = listed
        .map(|id| id.split('/').nth(2).unwrap_or(id).to_owned())
        .collect();
    names.sort();
    names
}

fn create_classic_load_balancer(aws: &Aws, name: &str, subnet: &str, instance: &str) -> String {
    let group = aws.create_classic_load_balancer(NAME, name, subnet);
    aws.answer(&format!(
        "elb RegisterInstancesWithLoadBalancer LoadBalancerName={name} \
         Instances.member.1.InstanceId={instance}"
    ));
    group
}

/// Creates a network load balancer with a listener and a target group, as the cloud controller
/// does. Its tags have only the cluster's name.
fn create_network_load_balancer(aws: &Aws, name: &str, vpc: &str, subnet: &str, instance: &str) {
    let tag = format!("Tags.member.1.Key=kubernetes.io/cluster/{NAME} Tags.member.1.Value=owned");
    let load_balancer = format!(
        "elbv2 CreateLoadBalancer Name={name} Type=network Subnets.member.1={subnet} {tag}"
    );
    let load_balancer = aws.call(&load_balancer, "LoadBalancerArn");
    let targets =
        format!("elbv2 CreateTargetGroup Name={name} Protocol=TCP Port=80 VpcId={vpc} {tag}");
    let targets = aws.call(&targets, "TargetGroupArn");
    aws.answer(&format!(
        "elbv2 RegisterTargets TargetGroupArn={targets} Targets.member.1.Id={instance}"
    ));
    aws.answer(&format!(
        "elbv2 CreateListener LoadBalancerArn={load_balancer} Protocol=TCP Port=80 \
         DefaultActions.member.1.Type=forward DefaultActions.member.1.TargetGroupArn={targets}"
    ));
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn volumes_and_the_load_balancers_of_another_cluster_with_the_same_name_outlive_the_cluster() {
    let aws = account(NAME);
    let rig = &aws.rig;
    let vpc = aws.call("ec2 CreateVpc CidrBlock=10.9.0.0/16", "vpcId");
    let subnet =
        format!("ec2 CreateSubnet VpcId={vpc} CidrBlock=10.9.0.0/24 AvailabilityZone=us-east-1a");
    let subnet = aws.call(&subnet, "subnetId");
    let foreign_instance =
        format!("ec2 RunInstances ImageId=ami-0a1 MinCount=1 MaxCount=1 SubnetId={subnet}");
    let foreign_instance = aws.call(&foreign_instance, "instanceId");
    shapes::declare(
        &aws,
        &format!(
            "
            spec:
              networkID: {vpc}
              networkCIDR: 10.9.0.0/16
              topology: {{dns: {{type: None}}}}
              awsLoadBalancerController: {{enabled: true}}
              subnets: [{{name: a, zone: us-east-1a, id: {subnet}}}]
            groups:
              cp: {{role: ControlPlane, subnets: [a]}}
              nodes: {{role: Node, minSize: 1, maxSize: 1}}"
        ),
    );
    rig.windlass("update cluster --yes").ok();
    let account = aws.account();
    let mut instances = account["instances"].as_object().unwrap().iter();
    let (node, facts) = instances
        .find(|(_, facts)| facts["tags"]["k8s.io/role/node"] == "1")
        .unwrap();
    let id = facts["tags"]["windlass/cluster-id"].as_str().unwrap();
    let addons = rig.windlass("get addons -o json").json();
    let controller = addons
        .as_array()
        .unwrap()
        .iter()
        .find(|addon| addon["name"] == "aws-load-balancer-controller");
    assert_eq!(
        controller.unwrap()["values"]["defaultTags"]["windlass/made-by"],
        id
    );

    let our_group = create_classic_load_balancer(&aws, "our-classic", &subnet, node);
    let their_group =
        create_classic_load_balancer(&aws, "their-classic", &subnet, &foreign_instance);
    create_network_load_balancer(&aws, "our-network", &vpc, &subnet, node);
    create_network_load_balancer(&aws, "their-network", &vpc, &subnet, &foreign_instance);
    aws.create_classic_load_balancer(NAME, "idle", &subnet);
    aws.create_classic_load_balancer(NAME, "with-our-id", &subnet);
    aws.answer(&format!(
        "elb AddTags LoadBalancerNames.member.1=with-our-id Tags.member.1.Key=windlass/made-by \
         Tags.member.1.Value={id}"
    ));
    let create_volume = |claim: &str, cluster_id: Option<&str>| {
        let mut tags = vec![
            ("KubernetesCluster", NAME),
            ("kubernetes.io/cluster/twin", "owned"),
            ("CSIVolumeName", "pvc-1"),
            ("kubernetes.io/created-for/pvc/namespace", "shop"),
            ("kubernetes.io/created-for/pvc/name", claim),
        ];
        tags.extend(cluster_id.map(|id| ("windlass/made-by", id)));
        aws.create_volume(&tags)
    };
    let ours = create_volume("database", Some(id));
    let theirs = create_volume("theirs", Some("another"));
    let without_id = create_volume("unknown", None);
    let exists = |volume: &String| aws.account()["volumes"][volume].is_object();

    // This is a cluster of the same name, in a second store, that exists only as Terraform files.
    let before = aws.account();
    aws.request("s3", "PUT", "/second", &[], "").unwrap();
    rig.windlass("create -f cluster.yaml --state s3://second")
        .ok();
    rig.windlass("update cluster --target terraform --out out --state s3://second")
        .ok();
    let listing = rig
        .windlass("delete cluster --delete-volumes --yes --state s3://second")
        .ok();
    assert!(
        listing.contains(&format!("our-classic: it sends traffic to {node}")),
        "{listing}"
    );
    assert_same(&before, &aws.account());

    // By the time of the kill, the instances that proved who owns the load balancers have been
    // terminated.
    let mut killed = aws.run_until(
        "delete cluster --yes",
        "elasticloadbalancing:DeleteTargetGroup",
    );
    host::kill(&mut killed, false);
    aws.proxy().stalls_at = None;
    assert!(aws.account()["instances"][node].is_null());
    let listing = rig.windlass("delete cluster --delete-backups --yes").ok();
    assert_eq!(
        load_balancer_names(&aws),
        ["idle", "their-classic", "their-network"]
    );
    let account = aws.account();
    assert!(
        account["securityGroups"][&our_group].is_null()
            && account["securityGroups"][&their_group].is_object()
    );
    assert_eq!(account["targetGroups"].as_object().unwrap().len(), 1);
    for part in [
        "classic-balancer idle:",
        "their-network",
        &ours,
        "shop/database",
        "shop/unknown",
    ] {
        assert!(listing.contains(part), "{part}: {listing}");
    }
    assert!(exists(&ours) && !listing.contains(&theirs), "{listing}");

    // The command that was printed for the old disks must not delete a new cluster of the same
    // name.
    rig.windlass("create -f cluster.yaml").ok();
    rig.windlass("update cluster --target terraform --out out")
        .ok();
    rig.windlass("delete cluster --delete-volumes --yes")
        .fails_with(&["nothing was deleted", "has left disks"]);
    rig.windlass("delete cluster --yes").ok();
    assert!(exists(&ours));

    rig.windlass("delete cluster --delete-volumes --yes").ok();
    assert_eq!(
        [&ours, &theirs, &without_id].map(exists),
        [false, true, true]
    );
    rig.windlass("delete cluster --delete-volumes --yes")
        .fails_with(&["there is no cluster twin"]);
}
