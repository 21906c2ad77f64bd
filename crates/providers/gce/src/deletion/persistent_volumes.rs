//! The disks that the PD CSI driver has created for PersistentVolumes. They hold users' data, so
//! they outlive the cluster unless it is deleted with `--delete-volumes`.

use anyhow::{Result, ensure};
use reqwest::Method;
use serde_json::Value;
use windlass_provider::Volume;
use windlass_spec::gce::VOLUME_OWNER_LABEL;
use windlass_spec::{ClusterId, ClusterName, gce};
use windlass_terraform::json::text_or_empty;

use crate::api::client::last_segment;
use crate::api::cluster::ClusterClient;
use crate::names;

/// The driver writes these keys into a disk's description, which is JSON.
const CREATED_BY: &str = "storage.gke.io/created-by";
const CLAIM_NAMESPACE: &str = "kubernetes.io/created-for/pvc/namespace";
const CLAIM_NAME: &str = "kubernetes.io/created-for/pvc/name";

/// Describes a disk as a volume, or returns `None` if it has another cluster's id, or has no id and
/// is not the driver's. A disk of the driver's without an id may belong to another cluster of this
/// name, so it is unproven: it is listed, and never deleted.
fn volume(disk: &Value, cluster: &ClusterId) -> Option<Volume> {
    let description: Value =
        serde_json::from_str(text_or_empty(&disk["description"])).unwrap_or_default();
    let is_proven = match disk["labels"][VOLUME_OWNER_LABEL].as_str() {
        Some(owner) if owner == cluster.as_str() => true,
        None if description[CREATED_BY].is_string() => false,
        _ => return None,
    };
    let location = match disk["zone"].as_str() {
        Some(_) => format!("zones/{}", last_segment(&disk["zone"])),
        None => format!("regions/{}", last_segment(&disk["region"])),
    };
    let claim = description[CLAIM_NAMESPACE]
        .as_str()
        .zip(description[CLAIM_NAME].as_str());
    Some(Volume {
        id: format!("{location}/disks/{}", text_or_empty(&disk["name"])),
        claim: claim.map(|(namespace, name)| format!("{namespace}/{name}")),
        is_proven,
    })
}

/// Lists the volumes that are labelled with the cluster's id, or only with its name.
pub(crate) async fn list(client: &ClusterClient, cluster: &ClusterName) -> Result<Vec<Volume>> {
    let with_label = async |key: &str, value: &str| {
        let filter = format!("(labels.{key} = {value:?})");
        client
            .api
            .everywhere("disks", &filter, "name,zone,region,description,labels")
            .await
    };
    let name = gce::network_name(cluster);
    let (with_id, with_name) = tokio::try_join!(
        with_label(VOLUME_OWNER_LABEL, client.cluster_id.as_str()),
        with_label(names::CLUSTER_NAME, &name)
    )?;
    let mut volumes: Vec<Volume> = with_id
        .iter()
        .chain(&with_name)
        .filter_map(|disk| volume(disk, &client.cluster_id))
        .collect();
    volumes.sort_by(|left, right| left.id.cmp(&right.id));
    volumes.dedup_by(|left, right| left.id == right.id);
    Ok(volumes)
}

/// Deletes the disk. It first checks the label again, since the disk may have been given to another
/// cluster after it was listed. This is safe to repeat.
pub(crate) async fn delete(client: &ClusterClient, volume: &Volume) -> Result<()> {
    let Some(disk) = client.api.get(&volume.id).await? else {
        return Ok(());
    };
    ensure!(
        disk["labels"][VOLUME_OWNER_LABEL] == client.cluster_id.as_str(),
        "the disk {} was not deleted, because it lacks the label {VOLUME_OWNER_LABEL}={}",
        volume.id,
        client.cluster_id
    );
    client.api.change(Method::DELETE, &volume.id, None).await?;
    Ok(())
}
