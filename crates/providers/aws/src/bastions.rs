//! Lists the bastions, with their health as their load balancer sees it.

use std::collections::HashMap;

use anyhow::Result;
use aws_sdk_autoscaling::types::AutoScalingGroup;
use aws_sdk_elasticloadbalancingv2::types::{
    TargetHealth, TargetHealthReasonEnum, TargetHealthStateEnum,
};
use windlass_ops::Bastion;

use crate::api::{Fault, fault};
use crate::properties::Read;
use crate::resources::{Found, Scope, balancers};
use crate::{instances, tags};

pub(crate) async fn list(scope: &Scope, templates: &[Found]) -> Result<Vec<Bastion>> {
    let (listed, groups) = instances::with_groups(scope).await?;
    let templates = instances::templates_by_group(templates);
    let mut bastions = Vec::new();
    for group in &groups {
        let group_tags = tags_of!(group.tags());
        if group_tags["k8s.io/role/bastion"].is_null() {
            continue;
        }
        let group_name = group_tags.word(tags::GROUP);
        let health = target_health(scope, group).await?;
        for instance in instances::active(group, &listed) {
            let name = instance.instance_id().unwrap_or_default();
            bastions.push(Bastion {
                name: name.into(),
                group: group_name.into(),
                made_with: instances::settings(instance),
                template: templates.get(group_name).cloned().unwrap_or_default(),
                problem: health.as_ref().and_then(|health| problem(health.get(name))),
            });
        }
    }
    bastions.sort_by(|a, b| (&a.group, &a.name).cmp(&(&b.group, &b.name)));
    Ok(bastions)
}

/// By instance, in the cluster's own target group. `None` if that can't tell whether a bastion works.
async fn target_health(
    scope: &Scope,
    group: &AutoScalingGroup,
) -> Result<Option<HashMap<String, TargetHealth>>> {
    let end_of_name = format!("{}/", balancers::mark(&scope.id));
    let Some(arn) = group
        .target_group_arns()
        .iter()
        .find(|arn| arn.contains(&end_of_name))
    else {
        return Ok(None);
    };
    if group
        .suspended_processes()
        .iter()
        .any(|process| process.process_name() == Some("AddToLoadBalancer"))
    {
        return Ok(None);
    }
    match send!(
        scope
            .api
            .balancing
            .describe_target_health()
            .target_group_arn(arn)
    ) {
        Err(error) if matches!(fault(&error), Fault::Denied | Fault::Unknown) => Ok(None),
        answer => {
            let targets = answer?
                .target_health_descriptions
                .unwrap_or_default()
                .into_iter();
            Ok(Some(
                targets
                    .filter_map(|entry| entry.target?.id.zip(entry.target_health))
                    .collect(),
            ))
        }
    }
}

fn problem(health: Option<&TargetHealth>) -> Option<String> {
    let Some(health) = health else {
        return Some("it is not registered with its load balancer yet".into());
    };
    match health.state()? {
        TargetHealthStateEnum::Healthy => None,
        // The load balancer has no subnet in its zone, so it never checks it.
        _ if health.reason() == Some(&TargetHealthReasonEnum::NotInUse) => None,
        state => Some(format!(
            "its load balancer finds it {state}: {}",
            health.description().unwrap_or_default()
        )),
    }
}
