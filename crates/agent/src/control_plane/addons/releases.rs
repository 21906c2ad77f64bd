//! Reconciles the cluster's Helm releases with the addon list in the state. Only the leader does
//! so, which is the control plane that holds the addons' Lease. It may be killed at any point, so
//! each round starts from what Helm has recorded.
//!
//! An early release, such as the pod network, is one without which others can't become ready. It is
//! first installed without waiting for it, and is waited for in a later round.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_addons::Release;
use windlass_protocol::{ReleaseReport, ReleaseState};

use super::history::{self, History};
use super::install::Installer;
use super::lease::Leadership;
use crate::core::Agent;
use crate::host::Files;

const CONCURRENCY: usize = 3;
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_INTERVAL: Duration = Duration::from_secs(30);

/// Competes for the Lease, and runs rounds while this control plane holds it. `wanted` is `None`
/// while the addon list can't be read.
pub(super) async fn manage(
    agent: &Agent,
    client: &kube::Client,
    mut wanted: Receiver<Option<Vec<Release>>>,
) -> ! {
    let mut leadership = Leadership::new(client, agent.host.system().host_name());
    loop {
        sleep(BUSY_INTERVAL).await;
        let has_work = wanted.borrow().is_some() && !agent.status.report().releases.is_empty();
        if !has_work || !leadership.claim().await.unwrap_or(false) {
            continue;
        }
        let lead = async {
            loop {
                let Some(releases) = wanted.borrow_and_update().clone() else {
                    return;
                };
                let work = async {
                    let outcome = round(agent.files(), client, &releases).await;
                    if let Err(error) = &outcome {
                        tracing::warn!("can't reconcile the Helm releases: {error:#}");
                    }
                    sleep(if outcome.unwrap_or(false) {
                        IDLE_INTERVAL
                    } else {
                        BUSY_INTERVAL
                    })
                    .await;
                };
                // A new list cancels the round, which may be waiting for a release that never
                // becomes ready.
                tokio::select! { () = work => {}, _ = wanted.changed() => {} }
            }
        };
        tokio::select! { () = lead => {}, () = leadership.hold_until_lost() => {} }
    }
}

/// Whether a release may be tried now: it has not failed, or the pause after its last failure is
/// over. The pause is much longer after a rollback, because each try of a failed upgrade disturbs
/// the workload again.
fn is_due(record: &ReleaseReport) -> bool {
    let seconds: std::ops::RangeInclusive<i64> = if record.state == ReleaseState::RolledBack {
        1800..=86_400
    } else {
        2..=300
    };
    let doublings = record.failures.saturating_sub(1).min(16);
    let pause: i64 = (*seconds.start() << doublings).min(*seconds.end());
    let has_failed = record.failures > 0 && record.state != ReleaseState::Installing;
    !has_failed
        || Timestamp::now()
            .duration_since(record.since)
            .as_secs()
            .abs()
            >= pause
}

/// Uninstalls and installs releases once. Returns whether every release is as wanted.
async fn round(files: &Files, client: &kube::Client, wanted: &[Release]) -> Result<bool> {
    let installer = Installer::new(files, client)?;
    let round = Round {
        histories: history::read(client).await?,
        records: installer.records.all().await?,
        no_history: History::default(),
        installer,
        wanted,
    };
    round.uninstall_unwanted().await?;
    round.install_wanted().await?;
    Ok(round.unwanted().is_empty() && wanted.iter().all(|release| round.is_deployed(release)))
}

/// One pass over the releases, with what the cluster had when it began.
struct Round<'a> {
    installer: Installer,
    wanted: &'a [Release],
    /// The keys are the releases' names and namespaces.
    histories: BTreeMap<(String, String), History>,
    records: BTreeMap<String, ReleaseReport>,
    /// An empty history, to lend out for a release that Helm does not know.
    no_history: History,
}

impl Round<'_> {
    /// The names and namespaces of the releases that Windlass has installed, and that the list no
    /// longer has.
    fn unwanted(&self) -> Vec<&(String, String)> {
        let is_wanted = |name: &str, namespace: &str| {
            self.wanted
                .iter()
                .any(|release| release.name == name && release.namespace == namespace)
        };
        self.histories
            .iter()
            .filter(|((name, namespace), history)| history.is_ours() && !is_wanted(name, namespace))
            .map(|(key, _)| key)
            .collect()
    }

    fn is_being_removed(&self, name: &str) -> bool {
        self.unwanted().iter().any(|(other, _)| other == name)
    }

    /// A release is uninstalled only after the unwanted releases that depend on it.
    async fn uninstall_unwanted(&self) -> Result<()> {
        let unwanted = self.unwanted();
        for (name, namespace) in &unwanted {
            let is_needed = unwanted
                .iter()
                .filter_map(|(other, _)| self.records.get(other))
                .any(|other| other.after.contains(name));
            let record = self.records.get(name);
            let last_attempt = record.filter(|record| record.state == ReleaseState::Removing);
            if !is_needed && last_attempt.is_none_or(is_due) {
                self.installer.remove(name, namespace, record).await?;
            }
        }
        for name in self.records.keys() {
            let is_wanted = self.wanted.iter().any(|release| release.name == *name);
            if !is_wanted && !self.is_being_removed(name) {
                self.installer.records.set(name, None).await?;
            }
        }
        Ok(())
    }

    async fn install_wanted(&self) -> Result<()> {
        let mut due = Vec::new();
        let mut lacks_early = false;
        for release in self.wanted {
            if self.is_being_removed(&release.name) {
                continue;
            }
            lacks_early |=
                self.foreign_namespace(release).is_none() && self.needs_early_install(release);
            let record = self
                .records
                .get(&release.name)
                .filter(|record| record.revision == release.revision());
            match self.reason_to_skip(release) {
                Some(report) => {
                    let is_recorded = record.is_some_and(|record| {
                        record.state == report.state
                            && record.message == report.message
                            && record.after == report.after
                    });
                    if !is_recorded {
                        self.installer
                            .records
                            .set(&release.name, Some(&report))
                            .await?;
                    }
                }
                None if record.is_none_or(is_due) => due.push(release),
                None => {}
            }
        }
        // While an early release is missing, Helm would wait in vain for any other release. That
        // would delay the next round, which may install the early one.
        if lacks_early {
            due.retain(|release| {
                let precedes_early = self
                    .wanted
                    .iter()
                    .any(|other| other.is_early && other.after.contains(&release.name));
                self.needs_early_install(release) || (!release.is_early && precedes_early)
            });
        }
        let installs = stream::iter(due).map(|release| self.install(release));
        let outcomes: Vec<Result<()>> = installs.buffer_unordered(CONCURRENCY).collect().await;
        outcomes.into_iter().collect()
    }

    async fn install(&self, release: &Release) -> Result<()> {
        let record = self.records.get(&release.name);
        let waits = !self.needs_early_install(release);
        self.installer
            .install(release, self.history_of(release), record, waits)
            .await
    }

    /// Returns the report of a release that Helm must not touch in this round.
    fn reason_to_skip(&self, release: &Release) -> Option<ReleaseReport> {
        let report = |state, message| ReleaseReport {
            message,
            ..ReleaseReport::new(release, state, Timestamp::now())
        };
        if self.is_deployed(release) {
            return Some(report(ReleaseState::Deployed, None));
        }
        if let Some(namespace) = self.foreign_namespace(release) {
            let message = format!(
                "a Helm release of this name was installed outside Windlass in namespace \
                 {namespace}; uninstall that release, or remove the addon from the manifest"
            );
            return Some(report(ReleaseState::Foreign, Some(message)));
        }
        let dependency = self.missing_dependency(release)?;
        let message = format!("waiting for release {}", dependency.name);
        Some(report(ReleaseState::Pending, Some(message)))
    }

    /// Returns the namespace of a release of the same name that somebody else has installed.
    fn foreign_namespace(&self, release: &Release) -> Option<&str> {
        if self.history_of(release).is_ours() {
            return None;
        }
        let ((_, namespace), _) = self
            .histories
            .iter()
            .find(|((name, _), history)| *name == release.name && !history.is_ours())?;
        Some(namespace.as_str())
    }

    /// Returns a dependency that the release must still wait for. The first install of an early
    /// release needs its dependencies only to be installed, because they can't become ready without
    /// it.
    fn missing_dependency(&self, release: &Release) -> Option<&Release> {
        let is_satisfied = |dependency: &Release| {
            if self.needs_early_install(release) {
                self.history_of(dependency).deployed().is_some()
            } else {
                self.is_deployed(dependency)
            }
        };
        self.wanted
            .iter()
            .find(|other| release.after.contains(&other.name) && !is_satisfied(other))
    }

    fn history_of(&self, release: &Release) -> &History {
        let key = (release.name.clone(), release.namespace.clone());
        self.histories.get(&key).unwrap_or(&self.no_history)
    }

    fn is_deployed(&self, release: &Release) -> bool {
        self.history_of(release).is_at(release.revision().as_str())
    }

    fn needs_early_install(&self, release: &Release) -> bool {
        release.is_early && self.history_of(release).deployed().is_none()
    }
}
