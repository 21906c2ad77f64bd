//! Bringing the cluster's Helm releases to the published list. The leader may be killed at any point: each round starts
//! from what Helm has recorded.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_addons::Release;
use windlass_protocol::{ReleaseReport, ReleaseState};

use super::history;
use super::install::Installer;
use super::lease::Leadership;
use crate::core::Agent;
use crate::host::Files;

const CONCURRENCY: usize = 3;
const BUSY_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_INTERVAL: Duration = Duration::from_secs(30);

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
                        tracing::warn!("releases: {error:#}");
                    }
                    sleep(if outcome.unwrap_or(false) {
                        IDLE_INTERVAL
                    } else {
                        BUSY_INTERVAL
                    })
                    .await;
                };
                // A new list ends the wait for one that may never get ready.
                tokio::select! { () = work => {}, _ = wanted.changed() => {} }
            }
        };
        tokio::select! { () = lead => {}, () = leadership.hold_until_lost() => {} }
    }
}

/// Whether the pause after its last failure is over. Each try of a failed upgrade disturbs the workload again.
fn is_due(record: &ReleaseReport) -> bool {
    let (first, most) = if record.state == ReleaseState::RolledBack {
        (1800, 86_400)
    } else {
        (2, 300)
    };
    let pause = (first << record.failures.saturating_sub(1).min(16)).min(most);
    let has_failed = record.failures > 0 && record.state != ReleaseState::Installing;
    !has_failed
        || Timestamp::now()
            .duration_since(record.since)
            .as_secs()
            .abs()
            >= pause
}

/// Returns whether all is as wanted.
async fn round(files: &Files, client: &kube::Client, wanted: &[Release]) -> Result<bool> {
    let installer = Installer::new(files, client)?;
    let histories = history::read(client).await?;
    let records = installer.records.all().await?;
    let is_wanted = |name: &str, namespace: &str| {
        wanted
            .iter()
            .any(|release| release.name == name && release.namespace == namespace)
    };
    let leaving: Vec<_> = histories
        .iter()
        .filter(|((name, namespace), history)| history.is_ours() && !is_wanted(name, namespace))
        .map(|(key, _)| key)
        .collect();
    let is_needed = |name: &String| {
        leaving
            .iter()
            .filter_map(|(other, _)| records.get(other))
            .any(|other| other.after.contains(name))
    };
    for (name, namespace) in leaving.iter().filter(|(name, _)| !is_needed(name)) {
        let record = records
            .get(name)
            .filter(|record| record.state == ReleaseState::Removing);
        if record.is_none_or(is_due) {
            installer.remove(name, namespace, records.get(name)).await?;
        }
    }
    let is_leaving = |name: &String| leaving.iter().any(|(other, _)| other == name);
    for name in records
        .keys()
        .filter(|name| !is_leaving(name) && !wanted.iter().any(|release| release.name == **name))
    {
        installer.records.set(name, None).await?;
    }

    let nothing = history::History::default();
    let history_of = |release: &Release| {
        histories
            .get(&(release.name.clone(), release.namespace.clone()))
            .unwrap_or(&nothing)
    };
    let is_deployed = |release: &Release| history_of(release).is_at(release.revision().as_str());
    let is_in_place =
        |release: &Release| !release.is_early || history_of(release).deployed().is_some();
    let mut due = Vec::new();
    let mut lacks_early = false;
    for release in wanted.iter().filter(|release| !is_leaving(&release.name)) {
        let record = records.get(&release.name);
        let current = record.filter(|record| record.revision == release.revision());
        let is_rival = |((name, _), other): &(&(String, String), &history::History)| {
            *name == release.name && !other.is_ours() && !history_of(release).is_ours()
        };
        // An early one waits only until those before it are in place, since they can't get ready without it.
        let blocks = |other: &&Release| {
            release.after.contains(&other.name)
                && !if is_in_place(release) {
                    is_deployed(other)
                } else {
                    history_of(other).deployed().is_some()
                }
        };
        let rival = histories.iter().find(is_rival);
        lacks_early |= rival.is_none() && !is_in_place(release);
        let (state, message) = match (rival, wanted.iter().find(blocks)) {
            _ if is_deployed(release) => (ReleaseState::Deployed, None),
            (Some(((_, namespace), _)), _) => {
                let message = format!(
                    "somebody else has installed it in namespace {namespace}; uninstall that, or take it out of the manifest"
                );
                (ReleaseState::Foreign, Some(message))
            }
            (None, Some(other)) => (
                ReleaseState::Pending,
                Some(format!("it waits for {}", other.name)),
            ),
            (None, None) => {
                due.extend(current.is_none_or(is_due).then_some((release, record)));
                continue;
            }
        };
        if current.is_none_or(|record| {
            record.state != state || record.message != message || record.after != release.after
        }) {
            installer
                .records
                .set(
                    &release.name,
                    Some(&ReleaseReport {
                        message,
                        ..ReleaseReport::new(release, state, Timestamp::now())
                    }),
                )
                .await?;
        }
    }
    // Any other would be waited for in vain, and keep the next round from putting that one in place.
    if lacks_early {
        let is_before_early = |name| {
            wanted
                .iter()
                .any(|other| other.is_early && other.after.contains(name))
        };
        due.retain(|(release, _)| {
            !is_in_place(release) || (!release.is_early && is_before_early(&release.name))
        });
    }
    let install = |(release, record)| {
        installer.install(release, history_of(release), record, is_in_place(release))
    };
    stream::iter(due)
        .map(install)
        .buffer_unordered(CONCURRENCY)
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .collect::<Result<()>>()?;
    Ok(leaving.is_empty() && wanted.iter().all(is_deployed))
}
