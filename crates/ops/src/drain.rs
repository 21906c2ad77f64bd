//! Moving pods off a node, through the eviction API, so that budgets hold.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::Mutex;
use windlass_node::api::{call, call_if_found};
use windlass_state::{Prefix, documents};

use crate::admitting;

/// Tells our cordon from the operator's in a backup, of which the state knows nothing.
pub(crate) const CORDONED: &str = "windlass/cordoned";
const POLL: Duration = Duration::from_millis(200);
/// How long a workload's last ready pod is kept for another to turn ready. Only a budget can keep it for ever.
const COURTESY: Duration = Duration::from_secs(60);
/// One of these is the same on all pods of one revision of a workload.
const REVISION_LABELS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];

/// Hears why something is not done yet.
pub(crate) type Waiting<'a> = &'a dyn Fn(&str);

/// Tries until `attempt` succeeds, showing its errors as the reason for the wait. After `limit`, the last one counts.
pub(crate) async fn persist<T>(
    waiting: Waiting<'_>,
    limit: Duration,
    mut attempt: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(reason) if start.elapsed() < limit => waiting(&format!("{reason:#}")),
            result => return result,
        }
        tokio::time::sleep((start.elapsed() / 50).clamp(POLL, 10 * POLL)).await;
    }
}

#[derive(Default)]
struct Progress {
    /// The pods that were there when the node was cordoned.
    first: Option<HashSet<Option<String>>>,
    /// Since when each has been kept as its workload's last.
    kept: HashMap<String, Instant>,
}

pub(crate) struct Drain<'a> {
    /// Where the node's admission is.
    pub state: &'a Prefix,
    pub client: &'a kube::Client,
    pub node: &'a str,
}

impl Drain<'_> {
    /// Cordons and empties the node. Drains that run side by side share `turn`, so that each sees the others' evictions.
    /// The end of its pods is not waited for if its kubelet `is_cut_off`.
    pub async fn run(&self, limit: Duration, is_cut_off: bool, turn: &Mutex<()>, waiting: Waiting<'_>) -> Result<()> {
        let mut progress = Progress::default();
        let drained = persist(waiting, limit, async || {
            self.round(is_cut_off, turn, &mut progress, COURTESY.min(limit / 2)).await
        })
        .await;
        drained.with_context(|| format!("the drain did not finish in {}s", limit.as_secs()))
    }

    async fn round(
        &self,
        is_cut_off: bool,
        turn: &Mutex<()>,
        progress: &mut Progress,
        courtesy: Duration,
    ) -> Result<()> {
        let Some(node) = call_if_found(Api::<Node>::all(self.client.clone()).get(self.node)).await? else {
            return Ok(());
        };
        let has_kubelet = !is_cut_off && crate::validate::not_ready(&node).is_none();
        if node.spec.and_then(|spec| spec.unschedulable) != Some(true) {
            self.mark(true).await?;
            self.set_unschedulable(true).await?;
        }
        let mut blockers = Vec::new();
        let present = pods_on(self.client, self.node).await?;
        let first = progress.first.get_or_insert_with(|| present.iter().map(Pod::uid).collect());
        // One that tolerates the cordon may come straight back, and would be evicted for ever.
        let is_ours = |pod: &&Pod| must_move(pod) && first.contains(&pod.uid());
        for pod in present.iter().filter(is_ours) {
            let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
            if pod.metadata.deletion_timestamp.is_some() {
                // Without a kubelet, nobody would ever confirm that it has ended.
                blockers.extend(has_kubelet.then(|| format!("pod {name} is ending")));
                continue;
            }
            let (pods, _turn) =
                (Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default()), turn.lock().await);
            if is_last_ready(&pods, pod).await?
                && progress.kept.entry(name.clone()).or_insert(Instant::now()).elapsed() < courtesy
            {
                blockers.push(format!("pod {name} is the last of its workload that is ready"));
                continue;
            }
            let outcome = call_if_found(pods.evict(&pod.name_any(), &EvictParams::default())).await;
            blockers.push(format!(
                "pod {name}{}",
                outcome.map_or_else(|error| format!(": {error}"), |_| " is ending".into())
            ));
        }
        ensure!(blockers.is_empty(), "{}", blockers.join("; "));
        Ok(())
    }

    /// Undoes our own cordon, and never the operator's.
    pub async fn undo_cordon(&self, limit: Duration, waiting: Waiting<'_>) -> Result<()> {
        let admission = self.state.read(&documents::admission(self.node)).await?;
        if admission.is_some_and(|admission| admission.cordoned) {
            persist(waiting, limit, async || self.set_unschedulable(false).await).await?;
            self.mark(false).await?;
        }
        Ok(())
    }

    pub async fn mark(&self, cordoned: bool) -> Result<()> {
        admitting::change(self.state, self.node, |admission| admission.cordoned = cordoned).await
    }

    pub async fn set_unschedulable(&self, unschedulable: bool) -> Result<()> {
        let patch = Patch::Merge(
            json!({ "metadata": { "annotations": { CORDONED: unschedulable.then_some("") } }, "spec": { "unschedulable": unschedulable } }),
        );
        call_if_found(Api::<Node>::all(self.client.clone()).patch(self.node, &PatchParams::default(), &patch))
            .await
            .map(drop)
    }
}

pub(crate) async fn pods_on(client: &kube::Client, node: &str) -> Result<Vec<Pod>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    Ok(call(Api::<Pod>::all(client.clone()).list(&on_node)).await?.items)
}

pub(crate) fn controller(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true))
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|own| own.type_ == "Ready" && own.status == "True")
}

/// Whether the pod's workload has more replicas, and none of them is ready.
async fn is_last_ready(pods: &Api<Pod>, pod: &Pod) -> Result<bool> {
    let label = REVISION_LABELS.iter().find_map(|label| Some(format!("{label}={}", pod.labels().get(*label)?)));
    let Some((label, owner)) = label.zip(controller(pod)).filter(|_| is_ready(pod)) else { return Ok(false) };
    let mut others = call(pods.list(&ListParams::default().labels(&label))).await?.items;
    others.retain(|other| {
        other.uid() != pod.uid() && !has_ended(other) && controller(other).is_some_and(|own| own.uid == owner.uid)
    });
    Ok(!others.is_empty() && !others.iter().any(is_ready))
}

pub(crate) fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// A DaemonSet's pods would come straight back, and a static pod's mirror can't be evicted.
pub(crate) fn must_move(pod: &Pod) -> bool {
    !controller(pod).is_some_and(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node"))
}
