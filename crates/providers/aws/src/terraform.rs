//! The model as a Terraform module. Each look-up is a data source, and the publication is an object in the store.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};
use windlass_plan::Desired;
use windlass_plan::reference::reference;
use windlass_spec::Cluster;
use windlass_spec::aws::Aws;
use windlass_terraform::{Block, Module, expression};

use crate::borrowed::{Image, aws_name, is_zone_id, needs_gateway};
use crate::model::{API, BASTION, Facts, Places};
use crate::properties::{Read, reshaped};
use crate::resources::balancers::BALANCER;
use crate::resources::dns::ZONE;
use crate::resources::firewall::SECURITY_GROUP;
use crate::resources::groups::GROUP;
use crate::resources::iam::{ISSUER, ROLE};
use crate::resources::network::VPC;
use crate::resources::subnets::SUBNET;
use crate::resources::{Owner, kind_of};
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
pub(crate) fn sources(cluster: &Cluster, aws: &Aws) -> (Facts, Vec<Block>) {
    let mut facts = Facts {
        account: reference("account#account_id"),
        gateway: reference("gateway"),
        zone: reference(format!("{ZONE}#zone_id")),
        ..Facts::default()
    };
    let mut blocks = vec![source("account", "aws_caller_identity", "own", json!({}))];
    for fleet in &aws.groups {
        let identity = format!("image {}", fleet.image.replace('#', ""));
        if facts
            .images
            .insert(
                fleet.image.clone(),
                (
                    reference(&identity),
                    reference(format!("{identity}#root_device_name")),
                ),
            )
            .is_some()
        {
            continue;
        }
        let (label, parameter) = (
            fleet.image.rsplit('/').next().unwrap_or_default(),
            format!("{identity} parameter"),
        );
        let (owner, filter) = match Image::parse(&fleet.image).in_partition(aws.place.partition().0)
        {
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
        let filters = [filter, only("architecture", aws_name(fleet.architecture))];
        let body = json!({ "owners": owner, "most_recent": owner.is_some(), "include_deprecated": true, "filter": filters });
        blocks.push(source(&identity, "aws_ami", label, body));
    }
    if let Some(vpc) = aws.place.network_id.as_ref().filter(|_| needs_gateway(aws)) {
        blocks.push(source(
            "gateway",
            "aws_internet_gateway",
            "borrowed",
            json!({ "filter": only("attachment.vpc-id", vpc) }),
        ));
    }
    if let Some(zone) = aws.place.dns.as_ref().filter(|_| aws.api_name.is_some()) {
        // A data source can't search, so without `dnsZone` it is taken to be the parent of the cluster's name.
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
    (facts, blocks)
}

pub(crate) fn module(
    cluster: &Cluster,
    aws: &Aws,
    owner: &Owner,
    desired: &[Desired],
    mut blocks: Vec<Block>,
    places: &Places,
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
        let (text, label) = (
            body.to_string(),
            body["tags"]
                .text("Name")
                .unwrap_or(resource.id.name.clone()),
        );
        // A reference orders them already, and a group need not wait for every rule.
        let needs = resource
            .needs
            .iter()
            .filter(|id| id.kind != crate::resources::firewall::RULE)
            .map(ToString::to_string);
        let needs = needs
            .filter(|identity| !text.contains(&format!("«{identity}»")))
            .collect();
        body.as_object_mut()
            .into_iter()
            .for_each(|own| own.retain(|_, value| !value.is_null()));
        let block = Block {
            identity: resource.id.to_string(),
            label,
            body,
            needs,
            ..Block::default()
        };
        let own = kind_of(&resource.id)?.terraform(block, owner);
        before_publishing.extend(
            own.iter()
                .filter(|_| [ROLE, GROUP].contains(&resource.id.kind))
                .map(|own| own.identity.clone()),
        );
        blocks.extend(own);
    }
    let (bucket, path) = places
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
                &json!({ "region": aws.place.region }),
                &[],
                extra["providerExtraConfig"].clone(),
            ),
        ),
        (
            "aws".into(),
            reshaped(
                &json!({ "alias": "files", "region": places.region }),
                &[],
                extra["filesProviderExtraConfig"].clone(),
            ),
        ),
    ];
    let borrowed = aws
        .subnets
        .iter()
        .filter(|own| own.id.is_some())
        .map(|own| {
            (
                "aws_subnet".into(),
                format!("{}.{}", own.name, cluster.name),
            )
        });
    let (required, outputs) = (
        vec![["aws", "hashicorp/aws", ">= 6.0, < 7.0"].map(String::from)],
        outputs(cluster, aws, desired),
    );
    Ok(Module {
        required,
        providers,
        blocks,
        outputs,
        borrowed: borrowed.collect(),
        ..Module::default()
    })
}

fn outputs(cluster: &Cluster, aws: &Aws, desired: &[Desired]) -> Vec<(String, Value)> {
    let of = |kind: &'static str| desired.iter().filter(move |own| own.id.kind == kind);
    let by_name = |kind, attribute: &str| -> Value {
        of(kind)
            .map(|own| (&own.id.name, reference(format!("{}#{attribute}", own.id))))
            .collect()
    };
    let balancer = |start: &str| {
        of(BALANCER)
            .find(|own| own.id.name.starts_with(start))
            .map(|own| reference(format!("{}#dns_name", own.id)))
    };
    let subnet = |own: &windlass_spec::aws::Subnet| {
        let ours = of(SUBNET)
            .find(|other| other.properties["cidr_block"] == json!(own.range))
            .map(|own| reference(&own.id));
        (own.name.clone(), json!(own.id.clone().or(ours)))
    };
    let all = [
        ("cluster_name", json!(cluster.name)),
        ("region", json!(aws.place.region)),
        (
            "vpc_id",
            json!(
                aws.place
                    .network_id
                    .clone()
                    .or(of(VPC).next().map(|own| reference(&own.id)))
            ),
        ),
        ("subnet_ids", aws.subnets.iter().map(subnet).collect()),
        ("security_group_ids", by_name(SECURITY_GROUP, "id")),
        ("role_arns", by_name(ROLE, "arn")),
        (
            "autoscaling_group_names",
            of(GROUP)
                .map(|own| (own.properties["tags"].word(tags::GROUP), reference(&own.id)))
                .collect(),
        ),
        ("api_host", json!(aws.api_name.clone().or(balancer(API)))),
        ("bastion_host", json!(balancer(BASTION))),
        (
            "oidc_provider_arn",
            json!(of(ISSUER).next().map(|own| reference(&own.id))),
        ),
    ];
    all.into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| (name.into(), value))
        .collect()
}
