//! The etcd disks.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use aws_sdk_ec2::types::{VolumeState, VolumeType};
use serde_json::{Value, json};
use windlass_terraform::{Block, expression};

use super::{Found, Kind, Owner, Scope, id, made, shaped};
use crate::api::{filter, tags_for};
use crate::properties::{Read, reshaped};
use crate::{instances, tags};

pub(crate) const VOLUME: &str = "volume";

async fn list(scope: &Scope) -> Result<Vec<Found>> {
    let only = filter("tag-key", tags::MEMBER);
    let listed = all!(
        scope
            .api
            .ec2
            .describe_volumes()
            .filters(scope.filter())
            .filters(only)
    )?;
    let living = listed.iter().filter(|own| {
        !matches!(
            own.state,
            Some(VolumeState::Deleting | VolumeState::Deleted)
        )
    });
    let found = living.map(|own| {
        let properties = json!({
            "id": own.volume_id, "availability_zone": own.availability_zone, "size": own.size, "type": own.volume_type().map(VolumeType::as_str),
            "iops": own.iops, "throughput": own.throughput, "encrypted": own.encrypted, "kms_key_id": own.kms_key_id,
            // That one is the agent's.
            "tags": reshaped(&tags_of!(own.tags()), &[tags::FORMATTED], json!({})),
        });
        (VOLUME, properties)
    });
    Ok(found.collect())
}

pub(crate) struct Volume;

#[async_trait(?Send)]
impl Kind for Volume {
    fn name(&self) -> &'static str {
        VOLUME
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["availability_zone", "encrypted", "kms_key_id"]
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let lifecycle =
            json!({ "ignore_changes": [expression(&format!("tags[{:?}]", tags::FORMATTED))] });
        vec![Block {
            is_precious: true,
            ..shaped(
                &block,
                "aws_ebs_volume",
                &[],
                json!({ "lifecycle": lifecycle }),
            )
        }]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        list(scope).await
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .create_volume()
            .availability_zone(want.word("availability_zone"))
            .set_size(want.int("size"));
        let request = request
            .volume_type(want.word("type").into())
            .set_iops(want.int("iops"))
            .set_throughput(want.int("throughput"));
        let request = request
            .set_encrypted(want.flag("encrypted"))
            .set_kms_key_id(want.text("kms_key_id"));
        made(
            send!(request.tag_specifications(tags_for("volume", want)))?.volume_id,
            want,
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        ensure!(
            want.int("size") >= have.int("size"),
            "a disk can't shrink\nhint: set volumeSize back to {}",
            have["size"]
        );
        if ["size", "type", "iops", "throughput"]
            .iter()
            .any(|key| !want[key].is_null() && want[key] != have[key])
        {
            let request = scope
                .api
                .ec2
                .modify_volume()
                .volume_id(id(have))
                .set_size(want.int("size"))
                .volume_type(want.word("type").into());
            send!(
                request
                    .set_iops(want.int("iops"))
                    .set_throughput(want.int("throughput"))
            )?;
        }
        scope.api.retag(want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(scope.api.ec2.delete_volume().volume_id(id(have))).map(drop)
    }

    async fn blockers(&self, scope: &Scope, have: &Value) -> Result<Vec<String>> {
        let volumes = all!(scope.api.ec2.describe_volumes().volume_ids(id(have)))?;
        let holders = volumes
            .iter()
            .flat_map(|own| own.attachments())
            .filter_map(|own| own.instance_id.clone());
        instances::staying(scope, holders.collect()).await
    }
}
