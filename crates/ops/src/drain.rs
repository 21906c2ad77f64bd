//! Moving pods off a node, through the eviction API, so that budgets hold.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::Mutex;
use windlass_node::api::{call_if_found, list_where};
use windlass_state::{Prefix, documents};

use crate::admitting;
use crate::pod_admission::{EvictionGuard, PodsRefused, REFUSAL_HINT};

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
    /// Whether admission control has once let evictions go ahead.
    has_begun: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct DrainRules {
    pub timeout: Duration,
    /// The node's kubelet hears of nothing, so the end of its pods is not waited for.
    pub is_cut_off: bool,
    /// Whether a pod stays if the API would refuse its replacement.
    pub checks_admission: bool,
    /// Whether a new machine takes this one's place, on which the DaemonSets must create their pods again.
    pub replaces_daemons: bool,
}

pub(crate) struct Drain<'a> {
    /// Where the node's admission is.
    pub state: &'a Prefix,
    pub client: &'a kube::Client,
    pub node: &'a str,
}

impl Drain<'_> {
    /// Cordons and empties the node. Drains that run side by side share `turn`, so that each sees the others' evictions.
    pub async fn run(
        &self,
        rules: DrainRules,
        turn: &Mutex<()>,
        waiting: Waiting<'_>,
    ) -> Result<()> {
        let mut progress = Progress::default();
        let mut guard = rules
            .checks_admission
            .then(|| EvictionGuard::new(self.client));
        // The inner error is one that is not tried again.
        let attempt = async || {
            let outcome = self.round(rules, turn, &mut progress, guard.as_mut()).await;
            if let Some(guard) = &mut guard
                && guard.has_waited_enough(&outcome).await
            {
                return Ok(outcome);
            }
            outcome.map(Ok)
        };
        persist(waiting, rules.timeout, attempt).await.flatten().map_err(|error| {
            let summary = match error.is::<PodsRefused>() {
                true => format!("the drain stopped, because evicted pods would not come back\n{REFUSAL_HINT}"),
                false => format!(
                    "the drain did not finish in {}s\nhint: free the pods, or raise --drain-timeout",
                    rules.timeout.as_secs()
                ),
            };
            error.context(summary)
        })
    }

    async fn round(
        &self,
        rules: DrainRules,
        turn: &Mutex<()>,
        progress: &mut Progress,
        mut guard: Option<&mut EvictionGuard<'_>>,
    ) -> Result<()> {
        let Some(node) =
            call_if_found(Api::<Node>::all(self.client.clone()).get(self.node)).await?
        else {
            return Ok(());
        };
        let has_kubelet = !rules.is_cut_off && crate::validate::not_ready(&node).is_none();
        if node.spec.and_then(|spec| spec.unschedulable) != Some(true) {
            self.mark(true).await?;
            self.set_unschedulable(true).await?;
        }
        let present = pods_on(self.client, self.node).await?;
        let first = progress
            .first
            .get_or_insert_with(|| present.iter().map(Pod::uid).collect());
        // One that tolerates the cordon may come straight back, and would be evicted for ever.
        let is_ours = |pod: &&Pod| must_move(pod) && first.contains(&pod.uid());
        let (terminating, mut due): (Vec<&Pod>, Vec<&Pod>) = present
            .iter()
            .filter(is_ours)
            .partition(|pod| pod.metadata.deletion_timestamp.is_some());
        // Without a kubelet, nobody would ever confirm that they have ended.
        let mut blockers: Vec<String> = terminating
            .into_iter()
            .filter(|_| has_kubelet)
            .map(why_still_there)
            .collect();
        if let Some(guard) = &mut guard {
            guard.refresh().await?;
            // Only until the first eviction, since a webhook's pod that this drain evicts may need the new machine.
            let checks_daemons = rules.replaces_daemons && !progress.has_begun;
            let daemons: Vec<&Pod> = present
                .iter()
                .filter(|pod| checks_daemons && !must_move(pod))
                .collect();
            due = guard.choose(&due, &daemons, !blockers.is_empty()).await?;
            progress.has_begun = true;
        }
        for pod in due {
            let _turn = turn.lock().await;
            let pods =
                Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            let courtesy = COURTESY.min(rules.timeout / 2);
            if is_last_ready(&pods, pod).await?
                && progress
                    .kept
                    .entry(pod_name(pod))
                    .or_insert(Instant::now())
                    .elapsed()
                    < courtesy
            {
                blockers.push(format!(
                    "pod {} is the last of its workload that is ready",
                    pod_name(pod)
                ));
            } else if let Some(guard) = &mut guard
                && let Some(objection) = guard.before_eviction(pod).await?
            {
                blockers.push(objection);
            } else {
                blockers.push(evict(self.client, pod).await);
            }
        }
        ensure!(blockers.is_empty(), "{}", blockers.join("; "));
        match guard {
            Some(guard) => guard.require_replacements().await,
            None => Ok(()),
        }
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
        admitting::change(self.state, self.node, |admission| {
            admission.cordoned = cordoned
        })
        .await
    }

    pub async fn set_unschedulable(&self, unschedulable: bool) -> Result<()> {
        let patch = Patch::Merge(
            json!({ "metadata": { "annotations": { CORDONED: unschedulable.then_some("") } }, "spec": { "unschedulable": unschedulable } }),
        );
        call_if_found(Api::<Node>::all(self.client.clone()).patch(
            self.node,
            &PatchParams::default(),
            &patch,
        ))
        .await
        .map(drop)
    }
}

pub(crate) async fn pods_on(client: &kube::Client, node: &str) -> Result<Vec<Pod>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    list_where(&Api::<Pod>::all(client.clone()), on_node, |_| true).await
}

/// `namespace/name`.
pub(crate) fn pod_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// As `finalizer a` or `finalizers a, b`. The Job controller removes its own as soon as the pod has stopped.
pub(crate) fn finalizers(pod: &Pod) -> Option<String> {
    let mut names: Vec<&str> = pod.finalizers().iter().map(String::as_str).collect();
    names.retain(|name| has_ended(pod) || *name != "batch.kubernetes.io/job-tracking");
    (!names.is_empty()).then(|| {
        format!(
            "finalizer{} {}",
            if names.len() == 1 { "" } else { "s" },
            names.join(", ")
        )
    })
}

/// Why a pod that is being deleted still exists.
pub(crate) fn why_still_there(pod: &Pod) -> String {
    match finalizers(pod) {
        Some(finalizers) => format!("pod {} is held by the {finalizers}", pod_name(pod)),
        None => format!("pod {} is terminating", pod_name(pod)),
    }
}

/// Asks for the pod's eviction, and says what there is to wait for then.
pub(crate) async fn evict(client: &kube::Client, pod: &Pod) -> String {
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    match call_if_found(pods.evict(&pod.name_any(), &EvictParams::default())).await {
        Ok(_) => why_still_there(pod),
        Err(error) => format!("pod {}: {error}", pod_name(pod)),
    }
}

pub(crate) fn controller(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .flatten();
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|own| own.type_ == "Ready" && own.status == "True")
}

/// Whether the pod's workload has more replicas, and none of them is ready.
async fn is_last_ready(pods: &Api<Pod>, pod: &Pod) -> Result<bool> {
    let label = REVISION_LABELS
        .iter()
        .find_map(|label| Some(format!("{label}={}", pod.labels().get(*label)?)));
    let Some((label, owner)) = label.zip(controller(pod)).filter(|_| is_ready(pod)) else {
        return Ok(false);
    };
    let is_replica = |other: &Pod| {
        other.uid() != pod.uid()
            && !has_ended(other)
            && controller(other).is_some_and(|its| its.uid == owner.uid)
    };
    let others = list_where(pods, ListParams::default().labels(&label), is_replica).await?;
    Ok(!others.is_empty() && !others.iter().any(is_ready))
}

pub(crate) fn has_ended(pod: &Pod) -> bool {
    matches!(
        pod.status
            .as_ref()
            .and_then(|status| status.phase.as_deref()),
        Some("Succeeded" | "Failed")
    )
}

/// A DaemonSet's pods would come straight back, and a static pod's mirror can't be evicted.
pub(crate) fn must_move(pod: &Pod) -> bool {
    !controller(pod).is_some_and(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node"))
}
