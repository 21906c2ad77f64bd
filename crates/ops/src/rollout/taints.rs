//! A soft taint on the nodes that a rolling update has yet to drain, so that evicted pods prefer
//! the new nodes and move only once.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use windlass_k8s::{call_if_found, list_nodes};
use windlass_retry::retry_until;

const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_PATCHES: usize = 16;
/// Nobody else uses this key, so removing the taint never undoes somebody else's.
const KEY: &str = "windlass/scheduled-for-update";

pub(super) async fn add(client: &kube::Client, names: &[String]) -> Result<()> {
    set_on_all(client, names, true).await
}

pub(super) async fn remove(client: &kube::Client, name: &str) -> Result<()> {
    set_on_all(client, &[name.to_owned()], false).await
}

/// Removes the taint from every node that has it.
pub(crate) async fn clear(client: &kube::Client) -> Result<()> {
    let nodes = retry_until(RETRY_TIMEOUT, |_| (), async || list_nodes(client).await).await?;
    let tainted = nodes.iter().filter(|node| has_our_taint(node));
    let names: Vec<String> = tainted.map(Node::name_any).collect();
    set_on_all(client, &names, false).await
}

fn taints(node: &Node) -> &[Taint] {
    node.spec
        .as_ref()
        .and_then(|spec| spec.taints.as_deref())
        .unwrap_or_default()
}

fn has_our_taint(node: &Node) -> bool {
    taints(node).iter().any(|taint| taint.key == KEY)
}

async fn set_on_all(client: &kube::Client, names: &[String], is_tainted: bool) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let set = async |name: &String| {
        retry_until(
            RETRY_TIMEOUT,
            |_| (),
            async || set_on_node(&nodes, name, is_tainted).await,
        )
        .await
    };
    stream::iter(names)
        .map(&set)
        .buffer_unordered(CONCURRENT_PATCHES)
        .try_collect()
        .await
}

async fn set_on_node(nodes: &Api<Node>, name: &str, is_tainted: bool) -> Result<()> {
    let Some(node) = call_if_found(nodes.get(name)).await? else {
        return Ok(());
    };
    if !is_tainted && !has_our_taint(&node) {
        return Ok(());
    }
    let mut taints: Vec<Taint> = taints(&node)
        .iter()
        .filter(|taint| taint.key != KEY)
        .cloned()
        .collect();
    if is_tainted {
        taints.push(Taint {
            key: KEY.into(),
            effect: "PreferNoSchedule".into(),
            ..Taint::default()
        });
    }
    // The patch replaces the whole list, so it must fail if another writer has changed the Node
    // since it was read.
    let patch = json!({ "metadata": { "resourceVersion": node.resource_version() }, "spec": { "taints": taints } });
    call_if_found(nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await?;
    Ok(())
}
