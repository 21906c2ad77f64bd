//! Finding causes in what other programs say: the kernel, TLS libraries, etcd and Kubernetes.

use super::{Cause, Signs, find};

/// These phrases are recognisable even where one of our own errors quotes them.
#[rustfmt::skip]
const DISTINCT_SIGNS: [Signs; 8] = [
    (Cause::FullDisk, &["no space left on device"]),
    // Go says of a certificate that the `current time ... is before 2026-...`.
    (Cause::ClockSkew, &["notvalidyet", "certificate not valid yet", "is before 2"]),
    (Cause::CorruptionAlarm, &["alarm corrupt"]),
    (Cause::EtcdAlarm, &["alarm nospace", "database space exceeded"]),
    (Cause::LostDisk, &["cannot access data directory"]),
    (Cause::RejectedFlag, &["unknown flag", "unknown shorthand flag", "flag provided but not defined",
        "invalid argument \"", "unrecognized feature gate", "cannot set feature gate", "error: --", "err=\"--"]),
    (Cause::ExpiredCertificate, &["x509: certificate has expired", "certificate expired: "]),
    (Cause::NodesTooSmall, &["insufficient cpu", "insufficient memory", "outofcpu", "outofmemory"]),
];

/// These phrases are everyday English, so they count only in text that is wholly another program's.
#[rustfmt::skip]
const PLAIN_SIGNS: [Signs; 4] = [
    (Cause::ClockSkew, &["not valid yet"]),
    (Cause::RejectedFlag, &["is unknown", "invalid configuration"]),
    (Cause::ExpiredCertificate, &["certificate has expired", "certificate expired"]),
    (Cause::NodesTooSmall, &["too many pods"]),
];

/// A log may say anything, so only these causes are taken from one.
///
/// An etcd alarm is not among them. Agents report it while it lasts, and its traces stay in the
/// logs long after that.
const FOUND_IN_LOGS: [Cause; 4] = [
    Cause::FullDisk,
    Cause::ClockSkew,
    Cause::LostDisk,
    Cause::RejectedFlag,
];

fn all_signs() -> impl Iterator<Item = &'static Signs> {
    DISTINCT_SIGNS.iter().chain(&PLAIN_SIGNS)
}

/// Finds the cause in an error of Windlass's own, which may quote another program's error.
pub(crate) fn in_error(text: &str) -> Cause {
    find(&DISTINCT_SIGNS, text)
}

/// Finds the cause in another program's message, such as the scheduler's about a pod.
pub(crate) fn in_message(text: &str) -> Cause {
    find(all_signs(), text)
}

/// Finds the cause in the last lines of a service's log, or of a machine's console.
pub(crate) fn in_log(lines: &[String]) -> Cause {
    let signs = all_signs().filter(|(cause, _)| FOUND_IN_LOGS.contains(cause));
    find(signs, &lines.join("\n"))
}

/// Returns the cause for the etcd alarm with this name.
pub(crate) fn of_etcd_alarm(name: &str) -> Cause {
    if name == "CORRUPT" {
        Cause::CorruptionAlarm
    } else {
        Cause::EtcdAlarm
    }
}

#[cfg(test)]
mod tests {
    use super::Cause::*;
    use super::*;

    #[test]
    fn a_sign_counts_only_in_the_kinds_of_text_where_it_can_be_trusted() {
        // The causes are those found in an error, in a message and in a log.
        #[rustfmt::skip]
        let cases = [
            ("write /a: No space left on device (os error 28)", [FullDisk; 3]),
            ("invalid peer certificate: certificate not valid yet: verification time 1", [ClockSkew; 3]),
            ("x509: certificate has expired or is not yet valid: current time 2020-01-01T00:00:00Z is before 2026-01-01T00:00:00Z",
                [ClockSkew; 3]),
            ("x509: certificate has expired or is not yet valid: current time 2030-01-01T00:00:00Z is after 2026-01-01T00:00:00Z",
                [ExpiredCertificate, ExpiredCertificate, Other]),
            ("invalid peer certificate: certificate expired: verification time 1", [ExpiredCertificate, ExpiredCertificate, Other]),
            (r#"{"health":"false","reason":"ALARM NOSPACE"}"#, [EtcdAlarm, EtcdAlarm, Other]),
            (r#"{"health":"false","reason":"ALARM CORRUPT"}"#, [CorruptionAlarm, CorruptionAlarm, Other]),
            ("Error: unknown flag: --a", [RejectedFlag; 3]),
            (r#"enable-admission-plugins plugin "A" is unknown"#, [Other, RejectedFlag, RejectedFlag]),
            ("0/3 nodes are available: 3 Insufficient cpu.", [NodesTooSmall, NodesTooSmall, Other]),
            ("connection refused", [Other; 3]),
        ];
        for (text, expected) in cases {
            let found = [in_error(text), in_message(text), in_log(&[text.into()])];
            assert_eq!(found, expected, "{text}");
        }
    }
}
