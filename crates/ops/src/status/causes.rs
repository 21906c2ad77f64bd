//! The common causes of a failure, and the next move for each.

use serde::Serialize;
use windlass_node::Stage;
use windlass_spec::ClusterName;

use crate::roll::Restarting;
use crate::validate::Failure;

/// A cause that can bring about another comes before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    FullDisk,
    ClockSkew,
    CorruptMember,
    EtcdAlarm,
    LostDisk,
    LostQuorum,
    RejectedFlag,
    FailedDownload,
    RefusedJoin,
    ExpiredCertificate,
    FailedHook,
    NodesTooSmall,
    UnreachableHost,
    StoppedMachine,
    StoppedService,
    SilentAgent,
    Unapplied,
    Addon,
    Other,
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// Each cause, and the words in a failure's message that give it away, in lower case.
#[rustfmt::skip]
const SIGNS: [(Cause, &[&str]); 18] = [
    (Cause::FullDisk, &[" is full", "no space left on device"]),
    (Cause::ClockSkew, &["its clock is", "notvalidyet", "not valid yet", "is before 2"]),
    (Cause::CorruptMember, &["database is corrupt"]),
    (Cause::EtcdAlarm, &["the alarm", "alarm nospace", "alarm corrupt", "database space exceeded"]),
    (Cause::LostDisk, &["etcd disk is blank", "etcd disk is lost", "cannot access data directory"]),
    (Cause::LostQuorum, &["has lost its quorum"]),
    (Cause::RejectedFlag, &["unknown flag", "unknown shorthand flag", "flag provided but not defined", "invalid argument \"",
        "unrecognized feature gate", "cannot set feature gate", "is unknown", "invalid configuration", "error: --", "err=\"--"]),
    (Cause::FailedDownload, &["can't download"]),
    (Cause::RefusedJoin, &["the join service refuses"]),
    (Cause::ExpiredCertificate, &["certificate has expired", "certificate expired", "they expire at"]),
    (Cause::FailedHook, &[]),
    (Cause::NodesTooSmall, &["insufficient cpu", "insufficient memory", "too many pods", "outofcpu", "outofmemory"]),
    (Cause::UnreachableHost, &["over ssh"]),
    (Cause::StoppedMachine, &["the machine is stopped"]),
    (Cause::StoppedService, &[" is stopped"]),
    (Cause::SilentAgent, &["has stopped reporting", "has not reported yet"]),
    (Cause::Unapplied, &[]),
    (Cause::Addon, &[]),
];

/// The causes that may show only in a service's log.
///
/// An etcd alarm is not among them. Agents report it while it lasts, and its traces stay in the logs long after that.
const FOUND_IN_LOGS: [Cause; 4] = [
    Cause::FullDisk,
    Cause::ClockSkew,
    Cause::LostDisk,
    Cause::RejectedFlag,
];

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
        let cause = cause_of(&failure);
        let next = next_move(cause, &failure, cluster, has_shell);
        Self {
            cause,
            failure,
            next,
        }
    }
}

fn cause_of(failure: &Failure) -> Cause {
    let message = failure.message.to_lowercase();
    // systemd restarts a service that fails. One that is stopped was told to stop, whatever it had logged before.
    let is_stopped = failure.service.is_some() && message.ends_with(" is stopped");
    let log = if is_stopped {
        String::new()
    } else {
        failure.log.join("\n").to_lowercase()
    };
    // Only a log's clear signs count, since it may say anything.
    let shows = |(cause, signs): &&(Cause, &[&str])| match cause {
        _ if failure.kind == "Addon" => *cause == Cause::Addon,
        Cause::FailedDownload
            if failure.stage == Some(Stage::Assets) && message.contains("failed") =>
        {
            true
        }
        _ if message.contains("over ssh") => *cause == Cause::UnreachableHost,
        Cause::FailedHook => message.starts_with("hook "),
        Cause::Unapplied => failure.kind == "InstanceGroup",
        _ => signs.iter().any(|sign| {
            message.contains(sign)
                || (FOUND_IN_LOGS.contains(cause) && !sign.starts_with(' ') && log.contains(sign))
        }),
    };
    SIGNS
        .iter()
        .find(shows)
        .map_or(Cause::Other, |(cause, _)| *cause)
}

/// Every command in it works as printed.
fn next_move(cause: Cause, failure: &Failure, cluster: &ClusterName, has_shell: bool) -> String {
    let command = |words: &str| format!("`windlass {words} --name {cluster}`");
    let up = command("up --yes");
    let restore = command("backup restore latest");
    let dump = command(&format!("toolbox dump --dir {cluster}-dump"));
    // The other failures are named after a pod, a group, an addon or an address.
    let node = ["Machine", "Service", "Node", "DNS"]
        .contains(&failure.kind)
        .then_some(failure.name.as_str());
    let look_at = |what: &str, program: &str| match node {
        Some(node) => format!("`windlass exec --name {cluster} {node} -- {program}` shows {what}"),
        _ => format!("{dump} collects {what}"),
    };
    let agent_log = look_at("the agent's log", "journalctl -u windlass-agent");
    let service = failure.service.as_deref();
    let place = node.unwrap_or("the nodes");
    let replace_member = format!(
        "{up} replaces the corrupt member from the healthy majority; without one, {restore} previews a restore"
    );
    match (cause, node, service) {
        (Cause::FullDisk, ..) => format!("make room there; {}", look_at("the disks' usage", "df -h")),
        (Cause::ClockSkew, ..) => format!("set the clock of {place}, or of this host"),
        (Cause::CorruptMember, ..) => replace_member,
        (Cause::EtcdAlarm, ..) if failure.message.to_lowercase().contains("corrupt") => replace_member,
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
        _ if failure.kind == "Machine" => agent_log,
        _ => format!("fix what is listed before this; {dump} collects everything"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(failure: Failure, has_shell: bool) -> Problem {
        Problem::new(failure, &"prod".parse().unwrap(), has_shell)
    }

    fn of_service(service: &str, message: &str, log: &str) -> Failure {
        Failure {
            service: Some(service.into()),
            log: vec![log.into()],
            ..Failure::new("Service", "node-1", message)
        }
    }

    #[test]
    fn the_log_lines_of_a_fault_that_is_over_do_not_name_the_cause() {
        let no_space =
            "E1231 apiserver received an error: etcdserver: mvcc: database space exceeded";
        let cases = [
            ("kube-apiserver is stopped", no_space, Cause::StoppedService),
            (
                "kube-apiserver is stopped",
                "write /var/log/a: no space left on device",
                Cause::StoppedService,
            ),
            ("kube-apiserver exited", no_space, Cause::Other),
            (
                "kube-apiserver exited",
                "Error: unknown flag: --a",
                Cause::RejectedFlag,
            ),
        ];
        for (message, log, expected) in cases {
            assert_eq!(
                problem(of_service("kube-apiserver", message, log), true).cause,
                expected,
                "{message}: {log}"
            );
        }
    }

    #[test]
    fn each_alarm_has_its_own_command() {
        let next = |alarm| {
            problem(
                Failure::new("Machine", "a", format!("etcd main has the alarm {alarm}")),
                false,
            )
            .next
        };
        assert!(next("NOSPACE").contains("`windlass etcd defragment --name prod --yes`"));
        assert!(
            next("CORRUPT").contains("`windlass up --yes --name prod`")
                && !next("CORRUPT").contains("defragment")
        );
    }

    #[test]
    fn every_command_names_the_cluster_and_exec_is_advised_only_where_it_works() {
        let failures = [
            Failure::new("Machine", "node-1", ""),
            Failure::new("Pod", "kube-system/coredns", ""),
            of_service("kubelet", "", ""),
        ];
        for cause in SIGNS
            .map(|(cause, _)| cause)
            .into_iter()
            .chain([Cause::Other])
        {
            for (failure, has_shell) in failures
                .iter()
                .flat_map(|failure| [(failure, true), (failure, false)])
            {
                let next = next_move(cause, failure, &"prod".parse().unwrap(), has_shell);
                for command in next.split('`').skip(1).step_by(2) {
                    let before_program = command.split(" -- ").next().unwrap();
                    assert!(
                        before_program.starts_with("windlass ")
                            && before_program.contains(" --name prod"),
                        "{next}"
                    );
                    assert!(
                        !command.contains(char::is_uppercase) && !command.contains("coredns"),
                        "{next}"
                    );
                    assert!(
                        has_shell || cause != Cause::SilentAgent || !command.contains("exec"),
                        "{next}"
                    );
                }
            }
        }
    }
}
