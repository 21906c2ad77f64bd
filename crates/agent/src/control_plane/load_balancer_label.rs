//! Keeps a control plane out of the load balancers of Services, for as long as there are workers to
//! take the traffic.
//!
//! That takes the label [`EXCLUDED`] on the control plane's Node. The label is not in the node's
//! config, so that running control planes get it without a rolling update.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};
use windlass_k8s::{call, call_if_found, is_node_ready};
use windlass_protocol::join::View;

use crate::services;

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The operator's label for a control plane that must get such traffic all the same.
const KEPT: &str = "windlass/keep-in-load-balancers";
const WORKER_ROLE: &str = "node-role.kubernetes.io/node";
/// How many workers are looked at to find one that is Ready, so that the cost does not grow with
/// the cluster.
const WORKER_SAMPLE: u32 = 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const FAST_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Workers {
    None,
    NotReady,
    Ready,
}

/// Whether the Node should have the label. Workers that turn NotReady change nothing, so that it
/// does not flap.
fn should_be_excluded(labels: &BTreeMap<String, String>, workers: Workers) -> bool {
    match labels.get(EXCLUDED).map(String::as_str) {
        // A label with a value is somebody else's, such as the node termination handler's.
        Some(value) if !value.is_empty() => true,
        _ if labels.contains_key(KEPT) => false,
        Some(_) => workers != Workers::None,
        None => workers == Workers::Ready,
    }
}

/// Keeps setting or removing the label as workers come and go. A failure is only logged: the
/// cluster works without the label, so it must not hold up a roll.
pub(super) async fn keep_current(
    client: &kube::Client,
    node: &services::Node,
    mut view: Receiver<View>,
) -> ! {
    loop {
        let _ = view.wait_for(|view| view.routes.is_some()).await;
        match update(client, node).await {
            Some(Workers::NotReady) => sleep(FAST_CHECK_INTERVAL).await,
            Some(Workers::None) => {
                sleep(FAST_CHECK_INTERVAL).await;
                let _ = timeout(CHECK_INTERVAL, view.changed()).await;
            }
            Some(Workers::Ready) | None => sleep(CHECK_INTERVAL).await,
        }
    }
}

/// Sets or removes the label once, and returns what it found of the workers. Returns `None` after a
/// failure, or if the manifest sets the label itself.
async fn update(client: &kube::Client, node: &services::Node) -> Option<Workers> {
    if node.config.node_labels.contains_key(EXCLUDED) {
        return None;
    }
    let outcome = try_update(&Api::all(client.clone()), &node.name).await;
    outcome
        .inspect_err(|error| {
            tracing::warn!("can't update the label {EXCLUDED} on this Node: {error:#}")
        })
        .ok()
}

/// This runs before kubelet starts, so that a replaced control plane never enters a load balancer.
pub(super) async fn set_at_boot(client: &kube::Client, node: &services::Node) {
    update(client, node).await;
}

async fn try_update(nodes: &Api<Node>, name: &str) -> Result<Workers> {
    let sample = call(
        nodes.list(
            &ListParams::default()
                .labels(WORKER_ROLE)
                .limit(WORKER_SAMPLE),
        ),
    )
    .await?
    .items;
    let workers = if sample.is_empty() {
        Workers::None
    } else if sample.iter().any(is_node_ready) {
        Workers::Ready
    } else {
        Workers::NotReady
    };
    let Some(node) = call_if_found(nodes.get(name)).await? else {
        return Ok(workers);
    };
    let is_wanted = should_be_excluded(node.labels(), workers);
    if is_wanted != node.labels().contains_key(EXCLUDED) {
        let patch = json!({ "metadata": { "labels": { EXCLUDED: is_wanted.then_some("") } } });
        call(nodes.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await?;
    }
    Ok(workers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_plane_leaves_load_balancers_only_while_workers_can_take_the_traffic() {
        let outcomes = |labels: &[(&str, &str)]| {
            let labels: BTreeMap<String, String> = labels
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect();
            [Workers::None, Workers::NotReady, Workers::Ready]
                .map(|workers| should_be_excluded(&labels, workers))
        };
        assert_eq!(outcomes(&[]), [false, false, true]);
        assert_eq!(outcomes(&[(EXCLUDED, "")]), [false, true, true]);
        assert_eq!(outcomes(&[(EXCLUDED, ""), (KEPT, "")]), [false; 3]);
        assert_eq!(
            outcomes(&[(EXCLUDED, "aws-node-termination-handler"), (KEPT, "")]),
            [true; 3]
        );
    }
}
