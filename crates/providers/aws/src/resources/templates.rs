//! Launch templates, and the key pair that they name.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_ec2::types as ec2;
use serde_json::{Value, json};
use windlass_terraform::Block;

use super::{Found, Kind, Obstacle, Owner, Scope, differs, id, made, shaped};
use crate::api::{ec2_tags, filter, tags_for};
use crate::properties::{Read, reshaped};

pub(crate) const TEMPLATE: &str = "launch-template";
pub(crate) const KEY_PAIR: &str = "key-pair";
/// Groups follow it, so a new version needs no change of theirs.
pub(crate) const LATEST: &str = "$Latest";
const TAGGED: [(&str, &str); 2] = [("instance", "instance_tags"), ("volume", "volume_tags")];

fn read(data: &ec2::ResponseLaunchTemplateData) -> Value {
    let disk = |own: &ec2::LaunchTemplateBlockDeviceMapping| {
        let ebs = own.ebs().map(|ebs| {
            json!({
                "volume_size": ebs.volume_size, "volume_type": ebs.volume_type().map(|own| own.as_str()), "iops": ebs.iops, "throughput": ebs.throughput,
                "encrypted": ebs.encrypted, "kms_key_id": ebs.kms_key_id, "delete_on_termination": ebs.delete_on_termination,
            })
        });
        json!({ "device_name": own.device_name, "ebs": ebs })
    };
    let (interface, metadata) = (data.network_interfaces().first(), data.metadata_options());
    let mut properties = json!({
        "image_id": data.image_id,
        "instance_type": data.instance_type().map(|own| own.as_str()),
        "key_name": data.key_name,
        "user_data": data.user_data().filter(|own| !own.is_empty()),
        "iam_instance_profile": { "name": data.iam_instance_profile().and_then(|own| own.name()) },
        "block_device_mappings": data.block_device_mappings().iter().map(disk).collect::<Vec<_>>(),
        "network_interfaces": interface.map(|own| json!({ "associate_public_ip_address": own.associate_public_ip_address, "security_groups": own.groups })),
        "metadata_options": metadata.map(|own| json!({ "http_tokens": own.http_tokens().map(|own| own.as_str()), "http_put_response_hop_limit": own.http_put_response_hop_limit })),
        "monitoring": { "enabled": data.monitoring().and_then(|own| own.enabled) },
        "ebs_optimized": data.ebs_optimized,
        "credit_specification": { "cpu_credits": data.credit_specification().and_then(|own| own.cpu_credits()) },
        "placement": { "tenancy": data.placement().and_then(|own| own.tenancy()).map(|own| own.as_str()) },
        "spot_price": data.instance_market_options().and_then(|own| own.spot_options()?.max_price()),
    });
    for (kind, key) in TAGGED {
        let own = data
            .tag_specifications()
            .iter()
            .find(|own| own.resource_type().is_some_and(|own| own.as_str() == kind));
        properties[key] = json!(own.map(|own| tags_of!(own.tags())));
    }
    properties
}

fn write(want: &Value) -> ec2::RequestLaunchTemplateData {
    let disk = |own: &Value| {
        let ebs = &own["ebs"];
        let ebs = ec2::LaunchTemplateEbsBlockDeviceRequest::builder()
            .set_volume_size(ebs.int("volume_size"))
            .volume_type(ebs.word("volume_type").into())
            .set_iops(ebs.int("iops"))
            .set_throughput(ebs.int("throughput"))
            .set_encrypted(ebs.flag("encrypted"))
            .set_kms_key_id(ebs.text("kms_key_id"))
            .set_delete_on_termination(ebs.flag("delete_on_termination"));
        ec2::LaunchTemplateBlockDeviceMappingRequest::builder()
            .device_name(own.word("device_name"))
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
        .http_tokens(want["metadata_options"].word("http_tokens").into())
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
    let (credits, tenancy) = (
        want["credit_specification"].text("cpu_credits"),
        want["placement"]["tenancy"].as_str(),
    );
    ec2::RequestLaunchTemplateData::builder()
        .image_id(want.word("image_id"))
        .instance_type(want.word("instance_type").into())
        .set_key_name(want.text("key_name"))
        .set_user_data(want.text("user_data"))
        .iam_instance_profile(
            ec2::LaunchTemplateIamInstanceProfileSpecificationRequest::builder()
                .name(want["iam_instance_profile"].word("name"))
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
        .set_credit_specification(credits.map(|own| {
            ec2::CreditSpecificationRequest::builder()
                .cpu_credits(own)
                .build()
        }))
        .set_placement(tenancy.map(|own| {
            ec2::LaunchTemplatePlacementRequest::builder()
                .tenancy(own.into())
                .build()
        }))
        .set_instance_market_options(want.text("spot_price").map(spot))
        .set_tag_specifications(Some(tags.into()))
        .build()
}

pub(crate) struct Template;

#[async_trait(?Send)]
impl Kind for Template {
    fn name(&self) -> &'static str {
        TEMPLATE
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["name"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let body = &block.body;
        let more = json!({
            "network_interfaces": reshaped(&body["network_interfaces"], &[], json!({ "device_index": 0, "delete_on_termination": true })),
            "metadata_options": reshaped(&body["metadata_options"], &[], json!({ "http_endpoint": "enabled" })),
            "instance_market_options": body.text("spot_price").map(|price| json!({ "market_type": "spot", "spot_options": { "max_price": price } })),
            "tag_specifications": TAGGED.map(|(kind, key)| json!({ "resource_type": kind, "tags=": body[key] })),
        });
        vec![shaped(
            &block,
            "aws_launch_template",
            &["spot_price", "instance_tags", "volume_tags"],
            more,
        )]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let ec2 = &scope.api.ec2;
        // The whole account's, which takes one call where each template would take its own.
        let (templates, versions) = tokio::try_join!(
            async { all!(ec2.describe_launch_templates().filters(scope.filter())) },
            async {
                all!(
                    ec2.describe_launch_template_versions()
                        .versions(LATEST)
                        .max_results(200)
                )
            },
        )?;
        let found = templates.iter().map(|own| {
            let data = versions.iter().find(|version| version.launch_template_id == own.launch_template_id);
            let data = data.and_then(|own| own.launch_template_data()).map(read).unwrap_or_default();
            (TEMPLATE, reshaped(&data, &[], json!({ "id": own.launch_template_id, "name": own.launch_template_name, "tags": tags_of!(own.tags()) })))
        });
        Ok(found.collect())
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        let request = scope
            .api
            .ec2
            .describe_launch_templates()
            .filters(filter("launch-template-name", want.word("name")));
        Ok(all!(request)?.first().map(|_| Obstacle::Foreign))
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .create_launch_template()
            .launch_template_name(want.word("name"))
            .launch_template_data(write(want));
        made(
            send!(request.tag_specifications(tags_for("launch-template", want)))?
                .launch_template
                .and_then(|own| own.launch_template_id),
            want,
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let keys: Vec<&str> = want
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key.as_str())
            .filter(|key| *key != "tags")
            .collect();
        if differs(want, have, &keys) {
            send!(
                scope
                    .api
                    .ec2
                    .create_launch_template_version()
                    .launch_template_id(id(have))
                    .launch_template_data(write(want))
            )?;
        }
        scope.api.retag(want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .ec2
                .delete_launch_template()
                .launch_template_id(id(have))
        )
        .map(drop)
    }
}

pub(crate) struct KeyPair;

#[async_trait(?Send)]
impl Kind for KeyPair {
    fn name(&self) -> &'static str {
        KEY_PAIR
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["public_key"]
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(&block, "aws_key_pair", &[], json!({}))]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let listed = send!(
            scope
                .api
                .ec2
                .describe_key_pairs()
                .filters(scope.filter())
                .include_public_key(true)
        )?;
        let found = listed.key_pairs().iter().map(|own| {
            let key = own.public_key().unwrap_or_default().split_whitespace().take(2).collect::<Vec<_>>().join(" ");
            (KEY_PAIR, json!({ "id": own.key_pair_id, "key_name": own.key_name, "public_key": key, "tags": tags_of!(own.tags()) }))
        });
        Ok(found.collect())
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .import_key_pair()
            .key_name(want.word("key_name"))
            .public_key_material(want.word("public_key").as_bytes().into());
        made(
            send!(request.tag_specifications(tags_for("key-pair", want)))?.key_pair_id,
            want,
        )
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .ec2
                .delete_key_pair()
                .key_name(have.word("key_name"))
        )
        .map(drop)
    }
}
