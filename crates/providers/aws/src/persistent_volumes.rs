//! The EBS volumes behind PersistentVolumes. They hold users' data, so they outlive the cluster unless a flag says otherwise.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use aws_sdk_ec2::types::{Filter, VolumeState};
use serde_json::{Value, json};
use windlass_addons::MADE_BY;
use windlass_ops::Volume;

use crate::api::{MOST_FILTER_VALUES, any_of, filter, if_found, tagged};
use crate::resources::Scope;
use crate::tags;

// The EBS CSI driver sets these on each volume that it makes.
const CLAIM_NAMESPACE: &str = "kubernetes.io/created-for/pvc/namespace";
const CLAIM_NAME: &str = "kubernetes.io/created-for/pvc/name";
const VOLUME_NAME: &str = "CSIVolumeName";

/// The tags of each matching volume, by its id.
async fn describe(scope: &Scope, filters: Vec<Filter>) -> Result<BTreeMap<String, Value>> {
    let listed = all!(scope.api.ec2.describe_volumes().set_filters(Some(filters)))?;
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

/// The volumes that have the cluster's id, or only `cluster_name`, and those that its API names in `in_api`.
///
/// One of `in_api` is proven if the cluster's driver has provisioned it. Such a PersistentVolume may have been copied
/// from another cluster, so its volume's tags must not say otherwise.
pub(crate) async fn list(
    scope: &Scope,
    cluster_name: &str,
    in_api: &[Volume],
) -> Result<Vec<Volume>> {
    let (mut found, named) = tokio::try_join!(
        describe(scope, vec![tagged(MADE_BY, scope.id.as_str())]),
        describe(
            scope,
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
    for some in in_api.chunks(MOST_FILTER_VALUES) {
        found.extend(
            describe(
                scope,
                vec![any_of("volume-id", some.iter().map(|volume| &volume.id))],
            )
            .await?,
        );
    }
    let volume = |(id, tags): (String, Value)| {
        let reported = in_api.iter().find(|volume| volume.id == id);
        let is_proven = match tags[MADE_BY].as_str() {
            Some(cluster_id) => cluster_id == scope.id.as_str(),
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
pub(crate) async fn tag_with_cluster_id(scope: &Scope, volume: &Volume) -> Result<()> {
    let mut want = json!({ "tags": { MADE_BY: scope.id } });
    if let Some((namespace, name)) = volume
        .claim
        .as_ref()
        .and_then(|claim| claim.split_once('/'))
    {
        want["tags"][CLAIM_NAMESPACE] = json!(namespace);
        want["tags"][CLAIM_NAME] = json!(name);
    }
    if_found(scope.api.retag(&want, &json!({ "id": volume.id })).await).map(drop)
}

/// Fails if the volume exists and lacks the cluster's id. Removing that tag is how an operator keeps a volume.
pub(crate) async fn require_ours(scope: &Scope, volume: &Volume) -> Result<()> {
    let found = describe(scope, vec![filter("volume-id", &volume.id)]).await?;
    ensure!(
        found
            .values()
            .all(|tags| tags[MADE_BY] == scope.id.as_str()),
        "volume {} lacks the tag {MADE_BY}={}, so it was not deleted",
        volume.id,
        scope.id
    );
    Ok(())
}
