//! What defines a built-in addon.

use std::ops::RangeInclusive;

use serde_json::json;

use crate::draft::{Draft, split_image};

pub(crate) const SYSTEM: &str = "kube-system";

/// A chart's versions, oldest first, each with the Kubernetes minors that its maker supports.
pub(crate) type Versions = &'static [(&'static str, RangeInclusive<u32>)];
/// The range of a chart whose maker names none.
pub(crate) const ALL: RangeInclusive<u32> = 0..=u32::MAX;

pub(crate) enum Source {
    /// A chart in a repository: the repository's URL, the chart's name, and its versions.
    Published(&'static str, &'static str, Versions),
    /// A chart in this crate's `charts` folder: its templates and its CRDs.
    Bundled(&'static str, &'static str),
}

/// A built-in addon.
pub(crate) struct Definition {
    pub name: &'static str,
    /// The path of its section of the manifest.
    pub section: &'static str,
    pub source: Source,
    pub namespace: &'static str,
    /// The releases that are deployed before it, if the cluster has them.
    pub after: &'static [&'static str],
    /// Whether no pod runs without it.
    pub is_early: bool,
    /// Whether its section's `version` names the chart, as kOps has it for pod networks. Otherwise that names the image.
    pub is_version_of_chart: bool,
    /// The tags of an image that follows the Kubernetes minor, from 1.32 on.
    pub tags: &'static [&'static str],
    /// Sets its main image.
    pub image: fn(&mut Draft, &str),
    /// Sets its values and its needs.
    pub fill: fn(&mut Draft),
}

impl Definition {
    pub const fn new(
        name: &'static str,
        section: &'static str,
        source: Source,
        fill: fn(&mut Draft),
    ) -> Self {
        let image = |draft: &mut Draft, image: &str| set_image(draft, "image", image);
        Self {
            name,
            section,
            source,
            namespace: SYSTEM,
            after: &[],
            is_early: false,
            is_version_of_chart: false,
            tags: &[],
            image,
            fill,
        }
    }
}

pub(crate) fn set_image(draft: &mut Draft, path: &str, image: &str) {
    let (repository, tag) = split_image(image);
    draft.set(path, json!({ "repository": repository, "tag": tag }));
}
