//! Plans an apply for a managed cluster (EKS, GKE or AKS), whose cloud runs the control plane and
//! boots the nodes. [`super::plan`] and [`super::upgrade_question`] call this module.
//!
//! Windlass has no keys, node configs or agents in such a cluster, so planning takes only three
//! phases: check any change of the Kubernetes version, compare the desired cloud resources with
//! those that exist, and reword the reasons for deleting node pools.

use windlass_spec::Cluster;

use super::error::Error;
use super::outcome::ClusterPlan;
use super::preflight;
use super::snapshot::{ManagedSnapshot, UpgradeQuestion};
use crate::kind::ResourceKind;
use crate::steps::{self, Action, Plan};
use crate::upgrade::{self, Check, Finding};

/// Returns the steps that make the cloud's resources match the manifest, and the findings of the
/// pre-flight checks. A finding is a problem with an upgrade, together with its fix.
pub(super) fn plan(cluster: &Cluster, snapshot: &ManagedSnapshot) -> Result<ClusterPlan, Error> {
    let findings = findings(cluster, snapshot);
    let mut plan = steps::plan(&snapshot.resources.desired, &snapshot.resources.observed)?;
    explain_pool_deletions(&mut plan);
    Ok(ClusterPlan {
        plan,
        findings,
        // The cloud configures and updates the nodes, so Windlass has no rolling update to plan.
        stale_nodes: Vec::new(),
        nodes: None,
    })
}

/// Returns the upgrade about which the caller must ask the cluster's Kubernetes API, for example
/// whether removed APIs are still in use. The caller puts the answer into the snapshot, and then
/// calls [`plan`].
///
/// There is nothing to ask if the control plane does not exist yet, or if the change of version is
/// forbidden anyway. Nor is an upgrade checked again once an apply has begun it: a new finding
/// would then block the command that is needed to finish the upgrade.
pub(super) fn question(cluster: &Cluster, snapshot: &ManagedSnapshot) -> Option<UpgradeQuestion> {
    let wanted = &cluster.kubernetes_version;
    let running = snapshot.control_plane_version.as_ref()?;
    // An apply stores its version in the lockfile before its first step. So if the lockfile has
    // another version, no apply has begun this upgrade.
    let is_new = snapshot
        .locked_version
        .as_ref()
        .is_some_and(|locked| locked != wanted);
    // `upgrade::kubernetes` returns a finding only for a forbidden change: a downgrade to an
    // earlier minor version, or an upgrade that skips one.
    let is_allowed = upgrade::check_version_change(running, wanted).is_none();
    (is_new && is_allowed).then(|| UpgradeQuestion {
        from: running.clone(),
        to: wanted.clone(),
        // The cloud does not say how many API servers it runs, so an answer from one is enough.
        api_servers: 1,
    })
}

/// Returns the pre-flight findings. For a new upgrade, those are the Kubernetes API's answer to
/// [`question`] and any EKS add-ons that would not be upgraded. Otherwise only the change of
/// version itself is checked.
fn findings(cluster: &Cluster, snapshot: &ManagedSnapshot) -> Vec<Finding> {
    let mut findings = Vec::new();
    if question(cluster, snapshot).is_some() {
        findings.clone_from(&snapshot.upgrade_answer.findings);
        findings.extend(addons_left_behind(cluster));
    } else if let Some(running) = &snapshot.control_plane_version {
        findings.extend(upgrade::check_version_change(
            running,
            &cluster.kubernetes_version,
        ));
    }
    preflight::sort(&mut findings);
    findings
}

/// Returns a finding if an EKS cluster has add-ons that would keep their old versions. EKS never
/// upgrades the add-ons that it installed by default (VPC CNI, kube-proxy and CoreDNS) unless it is
/// told to manage them.
fn addons_left_behind(cluster: &Cluster) -> Option<Finding> {
    // These are the manifest paths of the add-ons for which the operator has written neither `true`
    // (EKS manages the add-on) nor `false` (the operator upgrades it).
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

/// Rewrites the reasons that the plan shows for draining and deleting node pools. Every deletion
/// starts with the reason "no longer in the manifest", which is wrong when the instance group stays
/// and only gets a new pool.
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
