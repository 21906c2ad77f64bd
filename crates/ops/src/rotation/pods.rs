//! Restarting the pods that use the API, since a running pod keeps the CA bundle and the token that
//! it has read.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep};
use windlass_hint::{ContextWithHint, hinted};
use windlass_k8s::{
    EvictionGuard, PodsRefused, REFUSAL_HINT, Refusal, Watch, call, call_if_found, controller,
    evict, has_ended, is_pod_ready, list_where, pod_name, why_still_there,
};
use windlass_state::Lease;

use crate::wait::{OnWait, Wait};

/// Each round lists all pods, so two rounds are at least this far apart, however often pods change.
const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// A round also follows after this long without a change, to notice a workload whose new pods are
/// refused.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The pods that have a service account token.
#[derive(Default)]
pub(super) struct ApiClients {
    pub with_controller: usize,
    /// These can't be restarted, because nothing would create them again.
    pub without_controller: Vec<String>,
}

fn uses_the_api(pod: &Pod) -> bool {
    let volumes = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.volumes.as_deref())
        .unwrap_or_default();
    let mut sources = volumes
        .iter()
        .filter_map(|volume| volume.projected.as_ref()?.sources.as_ref())
        .flatten();
    !has_ended(pod) && sources.any(|source| source.service_account_token.is_some())
}

fn is_older(pod: &Pod, time: Timestamp) -> bool {
    pod.creation_timestamp()
        .is_some_and(|created| created.0 <= time)
}

fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

async fn list_pods(client: &kube::Client) -> Result<Vec<Pod>> {
    Ok(list_where(
        &Api::<Pod>::all(client.clone()),
        ListParams::default(),
        uses_the_api,
    )
    .await?)
}

pub(super) async fn list_api_clients(client: &kube::Client) -> Result<ApiClients> {
    let mut clients = ApiClients::default();
    for pod in list_pods(client).await? {
        match controller(&pod) {
            Some(_) => clients.with_controller += 1,
            None => clients.without_controller.push(pod_name(&pod)),
        }
    }
    Ok(clients)
}

/// Deletes the pods from before `since` all at once, whatever their PodDisruptionBudgets say. It
/// fails, and may be tried again, if a pod could not be created again.
pub(super) async fn delete_older(client: &kube::Client, since: Timestamp) -> Result<()> {
    let mut pods = list_pods(client).await?;
    pods.retain(|pod| is_older(pod, since) && controller(pod).is_some() && !is_terminating(pod));
    let mut guard = EvictionGuard::new(client);
    guard.refresh().await?;
    // The pods of admission webhooks go last, because the others' replacements need them.
    pods.sort_by_key(|pod| guard.serves_a_webhook(pod));
    for pod in &pods {
        if guard.is_irreplaceable(pod).await? {
            continue;
        }
        if let Some(wait) = guard.before_eviction(pod).await? {
            bail!(Wait::Pod(wait));
        }
        let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        call_if_found(api.delete(&pod.name_any(), &Default::default())).await?;
    }
    Ok(())
}

/// The old pods that are still to be restarted after one round.
#[derive(Default)]
struct Remaining {
    pods: usize,
    /// What each workload that has such pods waits for.
    waits: Vec<Wait>,
}

/// Evicts the pods from before `since`. Workloads go side by side, and a tenth of each at a time.
/// It fails if no pod could be restarted for `timeout`.
pub(super) async fn restart_older(
    client: &kube::Client,
    since: Timestamp,
    timeout: Duration,
    lease: &Lease,
    on_wait: OnWait<'_>,
) -> Result<()> {
    let mut guard = EvictionGuard::new(client);
    let mut watch =
        Watch::new(Api::<Pod>::all(client.clone()), ListParams::default()).keeping(uses_the_api);
    let mut pods_left = usize::MAX;
    let mut progressed_at = Instant::now();
    loop {
        lease.check().await?;
        let outcome = restart_next(client, &mut watch, &mut guard, since).await;
        if guard.has_waited_enough(&outcome).await {
            outcome.context_with_hint(|| {
                hinted("restarted pods could not be recreated", REFUSAL_HINT)
            })?;
            return Ok(());
        }
        // A round that has failed says nothing about the number of pods.
        let Remaining { pods, mut waits } = outcome.unwrap_or_else(|error| Remaining {
            pods: pods_left.clamp(1, 1000),
            waits: vec![Wait::after_error(&error)],
        });
        if waits.is_empty() {
            return Ok(());
        }
        if pods < pods_left {
            progressed_at = Instant::now();
        }
        pods_left = pods;

        waits.sort_by_cached_key(Wait::to_string);
        waits.dedup();
        if progressed_at.elapsed() >= timeout {
            let reasons: Vec<String> = waits.iter().map(Wait::to_string).collect();
            bail!(hinted(
                format!(
                    "no pod could be restarted for {}s: {}",
                    timeout.as_secs(),
                    reasons.join("; ")
                ),
                "fix these pods' workloads, delete the pods yourself, or raise --drain-timeout"
            ));
        }
        on_wait(&Wait::PodsToRestart {
            count: pods_left,
            first: Box::new(waits[0].clone()),
        });
        if waits.iter().all(ends_with_a_pod_change) {
            tokio::join!(sleep(ROUND_INTERVAL), watch.changed(LONGEST_PAUSE));
        } else {
            sleep(ROUND_INTERVAL).await;
        }
    }
}

/// Whether a watch on the pods would announce the end of this wait. A watch does not announce, for
/// instance, that a PodDisruptionBudget now allows an eviction.
fn ends_with_a_pod_change(wait: &Wait) -> bool {
    match wait {
        Wait::WorkloadNotReady { .. } | Wait::ReplacementNotReady { .. } => true,
        Wait::Pod(wait) => wait.ends_with_the_pod(),
        _ => false,
    }
}

/// Restarts the next pod of each workload that can spare one.
async fn restart_next(
    client: &kube::Client,
    watch: &mut Watch<Pod>,
    guard: &mut EvictionGuard<'_>,
    since: Timestamp,
) -> Result<Remaining> {
    guard.refresh().await?;
    // A view that lags could miss the last round's evictions, and too many pods of a workload would
    // go at once.
    let pods = watch.relist().await?;
    let mut workloads = HashMap::<&str, Vec<&Pod>>::new();
    for pod in &pods {
        if let Some(owner) = controller(pod) {
            workloads.entry(&owner.uid).or_default().push(pod);
        }
    }
    let mut remaining = Remaining::default();
    for replicas in workloads.into_values() {
        if let Some(wait) = restart_next_replica(client, guard, &replicas, since).await? {
            remaining.pods += replicas.iter().filter(|pod| is_older(pod, since)).count();
            remaining.waits.push(wait);
        }
    }
    if remaining.waits.is_empty() {
        guard.require_replacements().await?;
    }
    Ok(remaining)
}

/// Returns what the workload waits for, or `None` if it has no old pod left.
async fn restart_next_replica(
    client: &kube::Client,
    guard: &mut EvictionGuard<'_>,
    replicas: &[&Pod],
    since: Timestamp,
) -> Result<Option<Wait>> {
    let old: Vec<&Pod> = replicas
        .iter()
        .copied()
        .filter(|pod| is_older(pod, since))
        .collect();
    let Some(first) = old.first() else {
        return Ok(None);
    };
    // A pod that is not ready goes first, because that costs no capacity.
    let next = old
        .iter()
        .copied()
        .filter(|pod| !is_terminating(pod))
        .min_by_key(|pod| is_pod_ready(pod));
    let Some(pod) = next else {
        return Ok(Some(Wait::Pod(why_still_there(first))));
    };
    guard.require_admitted(pod).await?;

    if is_pod_ready(pod) {
        let is_restarting =
            |pod: &Pod| !is_pod_ready(pod) && (is_terminating(pod) || !is_older(pod, since));
        let restarting = replicas.iter().filter(|pod| is_restarting(pod)).count();
        if restarting >= replicas.len().div_ceil(10) {
            return Ok(Some(Wait::WorkloadNotReady { pod: pod_name(pod) }));
        }
        if replicas.len() == 1 && restart_deployment(client, pod, since).await? {
            return Ok(Some(Wait::ReplacementNotReady { pod: pod_name(pod) }));
        }
    }
    let wait = match guard.before_eviction(pod).await? {
        Some(objection) => objection,
        None => evict(client, pod).await,
    };
    Ok(Some(Wait::Pod(wait)))
}

/// Restarts a Deployment's only pod as `kubectl rollout restart` does, which starts the new pod
/// first. Returns false if the pod has no Deployment that can do that.
async fn restart_deployment(client: &kube::Client, pod: &Pod, since: Timestamp) -> Result<bool> {
    let namespace = pod.namespace().unwrap_or_default();
    let Some(owner) = controller(pod).filter(|owner| owner.kind == "ReplicaSet") else {
        return Ok(false);
    };
    let replica_sets = Api::<ReplicaSet>::namespaced(client.clone(), &namespace);
    let Some(replica_set) = call_if_found(replica_sets.get(&owner.name)).await? else {
        return Ok(false);
    };
    let Some(owner) = replica_set
        .owner_references()
        .iter()
        .find(|owner| owner.kind == "Deployment")
    else {
        return Ok(false);
    };
    let name = &owner.name;
    let deployments = Api::<Deployment>::namespaced(client.clone(), &namespace);
    let Deployment { spec, status, .. } = call(deployments.get(name)).await?;
    // That strategy deletes the old pod first, as an eviction does, but without the checks that
    // come before one.
    if spec.and_then(|spec| spec.strategy?.type_).as_deref() == Some("Recreate") {
        return Ok(false);
    }
    let patch = json!({ "spec": { "template": { "metadata": { "annotations": { "windlass/restarted-for": since } } } } });
    call(deployments.patch(name, &PatchParams::default(), &Patch::Merge(patch))).await?;

    let conditions = status
        .and_then(|status| status.conditions)
        .unwrap_or_default();
    let failure = conditions
        .into_iter()
        .find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True");
    if let Some(failure) = failure {
        bail!(PodsRefused::DeploymentStuck {
            deployment: format!("{namespace}/{name}"),
            refusal: Refusal::parse(failure.message.unwrap_or_default()),
        });
    }
    Ok(true)
}
