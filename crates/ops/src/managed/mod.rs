//! Draining a managed cluster's node pool before the pool is deleted. This is the one step that
//! Windlass does not leave to the cloud.
//!
//! EKS terminates all the nodes at once and waits only minutes for their pods. GKE ignores
//! PodDisruptionBudgets after an hour at the latest, and AKS says that it does not drain.

mod old_pools;

use anyhow::{Context, Result, bail};
use windlass_hint::{ContextWithHint, hinted};
use windlass_plan::{Plan, ResourceKind, Step};
use windlass_spec::{Cluster, Lockfile};
use windlass_state::Lease;

use self::old_pools::{GroupSize, OldPools};
use crate::api_client::api;
use crate::rollout::DrainOptions;
use crate::rollout::volumes::check_volumes;
use crate::session::Session;

/// Drains the node pool that `step` names. `step` has the kind [`ResourceKind::PoolNodes`]. The
/// whole `plan` is needed to cordon the other pools that it deletes too.
pub(crate) async fn drain_pool(
    session: &Session,
    step: &Step,
    plan: &Plan,
    cluster: &Cluster,
    lockfile: &Lockfile,
    options: DrainOptions,
    lease: &Lease,
) -> Result<()> {
    let pool = &step.resource.name;
    if options.is_cloud_only {
        session.ui.warn(&format!(
            "warning: deleting node pool {pool} without a drain, because of --cloudonly"
        ));
        return Ok(());
    }
    tracing::info!(%pool, "draining a node pool");
    let is_drain = |step: &&Step| step.resource.kind == ResourceKind::PoolNodes;
    let drains: Vec<&Step> = plan.steps.iter().filter(is_drain).collect();
    let mut groups = Vec::new();
    for group in &cluster.groups {
        if drains
            .iter()
            .any(|step| step.facts.group.as_ref() == Some(&group.name))
        {
            groups.push(GroupSize {
                group: &group.name,
                min_size: group.size,
            });
        }
    }
    let client = api(session, lockfile).await?;
    let state = session.state();
    let waiting = |reason: &str| session.ui.doing(reason);
    let pools = OldPools {
        client: &client,
        state: &state,
        node_label: step
            .facts
            .node_label
            .as_deref()
            .context("the plan does not say which label identifies the pool's nodes")?,
        names: drains
            .iter()
            .map(|step| step.resource.name.as_str())
            .collect(),
        groups,
        timeout: options.timeout,
        waiting: &waiting,
    };
    let may_drain = async |node: &str| -> Result<()> {
        lease.check().await?;
        if options.deletes_node_volumes {
            return Ok(());
        }
        require_no_node_volumes(session, lockfile, node).await
    };
    let outcome = pools.drain(pool, may_drain).await;
    // A failed drain undoes its cordons, unless this command has lost its lease on the cluster.
    // Then the cordons may be those of another command.
    if outcome.is_err()
        && lease.check().await.is_ok()
        && let Err(error) = pools.uncordon().await
    {
        session.ui.warn(&format!(
            "warning: nodes of pool {pool} may still be cordoned: {error:#}"
        ));
    }
    outcome.context_with_hint(|| {
        hinted(
            format!("node pool {pool} was not deleted"),
            format!(
                "run `windlass update cluster --name {} --yes` to continue from here",
                session.name
            ),
        )
    })
}

/// Fails if a PersistentVolume keeps its data on the node. The plan has checked this too, but a
/// claim may have been bound since then.
async fn require_no_node_volumes(session: &Session, lockfile: &Lockfile, node: &str) -> Result<()> {
    let check = check_volumes(session, lockfile, &[node.to_owned()]).await;
    if let Some(cause) = &check.node_volumes_error {
        bail!("can't check for PersistentVolumes on {node}: {cause}");
    }
    if let Some(volume) = check.node_volumes.first() {
        bail!(hinted(
            volume.to_string(),
            "move the data, or add --delete-node-volumes to delete it with the node"
        ));
    }
    Ok(())
}
