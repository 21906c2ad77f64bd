//! What only a control plane's agent does.

pub(crate) mod addons;
pub(crate) mod backups;
pub(crate) mod certificates;
mod encryption;
pub(crate) mod etcd;
mod etcd_client;
pub(crate) mod orders;
mod releases;
pub(crate) mod view;
mod withdrawal;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;
use windlass_spec::NodeConfig;

use crate::api::{call, call_if_found};

/// The annotation that tells from which document an object was last written.
const REVISION: &str = "windlass/revision";

/// Makes a node's object before its kubelet starts. So no pod ever sees the node without its taints, and it can have
/// labels that NodeRestriction forbids a kubelet to set.
pub(crate) async fn register(
    client: &kube::Client,
    name: &str,
    config: &NodeConfig,
    is_new_machine: bool,
) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let metadata =
        json!({ "name": name, "labels": config.node_labels, "annotations": { REVISION: config.revision() } });
    let mut node = json!({ "metadata": metadata, "spec": { "taints": config.taints } });
    match call_if_found(nodes.get(name)).await? {
        None => call(nodes.create(&PostParams::default(), &serde_json::from_value(node)?)).await.map(drop),
        // A node that only boots again keeps what the operator has changed since.
        Some(_) if !is_new_machine => Ok(()),
        Some(_) => {
            node["metadata"]["annotations"][crate::api::NEEDS_UPDATE] = json!(null);
            call(nodes.patch(name, &PatchParams::default(), &Patch::Merge(node))).await.map(drop)
        }
    }
}
