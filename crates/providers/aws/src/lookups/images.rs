//! Finds the AMI that a group's `spec.image` names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use windlass_spec::Architecture;
use windlass_spec::aws::Aws;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::filter;
use crate::api::errors::if_found;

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

    /// A publisher has another account in each partition. The catalog and `OWNERS` name those of
    /// the commercial one.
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

/// Returns each image's id and root device, by the name that the manifest gives it.
pub(crate) async fn look_up(
    client: &ClusterClient,
    aws: &Aws,
) -> Result<BTreeMap<String, (String, String)>> {
    let one = async |text: &String| {
        let request = client.api.ec2.describe_images().include_deprecated(true);
        let request = match Image::parse(text).in_partition(client.location.partition().0) {
            Image::Id(id) => request.image_ids(id),
            Image::Named(owner, name) => request.owners(owner).filters(filter("name", name)),
            Image::Parameter(name) => {
                let answer = send!(client.api.ssm().get_parameter().name(name));
                request.image_ids(
                    answer
                        .with_context(|| format!("can't read {text}"))?
                        .parameter
                        .and_then(|parameter| parameter.value)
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
                client.location.region
            )
        })?;
        let built_for = image
            .architecture()
            .map_or("", |architecture| architecture.as_str());
        for group in aws.groups.iter().filter(|group| group.image == *text) {
            let needed = aws_name(group.architecture);
            ensure!(
                built_for == needed,
                "group {}: the image {text} is for {built_for}, and {} is {needed}",
                group.name,
                group.machine_type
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
    let names: BTreeSet<&String> = aws.groups.iter().map(|group| &group.image).collect();
    Ok(try_join_all(names.into_iter().map(one))
        .await?
        .into_iter()
        .collect())
}

/// The name of an image that is given by its id.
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
        .into_iter()
        .flatten()
        .find_map(|image| image.name))
}
