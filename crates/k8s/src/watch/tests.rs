use std::cell::RefCell;
use std::sync::Mutex;

use futures::channel::mpsc::{UnboundedSender, unbounded};
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::*;
use crate::fake_api::{Behaviour, Request, failure, list, serve_with};
use crate::request::REQUEST_TIMEOUT;

const MINUTE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_secs(3);

#[derive(Default, Clone, Copy, PartialEq)]
enum Fault {
    #[default]
    None,
    Stopped,
    Unplugged,
    LostEtcd,
    NoWatches,
}

#[derive(Default)]
struct Server {
    nodes: Vec<&'static str>,
    fault: Fault,
    watches: Vec<UnboundedSender<Value>>,
    full_lists: usize,
}

fn node(name: &str) -> Value {
    json!({ "metadata": { "name": name, "resourceVersion": "2" } })
}

impl Server {
    fn answer(&mut self, request: &Request) -> Behaviour {
        match (self.fault, request.is_watch()) {
            (Fault::Stopped, _) => Behaviour::RefuseConnection,
            (Fault::Unplugged, _) => Behaviour::NeverAnswer,
            (Fault::LostEtcd, false) => Behaviour::Reply(failure(500, "etcdserver: no leader")),
            (Fault::NoWatches, true) => Behaviour::Reply(failure(403, "no watches")),
            (_, true) => {
                let (sender, events) = unbounded();
                self.watches.push(sender);
                Behaviour::Stream(events)
            }
            (_, false) => {
                self.full_lists += usize::from(request.query.contains("limit=500"));
                Behaviour::Reply(list(self.nodes.iter().map(|name| node(name))))
            }
        }
    }

    fn announce(&mut self, kind: &str, object: Value) {
        let event = json!({ "type": kind, "object": object });
        self.watches
            .retain(|watch| watch.unbounded_send(event.clone()).is_ok());
    }

    fn add(&mut self, name: &'static str) {
        self.nodes.push(name);
        self.announce("ADDED", node(name));
    }

    fn stop(&mut self) {
        self.fault = Fault::Stopped;
        self.watches.clear();
    }
}

fn start(fault: Fault) -> (Arc<Mutex<Server>>, Watch<Node>) {
    let server = Arc::new(Mutex::new(Server {
        nodes: vec!["a"],
        fault,
        ..Server::default()
    }));
    let served = server.clone();
    let client = serve_with(move |request| served.lock().unwrap().answer(request));
    (server, crate::watch_nodes(&client))
}

async fn seen(watch: &mut Watch<Node>) -> String {
    match watch.current().await {
        Ok(nodes) => nodes.iter().map(Node::name_any).collect(),
        Err(error) => error.to_string(),
    }
}

fn has_two(nodes: &[Node]) -> Result<(), &'static str> {
    if nodes.len() == 2 {
        Ok(())
    } else {
        Err("b is missing")
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_wakes_the_caller_and_needs_no_second_list() {
    let (server, mut watch) = start(Fault::None);
    assert_eq!(seen(&mut watch).await, "a");
    let start = Instant::now();
    watch.changed(MINUTE).await;
    assert_eq!(start.elapsed(), MINUTE);

    sleep(Duration::from_secs(1)).await;
    server.lock().unwrap().add("b");
    server.lock().unwrap().announce("DELETED", node("a"));
    watch.changed(MINUTE).await;
    assert!(start.elapsed() < MINUTE + MOMENT);
    assert_eq!(seen(&mut watch).await, "b");
    assert_eq!(server.lock().unwrap().full_lists, 1);
}

#[tokio::test(start_paused = true)]
async fn a_stopped_server_is_reported_and_what_changed_meanwhile_is_seen_after_its_restart() {
    let (server, mut watch) = start(Fault::None);
    assert_eq!(seen(&mut watch).await, "a");
    sleep(MOMENT).await;
    server.lock().unwrap().stop();
    watch.changed(MOMENT).await;
    assert_eq!(
        seen(&mut watch).await,
        "the API does not answer: connection refused"
    );

    sleep(10 * MINUTE).await;
    server.lock().unwrap().nodes = vec!["b"];
    server.lock().unwrap().fault = Fault::None;
    watch.changed(MOMENT).await;
    assert_eq!(seen(&mut watch).await, "b");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_fails_with_its_watches_open_is_reported() {
    let cases = [
        (Fault::Unplugged, "the API does not answer in time"),
        (Fault::LostEtcd, "etcdserver: no leader"),
    ];
    for (fault, expected) in cases {
        let (server, mut watch) = start(Fault::None);
        assert_eq!(seen(&mut watch).await, "a");
        sleep(MOMENT).await;
        server.lock().unwrap().fault = fault;
        watch.changed(PROBE_INTERVAL + REQUEST_TIMEOUT).await;
        assert_eq!(seen(&mut watch).await, expected);
        assert_eq!(watch.relist().await.unwrap_err().to_string(), expected);

        server.lock().unwrap().fault = Fault::None;
        watch.changed(MINUTE).await;
        assert_eq!(seen(&mut watch).await, "a");
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_watch_is_no_outage() {
    let (server, mut watch) = start(Fault::None);
    assert_eq!(seen(&mut watch).await, "a");
    sleep(MOMENT).await;
    server.lock().unwrap().nodes.push("b");
    server
        .lock()
        .unwrap()
        .announce("ERROR", failure(410, "too old").1);
    watch.changed(MOMENT).await;
    assert_eq!(seen(&mut watch).await, "ab");
}

#[tokio::test(start_paused = true)]
async fn without_watches_it_polls() {
    let (server, mut watch) = start(Fault::NoWatches);
    let add = async {
        sleep(MINUTE).await;
        server.lock().unwrap().add("b");
    };
    let start = Instant::now();
    let on_wait = |reason: &str| assert_eq!(reason, "b is missing");
    let (outcome, ()) = tokio::join!(watch.wait_until(10 * MINUTE, on_wait, has_two), add);
    outcome.unwrap();
    assert!(start.elapsed() < MINUTE + MOMENT);
    assert!(server.lock().unwrap().full_lists < 250);
}

#[tokio::test(start_paused = true)]
async fn a_wait_outlasts_an_outage_and_ends_with_its_last_reason() {
    let (server, mut watch) = start(Fault::Stopped);
    let restart = async {
        sleep(MINUTE / 2).await;
        server.lock().unwrap().fault = Fault::None;
    };
    let reasons = RefCell::new(Vec::new());
    let on_wait = |reason: &str| reasons.borrow_mut().push(reason.to_owned());
    let start = Instant::now();
    let (outcome, ()) = tokio::join!(watch.wait_until(MINUTE, on_wait, has_two), restart);
    assert_eq!(outcome.unwrap_err().to_string(), "b is missing");
    assert_eq!(start.elapsed().as_secs(), 60);
    assert_eq!(
        reasons.into_inner(),
        [
            "the API does not answer: connection refused",
            "b is missing"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_change_that_the_watch_has_missed_does_not_cause_a_time_out() {
    let (server, mut watch) = start(Fault::None);
    assert_eq!(seen(&mut watch).await, "a");
    server.lock().unwrap().nodes.push("b");
    watch.wait_until(MINUTE, |_| (), has_two).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_object_leaves_a_narrowed_view_when_it_no_longer_matches() {
    let (server, watch) = start(Fault::None);
    let mut watch = watch.keeping(|node| !crate::is_cordoned(node));
    assert_eq!(seen(&mut watch).await, "a");
    sleep(MOMENT).await;
    let mut cordoned = node("a");
    cordoned["spec"] = json!({ "unschedulable": true });
    server.lock().unwrap().announce("MODIFIED", cordoned);
    watch.changed(MOMENT).await;
    assert_eq!(seen(&mut watch).await, "");
}
