//! The association of the cluster's VPC with a private Route 53 zone.

use crate::{account, assert_settled};

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_clusters_vpc_is_associated_with_its_private_zone_for_as_long_as_it_exists() {
    let aws = account("private.example.test");
    let office = aws.call("ec2 CreateVpc CidrBlock=10.9.0.0/16", "vpcId");
    let route53 = |method: &str, path: &str, body: &str| {
        aws.request(
            "route53",
            method,
            &format!("/2013-04-01/{path}"),
            &[("content-type", "text/xml")],
            body,
        )
        .unwrap()
    };
    let request = format!(
        "<CreateHostedZoneRequest><Name>example.test</Name><CallerReference>a</CallerReference>\
         <VPC><VPCRegion>us-east-1</VPCRegion><VPCId>{office}</VPCId></VPC>\
         <HostedZoneConfig><PrivateZone>true</PrivateZone></HostedZoneConfig></CreateHostedZoneRequest>"
    );
    let created = route53("POST", "hostedzone", &request);
    let zone = created
        .split_once("/hostedzone/")
        .unwrap()
        .1
        .split('<')
        .next()
        .unwrap();
    let vpcs = || {
        let described = route53("GET", &format!("hostedzone/{zone}"), "");
        Vec::from_iter(
            described
                .split("<VPCId>")
                .skip(1)
                .map(|rest| rest.split('<').next().unwrap().to_owned()),
        )
    };

    aws.rig
        .windlass("create cluster --cloud aws --zones us-east-1a --dns private --yes")
        .ok();
    assert_settled(&aws);
    assert_eq!(vpcs().len(), 2);
    aws.rig
        .windlass("update cluster --target terraform --out files")
        .ok();
    let files = std::fs::read_to_string(aws.rig.path("files/kubernetes.tf")).unwrap();
    assert!(
        files.contains(r#"resource "aws_route53_zone_association""#),
        "{files}"
    );

    aws.rig.windlass("delete cluster --yes").ok();
    assert_eq!(vpcs(), [office]);
}
