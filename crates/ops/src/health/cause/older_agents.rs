//! Finding causes in the messages of older agents, which report no typed cause.
//!
//! Nodes keep their agents until an apply or a roll replaces them, and `status` must work before
//! that. The phrases here are those of released binaries, so they never follow a rewording.

use windlass_protocol::Stage;

use super::{Cause, Signs, find, program_output};

const SIGNS: [Signs; 10] = [
    (Cause::FullDisk, &[" is full"]),
    (Cause::CorruptMember, &["database is corrupt"]),
    (Cause::CorruptionAlarm, &["the alarm corrupt"]),
    (Cause::EtcdAlarm, &["the alarm"]),
    (
        Cause::LostDisk,
        &["etcd disk is blank", "etcd disk is lost"],
    ),
    (Cause::LostQuorum, &["has lost its quorum"]),
    (Cause::FailedDownload, &["can't download"]),
    (Cause::RefusedJoin, &["the join service refuses"]),
    (Cause::ExpiredCertificate, &["they expire at"]),
    (Cause::StoppedService, &[" is stopped"]),
];

/// Finds the cause in a message from an agent that is in this `stage` of its boot.
pub(crate) fn in_message(message: &str, stage: Stage) -> Cause {
    let mut cause = find(&SIGNS, message).min(program_output::in_message(message));
    if message.starts_with("hook ") {
        cause = cause.min(Cause::FailedHook);
    }
    if stage == Stage::Assets && message.contains("failed") {
        cause = cause.min(Cause::FailedDownload);
    }
    cause
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Cause::*;
    use crate::health::of_report;

    fn stage_failure(stage: &str, message: &str) -> Value {
        json!({ "stage": stage, "failure": { "message": message, "attempts": 1 } })
    }

    fn waiting(message: &str) -> Value {
        json!({ "stage": "etcd", "waiting": message })
    }

    fn task_problem(message: &str) -> Value {
        json!({ "stage": "running", "problems": { "task": message } })
    }

    fn service(problem: &str, exits: u32, log: &str) -> Value {
        let service = json!({
            "name": "a", "problem": problem, "exits": exits, "isGivenUp": false, "log": [log],
        });
        json!({ "stage": "running", "services": [service] })
    }

    #[test]
    fn reports_without_causes_are_diagnosed_by_their_words() {
        let no_space = "etcdserver: mvcc: database space exceeded";
        #[rustfmt::skip]
        let cases = [
            (stage_failure("certificates", "the join service refuses: the token is spent"), RefusedJoin),
            (stage_failure("certificates", "the join service refuses: NotValidYet"), ClockSkew),
            (stage_failure("assets", "the checksum is wrong"), FailedDownload),
            (stage_failure("assets", "No space left on device (os error 28)"), FullDisk),
            (stage_failure("etcd", "the only etcd disk is blank, and an empty cluster must not replace the real one"), LostDisk),
            (stage_failure("machine", "apt-get failed"), Other),
            (waiting("the etcd disk is blank: no member answers"), LostDisk),
            (waiting("etcd does not answer"), Other),
            (task_problem("the member's database is corrupt, and etcd can't open it"), CorruptMember),
            (task_problem("etcd has the alarm CORRUPT, so this member's data may be wrong"), CorruptionAlarm),
            (task_problem("they expire at 2027-01-01T00:00:00Z: no control plane answers"), ExpiredCertificate),
            (task_problem("can't download the chart a 1.0"), FailedDownload),
            (service("hook a failed", 0, "exit 1"), FailedHook),
            (service(r#"etcd is not healthy: {"health":"false","reason":"ALARM NOSPACE"}"#, 0, ""), EtcdAlarm),
            // The log lines of a fault that is over do not name the cause.
            (service("kube-apiserver is stopped", 0, no_space), StoppedService),
            (service("kube-apiserver is stopped", 0, "write /var/log/a: no space left on device"), StoppedService),
            (service("kube-apiserver exited", 1, no_space), Other),
            (service("kube-apiserver exited", 1, "Error: unknown flag: --a"), RejectedFlag),
            (service("kube-apiserver is stopped", 4, "Error: unknown flag: --a"), RejectedFlag),
        ];
        for (report, expected) in cases {
            let failures = of_report("node-1", &serde_json::from_value(report.clone()).unwrap());
            let causes: Vec<_> = failures.iter().map(|failure| failure.cause).collect();
            assert_eq!(causes, [expected], "{report}");
        }
    }
}
