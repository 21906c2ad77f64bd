//! Lists the instances of the cluster's Auto Scaling groups.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use aws_sdk_autoscaling::types::{AutoScalingGroup, Instance as Member};
use aws_sdk_ec2::types::Instance;
use serde_json::{Value, json};
use windlass_provider::{InGroup, Machine, Vacancy, VacancyCause};
use windlass_spec::Role;

use crate::api::cluster::ClusterClient;
use crate::api::instances;
use crate::api::instances::{is_in_group_or_surge, tag};
use crate::kind::Kind;
use crate::properties::Read;
use crate::resources::auto_scaling_groups;
use crate::resources::driver::Found;
use crate::tags;

fn made_with(machine: &str, image: Option<&str>) -> Value {
    let (kind, settings) = machine.split_once(' ').unwrap_or_default();
    json!({ "spec.machineType": kind, "spec.image": image, "the launch template's other settings": settings })
}

/// What an instance was launched with, in the form of [`template`].
pub(crate) fn settings(instance: &Instance) -> Value {
    made_with(
        tag(instance, tags::MACHINE).unwrap_or_default(),
        instance.image_id(),
    )
}

pub(crate) fn templates_by_group(found: &[Found]) -> HashMap<&str, Value> {
    let templates = found
        .iter()
        .filter(|(kind, _)| *kind == Kind::LaunchTemplate);
    templates
        .map(|(_, properties)| {
            (
                properties["tags"].text_or_empty(tags::GROUP),
                template(properties),
            )
        })
        .collect()
}

/// What a new instance would be launched with, going by its launch template's properties.
pub(crate) fn template(properties: &Value) -> Value {
    made_with(
        properties["instance_tags"].text_or_empty(tags::MACHINE),
        properties["image_id"].as_str(),
    )
}

/// Its state in Auto Scaling, such as `InService` or `Terminating:Wait`.
pub(crate) fn lifecycle_state(member: &Member) -> &str {
    member.lifecycle_state().map_or("", |state| state.as_str())
}

pub(crate) fn is_terminating(member: &Member) -> bool {
    lifecycle_state(member).starts_with("Terminat")
}

/// The group's instances that count toward its desired capacity. One that is terminating, being
/// detached or on standby does not, though it may run for hours.
pub(crate) fn active<'a>(group: &AutoScalingGroup, instances: &'a [Instance]) -> Vec<&'a Instance> {
    let counts = |state: &str| {
        state == "InService" || state.starts_with("Pending") || state.contains("RootVolume")
    };
    let members = group
        .instances()
        .iter()
        .filter(|member| counts(lifecycle_state(member)));
    let ids: HashSet<&str> = members.filter_map(|member| member.instance_id()).collect();
    let is_active = |instance: &&Instance| {
        instance.private_ip_address.is_some()
            && instance.instance_id().is_some_and(|id| ids.contains(id))
    };
    instances.iter().filter(is_active).collect()
}

/// The machines come without their reports. An instance that a lifecycle hook holds in
/// `Terminating:Wait` is among them: it still runs its pods, and has its volumes attached.
pub(crate) fn machines(
    instances: &[Instance],
    groups: &[AutoScalingGroup],
    found: &[Found],
) -> Vec<Machine> {
    let members = groups.iter().flat_map(|group| group.instances());
    let terminating: HashSet<&str> = members
        .filter(|member| is_terminating(member))
        .filter_map(|member| member.instance_id())
        .collect();
    let templates = templates_by_group(found);
    let machine = |instance: &Instance| {
        let name = instance.instance_id()?;
        let group = tag(instance, tags::GROUP)?;
        let member = tag(instance, tags::MEMBER);
        let is_surge = tag(instance, tags::SURGE).is_some();
        let is_worker = tag(instance, "k8s.io/role/node").is_some();
        if !(is_worker || member.is_some()) || !is_in_group_or_surge(instance) {
            return None;
        }
        let role = if is_worker {
            Role::Node
        } else {
            Role::ControlPlane
        };
        let in_group = InGroup {
            revision: tag(instance, tags::REVISION).and_then(|revision| revision.parse().ok()),
            is_surge,
            is_terminating: terminating.contains(name),
            made_with: settings(instance),
            template: templates.get(group).cloned().unwrap_or_default(),
        };
        Some(Machine {
            out_of_reach: None,
            instance: windlass_spec::Instance {
                name: name.into(),
                group: group.into(),
                role,
                etcd_member: member.map(str::to_owned),
            },
            address: Some(instance.private_ip_address()?.parse().ok()?),
            report: None,
            console: Vec::new(),
            in_group: Some(in_group),
        })
    };
    let mut machines: Vec<Machine> = instances.iter().filter_map(machine).collect();
    machines.sort_by_cached_key(|machine| {
        (
            machine.instance.role,
            machine.instance.group.clone(),
            machine.instance.name.clone(),
        )
    });
    machines
}

pub(crate) async fn with_groups(
    client: &ClusterClient,
) -> Result<(Vec<Instance>, Vec<AutoScalingGroup>)> {
    let (instances, mut groups) = tokio::try_join!(
        instances::list(&client.api, &client.cluster_id, None),
        auto_scaling_groups::list(client)
    )?;
    groups.retain(|group| client.is_ours(&tags_of!(group.tags())));
    Ok((instances, groups))
}

pub(super) fn group_named<'a>(
    groups: &'a [AutoScalingGroup],
    name: &str,
) -> Option<&'a AutoScalingGroup> {
    groups
        .iter()
        .find(|group| tags_of!(group.tags())[tags::GROUP] == name)
}

pub(crate) async fn vacancy(client: &ClusterClient, name: &str) -> Result<Option<Vacancy>> {
    let (instances, groups) = with_groups(client).await?;
    let Some(group) = group_named(&groups, name) else {
        return Ok(None);
    };
    let present = active(group, &instances).len() as u64;
    let wanted = u64::try_from(group.desired_capacity.unwrap_or(0)).unwrap_or(0);
    if present >= wanted {
        return Ok(None);
    }
    let vacancy = |cause| Vacancy {
        group: name.into(),
        present,
        wanted,
        cause,
    };
    if group
        .suspended_processes()
        .iter()
        .any(|process| process.process_name() == Some("Launch"))
    {
        return Ok(Some(vacancy(VacancyCause::LaunchSuspended)));
    }
    let request = client
        .api
        .scaling
        .describe_scaling_activities()
        .set_auto_scaling_group_name(group.auto_scaling_group_name.clone());
    let last_error = send!(request.max_records(1))
        .ok()
        .and_then(|reply| reply.activities?.into_iter().next()?.status_message);
    Ok(Some(vacancy(VacancyCause::Launching {
        cloud: "AWS",
        last_error,
    })))
}
