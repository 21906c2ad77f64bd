//! A live view of the Kubernetes objects that validation checks.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::ListParams;
use tokio::time::timeout;
use windlass_k8s::{Error, Watch, watch_nodes};

use crate::health::of_pod;

pub(super) struct Objects {
    pub nodes: Vec<Node>,
    /// Only the critical pods that are not ready are kept, so a large cluster takes little memory.
    pub failing_pods: Vec<Pod>,
}

pub(super) struct ObjectWatch {
    nodes: Watch<Node>,
    pods: Watch<Pod>,
    has_listed: bool,
}

impl ObjectWatch {
    /// The API is not asked before the first read.
    pub fn new(client: &kube::Client) -> Self {
        let pods = Watch::new(Api::<Pod>::all(client.clone()), ListParams::default());
        Self {
            nodes: watch_nodes(client),
            pods: pods.keeping(|pod| of_pod(pod).is_some()),
            has_listed: false,
        }
    }

    /// Reads the objects. A watch can lag, so the final result never rests on a watch: the objects
    /// are listed afresh if this round `is_last`, or if the watched ones seem to be healthy.
    pub async fn read(
        &mut self,
        is_last: bool,
        is_healthy: impl Fn(&Objects) -> bool,
    ) -> Result<Objects, Error> {
        if self.has_listed && !is_last {
            let watched = self.current().await?;
            if !is_healthy(&watched) {
                return Ok(watched);
            }
        }
        self.has_listed = true;
        let (nodes, failing_pods) = tokio::try_join!(self.nodes.relist(), self.pods.relist())?;
        Ok(Objects {
            nodes,
            failing_pods,
        })
    }

    /// Returns when a change makes the objects seem healthy, or else after `at_most`.
    pub async fn wait_until(&mut self, at_most: Duration, is_healthy: impl Fn(&Objects) -> bool) {
        let become_healthy = async {
            loop {
                tokio::select! {
                    () = self.nodes.changed(Duration::MAX) => {}
                    () = self.pods.changed(Duration::MAX) => {}
                }
                if self
                    .current()
                    .await
                    .is_ok_and(|objects| is_healthy(&objects))
                {
                    return;
                }
            }
        };
        // Either way, the caller's next round finds out how things stand.
        let _ = timeout(at_most, become_healthy).await;
    }

    async fn current(&mut self) -> Result<Objects, Error> {
        let (nodes, failing_pods) = tokio::try_join!(self.nodes.current(), self.pods.current())?;
        Ok(Objects {
            nodes,
            failing_pods,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    use kube::ResourceExt;
    use serde_json::{Value, json};
    use windlass_k8s::fake_api::{Behaviour, failure, list, serve, serve_with};

    use super::*;

    fn failing_pod(name: &str) -> Value {
        let spec = json!({ "containers": [], "priorityClassName": "system-node-critical" });
        json!({ "metadata": { "name": name }, "spec": spec })
    }

    #[tokio::test]
    async fn nodes_and_pods_are_listed_in_pages() {
        let client = serve(|request| {
            if !request.query.contains("limit=500") {
                return failure(504, "the whole list takes too long");
            }
            let is_first = !request.query.contains("continue=next");
            let name = if is_first { "first" } else { "second" };
            let items = match request.path.as_str() {
                "/api/v1/nodes" => json!([{ "metadata": { "name": name } }]),
                _ => json!([failing_pod(name), { "metadata": { "name": "ordinary" } }]),
            };
            let metadata =
                json!({ "resourceVersion": "1", "continue": is_first.then_some("next") });
            (200, json!({ "metadata": metadata, "items": items }))
        });
        let objects = ObjectWatch::new(&client)
            .read(true, |_| true)
            .await
            .unwrap();
        let nodes: Vec<_> = objects.nodes.iter().map(Node::name_any).collect();
        let pods: Vec<_> = objects.failing_pods.iter().map(Pod::name_any).collect();
        assert_eq!(nodes, ["first", "second"]);
        assert_eq!(pods, ["first", "second"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_has_missed_a_failure_does_not_make_the_cluster_valid() {
        let has_failed = Arc::new(AtomicBool::new(false));
        let served = has_failed.clone();
        let client = serve_with(move |request| {
            if request.is_watch() {
                return Behaviour::NeverAnswer;
            }
            let has_pod = request.path == "/api/v1/pods" && served.load(Ordering::SeqCst);
            Behaviour::Reply(list(has_pod.then(|| failing_pod("dns"))))
        });
        let is_healthy = |objects: &Objects| objects.failing_pods.is_empty();
        let mut watch = ObjectWatch::new(&client);
        assert!(is_healthy(&watch.read(false, is_healthy).await.unwrap()));
        has_failed.store(true, Ordering::SeqCst);
        assert!(!is_healthy(&watch.read(false, is_healthy).await.unwrap()));
    }
}
