//! The leader's account of each release, in a ConfigMap. Every control plane reports it, and the next leader goes on from it.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use windlass_addons::Release;

use super::{NAME, NAMESPACE};
use crate::api::{call, call_if_found};
use crate::report::{ReleaseReport, ReleaseState};

pub(crate) struct Records(Api<ConfigMap>);

impl Records {
    pub fn new(client: &kube::Client) -> Self {
        Self(Api::namespaced(client.clone(), NAMESPACE))
    }

    pub async fn all(&self) -> Result<BTreeMap<String, ReleaseReport>> {
        let data = call_if_found(self.0.get(NAME))
            .await?
            .and_then(|map| map.data)
            .unwrap_or_default();
        Ok(data
            .into_iter()
            .filter_map(|(name, text)| Some((name, serde_json::from_str(&text).ok()?)))
            .collect())
    }

    pub async fn set(&self, name: &str, record: Option<&ReleaseReport>) -> Result<()> {
        let empty =
            json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": NAME } });
        call(
            self.0
                .patch(NAME, &PatchParams::apply("windlass"), &Patch::Apply(empty)),
        )
        .await?;
        let patch = json!({ "data": { name: record.map(|record| json!(record).to_string()) } });
        call(
            self.0
                .patch(NAME, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
        .map(drop)
    }
}

/// A record of another revision says nothing about the wanted one.
pub(crate) fn report(
    wanted: &[Release],
    mut records: BTreeMap<String, ReleaseReport>,
) -> BTreeMap<String, ReleaseReport> {
    let mut report = BTreeMap::new();
    for release in wanted {
        let pending = ReleaseReport::new(release, ReleaseState::Pending, Timestamp::UNIX_EPOCH);
        let own = records
            .remove(&release.name)
            .filter(|own| own.revision == pending.revision);
        report.insert(release.name.clone(), own.unwrap_or(pending));
    }
    for (name, own) in records {
        let is_begun = own.state == ReleaseState::Removing;
        report.insert(
            name,
            if is_begun {
                own
            } else {
                ReleaseReport {
                    state: ReleaseState::Removing,
                    message: None,
                    failures: 0,
                    ..own
                }
            },
        );
    }
    report
}
