//! Restarting the pods that use the API, since a running one keeps the authority and the token that it has read.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use windlass_node::api::{call, call_if_found, list_where};
use windlass_state::Lease;

use crate::drain::{Waiting, controller, evict, has_ended, is_ready, pod_name, why_still_there};
use crate::pod_admission::{EvictionGuard, PodsRefused, REFUSAL_HINT};

const POLL: Duration = Duration::from_millis(500);

fn uses_the_api(pod: &Pod) -> bool {
    let volumes = pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
    let mut sources = volumes
        .flat_map(|volume| &volume.projected)
        .flat_map(|projected| &projected.sources)
        .flatten();
    !has_ended(pod) && sources.any(|source| source.service_account_token.is_some())
}

async fn all(client: &kube::Client) -> Result<Vec<Pod>> {
    list_where(
        &Api::<Pod>::all(client.clone()),
        ListParams::default(),
        uses_the_api,
    )
    .await
}

/// How many have a controller, and the names of those that have none.
pub(super) async fn users_of_the_api(client: &kube::Client) -> Result<(usize, Vec<String>)> {
    let (managed, unmanaged): (Vec<Pod>, Vec<Pod>) = all(client)
        .await?
        .into_iter()
        .partition(|pod| controller(pod).is_some());
    Ok((managed.len(), unmanaged.iter().map(pod_name).collect()))
}

/// All at once, whatever their PodDisruptionBudgets say. It fails, and may be tried again, if one could not come back.
pub(super) async fn delete_older(client: &kube::Client, since: Timestamp) -> Result<()> {
    let is_old = |pod: &&Pod| pod.creation_timestamp().is_some_and(|made| made.0 <= since);
    let pods = all(client).await?;
    let mut guard = EvictionGuard::new(client);
    guard.refresh().await?;
    let mut old: Vec<&Pod> = pods
        .iter()
        .filter(is_old)
        .filter(|pod| controller(pod).is_some())
        .collect();
    // The others' replacements need the webhooks.
    old.sort_by_key(|pod| guard.serves_a_webhook(pod));
    for pod in old
        .into_iter()
        .filter(|pod| pod.metadata.deletion_timestamp.is_none())
    {
        if guard.is_irreplaceable(pod).await? {
            continue;
        }
        if let Some(objection) = guard.before_eviction(pod).await? {
            bail!(objection);
        }
        let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        call_if_found(api.delete(&pod.name_any(), &Default::default())).await?;
    }
    Ok(())
}

/// Workloads go side by side, and a tenth of each at a time. `limit` is for a stretch in which no pod goes.
pub(super) async fn restart_older(
    client: &kube::Client,
    since: Timestamp,
    limit: Duration,
    lease: &Lease,
    waiting: Waiting<'_>,
) -> Result<()> {
    let is_old = |pod: &&Pod| pod.creation_timestamp().is_some_and(|made| made.0 <= since);
    let (mut left, mut progress_at) = (usize::MAX, Instant::now());
    let mut guard = EvictionGuard::new(client);
    loop {
        lease.check().await?;
        let round = async {
            guard.refresh().await?;
            let (pods, mut workloads) = (all(client).await?, HashMap::<&str, Vec<&Pod>>::new());
            pods.iter()
                .filter_map(|pod| Some((controller(pod)?, pod)))
                .for_each(|(owner, pod)| workloads.entry(&owner.uid).or_default().push(pod));
            let mut blockers = Vec::new();
            for pods in workloads.into_values() {
                let old: Vec<&Pod> = pods.iter().copied().filter(is_old).collect();

                let Some(first) = old.first() else { continue };
                let next = old
                    .iter()
                    .filter(|pod| pod.metadata.deletion_timestamp.is_none())
                    .min_by_key(|pod| is_ready(pod));
                let away = pods
                    .iter()
                    .filter(|pod| {
                        !is_ready(pod)
                            && (pod.metadata.deletion_timestamp.is_some() || !is_old(pod))
                    })
                    .count();

                if let Some(pod) = next {
                    guard.require_admitted(pod).await?;
                }
                let blocker = match next {
                    None => why_still_there(first),
                    Some(pod) if is_ready(pod) && away >= pods.len().div_ceil(10) => {
                        format!("pod {} waits for its workload's others", pod_name(pod))
                    }
                    Some(pod)
                        if is_ready(pod)
                            && pods.len() == 1
                            && roll_deployment(client, pod, since).await? =>
                    {
                        format!("pod {} waits for its successor", pod_name(pod))
                    }
                    Some(pod) => match guard.before_eviction(pod).await? {
                        Some(objection) => objection,
                        None => evict(client, pod).await,
                    },
                };
                blockers.extend(std::iter::repeat_n(blocker, old.len()));
            }
            if blockers.is_empty() {
                guard.require_replacements().await?;
            }
            anyhow::Ok(blockers)
        };
        let outcome = round.await;
        if guard.has_waited_enough(&outcome).await {
            return outcome.map(drop).context(format!(
                "restarted pods would not come back\n{REFUSAL_HINT}"
            ));
        }
        let mut blockers =
            outcome.unwrap_or_else(|error| vec![format!("{error:#}"); left.clamp(1, 1000)]);
        if blockers.is_empty() {
            return Ok(());
        } else if std::mem::replace(&mut left, blockers.len()) > left {
            progress_at = Instant::now();
        }
        blockers.sort();
        blockers.dedup();
        ensure!(
            progress_at.elapsed() < limit,
            "no pod could be restarted for {}s: {}\nhint: repair their workloads or delete them yourself, or raise --drain-timeout",
            limit.as_secs(),
            blockers.join("; ")
        );
        waiting(&format!("{left} pods to restart; {}", blockers[0]));
        tokio::time::sleep(POLL).await;
    }
}

/// Has a lone pod's Deployment replace it, which starts the new one first. Returns whether it has one.
async fn roll_deployment(client: &kube::Client, pod: &Pod, since: Timestamp) -> Result<bool> {
    let namespace = pod.namespace().unwrap_or_default();
    let Some(owner) = controller(pod).filter(|owner| owner.kind == "ReplicaSet") else {
        return Ok(false);
    };
    let set =
        call_if_found(Api::<ReplicaSet>::namespaced(client.clone(), &namespace).get(&owner.name))
            .await?;
    let Some(deployment) = set
        .iter()
        .flat_map(ResourceExt::owner_references)
        .find(|owner| owner.kind == "Deployment")
    else {
        return Ok(false);
    };
    let deployments = Api::<Deployment>::namespaced(client.clone(), &namespace);
    let Deployment { spec, status, .. } = call(deployments.get(&deployment.name)).await?;
    // That strategy ends the old pod first, as an eviction does, but without the checks that come before one.
    if spec.and_then(|spec| spec.strategy?.type_).as_deref() == Some("Recreate") {
        return Ok(false);
    }
    let patch = json!({ "spec": { "template": { "metadata": { "annotations": { "windlass/restarted-for": since } } } } });
    call(deployments.patch(
        &deployment.name,
        &PatchParams::default(),
        &Patch::Merge(patch),
    ))
    .await?;
    let mut conditions = status
        .into_iter()
        .flat_map(|status| status.conditions)
        .flatten();
    if let Some(failure) = conditions
        .find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True")
    {
        let cause = failure.message.unwrap_or_default();
        bail!(PodsRefused(format!(
            "Deployment {namespace}/{} can't create its new pod: {cause}",
            deployment.name
        )));
    }
    Ok(true)
}
