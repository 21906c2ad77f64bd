//! The failures of a managed cluster, which is one on EKS, GKE or AKS. It has no agents, so only
//! its API shows them.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use windlass_k8s::has_our_cordon;
use windlass_spec::{Cluster, KubernetesVersion};

use super::cause::Cause;
use super::failure::{Failure, FailureKind};
use super::objects::{of_node, of_pod};
use super::summary::InstanceSummary;

/// Lists the failures of the groups, Nodes and pods. `version` is the Kubernetes version that the
/// nodes should run.
pub(crate) fn check(
    cluster: &Cluster,
    version: &KubernetesVersion,
    nodes: &[Node],
    pods: &[Pod],
) -> Vec<Failure> {
    let summaries: Vec<_> = nodes.iter().map(InstanceSummary::of_managed_node).collect();
    let mut failures = Vec::new();
    for group in &cluster.groups {
        let count = summaries
            .iter()
            .filter(|node| node.group == group.name)
            .count();
        if count < group.size as usize {
            let message = format!(
                "the instance group has only {count} of {} nodes",
                group.size
            );
            let kind = FailureKind::InstanceGroup;
            failures.push(Failure::new(kind, &group.name, Cause::Unapplied, message));
        }
    }
    for (node, summary) in nodes.iter().zip(&summaries) {
        failures.extend(of_node(node).or_else(|| of_version(summary, version)));
    }
    for node in nodes.iter().filter(|node| has_our_cordon(node)) {
        let name = node.name_any();
        let message = format!(
            "an interrupted drain left the node cordoned; run `windlass update cluster --name \
             {cluster} --yes` to finish the drain, or `kubectl uncordon {name} --context \
             {cluster}` if you are keeping its node pool",
            cluster = cluster.name,
        );
        failures.push(Failure::new(
            FailureKind::Node,
            &name,
            Cause::Other,
            message,
        ));
    }
    failures.extend(pods.iter().filter_map(of_pod));
    failures
}

fn of_version(node: &InstanceSummary, wanted: &KubernetesVersion) -> Option<Failure> {
    let running = node.version.as_ref()?;
    (running.minor() < wanted.minor()).then(|| {
        let message = format!("the node still runs Kubernetes {running}");
        Failure::new(FailureKind::Node, &node.name, Cause::Other, message)
    })
}

/// Builds the failure for an API call that has failed. A cloud drops connections from addresses
/// that are not allowed, which looks just like an API that is down. So the failure names the
/// allowed ranges, unless the API has answered.
pub(crate) fn of_api(cluster: &Cluster, url: &str, error: &windlass_k8s::Error) -> Failure {
    let mut failure = Failure::of_api(url, error);
    let ranges: Vec<String> = match cluster.managed() {
        Some(managed) => managed.api_access.iter().map(ToString::to_string).collect(),
        None => Vec::new(),
    };
    if !ranges.is_empty() && error.status_code().is_none() {
        failure.message = format!(
            "{error}; only {} may connect. If this computer's public address is not among \
             them, add it to spec.kubernetesApiAccess with `windlass edit cluster --name \
             {name}`, and run `windlass update cluster --name {name} --yes`, which works \
             without the API",
            ranges.join(", "),
            name = cluster.name
        );
    }
    failure
}
