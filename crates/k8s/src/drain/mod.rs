//! Moving all pods off a node.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::sync::Mutex;
use tokio::time::Instant;
use windlass_retry::{Pace, Poller};

use crate::admission::EvictionGuard;
use crate::eviction::{PodWait, evict, why_still_there};
use crate::list::list_where;
use crate::nodes::{is_cordoned, is_node_ready, set_unschedulable};
use crate::pods::{
    controller, has_ended, is_pod_ready, is_terminating, must_move, namespace, on_node, pod_name,
    pods_on,
};
use crate::request::call_if_found;
use crate::watch::Watch;

/// How long a workload's last ready pod is kept for another to turn ready. Only a
/// PodDisruptionBudget can keep a pod for ever.
const LAST_POD_GRACE: Duration = Duration::from_secs(60);
/// How often the Node is read while pods terminate. If its kubelet dies, the pods never change.
const KUBELET_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// One of these labels has the same value on all pods that a workload made from one pod template.
const REVISION_LABELS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];

#[derive(Debug, Clone, Copy)]
pub struct DrainRules {
    pub timeout: Duration,
    /// The node's kubelet can't reach the API, so the drain does not wait for its pods to end.
    pub is_cut_off: bool,
    /// Whether a pod is left running, and not evicted, if the API would refuse its replacement.
    pub checks_admission: bool,
    /// Whether a new machine takes this one's place, on which the DaemonSets must create pods
    /// again.
    pub replaces_daemons: bool,
}

/// The pods that keep a drain from being finished.
#[derive(Debug)]
struct PodsLeft(Vec<PodWait>);

impl std::fmt::Display for PodsLeft {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let waits: Vec<String> = self.0.iter().map(PodWait::to_string).collect();
        f.write_str(&waits.join("; "))
    }
}

impl std::error::Error for PodsLeft {}

/// One drain of one node.
pub struct NodeDrain<'a> {
    client: &'a kube::Client,
    node: &'a str,
    rules: DrainRules,
    eviction_lock: &'a Mutex<()>,
    guard: Option<EvictionGuard<'a>>,
    /// The UIDs of the pods that were there when the node was cordoned. Only these are evicted,
    /// because a pod that tolerates the cordon may come straight back, again and again.
    original_pods: Option<HashSet<Option<String>>>,
    /// Since when each pod has been kept as the last ready one of its workload.
    kept_since: HashMap<String, Instant>,
    /// Whether admission control has once let evictions go ahead.
    has_begun: bool,
}

impl<'a> NodeDrain<'a> {
    /// Drains that run side by side share `eviction_lock`, so that each sees the others' evictions.
    pub fn new(
        client: &'a kube::Client,
        node: &'a str,
        rules: DrainRules,
        eviction_lock: &'a Mutex<()>,
    ) -> Self {
        Self {
            client,
            node,
            rules,
            eviction_lock,
            guard: rules.checks_admission.then(|| EvictionGuard::new(client)),
            original_pods: None,
            kept_since: HashMap::new(),
            has_begun: false,
        }
    }

    /// Cordons and empties the node. `before_cordon` must succeed first, so that the caller can
    /// record a cordon that it may have to undo. It is not called if the node is cordoned already.
    ///
    /// The error is a [`crate::PodsRefused`] if evicted pods would not come back. Any other error
    /// is what the drain was waiting for when it timed out.
    pub async fn run(
        mut self,
        before_cordon: impl AsyncFn() -> Result<()>,
        on_wait: impl Fn(&str),
    ) -> Result<()> {
        tracing::info!(node = self.node, "draining the node");
        let mut poller = Poller::new(self.rules.timeout, Pace::Local);
        // The watch only says when to look again. Each round lists the pods itself, because an
        // eviction goes by name, and a view that lags could hit the replacement of an evicted pod.
        let mut pods = Watch::<Pod>::new(Api::all(self.client.clone()), on_node(self.node));
        loop {
            let outcome = self.round(&before_cordon).await;
            if let Some(guard) = &mut self.guard
                && guard.has_waited_enough(&outcome).await
            {
                return outcome;
            }
            let Err(reason) = outcome else {
                tracing::info!(node = self.node, duration = ?poller.elapsed(), "drained the node");
                return Ok(());
            };
            if poller.has_timed_out() {
                return Err(reason);
            }
            on_wait(&format!("{reason:#}"));
            let left = reason.downcast_ref::<PodsLeft>();
            if left.is_some_and(|left| left.0.iter().all(PodWait::ends_with_the_pod)) {
                tracing::debug!(node = self.node, "waiting: {reason}");
                let remaining = self.rules.timeout.saturating_sub(poller.elapsed());
                pods.changed(KUBELET_CHECK_INTERVAL.min(remaining)).await;
            } else {
                // Nothing announces that an eviction or a dry run would succeed now.
                poller.wait(&reason).await;
            }
        }
    }

    /// Evicts what may be evicted now. It fails for as long as the drain is not finished.
    async fn round(&mut self, before_cordon: &impl AsyncFn() -> Result<()>) -> Result<()> {
        let nodes = Api::<Node>::all(self.client.clone());
        let Some(node) = call_if_found(nodes.get(self.node)).await? else {
            return Ok(());
        };
        if !is_cordoned(&node) {
            before_cordon().await?;
            set_unschedulable(self.client, self.node, true).await?;
        }
        let present = pods_on(self.client, self.node).await?;
        let original = self
            .original_pods
            .get_or_insert_with(|| present.iter().map(Pod::uid).collect());
        let (terminating, running): (Vec<&Pod>, Vec<&Pod>) = present
            .iter()
            .filter(|pod| must_move(pod) && original.contains(&pod.uid()))
            .partition(|pod| is_terminating(pod));

        let mut waits = Vec::new();
        // Without a kubelet, nobody would ever confirm that the pods have ended.
        if !self.rules.is_cut_off && is_node_ready(&node) {
            waits.extend(terminating.into_iter().map(why_still_there));
        }
        let due = self.choose(running, &present, !waits.is_empty()).await?;
        for pod in due {
            waits.push(self.try_eviction(pod).await?);
        }
        if !waits.is_empty() {
            return Err(PodsLeft(waits).into());
        }
        match &self.guard {
            Some(guard) => guard.require_replacements().await,
            None => Ok(()),
        }
    }

    /// Chooses those of the `running` pods that admission control lets go in this round.
    async fn choose<'p>(
        &mut self,
        running: Vec<&'p Pod>,
        present: &[Pod],
        others_are_ending: bool,
    ) -> Result<Vec<&'p Pod>> {
        let Some(guard) = &mut self.guard else {
            return Ok(running);
        };
        guard.refresh().await?;
        // DaemonSets are checked only until the first eviction, because a webhook's pod that this
        // drain evicts may need the new machine.
        let mut daemons = Vec::new();
        if self.rules.replaces_daemons && !self.has_begun {
            daemons.extend(present.iter().filter(|pod| !must_move(pod)));
        }
        let due = guard.choose(&running, &daemons, others_are_ending).await?;
        self.has_begun = true;
        Ok(due)
    }

    async fn try_eviction(&mut self, pod: &Pod) -> Result<PodWait> {
        let eviction_lock = self.eviction_lock;
        let _held = eviction_lock.lock().await;
        if is_last_ready_replica(self.client, pod).await? {
            let kept_since = self.kept_since.entry(pod_name(pod));
            let kept_for = kept_since.or_insert_with(Instant::now).elapsed();
            if kept_for < LAST_POD_GRACE.min(self.rules.timeout / 2) {
                return Ok(PodWait::LastReadyReplica { pod: pod_name(pod) });
            }
        }
        if let Some(guard) = &mut self.guard
            && let Some(wait) = guard.before_eviction(pod).await?
        {
            return Ok(wait);
        }
        Ok(evict(self.client, pod).await)
    }
}

/// Whether the pod is ready, and its workload has other replicas of which none is.
async fn is_last_ready_replica(client: &kube::Client, pod: &Pod) -> Result<bool> {
    let Some(owner) = controller(pod).filter(|_| is_pod_ready(pod)) else {
        return Ok(false);
    };
    let selector = |label: &&str| Some(format!("{label}={}", pod.labels().get(*label)?));
    let Some(same_revision) = REVISION_LABELS.iter().find_map(selector) else {
        return Ok(false);
    };
    let is_replica = |other: &Pod| {
        other.uid() != pod.uid()
            && !has_ended(other)
            && controller(other).is_some_and(|other_owner| other_owner.uid == owner.uid)
    };
    let pods = Api::<Pod>::namespaced(client.clone(), namespace(pod));
    let selection = ListParams::default().labels(&same_revision);
    let others = list_where(&pods, selection, is_replica).await?;
    Ok(!others.is_empty() && !others.iter().any(is_pod_ready))
}

#[cfg(test)]
mod tests;
