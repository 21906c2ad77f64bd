//! The EBS volumes behind PersistentVolumes. They hold users' data, so they outlive the cluster
//! unless a flag says otherwise.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use aws_sdk_ec2::types::{Filter, VolumeState};
use serde_json::{Value, json};
use windlass_addons::MADE_BY;
use windlass_plan::Observed;
use windlass_provider::Volume;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{MAX_FILTER_VALUES, any_of, filter, tagged};
use crate::api::errors::if_found;
use crate::kind::Kind;
use crate::reconcile::execution;
use crate::tags;

// The EBS CSI driver sets these on each volume that it makes.
const CLAIM_NAMESPACE: &str = "kubernetes.io/created-for/pvc/namespace";
const CLAIM_NAME: &str = "kubernetes.io/created-for/pvc/name";
const VOLUME_NAME: &str = "CSIVolumeName";

/// The tags of each matching volume, by its id.
async fn describe(client: &ClusterClient, filters: Vec<Filter>) -> Result<BTreeMap<String, Value>> {
    let listed = all!(client.api.ec2.describe_volumes().set_filters(Some(filters)))?;
    let existing = listed.iter().filter(|disk| {
        !matches!(
            disk.state,
            Some(VolumeState::Deleting | VolumeState::Deleted)
        )
    });
    Ok(existing
        .filter_map(|disk| Some((disk.volume_id.clone()?, tags_of!(disk.tags()))))
        .collect())
}

fn claim(tags: &Value) -> Option<String> {
    Some(format!(
        "{}/{}",
        tags[CLAIM_NAMESPACE].as_str()?,
        tags[CLAIM_NAME].as_str()?
    ))
}

/// The volumes that have the cluster's id, or only `cluster_name`, and those that its API names in
/// `in_api`.
///
/// One of `in_api` is proven if the cluster's driver has provisioned it. Such a PersistentVolume
/// may have been copied from another cluster, so its volume's tags must not say otherwise.
pub(crate) async fn list(
    client: &ClusterClient,
    cluster_name: &str,
    in_api: &[Volume],
) -> Result<Vec<Volume>> {
    let (mut found, named) = tokio::try_join!(
        describe(client, vec![tagged(MADE_BY, client.cluster_id.as_str())]),
        describe(
            client,
            vec![
                tagged(&tags::owned(cluster_name), "owned"),
                filter("tag-key", VOLUME_NAME)
            ]
        ),
    )?;
    found.extend(
        named
            .into_iter()
            .filter(|(_, tags)| tags[MADE_BY].is_null()),
    );
    for some in in_api.chunks(MAX_FILTER_VALUES) {
        found.extend(
            describe(
                client,
                vec![any_of("volume-id", some.iter().map(|volume| &volume.id))],
            )
            .await?,
        );
    }
    let volume = |(id, tags): (String, Value)| {
        let reported = in_api.iter().find(|volume| volume.id == id);
        let is_proven = match tags[MADE_BY].as_str() {
            Some(cluster_id) => cluster_id == client.cluster_id.as_str(),
            None => {
                reported.is_some_and(|volume| volume.is_proven)
                    && tags[tags::CLUSTER]
                        .as_str()
                        .is_none_or(|name| name == cluster_name)
            }
        };
        Volume {
            claim: reported
                .and_then(|volume| volume.claim.clone())
                .or(claim(&tags)),
            id,
            is_proven,
        }
    };
    Ok(found.into_iter().map(volume).collect())
}

/// Lets [`list`] find a volume, and prove whose it is, once the cluster's API has gone.
pub(crate) async fn tag_with_cluster_id(client: &ClusterClient, volume: &Volume) -> Result<()> {
    let mut want = json!({ "tags": { MADE_BY: client.cluster_id } });
    if let Some((namespace, name)) = volume
        .claim
        .as_ref()
        .and_then(|claim| claim.split_once('/'))
    {
        want["tags"][CLAIM_NAMESPACE] = json!(namespace);
        want["tags"][CLAIM_NAME] = json!(name);
    }
    if_found(client.api.retag(&want, &json!({ "id": volume.id })).await).map(drop)
}

/// Fails if the volume exists and lacks the cluster's id. Removing that tag is how an operator
/// keeps a volume.
async fn require_ours(client: &ClusterClient, volume: &Volume) -> Result<()> {
    let found = describe(client, vec![filter("volume-id", &volume.id)]).await?;
    ensure!(
        found
            .values()
            .all(|tags| tags[MADE_BY] == client.cluster_id.as_str()),
        "volume {} lacks the tag {MADE_BY}={}, so it was not deleted",
        volume.id,
        client.cluster_id
    );
    Ok(())
}

pub(crate) async fn delete(client: &ClusterClient, volume: &Volume) -> Result<()> {
    require_ours(client, volume).await?;
    // As a step, the deletion waits for an instance that is terminating to let go of the volume.
    let doomed = Observed::new(Kind::Volume.id(&volume.id), json!({ "id": volume.id }));
    for step in windlass_plan::plan(&[], &[doomed])?.steps {
        execution::execute(client, &step).await?;
    }
    Ok(())
}
