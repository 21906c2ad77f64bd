use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::*;
use crate::fake_api::{Reply, Request, failure, list, serve};

const WEBHOOK_IS_DOWN: &str =
    r#"Internal error occurred: failed calling webhook "policy.example.com": no endpoints"#;

/// A namespace `n` with one ReplicaSet of two replicas for each `app` label, and a webhook that the
/// app `hook` serves.
#[derive(Default)]
struct Cluster {
    pods: Vec<Value>,
    refusal: Option<Reply>,
    replica_failure: Option<&'static str>,
    /// More fields of the webhook.
    webhook: Value,
}

impl Cluster {
    fn answer(&self, request: &Request) -> Reply {
        let name = request.path.rsplit('/').next().unwrap();
        match (request.method.as_str(), name) {
            ("POST", "pods") => {
                assert_eq!(request.query, "dryRun=All");
                assert_eq!(
                    request.impersonated.as_deref(),
                    Some("system:serviceaccount:kube-system:replicaset-controller")
                );
                assert_eq!(
                    request.body["spec"]["containers"][0]["name"],
                    "from-template"
                );
                self.refusal.clone().unwrap_or((201, json!({})))
            }
            (_, "pods") => {
                let is_selected = |pod: &&Value| {
                    request.query.contains(&format!(
                        "app%3D{}",
                        pod["metadata"]["labels"]["app"].as_str().unwrap()
                    ))
                };
                list(self.pods.iter().filter(is_selected).cloned())
            }
            (_, "validatingwebhookconfigurations") => list([]),
            (_, "mutatingwebhookconfigurations") => {
                let mut webhook = json!({
                    "name": "policy.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
                    "clientConfig": { "service": { "namespace": "n", "name": "service" } },
                    "rules": [{ "apiGroups": [""], "operations": ["CREATE"], "resources": ["pods"] }],
                });
                for (field, value) in self.webhook.as_object().into_iter().flatten() {
                    webhook[field] = value.clone();
                }
                list([json!({ "metadata": {}, "webhooks": [webhook] })])
            }
            (_, "service") => (
                200,
                json!({ "metadata": {}, "spec": { "selector": { "app": "hook" } } }),
            ),
            (_, "n") => (
                200,
                json!({ "metadata": { "labels": { "team": "platform" } } }),
            ),
            _ => {
                let template = json!({ "spec": { "containers": [{ "name": "from-template" }] } });
                let spec = json!({ "replicas": 2, "selector": { "matchLabels": { "app": name } }, "template": template });
                let failure = self
                    .replica_failure
                    .map(|message| json!([{ "type": "ReplicaFailure", "status": "True", "message": message }]));
                (
                    200,
                    json!({ "metadata": {}, "spec": spec, "status": { "conditions": failure } }),
                )
            }
        }
    }

    fn start(self) -> (kube::Client, Arc<Mutex<Self>>) {
        let cluster = Arc::new(Mutex::new(self));
        let served = cluster.clone();
        (
            serve(move |request| served.lock().unwrap().answer(request)),
            cluster,
        )
    }
}

fn pod(app: &str, number: u32, is_ready: bool) -> Value {
    let owner = json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": app, "controller": true });
    let name = format!("{app}-{number}");
    json!({
        "metadata": { "name": name, "uid": name, "namespace": "n", "labels": { "app": app }, "ownerReferences": [owner] },
        "status": { "conditions": [{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }] },
    })
}

fn parsed(pod: Value) -> Pod {
    serde_json::from_value(pod).unwrap()
}

/// The names of the pods that go first, or why none does.
async fn chosen(cluster: Cluster, on_node: &[Value]) -> String {
    let (client, _) = cluster.start();
    let pods: Vec<Pod> = on_node.iter().cloned().map(parsed).collect();
    let mut guard = EvictionGuard::new(&client);
    guard.refresh().await.unwrap();
    match guard
        .choose(&pods.iter().collect::<Vec<_>>(), &[], false)
        .await
    {
        Ok(pods) => pods.into_iter().map(pod_name).collect::<Vec<_>>().join(" "),
        Err(error) => error.downcast::<PodsRefused>().unwrap().to_string(),
    }
}

#[test]
fn only_what_would_refuse_the_controller_too_is_a_refusal() {
    let policy = "pods \"p\" is forbidden: ValidatingAdmissionPolicy 'a' with binding 'b' denied request: no";
    let cases = [
        (500, WEBHOOK_IS_DOWN, true, true),
        (
            400,
            r#"admission webhook "a" denied the request: no"#,
            true,
            false,
        ),
        (422, policy, true, false),
        (
            403,
            r#"pods "p" is forbidden: violates PodSecurity "restricted:latest""#,
            true,
            false,
        ),
        (
            400,
            r#"admission webhook "a" does not support dry run"#,
            false,
            false,
        ),
        (
            403,
            "unable to create new content in namespace n because it is being terminated",
            false,
            false,
        ),
        (
            403,
            r#"User "u" cannot create resource "pods""#,
            false,
            false,
        ),
        (
            422,
            r#"Pod "p" is invalid: spec.containers: Required value"#,
            false,
            false,
        ),
        (500, "etcdserver: leader changed", false, false),
    ];
    for (code, message, of_built_in, of_operator) in cases {
        assert_eq!(
            [true, false].map(|is_exact| Refusal::of_dry_run(code, message, is_exact).is_some()),
            [of_built_in, of_operator],
            "{message}"
        );
    }
}

#[test]
fn a_quota_that_is_only_full_has_room_for_a_replacement() {
    let is_only_full = |used: &str, limits: &str| {
        Refusal::parse(format!(
            "exceeded quota: q, requested: x, used: {used}, limited: {limits}"
        ))
        .is_quota_only_full
    };
    assert!(is_only_full("pods=2", "pods=2"));
    assert!(is_only_full("cpu=900m,memory=1Gi", "cpu=1,memory=1024Mi"));
    assert!(!is_only_full("cpu=900m,pods=3", "cpu=1,pods=2"));
    assert!(!Refusal::parse(WEBHOOK_IS_DOWN).is_quota_only_full);
}

#[tokio::test]
async fn a_webhooks_pod_goes_last_and_stays_if_nothing_could_be_created_without_it() {
    let on_node = [pod("hook", 1, true), pod("web", 1, true)];
    let with = |webhook: Value| Cluster {
        pods: on_node.to_vec(),
        webhook,
        ..Cluster::default()
    };
    assert_eq!(
        chosen(with(Value::Null), &on_node).await,
        "pod n/hook-1 is the only ready pod of admission webhook policy.example.com, and its replacement can't be created without it"
    );
    let exempt = json!({ "namespaceSelector": { "matchLabels": { "team": "other" } } });
    assert_eq!(chosen(with(exempt.clone()), &on_node).await, "n/web-1");
    assert_eq!(chosen(with(exempt), &on_node[..1]).await, "n/hook-1");
    assert_eq!(
        chosen(with(json!({ "failurePolicy": "Ignore" })), &on_node).await,
        "n/hook-1 n/web-1"
    );
}

#[tokio::test]
async fn a_webhooks_pod_waits_until_its_peer_is_ready() {
    let pods = vec![pod("hook", 1, true), pod("hook", 2, false)];
    let (client, cluster) = Cluster {
        pods,
        ..Cluster::default()
    }
    .start();
    let first = parsed(pod("hook", 1, true));
    let mut guard = EvictionGuard::new(&client);
    guard.refresh().await.unwrap();
    assert!(
        guard
            .before_eviction(&first)
            .await
            .unwrap()
            .unwrap()
            .to_string()
            .contains("policy.example.com")
    );
    cluster.lock().unwrap().pods[1] = pod("hook", 2, true);
    assert_eq!(guard.before_eviction(&first).await.unwrap(), None);
}

#[tokio::test]
async fn no_pod_goes_while_a_webhook_is_down() {
    let cluster = Cluster {
        refusal: Some(failure(500, WEBHOOK_IS_DOWN)),
        ..Cluster::default()
    };
    assert_eq!(
        chosen(cluster, &[pod("web", 1, true)]).await,
        format!("pod n/web-1 could not be recreated: {WEBHOOK_IS_DOWN}")
    );
}

#[tokio::test]
async fn a_refusal_that_begins_after_the_eviction_is_noticed() {
    let pods = vec![pod("web", 1, true), pod("web", 2, true)];
    let (client, cluster) = Cluster {
        pods,
        ..Cluster::default()
    }
    .start();
    let mut guard = EvictionGuard::new(&client);
    guard.refresh().await.unwrap();
    assert_eq!(
        guard
            .before_eviction(&parsed(pod("web", 1, true)))
            .await
            .unwrap(),
        None
    );
    cluster.lock().unwrap().pods.remove(0);
    cluster.lock().unwrap().replica_failure = Some(WEBHOOK_IS_DOWN);

    let expected = format!("ReplicaSet n/web can't replace its evicted pod: {WEBHOOK_IS_DOWN}");
    assert_eq!(
        guard.require_replacements().await.unwrap_err().to_string(),
        expected
    );
    assert_eq!(
        guard
            .before_eviction(&parsed(pod("web", 2, true)))
            .await
            .unwrap_err()
            .to_string(),
        expected
    );

    // The condition may stay for pods that the workload lacked before.
    cluster.lock().unwrap().pods.push(pod("web", 3, false));
    guard.require_replacements().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_waited_out_for_longer_while_the_webhooks_pod_is_starting() {
    let cases = [(true, REFUSAL_TIMEOUT), (false, WEBHOOK_START_TIMEOUT)];
    for (is_webhook_ready, limit) in cases {
        let cluster = Cluster {
            pods: vec![pod("hook", 1, is_webhook_ready)],
            refusal: Some(failure(500, WEBHOOK_IS_DOWN)),
            ..Cluster::default()
        };
        let (client, _) = cluster.start();
        let mut guard = EvictionGuard::new(&client);
        guard.refresh().await.unwrap();
        let outcome = guard.require_admitted(&parsed(pod("web", 1, true))).await;
        assert!(!guard.has_waited_enough(&outcome).await);
        tokio::time::advance(limit).await;
        assert!(!guard.has_waited_enough(&outcome).await);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(guard.has_waited_enough(&outcome).await);
    }
}
