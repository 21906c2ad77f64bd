//! Finds the AMI that a group's `spec.image` names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use windlass_hint::{ContextWithHint, hinted};
use windlass_spec::Architecture;
use windlass_spec::aws::Aws;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::filter;
use crate::api::errors::if_found;
use crate::model::Ami;

const AMAZON: &str = "137112412989";

const CANONICAL: &str = "099720109477";

/// The short names that kOps has for the publishers of images, and their account ids.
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

/// The forms of `spec.image`.
pub(crate) enum Image<'a> {
    Id(&'a str),
    /// The name of an SSM parameter that holds the image's id.
    Parameter(&'a str),
    /// The newest image with this owner and name.
    Named(&'a str, &'a str),
}

impl<'a> Image<'a> {
    pub fn parse(text: &'a str) -> Self {
        match (text.strip_prefix("ssm:"), text.split_once('/')) {
            (Some(parameter), _) => Self::Parameter(parameter),
            (None, None) if text.starts_with("ami-") => Self::Id(text),
            (None, None) => Self::Named("self", text),
            // The names of Canonical's images themselves start with `ubuntu/`, so that prefix
            // stays.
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

    /// Replaces the owner with the publisher's account in this partition. Windlass's catalog of
    /// default images and `OWNERS` name the accounts of the commercial partition.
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

/// Returns each group's image, by the name that the manifest gives it.
pub(crate) async fn look_up(client: &ClusterClient, aws: &Aws) -> Result<BTreeMap<String, Ami>> {
    let names: BTreeSet<&String> = aws.groups.iter().map(|group| &group.image).collect();
    let images = try_join_all(names.iter().map(|name| look_up_one(client, aws, name))).await?;
    Ok(names.into_iter().cloned().zip(images).collect())
}

/// Finds one image, and checks that it suits the machine type of each group that uses it.
async fn look_up_one(client: &ClusterClient, aws: &Aws, image_name: &str) -> Result<Ami> {
    let request = client.api.ec2.describe_images().include_deprecated(true);
    let request = match Image::parse(image_name).in_partition(client.location.partition().0) {
        Image::Id(id) => request.image_ids(id),
        Image::Named(owner, name) => request.owners(owner).filters(filter("name", name)),
        Image::Parameter(name) => {
            let reply = send!(client.api.ssm().get_parameter().name(name))
                .with_context(|| format!("can't read the image's id from {image_name}"))?;
            let id = reply.parameter.and_then(|parameter| parameter.value);
            request.image_ids(id.unwrap_or_default())
        }
    };
    let newest = if_found(all!(request))?
        .unwrap_or_default()
        .into_iter()
        .max_by(|a, b| a.creation_date.cmp(&b.creation_date));
    let image = newest.context_with_hint(|| {
        hinted(
            format!(
                "region {} has no image {image_name}",
                client.location.region
            ),
            "set each group's spec.image to an image of this region",
        )
    })?;
    let built_for = image
        .architecture()
        .map_or("", |architecture| architecture.as_str());
    for group in aws.groups.iter().filter(|group| group.image == image_name) {
        let needed = aws_name(group.architecture);
        ensure!(
            built_for == needed,
            "group {}: the image {image_name} is for {built_for}, and {} is {needed}",
            group.name,
            group.machine_type
        );
    }
    Ok(Ami {
        id: image.image_id.unwrap_or_default(),
        root_device: image.root_device_name.unwrap_or_default(),
    })
}

/// Returns the name of an image that is given by its id.
pub(crate) async fn image_name(client: &ClusterClient, image: &str) -> Result<Option<String>> {
    let Image::Id(id) = Image::parse(image) else {
        return Ok(None);
    };
    let request = client
        .api
        .ec2
        .describe_images()
        .include_deprecated(true)
        .image_ids(id);
    Ok(if_found(all!(request))?
        .unwrap_or_default()
        .into_iter()
        .find_map(|image| image.name))
}
