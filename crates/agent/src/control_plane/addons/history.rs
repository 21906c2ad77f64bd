//! What Helm has recorded of each release, read from the labels of its Secrets. Here a *version* is
//! what Helm calls a revision, and a *revision* is Windlass's hash of the release's chart, values
//! and options.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use windlass_k8s::call;

/// The label on Helm's Secret that holds the revision. Only versions that Windlass installs have
/// it.
pub(super) const LABEL: &str = "windlass/revision";

/// What Helm says of one version of a release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum VersionStatus {
    Deployed,
    /// An install, an upgrade or a rollback has begun and not ended.
    Pending,
    Uninstalling,
    Other,
}

impl VersionStatus {
    fn parse(label: &str) -> Self {
        match label {
            "deployed" => Self::Deployed,
            "uninstalling" => Self::Uninstalling,
            _ if label.starts_with("pending") => Self::Pending,
            _ => Self::Other,
        }
    }
}

pub(super) struct Version {
    pub number: u32,
    pub status: VersionStatus,
    /// The value of [`LABEL`], which is absent if Windlass did not install this version.
    pub revision: Option<String>,
    /// The name of the Secret in which Helm stores this version.
    pub secret: String,
}

/// The versions of a release, oldest first.
#[derive(Default)]
pub(super) struct History(pub Vec<Version>);

impl History {
    /// Whether Windlass has installed any version of the release.
    pub fn is_ours(&self) -> bool {
        self.0.iter().any(|version| version.revision.is_some())
    }

    pub fn deployed(&self) -> Option<&Version> {
        self.0
            .iter()
            .rfind(|version| version.status == VersionStatus::Deployed)
    }

    /// Whether the newest version is deployed, and has this revision.
    pub fn is_at(&self, revision: &str) -> bool {
        self.0.last().is_some_and(|last| {
            last.status == VersionStatus::Deployed && last.revision.as_deref() == Some(revision)
        })
    }
}

/// Returns the history of each release, by its name and namespace.
pub(super) async fn read(client: &kube::Client) -> Result<BTreeMap<(String, String), History>> {
    let mut all = BTreeMap::<_, History>::new();
    for secret in call(
        Api::<Secret>::all(client.clone())
            .list_metadata(&ListParams::default().labels("owner=helm")),
    )
    .await?
    {
        let label = |name: &str| secret.labels().get(name).cloned();
        let (Some(name), Some(Ok(number)), Some(status)) = (
            label("name"),
            label("version").map(|text| text.parse()),
            label("status"),
        ) else {
            continue;
        };
        let version = Version {
            number,
            status: VersionStatus::parse(&status),
            revision: label(LABEL),
            secret: secret.name_any(),
        };
        all.entry((name, secret.namespace().unwrap_or_default()))
            .or_default()
            .0
            .push(version);
    }
    all.values_mut()
        .for_each(|history| history.0.sort_by_key(|version| version.number));
    Ok(all)
}
