//! What a Node had when it was deleted, so that its machine gets it back and no pod has to restart.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ipnet::Ipv4Net;
use tokio::time::Instant;

/// A running node asks for its deleted Node within seconds.
const KEPT_FOR: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) struct DeletedNode {
    /// The Node's pod CIDR. With another range, its pods would lose their addresses. This is absent
    /// once another Node has taken the range.
    pub pod_range: Option<Ipv4Net>,
    /// The Node's labels. A kubelet that starts kills each running pod whose node selector no
    /// longer matches.
    pub labels: BTreeMap<String, String>,
    deleted_at: Instant,
}

#[derive(Clone, Default)]
pub(crate) struct DeletedNodes(Arc<Mutex<HashMap<String, DeletedNode>>>);

impl DeletedNodes {
    fn with<T>(&self, act: impl FnOnce(&mut HashMap<String, DeletedNode>) -> T) -> T {
        let mut nodes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.retain(|_, node| node.deleted_at.elapsed() < KEPT_FOR);
        act(&mut nodes)
    }

    pub fn remember(
        &self,
        name: String,
        pod_range: Option<Ipv4Net>,
        labels: BTreeMap<String, String>,
    ) {
        self.with(|nodes| {
            nodes.insert(
                name,
                DeletedNode {
                    pod_range,
                    labels,
                    deleted_at: Instant::now(),
                },
            )
        });
    }

    /// Forgets the pod ranges that another Node has, or may have, taken.
    pub fn forget_ranges(&self, is_taken: impl Fn(Ipv4Net) -> bool) {
        self.with(|nodes| {
            for node in nodes.values_mut() {
                node.pod_range.take_if(|range| is_taken(*range));
            }
        });
    }

    pub(super) fn get(&self, name: &str) -> Option<DeletedNode> {
        self.with(|nodes| nodes.get(name).cloned())
    }
}
