//! The EBS volumes behind PersistentVolumes. They hold users' data, so they outlive the cluster
//! unless it is deleted with `--delete-volumes`.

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

// The EBS CSI driver sets these tags on each volume that it creates.
const CLAIM_NAMESPACE: &str = "kubernetes.io/created-for/pvc/namespace";
const CLAIM_NAME: &str = "kubernetes.io/created-for/pvc/name";
const VOLUME_NAME: &str = "CSIVolumeName";

/// Returns the tags of each matching volume, by its id.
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

/// Returns the PersistentVolumeClaim that a volume's tags name, as `namespace/name`.
fn claim(tags: &Value) -> Option<String> {
    Some(format!(
        "{}/{}",
        tags[CLAIM_NAMESPACE].as_str()?,
        tags[CLAIM_NAME].as_str()?
    ))
}

/// Lists the volumes that are tagged with the cluster's id or only with `cluster_name`, and those
/// in `in_api`, which were read from the cluster's PersistentVolumes.
///
/// A volume of `in_api` is proven to be the cluster's if the cluster's driver has provisioned it.
/// The PersistentVolume may have been copied from another cluster, so the volume's tags must not
/// name another cluster.
pub(crate) async fn list(
    client: &ClusterClient,
    cluster_name: &str,
    in_api: &[Volume],
) -> Result<Vec<Volume>> {
    let (mut found, with_cluster_name) = tokio::try_join!(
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
        with_cluster_name
            .into_iter()
            .filter(|(_, tags)| tags[MADE_BY].is_null()),
    );
    for batch in in_api.chunks(MAX_FILTER_VALUES) {
        found.extend(
            describe(
                client,
                vec![any_of("volume-id", batch.iter().map(|volume| &volume.id))],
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

/// Tags a volume so that [`list`] can find it, and prove whose it is, after the cluster's API has
/// been deleted.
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
    if_found(client.api.retag(&want, &json!({ "id": volume.id })).await)?;
    Ok(())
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
    // As a step of a plan, the deletion waits for a terminating instance to detach the volume.
    let to_delete = Observed::new(Kind::Volume.id(&volume.id), json!({ "id": volume.id }));
    for step in windlass_plan::plan(&[], &[to_delete])?.steps {
        execution::execute(client, &step).await?;
    }
    Ok(())
}
