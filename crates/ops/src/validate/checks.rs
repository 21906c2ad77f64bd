//! The checks, as pure functions of what was observed.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use windlass_node::api::node_address;
use windlass_node::{ReleaseState, Report, Stage};
use windlass_spec::{Cluster, Instance, Role};
use windlass_state::documents::Publication;

use super::Failure;
use crate::drain::{has_ended, is_ready};
use crate::provider::Machine;

impl Failure {
    pub(crate) fn new(kind: &'static str, name: &str, message: impl Into<String>) -> Self {
        Self {
            kind,
            name: name.into(),
            message: message.into(),
            stage: None,
            service: None,
            log: Vec::new(),
        }
    }
}

/// What the provider and the nodes' own reports show. Causes come before their effects.
pub(super) fn machines(
    cluster: &Cluster,
    published: Option<&Publication>,
    machines: &[Machine],
    silent: &[String],
) -> Vec<Failure> {
    let mut failures = if cluster.has_cloud_groups() {
        of_groups(cluster, machines)
    } else {
        of_instances(cluster, machines)
    };
    for machine in machines {
        let name = &machine.instance.name;
        let with_console = |message| Failure {
            log: machine.console.clone(),
            ..Failure::new("Machine", name, message)
        };
        if let Some(cause) = &machine.out_of_reach {
            failures.push(Failure::new(
                "Machine",
                name,
                cause.lines().next().unwrap_or_default(),
            ));
            continue;
        }
        match &machine.report {
            _ if machine.address.is_none() => failures.push(with_console("the machine is stopped")),
            None => failures.push(with_console("the agent has not reported yet")),
            Some(_) if silent.contains(name) => {
                let failure = Failure::new("Service", name, "the agent has stopped reporting");
                failures.push(Failure {
                    service: Some("windlass-agent".into()),
                    ..failure
                });
            }
            Some(report) => {
                failures.extend(of_report(name, report));
                let is_behind = published
                    .is_none_or(|published| report.addons.as_ref() != Some(&published.addons));
                if machine.instance.role == Role::ControlPlane
                    && report.stage == Stage::Running
                    && is_behind
                {
                    failures.push(Failure::new(
                        "Machine",
                        name,
                        "the core addons are not applied yet",
                    ));
                }
            }
        }
    }
    let releases = published.and_then(|published| crate::addons::reported(machines, published));
    for (name, own) in releases
        .into_iter()
        .flatten()
        .filter(|(_, own)| own.state != ReleaseState::Deployed)
    {
        let state = match own.state {
            ReleaseState::RolledBack => "the upgrade failed, and was rolled back".to_owned(),
            ReleaseState::Failed => "the release has failed".into(),
            ReleaseState::Foreign => "the release is not ours".into(),
            state => format!("the release is {state}"),
        };
        failures.push(Failure::new(
            "Addon",
            name,
            own.message
                .iter()
                .fold(state, |state, message| format!("{state}: {message}")),
        ));
    }
    // What keeps failing first, since other nodes mostly wait for that; and DNS last, since it needs all the rest.
    failures.sort_by_key(|failure| (failure.log.is_empty(), failure.kind == "DNS"));
    failures
}

fn of_instances(cluster: &Cluster, machines: &[Machine]) -> Vec<Failure> {
    let wanted = cluster.instances();
    let missing = wanted.iter().filter(|instance| {
        !machines
            .iter()
            .any(|machine| machine.instance.name == instance.name)
    });
    let extra = machines
        .iter()
        .map(|machine| &machine.instance)
        .filter(|instance| !wanted.iter().any(|other| other.name == instance.name));
    (missing.map(|instance| (instance, "does not exist")))
        .chain(extra.map(|instance| (instance, "is no longer in the manifest")))
        .map(|(instance, fault)| {
            Failure::new(
                "InstanceGroup",
                &instance.group,
                format!("instance {} {fault}", instance.name),
            )
        })
        .collect()
}

/// An autoscaler may give a group any size from its least on.
fn of_groups(cluster: &Cluster, machines: &[Machine]) -> Vec<Failure> {
    let short = cluster.groups.iter().filter_map(|group| {
        let count = machines
            .iter()
            .filter(|machine| machine.instance.group == group.name)
            .count();
        let message = format!("it has {count} of its {} machines", group.size);
        (count < group.size as usize).then(|| Failure::new("InstanceGroup", &group.name, message))
    });
    let extra = machines
        .iter()
        .map(|own| &own.instance)
        .filter(|own| !cluster.wants(own));
    let message = |own: &Instance| format!("instance {} is no longer in the manifest", own.name);
    short
        .chain(extra.map(|own| Failure::new("InstanceGroup", &own.group, message(own))))
        .collect()
}

pub(crate) fn of_report(name: &str, report: &Report) -> Vec<Failure> {
    let stage = report.stage;
    let full = report
        .full_disks
        .first()
        .map(|folder| Failure::new("Machine", name, format!("the disk of {folder} is full")));
    let alarms = report.etcd.iter().flat_map(|(cluster, own)| {
        own.alarms
            .iter()
            .map(move |alarm| format!("etcd {cluster} has the alarm {alarm}"))
    });
    let mut failures: Vec<Failure> = full
        .into_iter()
        .chain(
            alarms
                .take(1)
                .map(|alarm| Failure::new("Machine", name, alarm)),
        )
        .collect();
    for service in &report.services {
        let Some(problem) = &service.problem else {
            continue;
        };
        let message = match service.exits {
            0 | 1 => problem.clone(),
            exits => format!("{} has exited {exits} times", service.name),
        };
        let (service, log) = (Some(service.name.clone()), service.log.clone());
        failures.push(Failure {
            service,
            log,
            ..Failure::new("Service", name, message)
        });
    }
    let progress = match (&report.failure, &report.waiting) {
        (Some(failure), _) => Some(format!("stage {stage} failed: {}", failure.message)),
        (None, Some(reason)) => Some(format!("in stage {stage}: {reason}")),
        (None, None) if stage != Stage::Running => Some(format!("in stage {stage}")),
        (None, None) => {
            (report.is_on_trial && failures.is_empty()).then(|| "its config is on trial".into())
        }
    };
    let duties = report
        .problems
        .iter()
        .map(|(duty, problem)| format!("{duty}: {problem}"));
    let images = report
        .image_failures
        .values()
        .map(|cause| format!("{cause}; the next `load image` drops it"));
    failures.extend(
        progress
            .into_iter()
            .chain(duties)
            .chain(images)
            .map(|message| Failure::new("Machine", name, message)),
    );
    failures.extend(
        report
            .dns_problem
            .iter()
            .map(|problem| Failure::new("DNS", name, problem)),
    );
    failures
        .into_iter()
        .map(|failure| Failure {
            stage: Some(stage),
            ..failure
        })
        .collect()
}

pub(super) fn setback(machine: &Machine) -> Option<String> {
    let setback = machine
        .report
        .as_ref()?
        .setback
        .as_ref()
        .filter(|setback| setback.has_gone_back)?;
    Some(format!(
        "{} went back from the last config that it was given: {}",
        machine.instance.name, setback.cause
    ))
}

/// Of reports that are current. Certificates start five minutes early, so a little more than this makes new ones invalid.
pub(super) fn clocks(
    machines: &[Machine],
    silent: &[String],
    now: jiff::Timestamp,
) -> Vec<Failure> {
    let of = |machine: &Machine| {
        let seconds = machine
            .report
            .as_ref()?
            .checked_at
            .duration_since(now)
            .as_secs();
        let message = format!(
            "its clock is {}s {} this host's",
            seconds.abs(),
            if seconds > 0 { "ahead of" } else { "behind" }
        );
        (seconds.abs() > 120 && !silent.contains(&machine.instance.name))
            .then(|| Failure::new("Machine", &machine.instance.name, message))
    };
    machines.iter().filter_map(of).collect()
}

/// What the API shows, of the machines that have finished their boot.
pub(super) fn objects(machines: &[Machine], nodes: &[Node], pods: &[Pod]) -> Vec<Failure> {
    let has_booted = |machine: &&Machine| {
        machine
            .report
            .as_ref()
            .is_some_and(|report| report.stage == Stage::Running)
    };
    let of_machine = |machine: &Machine| {
        let name = &machine.instance.name;
        let problem = match nodes.iter().find(|node| node.name_any() == *name) {
            None => "the machine is not a node of the cluster".to_owned(),
            Some(node) if node_address(node) != machine.address => {
                "the node has not reported its address".to_owned()
            }
            Some(node) => format!("the node is not Ready: {}", not_ready(node)?),
        };
        Some(Failure::new("Node", name, problem))
    };
    machines
        .iter()
        .filter(has_booted)
        .filter_map(of_machine)
        .chain(pods.iter().filter_map(of_pod))
        .collect()
}

/// Why a node is not Ready.
pub(crate) fn not_ready(node: &Node) -> Option<String> {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .flatten();
    match conditions.find(|condition| condition.type_ == "Ready") {
        Some(condition) if condition.status == "True" => None,
        condition => Some(
            condition
                .and_then(|condition| condition.message.clone())
                .unwrap_or("it has no status yet".into()),
        ),
    }
}

pub(crate) fn of_pod(pod: &Pod) -> Option<Failure> {
    let spec = pod.spec.as_ref()?;
    let is_critical = matches!(
        spec.priority_class_name.as_deref(),
        Some("system-cluster-critical" | "system-node-critical")
    );
    if !is_critical || pod.metadata.deletion_timestamp.is_some() || has_ended(pod) || is_ready(pod)
    {
        return None;
    }
    let place = spec
        .node_name
        .as_ref()
        .map_or(String::new(), |node| format!(" on {node}"));
    let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
    Some(Failure::new(
        "Pod",
        &name,
        format!(
            "the critical pod{place} is not ready: {}",
            why_not_ready(pod)
        ),
    ))
}

pub(crate) fn why_not_ready(pod: &Pod) -> String {
    let mut containers = pod
        .status
        .iter()
        .flat_map(|status| &status.container_statuses)
        .flatten();
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .flatten();
    let waiting = containers.find_map(|container| container.state.as_ref()?.waiting.as_ref());
    (waiting.and_then(|waiting| waiting.message.clone().or(waiting.reason.clone())))
        .or(conditions.find_map(|condition| condition.message.clone()))
        .unwrap_or("it is pending".into())
}
