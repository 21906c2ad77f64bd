//! Cutting a plan down to the removal of instance groups, so that `delete instancegroup` changes no
//! other machine.

use std::collections::HashSet;

use crate::kind::ResourceKind;
use crate::resource::ResourceId;
use crate::steps::{Action, Plan, Step};

/// The plan both adds and removes control planes. Without the additions, the removal could cost
/// etcd its quorum.
#[derive(Debug, PartialEq, Eq)]
pub struct EtcdWouldShrink;

/// Returns the steps that remove `groups`, or `None` if the whole plan should be applied.
///
/// When nothing else is pending, the whole plan is better: its new config goes first, and may have
/// to move cluster DNS to the control planes before the last workers go.
pub fn narrow_to_removal_of(
    plan: &Plan,
    groups: &[String],
) -> Result<Option<Plan>, EtcdWouldShrink> {
    let has_etcd_step = |action: Action| {
        plan.steps
            .iter()
            .any(|step| step.action == action && step.facts.etcd_member().is_some())
    };
    if has_etcd_step(Action::Create) && has_etcd_step(Action::Delete) {
        return Err(EtcdWouldShrink);
    }
    if plan
        .steps
        .iter()
        .all(|step| removes(step, groups) || is_harmless(step))
    {
        return Ok(None);
    }
    let mut narrowed = plan.clone();
    narrowed.steps.retain(|step| removes(step, groups));
    let kept: HashSet<ResourceId> = narrowed
        .steps
        .iter()
        .map(|step| step.resource.clone())
        .collect();
    for step in &mut narrowed.steps {
        step.after.retain(|other| kept.contains(other));
    }
    Ok(Some(narrowed))
}

/// Whether the step deletes a resource of one of `groups`, or updates a resource that lists the
/// cluster's groups.
fn removes(step: &Step, groups: &[String]) -> bool {
    match step.action {
        Action::Delete => step
            .facts
            .group
            .as_ref()
            .is_some_and(|group| groups.contains(group)),
        Action::Update => step.facts.follows_groups,
        Action::Create | Action::Replace => false,
    }
}

/// Whether the step may be applied along with a removal, because it destroys nothing and leaves
/// every machine running.
fn is_harmless(step: &Step) -> bool {
    let leaves_machines_running = matches!(
        step.resource.kind,
        ResourceKind::Config | ResourceKind::KeySync | ResourceKind::Agent | ResourceKind::Agents
    );
    leaves_machines_running && !step.destructive
}
