//! Follows the addon list, which a command stores in the state and names in the active revisions.
//!
//! Every control plane applies the list's core objects, such as RBAC and CoreDNS, which is safe to
//! do concurrently. It also reports on the list's Helm releases. Those are installed only by the
//! leader, the control plane that holds the addons' Lease.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::Value;
use tokio::sync::watch::{self, Receiver, Sender};
use tokio::time::{Instant, sleep};
use windlass_addons::Release;
use windlass_k8s::{call, call_if_found};
use windlass_protocol::join::View;
use windlass_state::{Prefix, documents};

use super::records::{self, RecordReader};
use super::releases;
use crate::core::{Agent, BackgroundTask};
use crate::join::REVISION_ANNOTATION;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const REAPPLY_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) async fn keep_applied(
    agent: &Agent,
    state: &Prefix,
    client: &kube::Client,
    view: Receiver<View>,
) -> ! {
    let (wanted, updates) = watch::channel(None);
    tokio::select! {
        never = follow(agent, state, client, view, &wanted) => never,
        never = releases::manage(agent, client, updates) => never,
    }
}

/// Applies the list's core objects, passes its Helm releases to `wanted`, and reports their
/// progress. An object is written only if it is missing or has changed in the list, so an
/// operator's edits stay until then.
async fn follow(
    agent: &Agent,
    state: &Prefix,
    client: &kube::Client,
    mut view: Receiver<View>,
    wanted: &Sender<Option<Vec<Release>>>,
) -> ! {
    let status = &agent.status;
    // The list has a placeholder for the cloud account, which is filled in below.
    let account = agent.cloud.as_ref().map_or("", |cloud| cloud.account());
    let mut reader = RecordReader::new(client);
    let mut applied_at = Instant::now();
    loop {
        // The view has routes only while this control plane's API server answers.
        let _ = view.wait_for(|view| view.routes.is_some()).await;
        let round = async {
            // A leader that can't read the list must make way for one that can, and must not use an
            // old list.
            let forget = |_: &_| _ = wanted.send_if_modified(|known| known.take().is_some());
            let revision = documents::require_active_revisions(state)
                .await
                .inspect_err(forget)?
                .addons;
            let before = status.report();
            let is_known = wanted.borrow().is_some();
            if before.addons.as_ref() != Some(&revision)
                || !is_known
                || applied_at.elapsed() >= REAPPLY_INTERVAL
            {
                let list = state
                    .require(&documents::addons(&revision))
                    .await
                    .inspect_err(forget)?;
                let list = serde_json::to_string(&list)?
                    .replace(windlass_spec::ACCOUNT_PLACEHOLDER, account);
                let (objects, releases) = Release::split(serde_json::from_str(&list)?)?;
                wanted.send_if_modified(|known| {
                    known.replace(releases.clone()).as_ref() != Some(&releases)
                });
                for object in objects {
                    apply(client, object).await?;
                }
                applied_at = Instant::now();
            } else if before.releases.is_empty() {
                return Ok(());
            }
            let records = reader.read(!before.releases.is_empty()).await?;
            let releases = records::report(wanted.borrow().as_deref().unwrap_or_default(), records);
            if before.addons.as_ref() != Some(&revision) || before.releases != releases {
                status.announce(|report| {
                    report.addons = Some(revision);
                    report.releases = releases;
                });
            }
            anyhow::Ok(())
        };
        status.record(BackgroundTask::Addons, round.await);
        sleep(state.pace(POLL_INTERVAL)).await;
    }
}

/// Applies an object, unless its annotation shows that this very content was applied before.
async fn apply(client: &kube::Client, object: Value) -> Result<()> {
    let revision = windlass_spec::Revision::of(&object).to_string();
    let mut object: DynamicObject = serde_json::from_value(object)?;
    let kind = GroupVersionKind::try_from(
        object
            .types
            .as_ref()
            .context("an addon's object has no kind")?,
    )?;
    let resource = ApiResource::from_gvk(&kind);
    let api: Api<DynamicObject> = match object.namespace() {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    let name = object.name_any();
    let applied = async {
        let existing = call_if_found(api.get(&name)).await?;
        if existing.is_none_or(|existing| {
            existing.annotations().get(REVISION_ANNOTATION) != Some(&revision)
        }) {
            object
                .annotations_mut()
                .insert(REVISION_ANNOTATION.into(), revision);
            call(api.patch(
                &name,
                &PatchParams::apply("windlass").force(),
                &Patch::Apply(&object),
            ))
            .await?;
        }
        anyhow::Ok(())
    };
    applied
        .await
        .with_context(|| format!("can't apply {} {name}", kind.kind))
}
