//! Launch templates, and the key pair that they name.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_ec2::types as ec2;
use serde_json::{Value, json};
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{ec2_tags, filter, tags_for};
use crate::kind::Kind;
use crate::properties::{Properties, merged};
use crate::resources::driver::{Conflict, Driver, Found, Owner, as_resource, created, differs, id};

/// Auto Scaling groups use this version, so a new version of a template needs no change to its
/// group.
pub(crate) const LATEST: &str = "$Latest";
/// Each type of resource that a template tags, and the property with those tags.
const TAGGED: [(&str, &str); 2] = [("instance", "instance_tags"), ("volume", "volume_tags")];

/// Turns a template version that EC2 has returned into properties. `request_data` is the reverse.
fn properties_of(data: &ec2::ResponseLaunchTemplateData) -> Value {
    let disk = |mapping: &ec2::LaunchTemplateBlockDeviceMapping| {
        let ebs = mapping.ebs().map(|ebs| {
            json!({
                "volume_size": ebs.volume_size,
                "volume_type": ebs.volume_type().map(|kind| kind.as_str()),
                "iops": ebs.iops,
                "throughput": ebs.throughput,
                "encrypted": ebs.encrypted,
                "kms_key_id": ebs.kms_key_id,
                "delete_on_termination": ebs.delete_on_termination,
            })
        });
        json!({ "device_name": mapping.device_name, "ebs": ebs })
    };
    let interface = data.network_interfaces().first();
    let metadata = data.metadata_options();
    let mut properties = json!({
        "image_id": data.image_id,
        "instance_type": data.instance_type().map(|machine_type| machine_type.as_str()),
        "key_name": data.key_name,
        "user_data": data.user_data().filter(|encoded| !encoded.is_empty()),
        "iam_instance_profile": {
            "name": data.iam_instance_profile().and_then(|profile| profile.name()),
        },
        "block_device_mappings": data.block_device_mappings().iter().map(disk).collect::<Vec<_>>(),
        "network_interfaces": interface.map(|interface| json!({
            "associate_public_ip_address": interface.associate_public_ip_address,
            "security_groups": interface.groups,
        })),
        "metadata_options": metadata.map(|options| json!({
            "http_tokens": options.http_tokens().map(|tokens| tokens.as_str()),
            "http_put_response_hop_limit": options.http_put_response_hop_limit,
        })),
        "monitoring": { "enabled": data.monitoring().and_then(|monitoring| monitoring.enabled) },
        "ebs_optimized": data.ebs_optimized,
        "credit_specification": {
            "cpu_credits": data.credit_specification().and_then(|credits| credits.cpu_credits()),
        },
        "placement": {
            "tenancy": data.placement().and_then(|placement| placement.tenancy()).map(|tenancy| tenancy.as_str()),
        },
        "spot_price": data.instance_market_options().and_then(|options| options.spot_options()?.max_price()),
    });
    for (kind, key) in TAGGED {
        let specification = data.tag_specifications().iter().find(|specification| {
            specification
                .resource_type()
                .is_some_and(|tagged| tagged.as_str() == kind)
        });
        properties[key] = json!(specification.map(|specification| tags_of!(specification.tags())));
    }
    properties
}

fn request_data(want: &Value) -> ec2::RequestLaunchTemplateData {
    let disk = |mapping: &Value| {
        let ebs = &mapping["ebs"];
        let ebs = ec2::LaunchTemplateEbsBlockDeviceRequest::builder()
            .set_volume_size(ebs.int("volume_size"))
            .volume_type(ebs.text_or_empty("volume_type").into())
            .set_iops(ebs.int("iops"))
            .set_throughput(ebs.int("throughput"))
            .set_encrypted(ebs.flag("encrypted"))
            .set_kms_key_id(ebs.text("kms_key_id"))
            .set_delete_on_termination(ebs.flag("delete_on_termination"));
        ec2::LaunchTemplateBlockDeviceMappingRequest::builder()
            .device_name(mapping.text_or_empty("device_name"))
            .ebs(ebs.build())
            .build()
    };
    let interface = ec2::LaunchTemplateInstanceNetworkInterfaceSpecificationRequest::builder()
        .device_index(0)
        .delete_on_termination(true)
        .set_associate_public_ip_address(
            want["network_interfaces"].flag("associate_public_ip_address"),
        )
        .set_groups(Some(want["network_interfaces"].texts("security_groups")));
    let metadata = ec2::LaunchTemplateInstanceMetadataOptionsRequest::builder()
        .http_endpoint("enabled".into())
        .http_tokens(want["metadata_options"].text_or_empty("http_tokens").into())
        .set_http_put_response_hop_limit(
            want["metadata_options"].int("http_put_response_hop_limit"),
        );
    let spot = |price: String| {
        let options = ec2::LaunchTemplateSpotMarketOptionsRequest::builder()
            .max_price(price)
            .build();
        ec2::LaunchTemplateInstanceMarketOptionsRequest::builder()
            .market_type("spot".into())
            .spot_options(options)
            .build()
    };
    let tags = TAGGED.map(|(kind, key)| {
        ec2::LaunchTemplateTagSpecificationRequest::builder()
            .resource_type(kind.into())
            .set_tags(Some(ec2_tags(&want[key])))
            .build()
    });
    let credits = want["credit_specification"].text("cpu_credits");
    let tenancy = want["placement"]["tenancy"].as_str();
    ec2::RequestLaunchTemplateData::builder()
        .image_id(want.text_or_empty("image_id"))
        .instance_type(want.text_or_empty("instance_type").into())
        .set_key_name(want.text("key_name"))
        .set_user_data(want.text("user_data"))
        .iam_instance_profile(
            ec2::LaunchTemplateIamInstanceProfileSpecificationRequest::builder()
                .name(want["iam_instance_profile"].text_or_empty("name"))
                .build(),
        )
        .set_block_device_mappings(Some(
            want.items("block_device_mappings")
                .iter()
                .map(disk)
                .collect(),
        ))
        .network_interfaces(interface.build())
        .metadata_options(metadata.build())
        .monitoring(
            ec2::LaunchTemplatesMonitoringRequest::builder()
                .set_enabled(want["monitoring"].flag("enabled"))
                .build(),
        )
        .set_ebs_optimized(want.flag("ebs_optimized"))
        .set_credit_specification(credits.map(|credits| {
            ec2::CreditSpecificationRequest::builder()
                .cpu_credits(credits)
                .build()
        }))
        .set_placement(tenancy.map(|tenancy| {
            ec2::LaunchTemplatePlacementRequest::builder()
                .tenancy(tenancy.into())
                .build()
        }))
        .set_instance_market_options(want.text("spot_price").map(spot))
        .set_tag_specifications(Some(tags.into()))
        .build()
}

pub(crate) struct LaunchTemplate;

#[async_trait(?Send)]
impl Driver for LaunchTemplate {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["name"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let body = &block.body;
        let extra = json!({
            "network_interfaces": merged(&body["network_interfaces"], json!({
                "device_index": 0,
                "delete_on_termination": true,
            })),
            "metadata_options": merged(&body["metadata_options"], json!({ "http_endpoint": "enabled" })),
            "instance_market_options": body.text("spot_price").map(|price| json!({
                "market_type": "spot",
                "spot_options": { "max_price": price },
            })),
            "tag_specifications": TAGGED.map(|(kind, key)| json!({ "resource_type": kind, "tags=": body[key] })),
        });
        vec![as_resource(
            &block,
            "aws_launch_template",
            &["spot_price", "instance_tags", "volume_tags"],
            extra,
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let ec2 = &client.api.ec2;
        // This lists the latest version of every template in the account, which takes one call
        // instead of one for each template.
        let (templates, versions) = tokio::try_join!(
            async {
                all!(
                    ec2.describe_launch_templates()
                        .filters(client.name_filter())
                )
            },
            async {
                all!(
                    ec2.describe_launch_template_versions()
                        .versions(LATEST)
                        .max_results(200)
                )
            },
        )?;
        let mut found = Vec::new();
        for template in &templates {
            let settings = versions
                .iter()
                .find(|version| version.launch_template_id == template.launch_template_id)
                .and_then(|version| version.launch_template_data())
                .map(properties_of)
                .unwrap_or_default();
            let identity = json!({
                "id": template.launch_template_id,
                "name": template.launch_template_name,
                "tags": tags_of!(template.tags()),
            });
            found.push((Kind::LaunchTemplate, merged(&settings, identity)));
        }
        Ok(found)
    }

    async fn find_conflict(
        &self,
        client: &ClusterClient,
        want: &Value,
    ) -> Result<Option<Conflict>> {
        let request = client
            .api
            .ec2
            .describe_launch_templates()
            .filters(filter("launch-template-name", want.text_or_empty("name")));
        Ok(all!(request)?.first().map(|_| Conflict::NameTaken))
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_launch_template()
            .launch_template_name(want.text_or_empty("name"))
            .launch_template_data(request_data(want));
        created(
            send!(request.tag_specifications(tags_for("launch-template", want)))?
                .launch_template
                .and_then(|template| template.launch_template_id),
            want,
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let keys: Vec<&str> = want
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key.as_str())
            .filter(|key| *key != "tags")
            .collect();
        if differs(want, have, &keys) {
            send!(
                client
                    .api
                    .ec2
                    .create_launch_template_version()
                    .launch_template_id(id(have))
                    .launch_template_data(request_data(want))
            )?;
        }
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .ec2
                .delete_launch_template()
                .launch_template_id(id(have))
        )?;
        Ok(())
    }
}

pub(crate) struct KeyPair;

#[async_trait(?Send)]
impl Driver for KeyPair {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["public_key"]
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(&block, "aws_key_pair", &[], json!({}))]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let listed = send!(
            client
                .api
                .ec2
                .describe_key_pairs()
                .filters(client.name_filter())
                .include_public_key(true)
        )?;
        let found = listed.key_pairs().iter().map(|pair| {
            let key = pair
                .public_key()
                .unwrap_or_default()
                .split_whitespace()
                .take(2)
                .collect::<Vec<_>>()
                .join(" ");
            (
                Kind::KeyPair,
                json!({
                    "id": pair.key_pair_id,
                    "key_name": pair.key_name,
                    "public_key": key,
                    "tags": tags_of!(pair.tags()),
                }),
            )
        });
        Ok(found.collect())
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .import_key_pair()
            .key_name(want.text_or_empty("key_name"))
            .public_key_material(want.text_or_empty("public_key").as_bytes().into());
        created(
            send!(request.tag_specifications(tags_for("key-pair", want)))?.key_pair_id,
            want,
        )
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .ec2
                .delete_key_pair()
                .key_name(have.text_or_empty("key_name"))
        )?;
        Ok(())
    }
}
