//! Telling live reports from old ones. A report counts as live by whether it changes, and not by
//! its date, because a node's clock may be wrong.
//!
//! A *report* is the status that the Windlass agent on each node writes, which can be read without
//! the Kubernetes API. A machine without an address is stopped.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;
use windlass_protocol::Report;
use windlass_provider::Machine;

/// After this long without a new report, an agent counts as silent. It reports every two seconds,
/// and a round of its checks can take three more.
pub(super) const SILENCE: Duration = Duration::from_secs(12);

/// The heartbeat of each machine, by its name.
#[derive(Default)]
pub(super) struct Heartbeats(HashMap<String, Heartbeat>);

struct Heartbeat {
    /// The time in the last report that was seen, by the node's clock.
    checked_at: Option<Timestamp>,
    /// When that time was last seen to change, by this host's clock.
    changed_at: Instant,
    /// Whether the machine has reported since validation began.
    is_fresh: bool,
    /// The machine's [`failure_count`] when validation began.
    first_failure_count: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Liveness {
    /// Whether every running machine has reported since validation began, or been found silent.
    pub is_current: bool,
    /// Whether a machine is known not to get better by itself.
    pub is_stuck: bool,
    /// The nodes whose reports have stopped changing.
    pub silent: Vec<String>,
}

/// How often the node's services have exited, plus how often the current stage of its boot has
/// failed.
fn failure_count(report: &Report) -> u32 {
    let attempts = report
        .failure
        .as_ref()
        .map_or(0, |failure| failure.attempts);
    let exits = report.services.iter().map(|service| service.exits);
    exits.fold(attempts, u32::saturating_add)
}

impl Heartbeats {
    /// Notes the latest reports. A node is silent once its report has not changed for `silence`.
    pub fn update(&mut self, machines: &[Machine], now: Instant, silence: Duration) -> Liveness {
        let mut liveness = Liveness {
            is_current: true,
            is_stuck: false,
            silent: Vec::new(),
        };
        for machine in machines {
            if machine.address.is_none() {
                liveness.is_stuck = true;
                continue;
            }
            let name = &machine.instance.name;
            let report = machine.report.as_ref();
            let checked_at = report.map(|report| report.checked_at);
            let failures = report.map_or(0, failure_count);
            let heartbeat = self.0.entry(name.clone()).or_insert(Heartbeat {
                checked_at,
                changed_at: now,
                is_fresh: false,
                first_failure_count: failures,
            });
            if heartbeat.checked_at != checked_at {
                heartbeat.checked_at = checked_at;
                heartbeat.changed_at = now;
                heartbeat.is_fresh = true;
            }
            let is_out_of_reach = machine.read_failure.is_some();
            if now - heartbeat.changed_at > silence {
                liveness.silent.push(name.clone());
                liveness.is_stuck |= is_out_of_reach;
            } else {
                liveness.is_current &= heartbeat.is_fresh || is_out_of_reach;
            }
            // Failures from before this command may have had a cause that the command has just
            // removed.
            let keeps_failing = failures != heartbeat.first_failure_count;
            liveness.is_stuck |= keeps_failing && report.is_some_and(Report::is_stuck);
            liveness.is_stuck |= report.is_some_and(Report::has_given_up);
        }
        liveness
    }
}

#[cfg(test)]
mod tests {
    use windlass_protocol::ServiceReport;

    use super::*;
    use crate::health::tests::{crashing, healthy_machines};

    #[test]
    fn a_report_counts_once_it_changes_and_is_silent_if_it_never_does() {
        let mut machines = healthy_machines();
        let mut heartbeats = Heartbeats::default();
        let start = Instant::now();
        assert!(!heartbeats.update(&machines, start, SILENCE).is_current);
        for machine in &mut machines[1..] {
            machine.report.as_mut().unwrap().checked_at = Timestamp::MAX;
        }
        assert!(
            !heartbeats
                .update(&machines, start + SILENCE, SILENCE)
                .is_current
        );
        let later = start + SILENCE + Duration::from_millis(100);
        assert_eq!(
            heartbeats.update(&machines, later, SILENCE),
            Liveness {
                is_current: true,
                is_stuck: false,
                silent: vec!["control-plane-1".into()]
            }
        );
    }

    #[test]
    fn only_a_crash_that_goes_on_by_its_own_fault_ends_the_wait() {
        let is_stuck = |rounds: [Vec<ServiceReport>; 2]| {
            let mut machines = healthy_machines();
            let mut heartbeats = Heartbeats::default();
            rounds.map(|services| {
                machines[0].report.as_mut().unwrap().services = services;
                heartbeats
                    .update(&machines, Instant::now(), SILENCE)
                    .is_stuck
            })
        };
        assert_eq!(
            is_stuck([vec![crashing("kubelet", 5)], vec![crashing("kubelet", 6)]]),
            [false, true]
        );
        assert_eq!(
            is_stuck([
                vec![],
                vec![crashing("etcd", 0), crashing("kube-apiserver", 6)]
            ]),
            [false, false]
        );
    }
}
