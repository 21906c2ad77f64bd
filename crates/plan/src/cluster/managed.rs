//! The phases of a plan for a cluster whose cloud runs the control plane. It has no keys, configs
//! or agents of ours.

use windlass_spec::Cluster;

use super::error::Error;
use super::outcome::ClusterPlan;
use super::preflight;
use super::snapshot::{ManagedSnapshot, UpgradeQuestion};
use crate::kind::ResourceKind;
use crate::steps::{self, Action, Plan};
use crate::upgrade::{self, Check, Finding};

pub(super) fn plan(cluster: &Cluster, snapshot: &ManagedSnapshot) -> Result<ClusterPlan, Error> {
    let findings = findings(cluster, snapshot);
    let mut plan = steps::plan(&snapshot.resources.desired, &snapshot.resources.observed)?;
    explain_pool_deletions(&mut plan);
    Ok(ClusterPlan {
        plan,
        findings,
        stale_nodes: Vec::new(),
        nodes: None,
    })
}

/// The API is asked only about a version that no apply has begun on. Otherwise something that it
/// says could strand an upgrade halfway.
pub(super) fn question(cluster: &Cluster, snapshot: &ManagedSnapshot) -> Option<UpgradeQuestion> {
    let wanted = &cluster.kubernetes_version;
    let running = snapshot.control_plane_version.as_ref()?;
    let is_new = snapshot
        .locked_version
        .as_ref()
        .is_some_and(|locked| locked != wanted);
    let is_allowed = upgrade::kubernetes(running, wanted).is_none();
    (is_new && is_allowed).then(|| UpgradeQuestion {
        from: running.clone(),
        to: wanted.clone(),
        api_servers: 1,
    })
}

fn findings(cluster: &Cluster, snapshot: &ManagedSnapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    if question(cluster, snapshot).is_some() {
        findings.clone_from(&snapshot.upgrade_answer.findings);
        findings.extend(addons_left_behind(cluster));
    } else if let Some(running) = &snapshot.control_plane_version {
        findings.extend(upgrade::kubernetes(running, &cluster.kubernetes_version));
    }
    preflight::sort(&mut findings);
    findings
}

/// EKS never upgrades the add-ons that it has installed by itself.
fn addons_left_behind(cluster: &Cluster) -> Option<Finding> {
    let fields = &cluster.managed()?.eks_addons.undecided;
    if fields.is_empty() {
        return None;
    }
    let settings: String = fields
        .iter()
        .map(|field| format!(" --set {field}=true"))
        .collect();
    let message = format!("these add-ons would not be upgraded: {}", fields.join(", "));
    let fix = format!(
        "let EKS manage them, which resets any manual changes to them: `windlass edit cluster \
         --name {}{settings}`; write false for one that you upgrade yourself",
        cluster.name
    );
    Some(Finding::new(Check::Addons, message, fix))
}

/// "No longer in the manifest" would be wrong for a pool that goes because its group gets a new
/// one.
fn explain_pool_deletions(plan: &mut Plan) {
    let groups_with_new_pool: Vec<String> = plan
        .steps
        .iter()
        .filter(|step| step.action == Action::Create)
        .filter_map(|step| step.facts.group.clone())
        .collect();
    for step in plan
        .steps
        .iter_mut()
        .filter(|step| step.action == Action::Delete)
    {
        if step.resource.kind == ResourceKind::PoolNodes {
            step.reason = "the pool's nodes are drained first, one at a time, respecting \
                           PodDisruptionBudgets"
                .into();
        } else if let Some(group) = &step.facts.group
            && groups_with_new_pool.contains(group)
        {
            step.reason = format!("a new pool of group {group} replaces it");
        }
    }
}
