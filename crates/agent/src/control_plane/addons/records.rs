//! The leader's record of each Helm release, in a ConfigMap. Every control plane copies the records
//! into its report, and the next leader continues from them. The leader is the control plane that
//! runs Helm. The records hold what Helm does not store, such as errors.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use windlass_addons::Release;
use windlass_k8s::{Watch, call, call_if_found};
use windlass_protocol::{ReleaseReport, ReleaseState};

use super::{NAME, NAMESPACE};

pub(super) struct Records(Api<ConfigMap>);

impl Records {
    pub fn new(client: &kube::Client) -> Self {
        Self(Api::namespaced(client.clone(), NAMESPACE))
    }

    pub async fn all(&self) -> Result<BTreeMap<String, ReleaseReport>> {
        Ok(parse(call_if_found(self.0.get(NAME)).await?))
    }

    /// Writes the record of the release `name`, or deletes it if `record` is `None`.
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
        .await?;
        Ok(())
    }
}

/// Reads the records for a control plane's report. While the cluster has Helm releases, that
/// happens twice a second.
pub(super) struct RecordReader {
    records: Records,
    watch: Watch<ConfigMap>,
}

impl RecordReader {
    pub fn new(client: &kube::Client) -> Self {
        let records = Records::new(client);
        Self {
            watch: Watch::one(records.0.clone(), NAME),
            records,
        }
    }

    /// Returns the records by release name. It uses the watch only if the cluster has releases,
    /// because otherwise the records are read too seldom to be worth one.
    pub async fn read(&mut self, has_releases: bool) -> Result<BTreeMap<String, ReleaseReport>> {
        // A watch takes a moment to notice that the API server is back, and that must not show as a
        // problem of the node.
        if has_releases && let Ok(mut found) = self.watch.current().await {
            return Ok(parse(found.pop()));
        }
        self.records.all().await
    }
}

fn parse(config_map: Option<ConfigMap>) -> BTreeMap<String, ReleaseReport> {
    let data = config_map
        .and_then(|config_map| config_map.data)
        .unwrap_or_default();
    data.into_iter()
        .filter_map(|(name, text)| Some((name, serde_json::from_str(&text).ok()?)))
        .collect()
}

/// Builds the report of each release. A record's `revision` is a hash of its chart and values, and
/// not Helm's revision number. A record whose hash is not the wanted one is ignored. A record of a
/// release that is no longer wanted is reported as being removed.
pub(super) fn report(
    wanted: &[Release],
    mut records: BTreeMap<String, ReleaseReport>,
) -> BTreeMap<String, ReleaseReport> {
    let mut report = BTreeMap::new();
    for release in wanted {
        // Nothing has been tried for a pending release, so it has no time of its own.
        let pending = ReleaseReport::new(release, ReleaseState::Pending, Timestamp::UNIX_EPOCH);
        let record = records
            .remove(&release.name)
            .filter(|record| record.revision == pending.revision);
        report.insert(release.name.clone(), record.unwrap_or(pending));
    }
    for (name, record) in records {
        let is_begun = record.state == ReleaseState::Removing;
        report.insert(
            name,
            if is_begun {
                record
            } else {
                ReleaseReport {
                    state: ReleaseState::Removing,
                    message: None,
                    failures: 0,
                    ..record
                }
            },
        );
    }
    report
}
