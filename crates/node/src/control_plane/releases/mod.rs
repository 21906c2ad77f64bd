//! Bringing the cluster's Helm releases to the published list. The leader may be killed at any point: each round starts
//! from what Helm has recorded.

mod ground;
mod history;
mod install;
mod lease;
mod records;

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use install::Installer;
use jiff::Timestamp;
use lease::Leadership;
pub(super) use records::{Records, report};
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_addons::Release;

use crate::report::{ReleaseReport, ReleaseState};
use crate::status::Status;

/// Of the Lease and the ConfigMap.
const NAME: &str = "windlass-addons";
const NAMESPACE: &str = "kube-system";
const CONCURRENCY: usize = 3;
const BUSY: Duration = Duration::from_secs(1);
const AT_REST: Duration = Duration::from_secs(30);

pub(super) async fn manage(
    status: &Status,
    client: &kube::Client,
    mut wanted: Receiver<Option<Vec<Release>>>,
) -> ! {
    let mut leadership = Leadership::new(client);
    loop {
        sleep(BUSY).await;
        let has_work = wanted.borrow().is_some() && !status.report().releases.is_empty();
        if !has_work || !leadership.claim().await.unwrap_or(false) {
            continue;
        }
        let lead = async {
            loop {
                let Some(releases) = wanted.borrow_and_update().clone() else {
                    return;
                };
                let work = async {
                    let outcome = round(client, &releases).await;
                    if let Err(error) = &outcome {
                        eprintln!("releases: {error:#}");
                    }
                    sleep(if outcome.unwrap_or(false) {
                        AT_REST
                    } else {
                        BUSY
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
async fn round(client: &kube::Client, wanted: &[Release]) -> Result<bool> {
    let installer = Installer::new(client)?;
    let (histories, records) = (history::read(client).await?, installer.records.all().await?);
    let is_wanted = |name: &str, namespace: &str| {
        wanted
            .iter()
            .any(|own| own.name == name && own.namespace == namespace)
    };
    let leaving: Vec<_> = histories
        .iter()
        .filter(|((name, namespace), own)| own.is_ours() && !is_wanted(name, namespace))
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
            .filter(|own| own.state == ReleaseState::Removing);
        if record.is_none_or(is_due) {
            installer.remove(name, namespace, records.get(name)).await?;
        }
    }
    let is_leaving = |name: &String| leaving.iter().any(|(other, _)| other == name);
    for name in records
        .keys()
        .filter(|name| !is_leaving(name) && !wanted.iter().any(|own| own.name == **name))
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
    let is_put = |release: &Release| !release.is_early || history_of(release).deployed().is_some();
    let (mut due, mut lacks_early) = (Vec::new(), false);
    for release in wanted.iter().filter(|release| !is_leaving(&release.name)) {
        let record = records.get(&release.name);
        let current = record.filter(|own| own.revision == release.revision());
        let is_rival = |((name, _), own): &(&(String, String), &history::History)| {
            *name == release.name && !own.is_ours() && !history_of(release).is_ours()
        };
        // An early one waits only until those before it are in place, since they can't get ready without it.
        let blocks = |other: &&Release| {
            release.after.contains(&other.name)
                && !if is_put(release) {
                    is_deployed(other)
                } else {
                    history_of(other).deployed().is_some()
                }
        };
        let rival = histories.iter().find(is_rival);
        lacks_early |= rival.is_none() && !is_put(release);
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
        if current.is_none_or(|own| {
            own.state != state || own.message != message || own.after != release.after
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
            !is_put(release) || (!release.is_early && is_before_early(&release.name))
        });
    }
    let install = |(release, record)| {
        installer.install(release, history_of(release), record, is_put(release))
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
