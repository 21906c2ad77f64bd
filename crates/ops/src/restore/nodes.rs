//! Bringing the workers, and the Nodes of the backup, in line with the restored cluster.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};
use windlass_k8s::{CORDONED, call_if_found, list_nodes, pods_on, set_unschedulable};
use windlass_provider::{Machine, Machines, TerminateRequest};
use windlass_spec::{KubernetesVersion, Lockfile, Role};
use windlass_state::Lease;

use crate::api_client::api;
use crate::manifest::stored;
use crate::nodes::read_node_set;
use crate::rollout::volumes::guard::guard_replacement;
use crate::rollout::{DrainOptions, taints};
use crate::session::Session;

/// Whether the machine is a worker whose kubelet has a newer minor version than `restored`. A
/// restore may lower the version, and no kubelet may be newer than the API servers.
pub(super) fn is_too_new(machine: &Machine, restored: &KubernetesVersion) -> bool {
    let version = machine
        .report
        .as_ref()
        .and_then(|report| report.kubernetes_version.as_ref());
    machine.instance.role == Role::Node
        && version.is_some_and(|version| version.minor() > restored.minor())
}

/// Terminates the workers that are too new, so that their scaling groups replace them.
pub(super) async fn replace_too_new_workers(
    session: &Session,
    lockfile: &Lockfile,
    restored: &KubernetesVersion,
    drain: DrainOptions,
    lease: &Lease,
) -> Result<()> {
    let groups = match session.self_hosted(lockfile)?.machines {
        // On these platforms, the apply's plan has already had a step for each such worker.
        Machines::Named(_) | Machines::Hosts(_) => return Ok(()),
        Machines::ScalingGroups(groups) => groups,
    };
    for machine in groups
        .list(lockfile)
        .await?
        .iter()
        .filter(|machine| is_too_new(machine, restored))
    {
        let name = &machine.instance.name;
        guard_replacement(session, lockfile, name, drain).await?;
        lease.confirm().await?;
        groups
            .terminate(lockfile, TerminateRequest::by_name(name))
            .await?;
    }
    Ok(())
}

/// Deletes the restored Nodes that have no machine now, and removes the cordons and taints that a
/// rolling update had set when the backup was taken.
pub(super) async fn reconcile_nodes(session: &Session) -> Result<()> {
    let lockfile = stored::self_hosted_lockfile(session).await?;
    let client = api(session, &lockfile).await?;
    let node_set = read_node_set(session, &lockfile).await?;
    for node in list_nodes(&client).await? {
        let name = node.name_any();
        if !node_set.machines.contains_key(&name) {
            delete_node_and_pods(&client, &name).await?;
        } else if node.annotations().contains_key(CORDONED) {
            set_unschedulable(&client, &name, false).await?;
        }
    }
    taints::clear(&client).await
}

/// Deletes a Node that has no machine. The pods are deleted at once, since no kubelet would ever
/// confirm that they have stopped.
async fn delete_node_and_pods(client: &kube::Client, node: &str) -> Result<()> {
    for pod in pods_on(client, node).await? {
        let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        call_if_found(pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)))
            .await?;
    }
    call_if_found(Api::<Node>::all(client.clone()).delete(node, &Default::default())).await?;
    Ok(())
}
