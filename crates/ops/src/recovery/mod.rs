//! A state can be older than its cluster, as after a bucket was restored, or have lost a document.
//!
//! Each changing command leaves a checkpoint of the state with the control planes. The next one compares the two
//! before it changes anything, and `state recover` repairs the state from the checkpoint, the kit and the machines.

mod checkpoint;
mod detect;
mod documents;
mod keys;
mod manifest;
mod nodes;

use anyhow::Result;
use serde::Serialize;
use windlass_spec::ClusterName;
use windlass_state::Lease;
use windlass_state::documents::handover;

use self::documents::DocumentRepair;
use self::nodes::NodeRepair;
use crate::session::Session;

/// What `state recover` would do.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RecoveryPreview {
    pub cluster: ClusterName,
    /// One sentence for each repair. It is empty if the state is whole and current.
    pub repairs: Vec<String>,
    #[serde(skip)]
    documents: DocumentRepair,
    #[serde(skip)]
    nodes: NodeRepair,
}

impl Session {
    pub async fn preview_recovery(&self) -> Result<RecoveryPreview> {
        let documents = self.plan_document_repair().await?;
        let mut repairs = documents.describe();
        let mut nodes = NodeRepair::default();
        if !documents.lock.cloud.is_managed() {
            repairs.extend(self.describe_key_repair(&documents).await?);
            // The state does not know every host until its documents are back, so this is planned again then.
            nodes = self.plan_node_repair(&documents.lock).await?;
            repairs.extend(nodes.describe());
        }
        Ok(RecoveryPreview {
            cluster: self.name.clone(),
            repairs,
            documents,
            nodes,
        })
    }

    /// Touches no machine's services, and is safe to repeat.
    pub async fn recover(&self, preview: &RecoveryPreview, lease: &Lease) -> Result<()> {
        let lock = &preview.documents.lock;
        if lock.cloud.is_managed() {
            return self.repair_documents(&preview.documents, lease).await;
        }
        let site = self.provider(lock.cloud)?.site(lock);
        let key_copies = self.key_copies(&preview.documents).await?;
        // Without the receipt the control planes' copy counts as behind, so that it is written anew even if this
        // command is killed. Otherwise the older original of the hosts' copy would be sent to them.
        let has_machines = site.keys.read(&handover::keyring()).await?.is_some();
        if has_machines {
            lease.confirm().await?;
            site.keys.remove(&handover::receipt()).await?;
        }
        self.repair_documents(&preview.documents, lease).await?;
        self.repair_keys(&key_copies, lease).await?;
        let nodes = if preview.documents.is_empty() {
            &preview.nodes
        } else {
            &self.plan_node_repair(lock).await?
        };
        self.repair_nodes(nodes, lock, lease).await?;
        self.raise_serial(preview.documents.highest_serial).await?;
        if has_machines {
            self.keep_handed_over(&site, &self.lock().await?).await?;
        }
        self.keep_kit().await?;
        Ok(self
            .state()
            .remove(&windlass_state::documents::checkpoint::returned())
            .await?)
    }
}
