//! The agent's running account of what it is doing, and the two ways in which it keeps trying.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Notify;

use crate::report::{Failure, Report, Stage};
use crate::services::Service;

#[derive(Default)]
pub(crate) struct Status {
    report: RefCell<Report>,
    started: RefCell<Vec<Service>>,
    hooks: RefCell<BTreeSet<String>>,
    /// The folders to watch for room, besides every node's.
    pub disks: RefCell<Vec<String>>,
    /// Tells the reporter not to wait for its next round.
    pub changed: Notify,
    /// Tells it to write the report's answer, without a round.
    pub answered: Notify,
    /// Held while this member joins etcd, and while it is withdrawn. So one that has withdrawn never becomes a voter.
    pub membership: tokio::sync::Mutex<()>,
}

/// Short pauses at first, when a boot is waiting, and longer ones the longer a thing takes.
pub(crate) fn pause_since(start: Instant) -> Duration {
    (start.elapsed() / 60).clamp(Duration::from_millis(40), Duration::from_secs(2))
}

impl Status {
    pub fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    pub fn edit(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.report.borrow_mut());
    }

    /// Changes something that the operator's command may be waiting for.
    pub fn announce(&self, change: impl FnOnce(&mut Report)) {
        self.edit(change);
        self.changed.notify_one();
    }

    pub fn started(&self) -> Vec<Service> {
        self.started.borrow().clone()
    }

    pub fn add_started(&self, service: Service) {
        let mut started = self.started.borrow_mut();
        if !started.contains(&service) {
            started.push(service);
        }
    }

    pub fn hooks(&self) -> Vec<String> {
        self.hooks.borrow().iter().cloned().collect()
    }

    pub fn add_hooks(&self, units: &[&str]) {
        self.hooks
            .borrow_mut()
            .extend(units.iter().map(|&unit| unit.to_owned()));
    }

    pub fn enter(&self, stage: Stage) {
        eprintln!("stage {stage}");
        self.edit(|report| (report.stage, report.failure, report.waiting) = (stage, None, None));
    }

    /// Runs a stage until it succeeds. Its errors are reported as failures.
    pub async fn stage<T>(&self, stage: Stage, mut attempt: impl AsyncFnMut() -> Result<T>) -> T {
        self.enter(stage);
        let mut attempts = 0;
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => {
                    attempts += 1;
                    eprintln!("stage {stage} failed: {error:#}");
                    self.announce(|report| {
                        report.failure = Some(Failure {
                            message: format!("{error:#}"),
                            attempts,
                        })
                    });
                    tokio::time::sleep(Duration::from_secs(attempts.min(30).into())).await;
                }
            }
        }
    }

    /// Waits until `check` succeeds. Its errors are reported as the reason for waiting.
    pub async fn until<T>(&self, mut check: impl AsyncFnMut() -> Result<T>) -> T {
        let start = Instant::now();
        loop {
            match check().await {
                Ok(value) => {
                    self.edit(|report| report.waiting = None);
                    return value;
                }
                // An attempt that has come as far as waiting has left the last one's failure behind.
                Err(reason) => self.edit(|report| {
                    (report.failure, report.waiting) = (None, Some(format!("{reason:#}")))
                }),
            }
            tokio::time::sleep(pause_since(start)).await;
        }
    }

    /// Records how one round of a running duty went.
    pub fn duty(&self, name: &str, result: Result<()>) {
        let problem = result.err().map(|error| format!("{error:#}"));
        if self.report.borrow().problems.get(name) == problem.as_ref() {
            return;
        }
        eprintln!("{name}: {}", problem.as_deref().unwrap_or("working again"));
        self.announce(|report| match problem {
            Some(problem) => drop(report.problems.insert(name.into(), problem)),
            None => drop(report.problems.remove(name)),
        });
    }
}
