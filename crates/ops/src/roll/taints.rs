//! A soft taint on the nodes that are still to go, so that evicted pods prefer the new ones and move only once.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use windlass_node::api::call_if_found;

use crate::drain::persist;

const PATIENCE: Duration = Duration::from_secs(10);
/// Ours alone, so that removing it never undoes somebody else's.
const KEY: &str = "windlass/scheduled-for-update";

fn taints(node: &Node) -> impl Iterator<Item = &Taint> {
    node.spec.iter().flat_map(|spec| &spec.taints).flatten()
}

pub(crate) async fn clear(client: &kube::Client) -> Result<()> {
    let nodes = persist(&|_| (), PATIENCE, async || {
        crate::instances::list_nodes(client).await
    })
    .await?;
    let tainted = nodes
        .iter()
        .filter(|node| taints(node).any(|taint| taint.key == KEY));
    set(
        client,
        &tainted.map(Node::name_any).collect::<Vec<_>>(),
        false,
    )
    .await
}

pub(super) async fn set(client: &kube::Client, names: &[String], is_on: bool) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let change = async |name: &str| {
        let Some(node) = call_if_found(nodes.get(name)).await? else {
            return Ok(());
        };
        let ours = is_on.then(|| Taint {
            key: KEY.into(),
            effect: "PreferNoSchedule".into(),
            ..Taint::default()
        });
        let all: Vec<Taint> = taints(&node)
            .filter(|taint| taint.key != KEY)
            .cloned()
            .chain(ours)
            .collect();
        // The list is replaced whole, so it must still be the one that was read.
        let patch = json!({ "metadata": { "resourceVersion": node.resource_version() }, "spec": { "taints": all } });
        call_if_found(nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch)))
            .await
            .map(drop)
    };
    let each = async |name: &String| persist(&|_| (), PATIENCE, async || change(name).await).await;
    stream::iter(names)
        .map(each)
        .buffer_unordered(16)
        .try_collect()
        .await
}
