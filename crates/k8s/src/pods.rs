//! Reading Pods.

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::error::Error;
use crate::list::list_where;

/// The Job controller removes this finalizer as soon as the pod has stopped.
const JOB_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

pub(crate) fn on_node(node: &str) -> ListParams {
    ListParams::default().fields(&format!("spec.nodeName={node}"))
}

pub async fn pods_on(client: &kube::Client, node: &str) -> Result<Vec<Pod>, Error> {
    list_where(&Api::all(client.clone()), on_node(node), |_| true).await
}

pub(crate) fn namespace(pod: &Pod) -> &str {
    pod.metadata.namespace.as_deref().unwrap_or_default()
}

/// The pod's name as `namespace/name`.
pub fn pod_name(pod: &Pod) -> String {
    format!("{}/{}", namespace(pod), pod.name_any())
}

/// The pod's owner that manages it, such as a ReplicaSet. A bare pod has none.
pub fn controller(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references()
        .iter()
        .find(|owner| owner.controller == Some(true))
}

pub(crate) fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Whether all the pod's containers have stopped for good.
pub fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_ref());
    matches!(phase.map(String::as_str), Some("Succeeded" | "Failed"))
}

fn conditions(pod: &Pod) -> &[PodCondition] {
    let status = pod.status.as_ref();
    status
        .and_then(|status| status.conditions.as_deref())
        .unwrap_or_default()
}

/// A pod that is being deleted does not count as ready, whatever its conditions say.
pub fn is_pod_ready(pod: &Pod) -> bool {
    let is_ready =
        |condition: &PodCondition| condition.type_ == "Ready" && condition.status == "True";
    !is_terminating(pod) && conditions(pod).iter().any(is_ready)
}

/// What the kubelet or the scheduler says about a pod that is not ready.
pub fn why_pod_not_ready(pod: &Pod) -> String {
    let status = pod.status.as_ref();
    let containers = status.and_then(|status| status.container_statuses.as_deref());
    let waiting = containers
        .unwrap_or_default()
        .iter()
        .find_map(|container| container.state.as_ref()?.waiting.as_ref());
    let of_container =
        waiting.and_then(|waiting| waiting.message.as_deref().or(waiting.reason.as_deref()));
    let of_condition = conditions(pod)
        .iter()
        .find_map(|condition| condition.message.as_deref());
    of_container
        .or(of_condition)
        .unwrap_or("the pod is Pending")
        .into()
}

/// Whether a drain evicts the pod. A DaemonSet's pod would come straight back, and the mirror of
/// a static pod can't be evicted.
pub fn must_move(pod: &Pod) -> bool {
    !controller(pod).is_some_and(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node"))
}

/// The finalizers that can hold up the pod's deletion, as `finalizer a` or `finalizers a, b`.
pub fn finalizers(pod: &Pod) -> Option<String> {
    let mut names: Vec<&str> = pod.finalizers().iter().map(String::as_str).collect();
    names.retain(|name| has_ended(pod) || *name != JOB_FINALIZER);
    match names[..] {
        [] => None,
        [name] => Some(format!("finalizer {name}")),
        _ => Some(format!("finalizers {}", names.join(", "))),
    }
}
