//! Moving pods off a node, through the eviction API, so that budgets hold.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{EvictParams, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use windlass_node::api::{call, call_if_found};
use windlass_state::Prefix;
use windlass_state::documents::{self, Admission};

use crate::session::Ui;

const POLL: Duration = Duration::from_millis(500);

/// Tries until `attempt` succeeds, showing its errors as the reason for the wait. After `limit`, the last one counts.
pub(crate) async fn persist<T>(ui: &dyn Ui, limit: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(reason) if start.elapsed() < limit => ui.doing(&format!("waiting: {reason:#}")),
            result => return result,
        }
        tokio::time::sleep(POLL).await;
    }
}

pub(crate) struct Drain<'a> {
    pub ui: &'a dyn Ui,
    /// Where the node's admission is.
    pub state: &'a Prefix,
    pub client: kube::Client,
    pub node: &'a str,
}

impl Drain<'_> {
    /// Empties the node. If that takes longer than `limit`, the node is left as it was found, and the error says why.
    pub async fn run(&self, limit: Duration) -> Result<()> {
        let drained = persist(self.ui, limit, async || self.round().await).await;
        if drained.is_err() {
            // If this fails too, the mark stays, and the next plan has the step.
            let _ = self.undo_cordon(Duration::ZERO).await;
        }
        let hint = "hint: free the pods, or raise --drain-timeout, and run the command again";
        drained.with_context(|| {
            format!("the drain did not finish in {}s, so the machine was kept\n{hint}", limit.as_secs())
        })
    }

    async fn round(&self) -> Result<()> {
        let Some(node) = call_if_found(Api::<Node>::all(self.client.clone()).get(self.node)).await? else {
            return Ok(());
        };
        let has_kubelet = crate::validate::not_ready(&node).is_none();
        if node.spec.and_then(|spec| spec.unschedulable) != Some(true) {
            self.mark(true).await?;
            self.set_unschedulable(true).await?;
        }
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", self.node));
        let mut blockers = Vec::new();
        for pod in
            call(Api::<Pod>::all(self.client.clone()).list(&on_node)).await?.items.iter().filter(|pod| must_move(pod))
        {
            let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            if pod.metadata.deletion_timestamp.is_some() {
                // Without a kubelet, nobody would ever confirm that it has ended.
                blockers.extend(has_kubelet.then(|| format!("pod {namespace}/{name} is ending")));
                continue;
            }
            let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);
            let outcome = call_if_found(pods.evict(&name, &EvictParams::default())).await;
            blockers.push(format!(
                "pod {namespace}/{name}{}",
                outcome.map_or_else(|error| format!(": {error}"), |_| " is ending".into())
            ));
        }
        ensure!(blockers.is_empty(), "draining {}: {}", self.node, blockers.join("; "));
        Ok(())
    }

    /// Undoes our own cordon, and never the operator's.
    pub async fn undo_cordon(&self, limit: Duration) -> Result<()> {
        let admission = self.state.read(&documents::admission(self.node)).await?;
        if admission.is_some_and(|admission| admission.cordoned) {
            persist(self.ui, limit, async || self.set_unschedulable(false).await).await?;
            self.mark(false).await?;
        }
        Ok(())
    }

    async fn mark(&self, cordoned: bool) -> Result<()> {
        let mark = |admission: Option<Admission>| Some(Admission { cordoned, ..admission? });
        Ok(self.state.update(&documents::admission(self.node), mark).await?)
    }

    async fn set_unschedulable(&self, unschedulable: bool) -> Result<()> {
        let patch = Patch::Merge(json!({ "spec": { "unschedulable": unschedulable } }));
        call_if_found(Api::<Node>::all(self.client.clone()).patch(self.node, &PatchParams::default(), &patch))
            .await
            .map(drop)
    }
}

/// A DaemonSet's pods would come straight back, and a static pod's mirror can't be evicted.
fn must_move(pod: &Pod) -> bool {
    !pod.owner_references()
        .iter()
        .any(|owner| owner.controller == Some(true) && matches!(owner.kind.as_str(), "DaemonSet" | "Node"))
}
