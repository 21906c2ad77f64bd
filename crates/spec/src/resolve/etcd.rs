//! The etcd clusters, and which instance runs which member.

use std::collections::BTreeMap;

use super::component;
use crate::diagnostic::{Code, Diagnostics, Severity};
use crate::fields::parse_duration;
use crate::group::{Group, Role};
use crate::lockfile::Lockfile;
use crate::manifest::Field;
use crate::manifest::readers::set_flag;
use crate::names::check_dns_name;
use crate::settings::NodeSettings;

/// Variables that start so would move etcd's data, change its members, or lock the agent out.
const RESERVED_VARIABLES: &str = "NAME DATA_DIR WAL_DIR INITIAL_CLUSTER INITIAL_ADVERTISE LISTEN_CLIENT LISTEN_PEER ADVERTISE_ \
    FORCE_NEW_CLUSTER CONFIG_FILE DISCOVERY CERT_FILE KEY_FILE TRUSTED_CA CLIENT_CERT PEER_";

type Members = BTreeMap<String, String>;

pub(super) fn members(
    spec: &Field,
    groups: &[(Group, Field)],
    lock: Option<&Lockfile>,
    found: &mut Diagnostics,
) -> Members {
    let control_planes: Vec<_> = groups
        .iter()
        .filter(|(group, _)| group.role == Role::ControlPlane)
        .collect();
    let mut members: Members = control_planes
        .iter()
        .flat_map(|(group, _)| group.instance_names())
        .map(|name| (name.clone(), name))
        .collect();
    let size = control_planes
        .first()
        .map_or(spec.clone(), |(group, spec)| {
            spec.get(if group.hosts.is_some() {
                "hosts"
            } else {
                "minSize"
            })
        });

    let mut lists: Vec<_> = (spec.get("etcdClusters").items().iter())
        .map(|cluster| {
            (
                cluster.get("name").text().as_deref() != Some("main"),
                cluster.get("etcdMembers"),
            )
        })
        .filter(|(_, list)| list.is_set() && !members.is_empty())
        .collect();
    lists.sort_by_key(|(is_other, _)| *is_other);
    for (is_other, list) in lists {
        let named =
            name_members(&list, &control_planes, &members, found).unwrap_or(members.clone());
        if !is_other {
            members = named;
        } else if named != members {
            list.report(
                found,
                Code::NoEffect,
                "these members get the names that they have in main".into(),
            )
            .hint("use the same names");
        }
    }
    if members.is_empty() {
        size.report(
            found,
            Code::NoControlPlane,
            "the cluster has no control plane".into(),
        )
        .hint("it needs an InstanceGroup with role ControlPlane and a minSize of 1, 3 or 5");
    } else if members.len().is_multiple_of(2) || members.len() > 7 {
        let message = format!(
            "{} control planes: etcd's quorum needs an odd number, up to 7",
            members.len()
        );
        size.report(found, Code::Invalid, message)
            .hint("use 1, 3, 5 or 7");
    }
    // A disk belongs to one member, and is mounted by one instance.
    for (instance, member) in lock.iter().flat_map(|lock| &lock.etcd_members) {
        if members
            .iter()
            .any(|(other, named)| (other == instance) != (named == member))
        {
            let message = format!(
                "control plane {instance} runs the etcd member {member}, and Windlass can't change that"
            );
            size.report(found, Code::Invalid, message)
                .hint("give a new group and its member new names; the old ones then leave");
        }
    }
    members
}

fn name_members(
    list: &Field,
    control_planes: &[&(Group, Field)],
    members: &Members,
    found: &mut Diagnostics,
) -> Option<Members> {
    let mut named = BTreeMap::<String, String>::new();
    for member in list.items() {
        let name_field = member.get("name");
        let group_field = member.get("instanceGroup");
        let name = name_field
            .required(found)
            .parse_with(found, |name| check_dns_name(name, 63).map(|()| name.into()));
        let (Some(name), Some(group_name)) = (name, group_field.required(found).text()) else {
            continue;
        };
        let group = control_planes
            .iter()
            .map(|(group, _)| group)
            .find(|group| group.name == group_name);
        let instances: Vec<String> = group.into_iter().flat_map(Group::instance_names).collect();
        if named.values().any(|other| *other == name) {
            name_field.invalid(found, format!("there is another member named {name:?}"));
        }
        match instances.as_slice() {
            [instance] if named.contains_key(instance) => {
                group_field.invalid(found, "this group has a member already")
            }
            [instance] => {
                named.insert(instance.clone(), name);
                continue;
            }
            _ => group_field.invalid(
                found,
                format!("{group_name:?} is not a control-plane group of size 1"),
            ),
        };
    }
    match members
        .keys()
        .find(|instance| !named.contains_key(*instance))
    {
        Some(instance) => {
            list.invalid(found, format!("control plane {instance} has no member"))
                .hint("add it, or remove the list");
            None
        }
        None => Some(named),
    }
}

/// The settings of each etcd cluster's unit.
pub(super) fn components(settings: &mut NodeSettings, spec: &Field, found: &mut Diagnostics) {
    for cluster in spec.get("etcdClusters").items() {
        let name = cluster.get("name");
        let unit = match name.required(found).text().as_deref() {
            Some("main") => "etcd",
            Some("events") => "etcd-events",
            Some("cilium") => {
                let message =
                    "the etcd cluster cilium is obsolete: Cilium keeps its identities in the cluster's API".into();
                name.report(found, Code::Obsolete, message)
                    .hint("remove it");
                continue;
            }
            Some("leases") => {
                name.report(
                    found,
                    Code::Unsupported,
                    "an etcd cluster for leases is not supported".into(),
                );
                continue;
            }
            Some(_) => {
                name.invalid_with(found, "an etcd cluster is main or events", "rename it");
                continue;
            }
            None => continue,
        };
        if settings.components.contains_key(unit) {
            name.invalid(found, "another etcd cluster has this name")
                .hint("remove one of the two");
        }
        component(settings.component_mut(unit), &cluster, found);
    }
}

fn component(etcd: &mut crate::settings::Component, cluster: &Field, found: &mut Diagnostics) {
    component::resources(etcd, cluster, found);
    for (name, value) in component::environment(&cluster.get("manager.env"), found) {
        let text = name.text().unwrap_or_default();
        match text
            .strip_prefix("ETCD_")
            .filter(|rest| !rest.starts_with("MANAGER_"))
        {
            Some(rest)
                if RESERVED_VARIABLES
                    .split_whitespace()
                    .any(|start| rest.starts_with(start)) =>
            {
                name.invalid(found, "the agent sets this itself")
                    .hint("remove it");
            }
            Some(_) => drop(etcd.environment.insert(text, value)),
            None => {
                let message = format!(
                    "{} is obsolete: {text} was for etcd-manager, and the agent runs etcd itself",
                    name.path
                );
                name.report(found, Code::Obsolete, message).severity = Severity::Warning;
            }
        }
    }
    let [beat, election] =
        ["heartbeatInterval", "leaderElectionTimeout"].map(|name| cluster.get(name));
    let milliseconds = |field: &Field| Some(parse_duration(&field.text()?)?.as_millis());
    for (field, variable) in [
        (&beat, "ETCD_HEARTBEAT_INTERVAL"),
        (&election, "ETCD_ELECTION_TIMEOUT"),
    ] {
        etcd.environment
            .extend(milliseconds(field).map(|value| (variable.to_owned(), value.to_string())));
    }
    let every = milliseconds(&beat).unwrap_or(100);
    let limit = milliseconds(&election).unwrap_or(1000);
    if every == 0 || limit < 5 * every || limit > 50_000 {
        let blamed = if election.is_set() { election } else { beat };
        blamed
            .invalid(
                found,
                "etcd needs an election time-out of five heartbeats or more, and at most 50s",
            )
            .hint("the defaults are 100ms and 1s");
    }
    // The agent adds its own address to these, so they must come by one way.
    let listed = cluster.get("manager.listenMetricsURLs");
    let urls: Vec<String> = listed
        .texts()
        .into_iter()
        .chain(etcd.environment.remove("ETCD_LISTEN_METRICS_URLS"))
        .collect();
    if !urls.is_empty() {
        set_flag(etcd, "listen-metrics-urls", urls.join(",").into(), &listed);
    }
}
