//! The EBS volumes that hold etcd's data.
//!
//! `want` holds a volume's desired properties as JSON, and `have` its observed ones.

use anyhow::{Result, ensure};
use async_trait::async_trait;
use aws_sdk_ec2::types::{VolumeState, VolumeType};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_plan::{Condition, Desired, Observed};
use windlass_terraform::{Block, expression};

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{filter, tags_for};
use crate::kind::Kind;
use crate::properties::{Properties, without_keys};
use crate::resources::blockers;
use crate::resources::driver::{Driver, Found, Owner, as_resource, created, id};
use crate::tags;

async fn list(client: &ClusterClient) -> Result<Vec<Found>> {
    let has_member_tag = filter("tag-key", tags::MEMBER);
    let listed = all!(
        client
            .api
            .ec2
            .describe_volumes()
            .filters(client.name_filter())
            .filters(has_member_tag)
    )?;
    let existing = listed.iter().filter(|volume| {
        !matches!(
            volume.state,
            Some(VolumeState::Deleting | VolumeState::Deleted)
        )
    });
    let found = existing.map(|volume| {
        // The agent sets this tag once it has formatted the volume. The tag is hidden here, so that
        // no plan removes it.
        let visible_tags = without_keys(&tags_of!(volume.tags()), &[tags::FORMATTED]);
        let properties = json!({
            "id": volume.volume_id,
            "availability_zone": volume.availability_zone,
            "size": volume.size,
            "type": volume.volume_type().map(VolumeType::as_str),
            "iops": volume.iops,
            "throughput": volume.throughput,
            "encrypted": volume.encrypted,
            "kms_key_id": volume.kms_key_id,
            "tags": visible_tags,
        });
        (Kind::Volume, properties)
    });
    Ok(found.collect())
}

/// Fails if the manifest asks for a smaller volume than the one that exists, which EBS would refuse
/// only in the middle of an apply.
pub(crate) fn refuse_shrinking(desired: &[Desired], observed: &[Observed]) -> Result<()> {
    for wanted in desired
        .iter()
        .filter(|wanted| wanted.id.kind == Kind::Volume)
    {
        if let Some(existing) = observed.iter().find(|existing| existing.id == wanted.id)
            && !matches!(existing.condition, Condition::Foreign(_))
            && let Some(size) = existing.properties.int("size")
            && let Some(wanted_size) = wanted.properties.int("size")
        {
            ensure!(
                wanted_size >= size,
                hinted(
                    format!(
                        "EBS can't shrink {} from {size} to {wanted_size} GiB, so nothing was \
                         changed",
                        wanted.id
                    ),
                    format!("set the member's volumeSize in spec.etcdClusters to {size} or more")
                )
            );
        }
    }
    Ok(())
}

pub(crate) struct Volume;

#[async_trait(?Send)]
impl Driver for Volume {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["availability_zone", "encrypted", "kms_key_id"]
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let lifecycle =
            json!({ "ignore_changes": [expression(&format!("tags[{:?}]", tags::FORMATTED))] });
        vec![Block {
            prevent_destroy: true,
            ..as_resource(
                &block,
                "aws_ebs_volume",
                &[],
                json!({ "lifecycle": lifecycle }),
            )
        }]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        list(client).await
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_volume()
            .availability_zone(want.text_or_empty("availability_zone"))
            .set_size(want.int("size"));
        let request = request
            .volume_type(want.text_or_empty("type").into())
            .set_iops(want.int("iops"))
            .set_throughput(want.int("throughput"));
        let request = request
            .set_encrypted(want.flag("encrypted"))
            .set_kms_key_id(want.text("kms_key_id"));
        created(
            send!(request.tag_specifications(tags_for("volume", want)))?.volume_id,
            want,
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        if ["size", "type", "iops", "throughput"]
            .iter()
            .any(|key| !want[key].is_null() && want[key] != have[key])
        {
            let request = client
                .api
                .ec2
                .modify_volume()
                .volume_id(id(have))
                .set_size(want.int("size"))
                .volume_type(want.text_or_empty("type").into());
            send!(
                request
                    .set_iops(want.int("iops"))
                    .set_throughput(want.int("throughput"))
            )?;
        }
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.ec2.delete_volume().volume_id(id(have)))?;
        Ok(())
    }

    async fn blockers(&self, client: &ClusterClient, have: &Value) -> Result<Vec<String>> {
        let volumes = all!(client.api.ec2.describe_volumes().volume_ids(id(have)))?;
        let attached_instances = volumes
            .iter()
            .flat_map(|volume| volume.attachments())
            .filter_map(|attachment| attachment.instance_id.clone());
        blockers::foreign_instances(client, attached_instances.collect()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_smaller_size_for_one_of_our_volumes_is_refused() {
        let volume = Kind::Volume.id("a.etcd-main");
        let foreign = Condition::Foreign("it has another cluster's id".into());
        let cases = [
            (19, volume.clone(), Condition::Sound, true),
            (20, volume.clone(), Condition::Sound, false),
            (21, volume.clone(), Condition::Sound, false),
            (19, volume.clone(), foreign, false),
            (19, Kind::Volume.id("b.etcd-main"), Condition::Sound, false),
        ];
        for (size, existing, condition, is_refused) in cases {
            let desired = Desired::new(volume.clone(), json!({ "size": size }), "etcd's data");
            let observed = Observed::new(existing, json!({ "size": 20 })).condition(condition);
            let outcome = refuse_shrinking(&[desired], std::slice::from_ref(&observed));
            assert_eq!(outcome.is_err(), is_refused, "{size} {observed:?}");
        }
    }
}
