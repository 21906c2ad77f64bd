//! A real pod on each group, which reaches another node's, a Service and DNS.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use windlass_node::api::{call, call_if_found, list_where};
use windlass_node::{SMOKE_PORT, paths};
use windlass_spec::{Cluster, Group};

use super::{Failure, why_not_ready};
use crate::drain::{is_ready, persist};
use crate::session::Session;

const LABEL: &str = "windlass/smoke-test";
const STARTING: Duration = Duration::from_secs(120);
/// A new pod's endpoint and name take a moment to reach every node.
const SETTLING: Duration = Duration::from_secs(20);

/// It runs the node's own agent with the node's libraries, so it needs no image from anywhere.
fn pod(name: &str, group: &Group) -> Value {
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
            "activeDeadlineSeconds": 900,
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

impl Session {
    /// Its namespace is deleted at the end, and so is any that a killed run has left for long.
    pub async fn smoke_test(&self) -> Result<Vec<Failure>> {
        let lock = self.lock().await?;
        let ((cluster, _), client) = (
            self.manifest().await?.resolve(Some(&lock))?,
            self.api(&lock).await?,
        );
        let namespaces = Api::<Namespace>::all(client.clone());
        let labels = json!({ LABEL: "", "pod-security.kubernetes.io/enforce": "privileged" });
        let wanted = serde_json::from_value(
            json!({ "metadata": { "generateName": "windlass-smoke-", "labels": labels } }),
        )?;
        let own = call(namespaces.create(&Default::default(), &wanted))
            .await
            .context("can't start the smoke test")?;

        let failures = self.smoke_in(&client, &own.name_any(), &cluster).await;
        let second = |namespace: &Namespace| {
            namespace
                .creation_timestamp()
                .map_or(0, |time| time.0.as_second())
        };
        let all = list_where(&namespaces, ListParams::default().labels(LABEL), |_| true).await?;
        for name in all
            .iter()
            .filter(|other| other.uid() == own.uid() || second(other) + 900 < second(&own))
            .map(Namespace::name_any)
        {
            call_if_found(namespaces.delete(&name, &DeleteParams::default())).await?;
        }
        let is_gone = async || {
            ensure!(
                call_if_found(namespaces.get(&own.name_any()))
                    .await?
                    .is_none(),
                "namespace {} is ending",
                own.name_any()
            );
            Ok(())
        };
        if let Err(error) = persist(&|wait| self.ui.doing(wait), STARTING, is_gone).await {
            self.ui.warn(&format!("warning: {error}"));
        }
        failures
    }

    async fn smoke_in(
        &self,
        client: &kube::Client,
        namespace: &str,
        cluster: &Cluster,
    ) -> Result<Vec<Failure>> {
        let (pods, waiting) = (
            Api::<Pod>::namespaced(client.clone(), namespace),
            |wait: &str| self.ui.doing(&format!("smoke test: {wait}")),
        );
        let spec = json!({ "selector": { LABEL: "" }, "ports": [{ "port": SMOKE_PORT }] });
        let service =
            serde_json::from_value(json!({ "metadata": { "name": "smoke" }, "spec": spec }))?;
        let service = call(
            Api::<Service>::namespaced(client.clone(), namespace)
                .create(&Default::default(), &service),
        )
        .await?;

        let mut groups: Vec<&Group> = cluster
            .groups
            .iter()
            .filter(|group| group.size > 0)
            .collect();
        if let [only] = groups[..]
            && only.size > 1
        {
            groups.push(only);
        }
        let start = async |(index, group): (usize, &&Group)| {
            let name = format!("smoke-{index}");
            let wanted: Pod = serde_json::from_value(pod(&name, group))?;
            // The namespace's service account comes a moment later.
            persist(&waiting, SETTLING, async || {
                call(pods.create(&Default::default(), &wanted)).await
            })
            .await?;
            let ready = async || match call(pods.get(&name)).await? {
                pod if is_ready(&pod) => Ok(pod),
                pod => bail!("its pod does not run: {}", why_not_ready(&pod)),
            };
            persist(&waiting, STARTING, ready).await
        };
        let (mut failures, mut running) = (Vec::new(), Vec::new());
        for (group, started) in groups
            .iter()
            .zip(join_all(groups.iter().enumerate().map(start)).await)
        {
            match started {
                Ok(pod) => running.push((&group.name, pod)),
                Err(error) => {
                    failures.push(Failure::new("Smoke", &group.name, format!("{error:#}")))
                }
            }
        }

        let node = |pod: &Pod| {
            pod.spec
                .as_ref()
                .and_then(|spec| spec.node_name.clone())
                .unwrap_or_default()
        };
        let mut checks = Vec::new();
        for ((group, pod), (_, next)) in running.iter().zip(running.iter().cycle().skip(1)) {
            let targets = [
                (
                    format!("the pod on {}", node(next)),
                    next.status
                        .as_ref()
                        .and_then(|status| status.pod_ip.clone()),
                ),
                (
                    "a Service".into(),
                    service
                        .spec
                        .as_ref()
                        .and_then(|spec| spec.cluster_ip.clone()),
                ),
                (
                    "a Service by its DNS name".into(),
                    Some(format!(
                        "smoke.{namespace}.svc.{}",
                        cluster.network.dns_domain
                    )),
                ),
            ];
            checks.extend(targets.map(|(what, host)| async move {
                let path = format!(
                    "/api/v1/namespaces/{namespace}/pods/{}:{SMOKE_PORT}/proxy/{}:{SMOKE_PORT}",
                    pod.name_any(),
                    host.unwrap_or_default()
                );
                let ask = async || {
                    let answer =
                        call(client.request_text(http::Request::get(&path).body(Vec::new())?))
                            .await?;
                    if answer.starts_with("ok ") {
                        Ok(())
                    } else {
                        bail!(answer)
                    }
                };
                let error = persist(&waiting, SETTLING, ask).await.err()?;
                Some(Failure::new(
                    "Smoke",
                    group,
                    format!("the pod on {} can't reach {what}: {error}", node(pod)),
                ))
            }));
        }
        failures.extend(join_all(checks).await.into_iter().flatten());
        Ok(failures)
    }
}
