//! The ConfigMap `kube-root-ca.crt`, from which the pods of each namespace get the cluster's CAs.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use windlass_k8s::{Watch, list_where};

use super::pods;
use crate::api_client::api;
use crate::keystore::keyring;
use crate::manifest::stored;
use crate::session::Session;
use crate::wait::{OnWait, Wait};

fn in_every_namespace() -> ListParams {
    ListParams::default().fields("metadata.name=kube-root-ca.crt")
}

fn require_published(config_maps: &[ConfigMap], bundle: &str) -> Result<(), Wait> {
    for config_map in config_maps {
        let found = config_map.data.as_ref().and_then(|data| data.get("ca.crt"));
        if found.is_none_or(|found| found.trim() != bundle.trim()) {
            return Err(Wait::CaBundleNotPublished {
                namespace: config_map.namespace().unwrap_or_default(),
            });
        }
    }
    Ok(())
}

/// Waits until the controller manager has written `bundle` into every namespace.
pub(super) async fn await_published(
    client: &kube::Client,
    bundle: &str,
    timeout: Duration,
    on_wait: OnWait<'_>,
) -> Result<()> {
    // A watch passes on only the text of a reason, so the typed one is kept here.
    let last_wait = Cell::new(None);
    let check = |config_maps: &[ConfigMap]| {
        require_published(config_maps, bundle).inspect_err(|wait| last_wait.set(Some(wait.clone())))
    };
    let report = |message: &str| {
        on_wait(&last_wait.take().unwrap_or_else(|| Wait::CallFailed {
            message: message.into(),
        }))
    };
    let mut watch = Watch::new(Api::<ConfigMap>::all(client.clone()), in_every_namespace());
    watch.wait_until(timeout, report, check).await
}

/// Deletes the pods that may have read an old CA bundle after a restore. A backup from before a
/// rotation brings the old bundle back, until the controller manager overwrites it. It fails, and
/// may be tried again, until every namespace has the current bundle.
pub(crate) async fn restart_pods_with_old_ca(
    session: &Session,
    backup_time: Timestamp,
) -> Result<()> {
    let client = api(session, &stored::self_hosted_lockfile(session).await?).await?;
    let bundle = keyring(session).await?.bundle();
    let config_maps = list_where(
        &Api::<ConfigMap>::all(client.clone()),
        in_every_namespace(),
        |_| true,
    )
    .await?;
    require_published(&config_maps, &bundle)?;

    let is_restored = |config_map: &&ConfigMap| {
        config_map
            .creation_timestamp()
            .is_some_and(|created| created.0 <= backup_time)
    };
    let writes = config_maps
        .iter()
        .filter(is_restored)
        .flat_map(|config_map| config_map.managed_fields());
    let last_write = writes
        .filter_map(|write| Some(write.time.as_ref()?.0))
        .max();
    match last_write {
        Some(time) if time > backup_time => pods::delete_older(&client, time).await,
        _ => Ok(()),
    }
}
