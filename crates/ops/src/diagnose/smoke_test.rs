//! Runs a real pod on each instance group, which must reach another node's pod, a Service and DNS.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use windlass_k8s::{
    call, call_if_found, is_pod_ready, list_where, wait_for_object, why_pod_not_ready,
};
use windlass_protocol::{SMOKE_PORT, paths};
use windlass_retry::retry_until;
use windlass_spec::{Cluster, Group};

use crate::api_client::api;
use crate::health::{Cause, Failure, FailureKind};
use crate::manifest::{manifest, stored};
use crate::session::Session;

/// The label on the test's namespace and pods. Its Service and its clean-up select by this label.
const LABEL: &str = "windlass/smoke-test";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(120);
/// A new namespace gets its service account a moment later. A new pod's endpoint and DNS name take
/// a moment to reach every node.
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
/// No run lasts this long, so an older pod or namespace was left by a run that was killed.
const LIFETIME_SECONDS: i64 = 900;
/// The agent's smoke server starts its answer with this if it has reached the target.
const SUCCESS_PREFIX: &str = "ok ";

enum SmokeWait {
    PodMissing { pod: String },
    PodNotReady { reason: String },
    NamespaceTerminating { namespace: String },
}

impl fmt::Display for SmokeWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PodMissing { pod } => write!(f, "the test pod {pod} was not found"),
            Self::PodNotReady { reason } => write!(f, "the test pod is not running: {reason}"),
            Self::NamespaceTerminating { namespace } => {
                write!(f, "namespace {namespace} is still terminating")
            }
        }
    }
}

/// Runs the test and returns its failures. It runs in a namespace of its own, which is deleted at
/// the end.
pub async fn smoke_test(session: &Session) -> Result<Vec<Failure>> {
    let lockfile = stored::self_hosted_lockfile(session).await?;
    let (cluster, _) = manifest(session).await?.resolve(Some(&lockfile))?;
    let client = api(session, &lockfile).await?;
    let namespaces = Api::<Namespace>::all(client.clone());
    let labels = json!({ LABEL: "", "pod-security.kubernetes.io/enforce": "privileged" });
    let metadata = json!({ "generateName": "windlass-smoke-", "labels": labels });
    let wanted = serde_json::from_value(json!({ "metadata": metadata }))?;
    let namespace = call(namespaces.create(&PostParams::default(), &wanted))
        .await
        .context("can't start the smoke test")?;

    let test = SmokeTest {
        session,
        client: &client,
        cluster: &cluster,
        namespace: &namespace.name_any(),
    };
    tracing::info!(namespace = test.namespace, "running the smoke test");
    let failures = test.run().await;
    clean_up(session, namespaces, &namespace).await?;
    failures
}

/// Deletes this run's namespace, and any that a killed run has left behind.
async fn clean_up(
    session: &Session,
    namespaces: Api<Namespace>,
    current: &Namespace,
) -> Result<()> {
    let created = |namespace: &Namespace| {
        let time = namespace.creation_timestamp();
        time.map_or(0, |time| time.0.as_second())
    };
    let is_done = |namespace: &Namespace| {
        namespace.uid() == current.uid() || created(namespace) + LIFETIME_SECONDS < created(current)
    };
    for namespace in list_where(&namespaces, ListParams::default().labels(LABEL), is_done).await? {
        call_if_found(namespaces.delete(&namespace.name_any(), &DeleteParams::default())).await?;
    }
    let name = current.name_any();
    let is_gone = |found: Option<&Namespace>| match found {
        Some(_) => Err(SmokeWait::NamespaceTerminating {
            namespace: name.clone(),
        }),
        None => Ok(()),
    };
    let on_wait = |reason: &str| session.ui.doing(reason);
    if let Err(error) = wait_for_object(namespaces, &name, CLEANUP_TIMEOUT, on_wait, is_gone).await
    {
        session.ui.warn(&format!("warning: {error}"));
    }
    Ok(())
}

struct SmokeTest<'a> {
    session: &'a Session,
    client: &'a kube::Client,
    cluster: &'a Cluster,
    namespace: &'a str,
}

struct RunningPod<'a> {
    group: &'a str,
    pod: Pod,
}

impl RunningPod<'_> {
    fn node(&self) -> &str {
        let spec = self.pod.spec.as_ref();
        spec.and_then(|spec| spec.node_name.as_deref())
            .unwrap_or_default()
    }
}

/// Something that a pod must be able to connect to.
struct Target {
    description: String,
    host: String,
}

impl SmokeTest<'_> {
    async fn run(&self) -> Result<Vec<Failure>> {
        let service = self.create_service().await?;
        let groups = self.groups();
        let starts = groups.iter().enumerate();
        let starts = starts.map(|(index, group)| self.start_pod(format!("smoke-{index}"), group));
        let mut failures = Vec::new();
        let mut running = Vec::new();
        for (group, started) in groups.iter().zip(join_all(starts).await) {
            match started {
                Ok(pod) => running.push(RunningPod {
                    group: &group.name,
                    pod,
                }),
                Err(error) => failures.push(failure(&group.name, format!("{error:#}"))),
            }
        }

        // The pods form a ring, in which each connects to the next.
        let mut checks = Vec::new();
        for (source, peer) in running.iter().zip(running.iter().cycle().skip(1)) {
            checks.extend(
                self.targets(peer, &service)
                    .map(|target| self.check(source, target)),
            );
        }
        failures.extend(join_all(checks).await.into_iter().flatten());
        Ok(failures)
    }

    /// Returns the instance group of each pod to start.
    fn groups(&self) -> Vec<&Group> {
        let groups = self.cluster.groups.iter();
        let mut groups: Vec<&Group> = groups.filter(|group| group.size > 0).collect();
        // A cluster's only group gets two pods, so that traffic between nodes is tested too.
        if let [only] = groups[..]
            && only.size > 1
        {
            groups.push(only);
        }
        groups
    }

    async fn create_service(&self) -> Result<Service> {
        let spec = json!({ "selector": { LABEL: "" }, "ports": [{ "port": SMOKE_PORT }] });
        let service =
            serde_json::from_value(json!({ "metadata": { "name": "smoke" }, "spec": spec }))?;
        let services = Api::<Service>::namespaced(self.client.clone(), self.namespace);
        Ok(call(services.create(&PostParams::default(), &service)).await?)
    }

    async fn start_pod(&self, name: String, group: &Group) -> Result<Pod> {
        let pods = Api::<Pod>::namespaced(self.client.clone(), self.namespace);
        let wanted: Pod = serde_json::from_value(pod_manifest(&name, group))?;
        let create = async || Ok(call(pods.create(&PostParams::default(), &wanted)).await?);
        self.retry(create).await?;
        let is_ready = |pod: Option<&Pod>| match pod {
            Some(pod) if is_pod_ready(pod) => Ok(pod.clone()),
            Some(pod) => Err(SmokeWait::PodNotReady {
                reason: why_pod_not_ready(pod),
            }),
            None => Err(SmokeWait::PodMissing { pod: name.clone() }),
        };
        let on_wait = |reason: &str| self.waiting(reason);
        wait_for_object(pods, &name, START_TIMEOUT, on_wait, is_ready).await
    }

    fn targets(&self, peer: &RunningPod, service: &Service) -> [Target; 3] {
        let pod_ip = peer
            .pod
            .status
            .as_ref()
            .and_then(|status| status.pod_ip.clone());
        let cluster_ip = service
            .spec
            .as_ref()
            .and_then(|spec| spec.cluster_ip.clone());
        [
            Target {
                description: format!("the test pod on {}", peer.node()),
                host: pod_ip.unwrap_or_default(),
            },
            Target {
                description: "a Service".into(),
                host: cluster_ip.unwrap_or_default(),
            },
            Target {
                description: "a Service by its DNS name".into(),
                host: format!(
                    "smoke.{}.svc.{}",
                    self.namespace, self.cluster.network.dns_domain
                ),
            },
        ]
    }

    /// Asks the pod, through the API server's proxy, to connect to the target.
    async fn check(&self, source: &RunningPod<'_>, target: Target) -> Option<Failure> {
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}:{SMOKE_PORT}/proxy/{}:{SMOKE_PORT}",
            self.namespace,
            source.pod.name_any(),
            target.host
        );
        let connect = async || {
            let request = http::Request::get(&path).body(Vec::new())?;
            let answer = call(self.client.request_text(request)).await?;
            if !answer.starts_with(SUCCESS_PREFIX) {
                bail!(answer);
            }
            anyhow::Ok(())
        };
        let error = self.retry(connect).await.err()?;
        let node = source.node();
        let message = format!(
            "the test pod on {node} can't reach {}: {error}",
            target.description
        );
        Some(failure(source.group, message))
    }

    async fn retry<T>(&self, attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let on_wait = |error: &anyhow::Error| self.waiting(&format!("{error:#}"));
        retry_until(RETRY_TIMEOUT, on_wait, attempt).await
    }

    fn waiting(&self, reason: &str) {
        self.session.ui.doing(&format!("smoke test: {reason}"));
    }
}

fn failure(group: &str, message: String) -> Failure {
    Failure::new(FailureKind::Smoke, group, Cause::Other, message)
}

/// The pod runs the node's agent with the node's libraries, so it needs no image from anywhere.
fn pod_manifest(name: &str, group: &Group) -> Value {
    let mounts = [
        ("agent", paths::AGENT),
        ("lib", "/lib"),
        ("lib64", "/lib64"),
    ];
    let apart = json!({ "labelSelector": { "matchLabels": { LABEL: "" } }, "topologyKey": "kubernetes.io/hostname" });
    json!({
        "metadata": { "name": name, "labels": { LABEL: "" } },
        "spec": {
            "nodeSelector": { "kops.k8s.io/instancegroup": group.name },
            "tolerations": group.taints.iter().map(|taint| json!({ "key": taint.key, "operator": "Exists" })).collect::<Vec<_>>(),
            "affinity": { "podAntiAffinity": { "preferredDuringSchedulingIgnoredDuringExecution": [{ "weight": 100, "podAffinityTerm": apart }] } },
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            "activeDeadlineSeconds": LIFETIME_SECONDS,
            "securityContext": { "runAsUser": 65532, "runAsNonRoot": true },
            "volumes": mounts.map(|(name, path)| json!({ "name": name, "hostPath": { "path": path } })),
            "containers": [{
                "name": "smoke",
                "image": windlass_addons::image_name("catatonit"),
                "imagePullPolicy": "Never",
                "command": [paths::AGENT, "node", "smoke"],
                "volumeMounts": mounts.map(|(name, path)| json!({ "name": name, "mountPath": path, "readOnly": true })),
                "readinessProbe": { "tcpSocket": { "port": SMOKE_PORT }, "periodSeconds": 1 },
                "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
            }],
        },
    })
}
