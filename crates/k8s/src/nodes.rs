//! Reading and cordoning Nodes.

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::error::Error;
use crate::list::list_all;
use crate::request::call_if_found;
use crate::watch::Watch;

/// The annotation by which anyone can ask for the replacement of a Node's machine.
pub const NEEDS_UPDATE: &str = "kops.k8s.io/needs-update";

/// The annotation that marks a cordon as Windlass's, and not the operator's. It is needed where the
/// state store has no record of the node, as in a restored backup or a managed cluster.
pub const CORDONED: &str = "windlass/cordoned";

pub async fn list_nodes(client: &kube::Client) -> Result<Vec<Node>, Error> {
    list_all(&Api::all(client.clone())).await
}

/// A live view of all Nodes.
pub fn watch_nodes(client: &kube::Client) -> Watch<Node> {
    Watch::new(Api::all(client.clone()), ListParams::default())
}

/// The internal address that the node's kubelet reports.
pub fn node_address(node: &Node) -> Option<Ipv4Addr> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    addresses
        .iter()
        .filter(|address| address.type_ == "InternalIP")
        .find_map(|address| address.address.parse().ok())
}

fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    let conditions = node.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .find(|condition| condition.type_ == "Ready")
}

pub fn is_node_ready(node: &Node) -> bool {
    ready_condition(node).is_some_and(|condition| condition.status == "True")
}

/// Returns `None` for a node that is Ready.
pub fn why_node_not_ready(node: &Node) -> Option<String> {
    if is_node_ready(node) {
        return None;
    }
    let message = ready_condition(node).and_then(|condition| condition.message.as_deref());
    Some(
        message
            .unwrap_or("the kubelet has not posted a status yet")
            .into(),
    )
}

pub fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true)
}

/// Whether Windlass, and not the operator, has cordoned the node.
pub fn has_our_cordon(node: &Node) -> bool {
    is_cordoned(node) && node.annotations().contains_key(CORDONED)
}

/// Cordons or uncordons a node, and sets or removes [`CORDONED`] in the same write.
/// It succeeds if the Node does not exist.
pub async fn set_unschedulable(
    client: &kube::Client,
    node: &str,
    unschedulable: bool,
) -> Result<(), Error> {
    tracing::info!(node, unschedulable, "setting the node's cordon");
    let patch = Patch::Merge(json!({
        "metadata": { "annotations": { CORDONED: unschedulable.then_some("") } },
        "spec": { "unschedulable": unschedulable },
    }));
    let nodes = Api::<Node>::all(client.clone());
    call_if_found(nodes.patch(node, &PatchParams::default(), &patch)).await?;
    Ok(())
}
