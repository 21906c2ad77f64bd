//! The disks of a cluster on GKE. Google runs its storage driver, so the disks get a label with the
//! cluster's id only when the cluster is deleted.

use anyhow::Result;
use reqwest::Method;
use serde_json::{Value, json};
use windlass_provider::Volume;
use windlass_spec::gce::VOLUME_OWNER_LABEL;
use windlass_spec::{ClusterName, Lockfile};
use windlass_state::Access;

use crate::api::cluster::ClusterClient;
use crate::deletion::persistent_volumes;

/// Lists, labels and deletes the disks of a GKE cluster's PersistentVolumes. A disk's path is below
/// its project, as in `zones/ZONE/disks/NAME`.
pub struct GkeDisks {
    client: ClusterClient,
}

impl GkeDisks {
    pub fn new(access: &Access, lockfile: &Lockfile) -> Result<Self> {
        Ok(Self {
            client: ClusterClient::new(access, lockfile)?,
        })
    }

    /// Lists the disks that are labelled with the cluster's id, or only with its name.
    pub async fn list(&self, cluster: &ClusterName) -> Result<Vec<Volume>> {
        persistent_volumes::list(&self.client, cluster).await
    }

    /// Deletes the disk. Fails unless it is still labelled with the cluster's id.
    pub async fn delete(&self, volume: &Volume) -> Result<()> {
        persistent_volumes::delete(&self.client, volume).await
    }

    /// Returns whether the disk has GKE's labels for this cluster, and no label with a Windlass
    /// cluster id. `cluster` holds the GKE cluster's attributes from OpenTofu's state. A
    /// PersistentVolume is no proof, because it may have been copied from another cluster.
    pub async fn is_made_by(&self, path: &str, cluster: &Value) -> Result<bool> {
        Ok(self
            .client
            .api
            .get(path)
            .await?
            .is_some_and(|disk| has_labels_of(&disk, cluster)))
    }

    /// Gives a disk the cluster's id. From then on, the disk is found and deleted as those of a
    /// cluster on GCE are. A disk that already has any cluster's id keeps it.
    pub async fn label(&self, path: &str) -> Result<()> {
        let Some(mut disk) = self.client.api.get(path).await? else {
            return Ok(());
        };
        if disk["labels"][VOLUME_OWNER_LABEL].is_null() {
            disk["labels"][VOLUME_OWNER_LABEL] = json!(self.client.cluster_id);
            let body =
                json!({ "labels": disk["labels"], "labelFingerprint": disk["labelFingerprint"] });
            self.client
                .api
                .change(Method::POST, &format!("{path}/setLabels"), Some(&body))
                .await?;
        }
        Ok(())
    }
}

fn has_labels_of(disk: &Value, cluster: &Value) -> bool {
    let labels = &disk["labels"];
    labels[VOLUME_OWNER_LABEL].is_null()
        && cluster["name"].is_string()
        && labels["goog-k8s-cluster-name"] == cluster["name"]
        && labels["goog-k8s-cluster-location"] == cluster["location"]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_of_another_gke_cluster_is_not_proven_by_a_copied_persistent_volume() {
        let disk = |name| json!({ "labels": { "goog-k8s-cluster-name": name, "goog-k8s-cluster-location": "us-east1" } });
        let green = json!({ "name": "green", "location": "us-east1" });
        assert!(has_labels_of(&disk("green"), &green));
        assert!(!has_labels_of(&disk("blue"), &green) && !has_labels_of(&json!({}), &green));
        assert!(!has_labels_of(&json!({}), &Value::Null));
    }
}
