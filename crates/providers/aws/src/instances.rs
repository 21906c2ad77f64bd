//! The machines that the groups have made.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use aws_sdk_autoscaling::types::{AutoScalingGroup, Instance as Member};
use aws_sdk_ec2::types::{
    Filter, Instance, InstanceNetworkInterfaceSpecification, LaunchTemplateSpecification,
    NetworkInterface,
};
use serde_json::{Value, json};
use windlass_ops::{InGroup, Machine};
use windlass_spec::{ClusterId, Role};

use crate::api::{Api, MOST_FILTER_VALUES, any_of, filter, tagged, tags_for};
use crate::properties::Read;
use crate::resources::firewall::is_of_pod_network;
use crate::resources::templates::{LATEST, TEMPLATE};
use crate::resources::{Found, Scope, groups};
use crate::tags;

/// Auto Scaling sets it, and nobody else can.
pub(crate) const OF_GROUP: &str = "aws:autoscaling:groupName";
const POLL: Duration = Duration::from_millis(500);

const RUNNING: [&str; 2] = ["pending", "running"];
/// The states from which an instance can still run.
const RUNNING_OR_STOPPED: [&str; 4] = ["pending", "running", "stopping", "stopped"];

fn in_states(states: &[&str]) -> Filter {
    any_of("instance-state-name", states.iter().copied())
}

pub(crate) async fn describe(api: &Api, filters: Vec<Filter>) -> Result<Vec<Instance>> {
    let reservations = all!(api.ec2.describe_instances().set_filters(Some(filters)))?;
    Ok(reservations
        .into_iter()
        .flat_map(|reservation| reservation.instances.unwrap_or_default())
        .collect())
}

/// The cluster's instances that are starting or running.
pub(crate) async fn list(
    api: &Api,
    cluster: &ClusterId,
    only: Option<Filter>,
) -> Result<Vec<Instance>> {
    describe(
        api,
        [tagged(tags::ID, cluster.as_str()), in_states(&RUNNING)]
            .into_iter()
            .chain(only)
            .collect(),
    )
    .await
}

/// The cluster's surge nodes, the stopped ones too. No Auto Scaling group has them, so none terminates them.
pub(crate) async fn surge_nodes(scope: &Scope) -> Result<Vec<windlass_spec::Instance>> {
    let filters = vec![
        tagged(tags::ID, scope.id.as_str()),
        filter("tag-key", tags::SPARE),
        in_states(&RUNNING_OR_STOPPED),
    ];
    let node = |instance: &Instance| {
        Some(windlass_spec::Instance {
            name: instance.instance_id.clone()?,
            group: tag(instance, tags::GROUP)?.into(),
            role: Role::Node,
            etcd_member: None,
        })
    };
    Ok(describe(&scope.api, filters)
        .await?
        .iter()
        .filter_map(node)
        .collect())
}

pub(crate) fn tag<'a>(instance: &'a Instance, key: &str) -> Option<&'a str> {
    instance
        .tags()
        .iter()
        .find(|tag| tag.key() == Some(key))?
        .value()
}

/// Whether it is in an Auto Scaling group or is a surge node. One that was detached from its group is neither.
pub(crate) fn is_managed(instance: &Instance) -> bool {
    tag(instance, OF_GROUP).is_some() || tag(instance, tags::SPARE).is_some()
}

/// Those of `ids` that are running or stopped, and that don't go with the cluster.
pub(crate) async fn staying(scope: &Scope, ids: Vec<String>) -> Result<Vec<String>> {
    let mut staying = Vec::new();
    // By a filter, since a list of ids fails as a whole if one of them has gone.
    for some in ids.chunks(MOST_FILTER_VALUES - RUNNING_OR_STOPPED.len()) {
        for instance in describe(
            &scope.api,
            vec![any_of("instance-id", some), in_states(&RUNNING_OR_STOPPED)],
        )
        .await?
        {
            if tag(&instance, tags::ID) != Some(scope.id.as_str()) || !is_managed(&instance) {
                staying.extend(instance.instance_id);
            }
        }
    }
    Ok(staying)
}

fn has_our_security_group(scope: &Scope, interface: &NetworkInterface) -> bool {
    let known = scope.known.borrow();
    let mut groups = interface
        .groups()
        .iter()
        .filter_map(|group| group.group_id());
    groups.any(|id| known.values().any(|resource| resource["id"] == id))
}

/// Others' instances and unattached interfaces, in a subnet or a security group.
pub(crate) async fn users(scope: &Scope, place: Filter) -> Result<Vec<String>> {
    let (mut names, mut holders) = (Vec::new(), Vec::new());
    for own in all!(scope.api.ec2.describe_network_interfaces().filters(place))? {
        match own.attachment().and_then(|own| own.instance_id.clone()) {
            Some(holder) => holders.push(holder),
            // Those of balancers and gateways go some time after their owners.
            None if own.requester_managed == Some(true) => {}
            None if is_of_pod_network(&own) && has_our_security_group(scope, &own) => {}
            None => names.extend(own.network_interface_id),
        }
    }
    Ok([staying(scope, holders).await?, names].concat())
}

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
    let templates = found.iter().filter(|(kind, _)| *kind == TEMPLATE);
    templates
        .map(|(_, properties)| (properties["tags"].word(tags::GROUP), template(properties)))
        .collect()
}

/// Of a launch template's properties.
pub(crate) fn template(properties: &Value) -> Value {
    made_with(
        properties["instance_tags"].word(tags::MACHINE),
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

/// The group's instances that count toward its desired capacity. One that is terminating, being detached or on
/// standby does not, though it may run for hours.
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

/// Without their reports. An instance that a lifecycle hook holds in `Terminating:Wait` is among them: it still runs
/// its pods, and has its volumes attached.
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
    let machine = |own: &Instance| {
        let (name, group, member) = (
            own.instance_id()?,
            tag(own, tags::GROUP)?,
            tag(own, tags::MEMBER),
        );
        let is_spare = tag(own, tags::SPARE).is_some();
        let is_worker = tag(own, "k8s.io/role/node").is_some();
        if !(is_worker || member.is_some()) || !is_managed(own) {
            return None;
        }
        let role = if is_worker {
            Role::Node
        } else {
            Role::ControlPlane
        };
        let in_group = InGroup {
            revision: tag(own, tags::REVISION).and_then(|own| own.parse().ok()),
            is_spare,
            is_terminating: terminating.contains(name),
            made_with: settings(own),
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
            address: Some(own.private_ip_address()?.parse().ok()?),
            report: None,
            console: Vec::new(),
            in_group: Some(in_group),
        })
    };
    let mut machines: Vec<Machine> = instances.iter().filter_map(machine).collect();
    machines.sort_by_cached_key(|own| {
        (
            own.instance.role,
            own.instance.group.clone(),
            own.instance.name.clone(),
        )
    });
    machines
}

pub(crate) async fn with_groups(scope: &Scope) -> Result<(Vec<Instance>, Vec<AutoScalingGroup>)> {
    let (instances, mut groups) =
        tokio::try_join!(list(&scope.api, &scope.id, None), groups::list(scope))?;
    groups.retain(|own| scope.is_ours(&tags_of!(own.tags())));
    Ok((instances, groups))
}

fn named<'a>(groups: &'a [AutoScalingGroup], name: &str) -> Option<&'a AutoScalingGroup> {
    groups
        .iter()
        .find(|own| tags_of!(own.tags())[tags::GROUP] == name)
}

pub(crate) async fn vacancy(scope: &Scope, name: &str) -> Result<Option<String>> {
    let (instances, groups) = with_groups(scope).await?;
    let Some(group) = named(&groups, name) else {
        return Ok(None);
    };
    let count = active(group, &instances).len();
    let wanted = group.desired_capacity.unwrap_or(0);
    if count >= wanted as usize {
        return Ok(None);
    }
    if group
        .suspended_processes()
        .iter()
        .any(|process| process.process_name() == Some("Launch"))
    {
        return Ok(Some(format!(
            "group {name} has {count} of its {wanted} machines, and its process Launch is suspended"
        )));
    }
    let request = scope
        .api
        .scaling
        .describe_scaling_activities()
        .set_auto_scaling_group_name(group.auto_scaling_group_name.clone());
    let last = send!(request.max_records(1))
        .ok()
        .and_then(|own| own.activities?.into_iter().next()?.status_message);
    Ok(Some(format!(
        "AWS has launched {count} of the {wanted} machines of {name}{}",
        last.map(|cause| format!(": {cause}")).unwrap_or_default()
    )))
}

/// It is outside of the group, so the group's size stays the autoscaler's.
pub(crate) async fn launch_spare(scope: &Scope, name: &str) -> Result<String> {
    let (ec2, groups) = (&scope.api.ec2, with_groups(scope).await?.1);
    let group = named(&groups, name).with_context(|| format!("group {name} does not exist"))?;
    let id = groups::template_of(group)
        .and_then(|own| own.launch_template_id())
        .context("the group has no launch template")?;
    let versions = all!(
        ec2.describe_launch_template_versions()
            .launch_template_id(id)
            .versions(LATEST)
    )?;
    let data = versions
        .first()
        .and_then(|own| own.launch_template_data())
        .context("its launch template is empty")?;
    let interface = InstanceNetworkInterfaceSpecification::builder()
        .device_index(0)
        .set_subnet_id(
            group
                .vpc_zone_identifier()
                .and_then(|own| own.split(',').next())
                .map(str::to_owned),
        )
        .set_groups(
            data.network_interfaces()
                .first()
                .and_then(|own| own.groups.clone()),
        )
        .set_associate_public_ip_address(
            data.network_interfaces()
                .first()
                .and_then(|own| own.associate_public_ip_address),
        );
    let request = ec2
        .run_instances()
        .min_count(1)
        .max_count(1)
        .network_interfaces(interface.build());
    let request = request.launch_template(
        LaunchTemplateSpecification::builder()
            .launch_template_id(id)
            .version(LATEST)
            .build(),
    );
    let answer = send!(request.tag_specifications(tags_for(
        "instance",
        &json!({ "tags": { tags::SPARE: "true" } })
    )))?;
    let spare = answer
        .instances()
        .first()
        .and_then(|own| own.instance_id.clone())
        .context("AWS gave it no id")?;
    // Until it is listed, a roll would take it for one that has ended.
    for _ in 0..120 {
        if !list(&scope.api, &scope.id, Some(filter("instance-id", &spare)))
            .await?
            .is_empty()
        {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(spare)
}
