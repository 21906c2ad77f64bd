use std::sync::Arc;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::*;
use crate::fake_api::{Behaviour, Request, failure, list, serve_with};

const TIMEOUT: Duration = Duration::from_secs(600);

/// A node with one pod, which keeps terminating after its eviction until the test removes it.
#[derive(Default)]
struct Cluster {
    pod: Option<Value>,
    /// The pod's replicas on other nodes.
    replicas: Vec<Value>,
    has_dead_kubelet: bool,
    has_strict_budget: bool,
    is_cordoned: bool,
    watches: Vec<UnboundedSender<Value>>,
    log: Vec<&'static str>,
}

type Shared = Arc<std::sync::Mutex<Cluster>>;

fn ready_condition(is_ready: bool) -> Value {
    let status = if is_ready { "True" } else { "False" };
    json!({ "conditions": [{ "type": "Ready", "status": status }] })
}

fn pod(name: &str, is_ready: bool) -> Value {
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true,
    });
    let metadata = json!({
        "name": name, "uid": name, "namespace": "shop", "resourceVersion": "2",
        "labels": { "pod-template-hash": "a" }, "ownerReferences": [owner],
    });
    json!({ "metadata": metadata, "status": ready_condition(is_ready) })
}

impl Cluster {
    fn answer(&mut self, request: &Request) -> Behaviour {
        if request.is_watch() {
            let (sender, events) = unbounded();
            self.watches.push(sender);
            return Behaviour::Stream(events);
        }
        Behaviour::Reply(match request.path.as_str() {
            "/api/v1/nodes/a" => {
                if request.method == "PATCH" {
                    self.is_cordoned = true;
                    self.log.push("cordon");
                }
                let spec = json!({ "unschedulable": self.is_cordoned });
                let status = ready_condition(!self.has_dead_kubelet);
                (
                    200,
                    json!({ "metadata": {}, "spec": spec, "status": status }),
                )
            }
            "/api/v1/pods" => list(self.pod.clone()),
            "/api/v1/namespaces/shop/pods" => list(self.replicas.clone()),
            _ if self.has_strict_budget => failure(429, "it would violate the budget"),
            _ => {
                self.log.push("evict");
                let pod = self.pod.as_mut().unwrap();
                pod["metadata"]["deletionTimestamp"] = json!("2030-01-01T00:00:00Z");
                (
                    201,
                    json!({ "kind": "Status", "apiVersion": "v1", "status": "Success" }),
                )
            }
        })
    }

    fn remove_pod(&mut self) {
        let event = json!({ "type": "DELETED", "object": self.pod.take() });
        self.watches
            .retain(|watch| watch.unbounded_send(event.clone()).is_ok());
    }
}

fn with_pod(cluster: Cluster) -> Shared {
    let pod = Some(pod("web-1", true));
    Arc::new(std::sync::Mutex::new(Cluster { pod, ..cluster }))
}

/// Returns how long the drain took, by the paused clock.
async fn drain(cluster: &Shared) -> Result<Duration> {
    let served = cluster.clone();
    let client = serve_with(move |request| served.lock().unwrap().answer(request));
    let rules = DrainRules {
        timeout: TIMEOUT,
        is_cut_off: false,
        checks_admission: false,
        replaces_daemons: false,
    };
    let record = async || {
        cluster.lock().unwrap().log.push("record");
        anyhow::Ok(())
    };
    let start = Instant::now();
    let lock = Mutex::new(());
    NodeDrain::new(&client, "a", rules, &lock)
        .run(record, |_| ())
        .await?;
    Ok(start.elapsed())
}

#[tokio::test(start_paused = true)]
async fn the_cordon_is_recorded_first_and_the_drain_ends_as_soon_as_the_pod_is_gone() {
    let cluster = with_pod(Cluster::default());
    let termination = Duration::from_millis(200_700);
    let terminate = async {
        sleep(termination).await;
        cluster.lock().unwrap().remove_pod();
    };
    let (duration, ()) = tokio::join!(drain(&cluster), terminate);
    let duration = duration.unwrap();
    assert!((termination..termination + Duration::from_millis(100)).contains(&duration));
    assert_eq!(cluster.lock().unwrap().log, ["record", "cordon", "evict"]);
}

#[tokio::test(start_paused = true)]
async fn a_kubelet_that_dies_during_the_drain_is_not_waited_for() {
    let cluster = with_pod(Cluster::default());
    let die = async {
        sleep(Duration::from_secs(30)).await;
        cluster.lock().unwrap().has_dead_kubelet = true;
    };
    let (duration, ()) = tokio::join!(drain(&cluster), die);
    assert!((30..=32).contains(&duration.unwrap().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn the_last_ready_replica_is_kept_for_a_minute_and_no_longer() {
    let cluster = with_pod(Cluster {
        replicas: vec![pod("web-2", false)],
        has_dead_kubelet: true,
        ..Cluster::default()
    });
    assert!((60..65).contains(&drain(&cluster).await.unwrap().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_times_out_says_what_it_waited_for() {
    let cases = [
        (
            true,
            "pod shop/web-1 can't be evicted: it would violate the budget",
        ),
        (false, "pod shop/web-1 is terminating"),
    ];
    for (has_strict_budget, expected) in cases {
        let cluster = with_pod(Cluster {
            has_strict_budget,
            ..Cluster::default()
        });
        let start = Instant::now();
        assert_eq!(drain(&cluster).await.unwrap_err().to_string(), expected);
        assert_eq!(start.elapsed().as_secs(), TIMEOUT.as_secs());
    }
}
