//! Draining a node, and recording its cordon in the state so that a later command can undo it.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::Mutex;
use windlass_hint::hinted;
use windlass_k8s::{DrainRules, NodeDrain, PodsRefused, REFUSAL_HINT, set_unschedulable};
use windlass_retry::retry_until;
use windlass_state::{Prefix, documents};

use crate::nodes::records;

/// A callback that is told why something is not done yet.
pub(crate) type Waiting<'a> = &'a dyn Fn(&str);

pub(crate) struct Drain<'a> {
    /// The cluster's state, which has a record for each node.
    pub state: &'a Prefix,
    pub client: &'a kube::Client,
    pub node: &'a str,
}

impl Drain<'_> {
    /// Cordons and empties the node. Drains that run side by side share `eviction_lock`, so that
    /// each sees the others' evictions.
    pub async fn run(
        &self,
        rules: DrainRules,
        eviction_lock: &Mutex<()>,
        waiting: Waiting<'_>,
    ) -> Result<()> {
        let drain = NodeDrain::new(self.client, self.node, rules, eviction_lock);
        // The record is written first, so that a killed command leaves no cordon that looks like
        // the operator's.
        let outcome = drain
            .run(async || self.record_cordon(true).await, waiting)
            .await;
        outcome.map_err(|error| {
            let node = self.node;
            let summary = if error.is::<PodsRefused>() {
                hinted(
                    format!(
                        "the drain of {node} stopped, because evicted pods could not be recreated"
                    ),
                    REFUSAL_HINT,
                )
            } else {
                let seconds = rules.timeout.as_secs();
                hinted(
                    format!("the drain of {node} did not finish in {seconds}s"),
                    "fix what blocks the eviction of these pods, or raise --drain-timeout",
                )
            };
            summary.caused_by(error)
        })
    }

    /// Uncordons the node if its record says that Windlass cordoned it. An operator's cordon stays.
    pub async fn undo_cordon(&self, timeout: Duration, waiting: Waiting<'_>) -> Result<()> {
        let record = self.state.read(&documents::node_record(self.node)).await?;
        if record.is_some_and(|record| record.cordoned) {
            let on_wait = |error: &windlass_k8s::Error| waiting(&error.to_string());
            let uncordon = async || set_unschedulable(self.client, self.node, false).await;
            retry_until(timeout, on_wait, uncordon).await?;
            self.record_cordon(false).await?;
        }
        Ok(())
    }

    /// Stores in the node's record whether Windlass has cordoned the node.
    pub async fn record_cordon(&self, cordoned: bool) -> Result<()> {
        records::change(self.state, self.node, |record| record.cordoned = cordoned).await
    }
}
