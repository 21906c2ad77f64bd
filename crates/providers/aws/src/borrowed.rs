//! What the cluster uses and does not own. It is looked up and checked, and never changed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use windlass_spec::Architecture;
use windlass_spec::aws::{Aws, DnsZone, SubnetKind};

use crate::api::{filter, if_found};
use crate::model::Facts;
use crate::properties::Read;
use crate::resources::Scope;

const AMAZON: &str = "137112412989";
const CANONICAL: &str = "099720109477";
/// The names by which kOps' users know the makers of images.
const OWNERS: [(&str, &str); 8] = [
    ("amazon", AMAZON),
    ("debian", "136693071363"),
    ("debian11", "136693071363"),
    ("flatcar", "075585003325"),
    ("kope.io", "383156758163"),
    ("redhat", "309956199498"),
    ("rocky", "792107900819"),
    ("ubuntu", CANONICAL),
];

pub(crate) enum Image<'a> {
    Id(&'a str),
    Parameter(&'a str),
    /// The newest of this owner and name.
    Named(&'a str, &'a str),
}

impl<'a> Image<'a> {
    pub fn parse(text: &'a str) -> Self {
        match (text.strip_prefix("ssm:"), text.split_once('/')) {
            (Some(parameter), _) => Self::Parameter(parameter),
            (None, None) if text.starts_with("ami-") => Self::Id(text),
            (None, None) => Self::Named("self", text),
            // Canonical's own names start with the word that stands for it.
            (None, Some(("ubuntu", rest))) if rest.starts_with("images") => {
                Self::Named(CANONICAL, text)
            }
            (None, Some((owner, name))) => {
                let known = OWNERS
                    .iter()
                    .find(|(alias, _)| *alias == owner.trim_end_matches(".com"));
                Self::Named(known.map_or(owner, |(_, id)| id), name)
            }
        }
    }

    /// A publisher has another account in each partition. The catalog and `OWNERS` name those of the commercial one.
    pub fn in_partition(self, partition: &str) -> Self {
        match (self, partition) {
            (Self::Named(CANONICAL, name), "aws-cn") => Self::Named("837727238323", name),
            (Self::Named(CANONICAL, name), "aws-us-gov") => Self::Named("513442679011", name),
            (Self::Named(AMAZON, name), _) if partition != "aws" => Self::Named("amazon", name),
            (image, _) => image,
        }
    }
}

pub(crate) fn aws_name(architecture: Architecture) -> &'static str {
    if architecture == Architecture::Arm64 {
        "arm64"
    } else {
        "x86_64"
    }
}

/// Whether a subnet of ours routes to the gateway of a borrowed VPC.
pub(crate) fn needs_gateway(aws: &Aws) -> bool {
    aws.place.network_id.is_some()
        && aws
            .subnets
            .iter()
            .any(|own| own.id.is_none() && own.kind != SubnetKind::Private && own.egress.is_none())
}

pub(crate) fn is_zone_id(zone: &DnsZone) -> bool {
    !zone.name.contains('.') && zone.name.starts_with('Z')
}

pub(crate) async fn facts(scope: &Scope, aws: &Aws) -> Result<Facts> {
    let (account, images, gateway, zone) = tokio::try_join!(
        scope.api.account(),
        images(scope, aws),
        network(scope, aws),
        zone(scope)
    )?;
    if let Some(((_, zone), name)) = zone.zip(aws.api_name.as_ref()) {
        ensure!(
            name.ends_with(&format!(".{zone}")),
            "the API's name {name} is not in the zone {zone}\nhint: set spec.masterPublicName"
        );
    }
    Ok(Facts {
        account,
        images,
        gateway,
        zone: zone.map(|(id, _)| id.clone()).unwrap_or_default(),
    })
}

/// Its id and its name.
pub(crate) async fn zone(scope: &Scope) -> Result<Option<&(String, String)>> {
    let Some(wanted) = &scope.place.dns else {
        return Ok(None);
    };
    let find = async || {
        let listed = all!(scope.api.dns.list_hosted_zones())?;
        let listed = listed.iter().map(|own| {
            let is_private = own.config().is_some_and(|own| own.private_zone);
            (
                own.id().trim_start_matches("/hostedzone/"),
                own.name().trim_end_matches('.'),
                is_private,
            )
        });
        let fits = |(id, name, is_private): &(&str, &str, bool)| {
            *id == wanted.name
                || (*is_private == wanted.is_private
                    && format!(".{}", wanted.name).ends_with(&format!(".{name}")))
        };
        let fitting: Vec<_> = listed.filter(fits).collect();
        let (id, name, _) = fitting.iter().max_by_key(|(_, name, _)| name.len()).with_context(|| {
            let kind = if wanted.is_private { "private" } else { "public" };
            format!("Route 53 has no {kind} zone for {}\nhint: make it, set spec.dnsZone, or set spec.topology.dns.type to None", wanted.name)
        })?;
        let count = fitting.iter().filter(|other| other.1 == *name).count();
        ensure!(
            count == 1,
            "Route 53 has {count} zones named {name}\nhint: put the id of one into spec.dnsZone"
        );
        Ok((id.to_string(), name.to_string()))
    };
    scope.zone.get_or_try_init(find).await.map(Some)
}

pub(crate) async fn images(scope: &Scope, aws: &Aws) -> Result<BTreeMap<String, (String, String)>> {
    let one = async |text: &String| {
        let request = scope.api.ec2.describe_images().include_deprecated(true);
        let request = match Image::parse(text).in_partition(scope.place.partition().0) {
            Image::Id(id) => request.image_ids(id),
            Image::Named(owner, name) => request.owners(owner).filters(filter("name", name)),
            Image::Parameter(name) => {
                let answer = send!(
                    aws_sdk_ssm::Client::new(&scope.api.config)
                        .get_parameter()
                        .name(name)
                );
                request.image_ids(
                    answer
                        .with_context(|| format!("can't read {text}"))?
                        .parameter
                        .and_then(|own| own.value)
                        .unwrap_or_default(),
                )
            }
        };
        let newest = if_found(all!(request))?
            .into_iter()
            .flatten()
            .max_by(|a, b| a.creation_date.cmp(&b.creation_date));
        let image = newest.with_context(|| {
            format!(
                "{} has no image {text}\nhint: set each group's spec.image",
                scope.place.region
            )
        })?;
        let built_for = image.architecture().map_or("", |own| own.as_str());
        for fleet in aws.groups.iter().filter(|fleet| fleet.image == *text) {
            let own = aws_name(fleet.architecture);
            ensure!(
                built_for == own,
                "group {}: the image {text} is for {built_for}, and {} is {own}",
                fleet.name,
                fleet.machine_type
            );
        }
        Ok((
            text.clone(),
            (
                image.image_id.unwrap_or_default(),
                image.root_device_name.unwrap_or_default(),
            ),
        ))
    };
    let names: BTreeSet<&String> = aws.groups.iter().map(|fleet| &fleet.image).collect();
    Ok(try_join_all(names.into_iter().map(one))
        .await?
        .into_iter()
        .collect())
}

/// The name of an image that is given by its id.
pub(crate) async fn image_name(scope: &Scope, image: &str) -> Result<Option<String>> {
    let Image::Id(id) = Image::parse(image) else {
        return Ok(None);
    };
    let request = scope
        .api
        .ec2
        .describe_images()
        .include_deprecated(true)
        .image_ids(id);
    Ok(if_found(all!(request))?
        .into_iter()
        .flatten()
        .find_map(|image| image.name))
}

/// Returns the id of a borrowed VPC's gateway, if one is needed.
async fn network(scope: &Scope, aws: &Aws) -> Result<String> {
    let Some(vpc) = &aws.place.network_id else {
        return Ok(String::new());
    };
    let (ec2, inside) = (&scope.api.ec2, || filter("vpc-id", vpc));
    let (vpcs, subnets, groups, gateways) = tokio::try_join!(
        async { all!(ec2.describe_vpcs().filters(inside())) },
        async { all!(ec2.describe_subnets().filters(inside())) },
        async { all!(ec2.describe_security_groups().filters(inside())) },
        async {
            all!(
                ec2.describe_internet_gateways()
                    .filters(filter("attachment.vpc-id", vpc))
            )
        },
    )?;
    ensure!(
        !vpcs.is_empty(),
        "{} has no VPC {vpc}\nhint: correct spec.networkID",
        scope.place.region
    );
    for (subnet, id) in aws
        .subnets
        .iter()
        .filter_map(|own| Some((own, own.id.as_ref()?)))
    {
        let found = subnets
            .iter()
            .find(|own| own.subnet_id.as_ref() == Some(id));
        let found = found.with_context(|| format!("subnet {}: {vpc} has no {id}", subnet.name))?;
        let (zone, range) = (
            found.availability_zone().unwrap_or_default(),
            found.cidr_block().unwrap_or_default(),
        );
        ensure!(
            zone == subnet.zone && subnet.range.is_none_or(|own| own.to_string() == range),
            "subnet {}: {id} is {range} in {zone}, and the manifest says otherwise",
            subnet.name
        );
    }
    for fleet in &aws.groups {
        for id in fleet
            .spec
            .texts("additionalSecurityGroups")
            .into_iter()
            .chain(fleet.spec.text("securityGroupOverride"))
        {
            ensure!(
                groups.iter().any(|own| own.group_id() == Some(&id)),
                "group {}: {vpc} has no security group {id}",
                fleet.name
            );
        }
    }
    let gateway = gateways.into_iter().find_map(|own| own.internet_gateway_id);
    ensure!(
        gateway.is_some() || !needs_gateway(aws),
        "{vpc} has no internet gateway\nhint: attach one, or set each public subnet's egress to External"
    );
    Ok(gateway.unwrap_or_default())
}
