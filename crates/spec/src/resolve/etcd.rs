//! Which instance runs which etcd member.

use std::collections::BTreeMap;

use super::field::Field;
use crate::cluster::{Group, Role};
use crate::diagnostic::{Code, Diagnostics};
use crate::lock::Lock;
use crate::names::check_dns_name;

type Members = BTreeMap<String, String>;

pub(super) fn members(
    spec: &Field,
    groups: &[(Group, Field)],
    lock: Option<&Lock>,
    found: &mut Diagnostics,
) -> Members {
    let control_planes: Vec<_> = groups.iter().filter(|(group, _)| group.role == Role::ControlPlane).collect();
    let mut members: Members =
        control_planes.iter().flat_map(|(group, _)| group.instance_names()).map(|name| (name.clone(), name)).collect();
    let size = control_planes.first().map_or(spec.clone(), |(_, spec)| spec.get("minSize"));

    for (index, cluster) in spec.get("etcdClusters").items().iter().enumerate() {
        let name = cluster.get("name");
        if name.required(found).text().is_some_and(|name| name != "main") || index > 0 {
            name.report(found, Code::Unsupported, "only one etcd cluster, main, is supported".into()).hint("remove it");
        } else if cluster.get("etcdMembers").is_set() && !members.is_empty() {
            name_members(&cluster.get("etcdMembers"), &control_planes, &mut members, found);
        }
    }
    if members.is_empty() {
        size.report(found, Code::NoControlPlane, "the cluster has no control plane".into())
            .hint("it needs an InstanceGroup with role ControlPlane and a minSize of 1, 3 or 5");
    } else if members.len().is_multiple_of(2) || members.len() > 7 {
        let message = format!("{} control planes: etcd's quorum needs an odd number, up to 7", members.len());
        size.report(found, Code::Invalid, message).hint("use 1, 3 or 5");
    } else if let Some(running) = lock.map(|lock| &lock.etcd_members).filter(|running| **running != members) {
        let list = |members: &Members| {
            let entry = |(instance, member): (&String, &String)| match instance == member {
                true => instance.clone(),
                false => format!("{instance} (member {member})"),
            };
            members.iter().map(entry).collect::<Vec<_>>().join(", ")
        };
        let message = format!("Windlass can't change the control planes from {} to {}", list(running), list(&members));
        size.report(found, Code::Invalid, message).hint("set them back, or make another cluster");
    }
    members
}

fn name_members(list: &Field, control_planes: &[&(Group, Field)], members: &mut Members, found: &mut Diagnostics) {
    let mut named = BTreeMap::<String, String>::new();
    for member in list.items() {
        let (name_field, group_field) = (member.get("name"), member.get("instanceGroup"));
        let name = name_field.required(found).parse_with(found, |name| check_dns_name(name, 63).map(|()| name.into()));
        let (Some(name), Some(group_name)) = (name, group_field.required(found).text()) else { continue };
        let group = control_planes.iter().map(|(group, _)| group).find(|group| group.name == group_name);
        let instances: Vec<String> = group.into_iter().flat_map(Group::instance_names).collect();
        if named.values().any(|other| *other == name) {
            name_field.invalid(found, format!("there is another member named {name:?}"));
        }
        match instances.as_slice() {
            [instance] if named.contains_key(instance) => group_field.invalid(found, "this group has a member already"),
            [instance] => {
                named.insert(instance.clone(), name);
                continue;
            }
            _ => group_field.invalid(found, format!("{group_name:?} is not a control-plane group of size 1")),
        };
    }
    match members.keys().find(|instance| !named.contains_key(*instance)) {
        Some(instance) => {
            list.invalid(found, format!("control plane {instance} has no member")).hint("add it, or remove the list");
        }
        None => *members = named,
    }
}
