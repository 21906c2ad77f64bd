//! The failures that a node's own report shows.
//!
//! A *report* is the status that the Windlass agent on each node writes, which can be read without
//! the Kubernetes API.

use windlass_protocol::{FailureCause, Report, ServiceReport, Stage};

use super::cause::{Cause, older_agents, program_output};
use super::failure::{Failure, FailureKind};

/// A boot can't finish without these services. It can finish without others, such as the scheduler.
const NEEDED_TO_BOOT: [&str; 5] = [
    "containerd",
    "kubelet",
    "etcd",
    "etcd-events",
    "kube-apiserver",
];

/// Lists the failures in a report, with causes before their effects.
pub(crate) fn of_report(node: &str, report: &Report) -> Vec<Failure> {
    let machine_failure =
        |cause, message: String| Failure::new(FailureKind::Machine, node, cause, message);
    let mut failures = Vec::new();
    if let Some(folder) = report.full_disks.first() {
        failures.push(machine_failure(
            Cause::FullDisk,
            format!("the disk that holds {folder} is full"),
        ));
    }
    let mut members = report.etcd.iter();
    let alarm = members.find_map(|(cluster, member)| Some((cluster, member.alarms.first()?)));
    if let Some((cluster, alarm)) = alarm {
        let message = format!("etcd {cluster} has the alarm {alarm}");
        failures.push(machine_failure(
            program_output::of_etcd_alarm(alarm),
            message,
        ));
    }
    for service in &report.services {
        failures.extend(of_service(node, service, report.stage));
    }
    if let Some(failure) = of_boot(node, report) {
        failures.push(failure);
    } else if report.is_validating && failures.is_empty() {
        failures.push(machine_failure(
            Cause::Other,
            "the agent is still validating the node's new config".into(),
        ));
    }
    for (task, problem) in &report.problems {
        let reported = report.problem_causes.get(task).copied();
        let cause = cause_of(reported, problem, report.stage);
        failures.push(machine_failure(cause, format!("{task}: {problem}")));
    }
    for error in report.image_failures.values() {
        let message = format!("{error}; the next `windlass load image` removes this image");
        failures.push(machine_failure(program_output::in_error(error), message));
    }
    if let Some(problem) = &report.dns_problem {
        failures.push(Failure::new(FailureKind::Dns, node, Cause::Other, problem));
    }
    for failure in &mut failures {
        failure.stage = Some(report.stage);
    }
    failures
}

/// Returns the cause that the agent has `reported`, or a more basic one that its message quotes, as
/// when a download fails because the disk is full. An older agent reports no cause.
fn cause_of(reported: Option<FailureCause>, message: &str, stage: Stage) -> Cause {
    match reported {
        Some(cause) => Cause::from(cause).min(program_output::in_error(message)),
        None => older_agents::in_message(message, stage),
    }
}

fn of_service(node: &str, service: &ServiceReport, stage: Stage) -> Option<Failure> {
    let problem = service.problem.as_ref()?;
    let name = &service.name;
    let mut failure = match service.exits {
        0 | 1 => Failure::of_service(node, name, cause_of(service.cause, problem, stage), problem),
        // In a crash loop `problem` only describes the moment at which the agent looked.
        exits => {
            let message = format!("{name} has exited {exits} times");
            Failure::of_service(node, name, Cause::Other, message)
        }
    };
    failure.add_log(&service.log);
    Some(failure)
}

/// Returns a failure that says where the node's boot has failed or is waiting, or `None` if the
/// boot has finished.
fn of_boot(node: &str, report: &Report) -> Option<Failure> {
    let stage = report.stage;
    let machine_failure =
        |cause, message: String| Failure::new(FailureKind::Machine, node, cause, message);
    if let Some(failure) = &report.failure {
        let mut cause = cause_of(failure.cause, &failure.message, stage);
        // Getting files is all that this stage does.
        if stage == Stage::Assets {
            cause = cause.min(Cause::FailedDownload);
        }
        return Some(machine_failure(
            cause,
            format!("boot stage {stage} failed: {}", failure.message),
        ));
    }
    let mut failure = match &report.waiting {
        Some(reason) => machine_failure(
            cause_of(report.waiting_cause, reason, stage),
            format!("still booting, in stage {stage}: {reason}"),
        ),
        None if stage == Stage::Running => return None,
        None => machine_failure(Cause::Other, format!("still booting, in stage {stage}")),
    };
    // A wait with a known cause, such as a lost disk, says more than the crash does.
    if failure.cause == Cause::Other
        && let Some(service) = report
            .crashing()
            .find(|service| NEEDED_TO_BOOT.contains(&service.name.as_str()))
    {
        let name = &service.name;
        failure.message = format!("the node can't finish booting, because {name} keeps crashing");
        // The next move is then to read that service's log, and not the agent's.
        failure.service = Some(name.clone());
        failure.log.extend(report.waiting.clone());
    }
    Some(failure)
}
