use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use windlass_k8s::CORDONED;
use windlass_k8s::fake_api::{self, Reply, Request, failure, list};
use windlass_state::{Access, Store};

use super::*;

/// Each node has one pod, with the node's name, until that is evicted.
#[derive(Default)]
struct FakeCluster {
    nodes: Vec<Value>,
    has_strict_budget: bool,
    /// The cordons, uncordons and evictions, in their order.
    log: Vec<String>,
}

impl FakeCluster {
    fn answer(&mut self, request: &Request) -> Reply {
        let parts: Vec<&str> = request.path.split('/').skip(3).collect();
        match parts[..] {
            ["nodes"] => list(self.nodes.clone()),
            ["nodes", name] => {
                let node = self
                    .nodes
                    .iter_mut()
                    .find(|node| node["metadata"]["name"] == name)
                    .unwrap();
                if request.method == "PATCH" {
                    let cordons = request.body["spec"]["unschedulable"] == true;
                    node["spec"] = request.body["spec"].clone();
                    node["metadata"]["annotations"] = if cordons {
                        json!({ CORDONED: "" })
                    } else {
                        json!({})
                    };
                    self.log.push(format!(
                        "{} {name}",
                        if cordons { "cordon" } else { "uncordon" }
                    ));
                }
                (200, node.clone())
            }
            ["pods"] => {
                let names = self
                    .nodes
                    .iter()
                    .filter_map(|node| node["metadata"]["name"].as_str());
                let names = names.filter(|name| {
                    request.query.contains(name) && !self.log.contains(&format!("evict {name}"))
                });
                list(names.map(|name| json!({ "metadata": { "name": name, "namespace": "shop", "uid": name } })))
            }
            [.., "eviction"] if self.has_strict_budget => {
                failure(429, "it would violate the pod's disruption budget")
            }
            [.., name, "eviction"] => {
                self.log.push(format!("evict {name}"));
                (
                    201,
                    json!({ "kind": "Status", "apiVersion": "v1", "status": "Success" }),
                )
            }
            _ => list([]),
        }
    }
}

/// Its name starts with that of its pool.
fn node(name: &str, is_ready: bool) -> Value {
    json!({
        "metadata": { "name": name, "labels": { "pool": name.split('-').next(), GROUP_LABEL: "nodes" } },
        "status": { "conditions": [{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }] },
    })
}

fn cordoned(mut node: Value, annotations: Value) -> Value {
    node["spec"] = json!({ "unschedulable": true });
    node["metadata"]["annotations"] = annotations;
    node
}

/// Drains the pool `old`, and gives the nodes back if that fails.
async fn drain(cluster: FakeCluster, timeout: Duration) -> (Result<()>, Vec<String>) {
    let cluster = Arc::new(Mutex::new(cluster));
    let served = cluster.clone();
    let client = fake_api::serve(move |request| served.lock().unwrap().answer(request));
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path().to_str().unwrap(), Access::default()).unwrap();
    let state = store.cluster(&"dev".parse().unwrap());
    let pools = OldPools {
        client: &client,
        state: &state,
        node_label: "pool",
        names: vec!["old"],
        groups: vec![GroupSize {
            group: "nodes",
            min_size: 1,
        }],
        timeout,
        waiting: &|_| (),
    };
    let outcome = pools.drain("old", async |_: &str| Ok(())).await;
    if outcome.is_err() {
        pools.uncordon().await.unwrap();
    }
    let log = cluster.lock().unwrap().log.clone();
    (outcome, log)
}

#[tokio::test]
async fn the_whole_old_pool_is_cordoned_before_its_first_pod_is_evicted() {
    let kept_after_all = cordoned(node("new-1", true), json!({ CORDONED: "" }));
    let nodes = vec![kept_after_all, node("old-1", true), node("old-2", true)];
    let (outcome, log) = drain(
        FakeCluster {
            nodes,
            ..FakeCluster::default()
        },
        Duration::from_secs(120),
    )
    .await;
    outcome.unwrap();
    assert_eq!(
        log,
        [
            "uncordon new-1",
            "cordon old-1",
            "cordon old-2",
            "evict old-1",
            "evict old-2"
        ]
    );
}

#[tokio::test]
async fn no_old_node_is_touched_while_the_new_ones_are_not_ready() {
    let nodes = vec![node("new-1", false), node("old-1", true)];
    let (outcome, log) = drain(
        FakeCluster {
            nodes,
            ..FakeCluster::default()
        },
        Duration::ZERO,
    )
    .await;
    assert_eq!(
        outcome.unwrap_err().to_string(),
        "only 0 of 1 new nodes in group nodes are Ready"
    );
    assert!(log.is_empty(), "{log:?}");
}

#[tokio::test]
async fn a_budget_stops_the_drain_and_only_our_cordons_are_undone() {
    let nodes = vec![
        node("new-1", true),
        node("old-1", true),
        cordoned(node("old-2", true), json!({})),
    ];
    let (outcome, log) = drain(
        FakeCluster {
            nodes,
            has_strict_budget: true,
            log: Vec::new(),
        },
        Duration::ZERO,
    )
    .await;
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(
        error.contains("pod shop/old-1") && error.contains("disruption budget"),
        "{error}"
    );
    assert_eq!(log, ["cordon old-1", "uncordon old-1"]);
}
