//! The static description of a built-in addon: its chart, and the function that computes its
//! values.

use std::ops::RangeInclusive;

use serde_json::json;

use crate::draft::{Draft, split_image};

pub(crate) const KUBE_SYSTEM: &str = "kube-system";

/// A chart's versions, oldest first, each with the Kubernetes minors that it supports.
pub(crate) type Versions = &'static [(&'static str, RangeInclusive<u32>)];
/// The range for a chart that does not state which Kubernetes minors it supports.
pub(crate) const ANY_MINOR: RangeInclusive<u32> = 0..=u32::MAX;

pub(crate) enum Source {
    /// A chart in a repository: the repository's URL, the chart's name, and its versions.
    Published(&'static str, &'static str, Versions),
    /// A chart in this crate's `charts` folder: its templates and its CRDs.
    Bundled(&'static str, &'static str),
}

/// A built-in addon.
pub(crate) struct Definition {
    /// The name of the Helm release.
    pub name: &'static str,
    /// The path of the addon's section below `spec`.
    pub section: &'static str,
    pub source: Source,
    pub namespace: &'static str,
    /// The releases that are deployed before this addon, if the cluster has them.
    pub after: &'static [&'static str],
    /// Whether ordinary pods can't run without this addon, as with a pod network.
    pub is_early: bool,
    /// Whether the section's `version` is the chart's version, as it is for pod networks in kOps.
    /// Otherwise it is the image's tag.
    pub is_version_of_chart: bool,
    /// For an image that must match the Kubernetes minor, the tag for each minor from 1.32 on.
    pub tags: &'static [&'static str],
    /// Sets the chart values that replace the addon's main image with the given one.
    pub image: fn(&mut Draft, &str),
    /// Computes the addon's chart values and its needs.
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
            namespace: KUBE_SYSTEM,
            after: &[],
            is_early: false,
            is_version_of_chart: false,
            tags: &[],
            image,
            fill,
        }
    }
}

/// Sets the chart values `repository` and `tag`, below the dotted `path`, from an image's name.
pub(crate) fn set_image(draft: &mut Draft, path: &str, image: &str) {
    let (repository, tag) = split_image(image);
    draft.set(path, json!({ "repository": repository, "tag": tag }));
}
