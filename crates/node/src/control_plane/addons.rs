//! Applies the published core objects. Server-side apply of one immutable list is safe from every control plane at once.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::Value;
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_state::{Prefix, documents};

use crate::api::{call, call_if_found};
use crate::join::View;
use crate::status::Status;

const POLL: Duration = Duration::from_millis(500);
const RESTORE_EVERY: Duration = Duration::from_secs(30);

/// An object is written only if it is missing or the list has another form of it, so an operator's edits stay till then.
pub(crate) async fn keep_applied(
    status: &Status,
    state: &Prefix,
    client: &kube::Client,
    mut view: Receiver<View>,
) -> ! {
    let mut checked = Instant::now();
    loop {
        let _ = view.wait_for(|view| view.routes.is_some()).await;
        let round = async {
            let revision = state.require(&documents::publication()).await?.addons;
            if status.report().addons.as_ref() == Some(&revision) && checked.elapsed() < RESTORE_EVERY {
                return Ok(());
            }
            for object in state.require(&documents::addons(&revision)).await? {
                apply(client, object).await?;
            }
            checked = Instant::now();
            status.announce(|report| report.addons = Some(revision));
            Ok(())
        };
        status.duty("addons", round.await);
        sleep(POLL).await;
    }
}

async fn apply(client: &kube::Client, object: Value) -> Result<()> {
    let revision = windlass_spec::Revision::of(&object).to_string();
    let mut object: DynamicObject = serde_json::from_value(object)?;
    let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
    let resource = ApiResource::from_gvk(&kind);
    let api: Api<DynamicObject> = match object.namespace() {
        Some(namespace) => Api::namespaced_with(client.clone(), &namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    let name = object.name_any();
    let applied = async {
        let existing = call_if_found(api.get(&name)).await?;
        if existing.is_none_or(|existing| existing.annotations().get(super::REVISION) != Some(&revision)) {
            object.annotations_mut().insert(super::REVISION.into(), revision);
            call(api.patch(&name, &PatchParams::apply("windlass").force(), &Patch::Apply(&object))).await?;
        }
        anyhow::Ok(())
    };
    applied.await.with_context(|| format!("can't apply {} {name}", kind.kind))
}
