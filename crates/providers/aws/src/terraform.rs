//! The model as a Terraform module. Each look-up is a data source, and the publication is an object
//! in the store.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use windlass_plan::Desired;
use windlass_plan::reference::reference;
use windlass_spec::Cluster;
use windlass_spec::aws::Aws;
use windlass_terraform::{Block, Module, expression};

use crate::kind::{Kind, is_one_of};
use crate::lookups::dns_zone::is_zone_id;
use crate::lookups::images::{Image, aws_name};
use crate::lookups::shared_vpc::needs_gateway;
use crate::model::{Lookups, StoreUrls};
use crate::names::{API, BASTION};
use crate::properties::{Read, drop_nulls, reshaped};
use crate::resources::dns::ZONE;
use crate::resources::driver::Owner;
use crate::resources::driver_for;
use crate::{kms, tags};

fn source(identity: &str, kind: &str, label: &str, body: Value) -> Block {
    Block {
        identity: identity.into(),
        kind: format!("data.{kind}"),
        label: label.into(),
        body,
        ..Block::default()
    }
}

fn only(name: &str, value: &str) -> Value {
    json!({ "name": name, "values": [value] })
}

/// The facts, as references to these data sources.
pub(crate) fn sources(cluster: &Cluster, aws: &Aws) -> (Lookups, Vec<Block>) {
    let mut looked_up = Lookups {
        account: reference("account#account_id"),
        gateway: reference("gateway"),
        zone: reference(format!("{ZONE}#zone_id")),
        ..Lookups::default()
    };
    let mut blocks = vec![source("account", "aws_caller_identity", "own", json!({}))];
    for group in &aws.groups {
        let identity = format!("image {}", group.image.replace('#', ""));
        if looked_up
            .images
            .insert(
                group.image.clone(),
                (
                    reference(&identity),
                    reference(format!("{identity}#root_device_name")),
                ),
            )
            .is_some()
        {
            continue;
        }
        let label = group.image.rsplit('/').next().unwrap_or_default();
        let parameter = format!("{identity} parameter");
        let (owner, filter) =
            match Image::parse(&group.image).in_partition(aws.location.partition().0) {
                Image::Id(id) => (None, only("image-id", id)),
                Image::Named(owner, name) => (Some([owner]), only("name", name)),
                Image::Parameter(name) => {
                    blocks.push(source(
                        &parameter,
                        "aws_ssm_parameter",
                        label,
                        json!({ "name": name }),
                    ));
                    (
                        None,
                        only(
                            "image-id",
                            &reference(format!("{parameter}#insecure_value")),
                        ),
                    )
                }
            };
        let filters = [filter, only("architecture", aws_name(group.architecture))];
        let body = json!({ "owners": owner, "most_recent": owner.is_some(), "include_deprecated": true, "filter": filters });
        blocks.push(source(&identity, "aws_ami", label, body));
    }
    if let Some(vpc) = aws
        .location
        .network_id
        .as_ref()
        .filter(|_| needs_gateway(aws))
    {
        blocks.push(source(
            "gateway",
            "aws_internet_gateway",
            "borrowed",
            json!({ "filter": only("attachment.vpc-id", vpc) }),
        ));
    }
    if let Some(zone) = aws.location.dns.as_ref().filter(|_| aws.api_name.is_some()) {
        // A data source can't search, so without `dnsZone` it is taken to be the parent of the
        // cluster's name.
        let is_given = cluster.addons.spec["dnsZone"].is_string();
        let name = zone
            .name
            .split_once('.')
            .map(|(_, parent)| parent)
            .filter(|parent| !is_given && parent.contains('.'))
            .unwrap_or(&zone.name);
        let body = if is_zone_id(zone) {
            json!({ "zone_id": zone.name })
        } else {
            json!({ "name": name, "private_zone": zone.is_private })
        };
        blocks.push(source(ZONE, "aws_route53_zone", "borrowed", body));
    }
    (looked_up, blocks)
}

pub(crate) fn module(
    cluster: &Cluster,
    aws: &Aws,
    owner: &Owner,
    desired: &[Desired],
    mut blocks: Vec<Block>,
    urls: &StoreUrls,
    proposal: &str,
) -> Result<Module> {
    let mut before_publishing = BTreeSet::new();
    for resource in desired {
        let mut body = resource.properties.clone();
        if let Some(alias) = kms::alias_of_volume(resource) {
            let identity = format!("key of {}", resource.id);
            blocks.push(source(
                &identity,
                "aws_kms_key",
                &resource.id.name,
                json!({ "key_id": alias }),
            ));
            body["kms_key_id"] = json!(reference(format!("{identity}#arn")));
        }
        let text = body.to_string();
        let label = body["tags"]
            .text("Name")
            .unwrap_or(resource.id.name.clone());
        // A reference orders them already, and a group need not wait for every rule.
        let needs = resource
            .needs
            .iter()
            .filter(|id| id.kind != Kind::SecurityGroupRule)
            .map(ToString::to_string);
        let needs = needs
            .filter(|identity| !text.contains(&format!("«{identity}»")))
            .collect();
        drop_nulls(&mut body);
        let block = Block {
            identity: resource.id.to_string(),
            label,
            body,
            needs,
            ..Block::default()
        };
        let of_resource = driver_for(&resource.id)?.terraform(block, owner);
        before_publishing.extend(
            of_resource
                .iter()
                .filter(|_| is_one_of(resource.id.kind, &[Kind::Role, Kind::AutoScalingGroup]))
                .map(|block| block.identity.clone()),
        );
        blocks.extend(of_resource);
    }
    let (bucket, path) = urls
        .state
        .trim_start_matches("s3://")
        .split_once('/')
        .unwrap_or_default();
    blocks.push(Block {
        identity: "publication".into(),
        kind: "aws_s3_object".into(),
        label: "publication".into(),
        body: json!({ "provider": expression("aws.files"), "bucket": bucket, "key": format!("{path}/proposal.json"), "content": proposal }),
        needs: before_publishing.into_iter().collect(),
        ..Block::default()
    });
    let extra = &cluster.addons.spec["target"]["terraform"];
    let providers = vec![
        (
            "aws".into(),
            reshaped(
                &json!({ "region": aws.location.region }),
                &[],
                extra["providerExtraConfig"].clone(),
            ),
        ),
        (
            "aws".into(),
            reshaped(
                &json!({ "alias": "files", "region": urls.region }),
                &[],
                extra["filesProviderExtraConfig"].clone(),
            ),
        ),
    ];
    let shared = aws
        .subnets
        .iter()
        .filter(|subnet| subnet.id.is_some())
        .map(|subnet| {
            (
                "aws_subnet".into(),
                format!("{}.{}", subnet.name, cluster.name),
            )
        });
    let required = vec![["aws", "hashicorp/aws", ">= 6.0, < 7.0"].map(String::from)];
    let outputs = outputs(cluster, aws, desired);
    Ok(Module {
        required,
        providers,
        blocks,
        outputs,
        shared: shared.collect(),
        ..Module::default()
    })
}

fn outputs(cluster: &Cluster, aws: &Aws, desired: &[Desired]) -> Vec<(String, Value)> {
    let of = |kind: Kind| {
        desired
            .iter()
            .filter(move |resource| resource.id.kind == kind)
    };
    let by_name = |kind, attribute: &str| -> Value {
        of(kind)
            .map(|resource| {
                (
                    &resource.id.name,
                    reference(format!("{}#{attribute}", resource.id)),
                )
            })
            .collect()
    };
    let balancer = |start: &str| {
        of(Kind::LoadBalancer)
            .find(|resource| resource.id.name.starts_with(start))
            .map(|resource| reference(format!("{}#dns_name", resource.id)))
    };
    let subnet = |subnet: &windlass_spec::aws::Subnet| {
        let ours = of(Kind::Subnet)
            .find(|other| other.properties["cidr_block"] == json!(subnet.range))
            .map(|resource| reference(&resource.id));
        (subnet.name.clone(), json!(subnet.id.clone().or(ours)))
    };
    let all = [
        ("cluster_name", json!(cluster.name)),
        ("region", json!(aws.location.region)),
        (
            "vpc_id",
            json!(
                aws.location
                    .network_id
                    .clone()
                    .or(of(Kind::Vpc).next().map(|vpc| reference(&vpc.id)))
            ),
        ),
        ("subnet_ids", aws.subnets.iter().map(subnet).collect()),
        ("security_group_ids", by_name(Kind::SecurityGroup, "id")),
        ("role_arns", by_name(Kind::Role, "arn")),
        (
            "autoscaling_group_names",
            of(Kind::AutoScalingGroup)
                .map(|group| {
                    (
                        group.properties["tags"].text_or_empty(tags::GROUP),
                        reference(&group.id),
                    )
                })
                .collect(),
        ),
        ("api_host", json!(aws.api_name.clone().or(balancer(API)))),
        ("bastion_host", json!(balancer(BASTION))),
        (
            "oidc_provider_arn",
            json!(
                of(Kind::OidcProvider)
                    .next()
                    .map(|issuer| reference(&issuer.id))
            ),
        ),
    ];
    all.into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.into(), value))
        .collect()
}
