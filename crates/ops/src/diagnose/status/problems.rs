//! The next move for each cause of a failure.

use serde::Serialize;
use windlass_spec::ClusterName;

use crate::health::{Cause, Failure, FailureKind};
use crate::rollout::Restarting;

#[derive(Debug, Clone, Serialize)]
pub struct Problem {
    pub cause: Cause,
    #[serde(flatten)]
    pub failure: Failure,
    pub next: String,
}

impl Problem {
    /// `has_shell` says whether `windlass exec` can enter a machine whose agent does not run.
    pub(crate) fn new(failure: Failure, cluster: &ClusterName, has_shell: bool) -> Self {
        Self {
            cause: failure.cause,
            next: next_move(&failure, cluster, has_shell),
            failure,
        }
    }
}

/// Every command in the advice works as printed.
fn next_move(failure: &Failure, cluster: &ClusterName, has_shell: bool) -> String {
    let command = |words: &str| format!("`windlass {words} --name {cluster}`");
    let up = command("up --yes");
    let restore = command("backup restore latest");
    let dump = command(&format!("toolbox dump --dir {cluster}-dump"));
    let node = failure.node();
    let look_at = |what: &str, program: &str| match node {
        Some(node) => format!("`windlass exec --name {cluster} {node} -- {program}` shows {what}"),
        _ => format!("{dump} collects {what}"),
    };
    let agent_log = look_at("the agent's log", "journalctl -u windlass-agent");
    let service = failure.service.as_deref();
    let place = node.unwrap_or("the nodes");
    match (failure.cause, node, service) {
        (Cause::FullDisk, ..) => format!("make room there; {}", look_at("the disks' usage", "df -h")),
        (Cause::ClockSkew, ..) => format!("set the clock of {place}, or of this host"),
        (Cause::CorruptMember | Cause::CorruptionAlarm, ..) => format!(
            "{up} replaces the corrupt member from the healthy majority; without one, {restore} previews a restore"
        ),
        (Cause::EtcdAlarm, ..) => {
            format!("`windlass etcd defragment --name {cluster} --yes` frees space and clears the alarm")
        }
        (Cause::LostDisk, ..) => {
            format!("with a quorum, {up} gives it a new member; without one, {restore} previews a restore")
        }
        (Cause::LostQuorum, ..) => {
            format!("{up} starts stopped members; if their data is gone, {restore} previews a restore")
        }
        (Cause::RejectedFlag, ..) => format!("correct the manifest, and run {up}"),
        (Cause::FailedDownload, ..) => {
            format!(
                "check the way from {place} to that address, or set spec.assets.fileRepository; the agent keeps trying"
            )
        }
        (Cause::RefusedJoin, Some(node), _) => {
            format!("{} replaces the machine with one that may join", command(&format!("delete instance {node} --yes")))
        }
        (Cause::ExpiredCertificate, ..) => format!(
            "the node renews by itself once a control plane answers; {} lists the dates",
            command("get certificates")
        ),
        (Cause::FailedHook, ..) => format!("correct the hook, and run {up}"),
        (Cause::NodesTooSmall, ..) => {
            "the nodes are too small for the system's pods: use larger or more of them, or lower kubelet's reservations"
                .into()
        }
        (Cause::UnreachableHost, Some(node), _) => {
            format!(
                "make ssh to it work again; if it is gone for good, run {}",
                command(&format!("metal give-up {node}"))
            )
        }
        (Cause::StoppedMachine, ..) => format!("{up} starts it"),
        (Cause::StoppedService, _, Some(service)) if Restarting::SERVICES.contains(&service) => {
            format!("{} starts it", command(&format!("restart --service {service} --yes")))
        }
        (Cause::SilentAgent, Some(node), _) => {
            let replace = command(&format!("delete instance {node} --yes"));
            // An agent that is silent runs no command, and uploads no dump.
            let look = if has_shell { agent_log } else { "the machine's console in the cloud shows its boot".into() };
            format!("{look}; {replace} replaces the machine")
        }
        (Cause::Unapplied, ..) => format!("{up} makes the machines match the manifest"),
        (Cause::Addon, ..) => {
            format!("{} shows its values; correct or revert the manifest, and run {up}", command("get addons -o yaml"))
        }
        (_, _, Some(service)) => look_at("the whole log", &format!("journalctl -u {service}")),
        _ if failure.kind == FailureKind::Machine => agent_log,
        _ => format!("fix what is listed before this; {dump} collects everything"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn problem(failure: Failure, has_shell: bool) -> Problem {
        Problem::new(failure, &"prod".parse().unwrap(), has_shell)
    }

    #[test]
    fn each_alarm_has_its_own_command() {
        let next = |alarm: &str| {
            let member = json!({ "state": "healthy", "isLeader": true, "alarms": [alarm] });
            let report = json!({ "stage": "running", "etcd": { "main": member } });
            let report = serde_json::from_value(report).unwrap();
            let problem = problem(crate::health::of_report("a", &report).remove(0), false);
            assert_eq!(json!(problem)["cause"], "etcd-alarm");
            problem.next
        };
        assert!(next("NOSPACE").contains("`windlass etcd defragment --name prod --yes`"));
        assert!(next("CORRUPT").contains("`windlass up --yes --name prod`"));
        assert!(!next("CORRUPT").contains("defragment"));
    }

    #[test]
    fn every_command_names_the_cluster_and_exec_is_advised_only_where_it_works() {
        use Cause::*;
        #[rustfmt::skip]
        let causes = [
            FullDisk, ClockSkew, CorruptMember, CorruptionAlarm, EtcdAlarm, LostDisk, LostQuorum,
            RejectedFlag, FailedDownload, RefusedJoin, ExpiredCertificate, FailedHook, NodesTooSmall,
            UnreachableHost, StoppedMachine, StoppedService, SilentAgent, Unapplied, Addon, Other,
        ];
        let failures = causes.into_iter().flat_map(|cause| {
            [
                Failure::new(FailureKind::Machine, "node-1", cause, ""),
                Failure::new(FailureKind::Pod, "kube-system/coredns", cause, ""),
                Failure::of_service("node-1", "kubelet", cause, ""),
            ]
        });
        for failure in failures {
            for has_shell in [true, false] {
                let next = problem(failure.clone(), has_shell).next;
                let can_exec = has_shell || failure.cause != SilentAgent;
                for command in next.split('`').skip(1).step_by(2) {
                    let before_program = command.split(" -- ").next().unwrap();
                    assert!(before_program.starts_with("windlass "), "{next}");
                    assert!(before_program.contains(" --name prod"), "{next}");
                    assert!(!command.contains(char::is_uppercase), "{next}");
                    assert!(!command.contains("coredns"), "{next}");
                    assert!(can_exec || !command.contains("exec"), "{next}");
                }
            }
        }
    }
}
