//! Resolves the cluster's Kubernetes version from the manifest, the lockfile and the channel.

use crate::catalog::{self, Channel, ChannelName};
use crate::diagnostic::{Code, Diagnostics};
use crate::lockfile::Lockfile;
use crate::manifest::Field;
use crate::names::KubernetesVersion;
use crate::platform::Platform;

/// Returns the version, and whether the manifest says `portable`, which selects a minor that EKS,
/// GKE and AKS all offer. `name` and `file` are the channel's name and, for a channel file, its
/// contents. A managed cluster's version has patch 0, because its cloud chooses the patch.
pub(super) fn resolve(
    field: &Field,
    platform: Option<Platform>,
    (name, file): (&ChannelName, Option<&Channel>),
    lockfile: Option<&Lockfile>,
    diagnostics: &mut Diagnostics,
) -> (KubernetesVersion, bool) {
    let managed = platform.filter(|platform| platform.is_managed());
    let running = lockfile.map(|lockfile| lockfile.kubernetes_version.clone());
    let platform = platform.unwrap_or(Platform::Local);
    let stable = catalog::default_version_on(platform);
    let channel = file
        .cloned()
        .unwrap_or_else(|| Channel::built_in(name, platform));
    let portable = || {
        let minor = catalog::portable_minor();
        let patch = channel
            .patch(minor)
            .or_else(|| Channel::built_in(&ChannelName::Stable, platform).patch(minor));
        let first = patch
            .filter(|_| managed.is_none())
            .unwrap_or(KubernetesVersion::first_of(minor));
        lockfile
            .and_then(|lockfile| lockfile.portable.clone())
            .or(running.clone().filter(|version| version.minor >= minor))
            .unwrap_or(first)
    };
    let is_portable = field.text().as_deref() == Some("portable");
    let default = running.clone().or_else(|| match (name, file) {
        _ if managed.is_some() => Some(portable()),
        (ChannelName::File(_), None) => Some(stable.clone()),
        _ => channel.default_version(),
    });
    if !field.is_set() && default.is_none() {
        field.report(
            diagnostics,
            Code::Missing,
            format!(
                "{} is required, because the channel recommends no version",
                field.path
            ),
        );
    }
    let given = if is_portable {
        Some(portable())
    } else {
        given(field, managed, &stable, diagnostics)
    };
    let version = given.or(default).unwrap_or_else(|| stable.clone());
    match (catalog::minor(&version), managed) {
        _ if running.as_ref() == Some(&version) => {}
        (Err(error), _) => {
            field
                .report(diagnostics, Code::Invalid, error.0)
                .hint(format!("the default is {stable}"));
        }
        (_, Some(platform)) if catalog::offer(platform, version.minor).is_none() => {
            let message = format!(
                "{platform} did not offer Kubernetes 1.{} when Windlass's catalog was updated on {}",
                version.minor,
                catalog::offers().as_of
            );
            field
                .report(diagnostics, Code::Risky, message)
                .hint("`windlass get versions` lists the versions that it offered");
        }
        _ => {}
    }
    (version, is_portable)
}

/// Parses the version that the manifest gives, if any. `managed` is the platform if it is a managed
/// service, where a version such as `1.34` is enough. `example` is shown in the hint.
fn given(
    field: &Field,
    managed: Option<Platform>,
    example: &KubernetesVersion,
    diagnostics: &mut Diagnostics,
) -> Option<KubernetesVersion> {
    let text = field.text()?;
    let minor = text
        .trim_start_matches('v')
        .strip_prefix("1.")
        .and_then(|minor| minor.parse().ok());
    if let Some(minor) = minor.filter(|_| managed.is_some()) {
        return Some(KubernetesVersion::first_of(minor));
    }
    let hint = format!("write all three numbers, as in {example}");
    let version: KubernetesVersion = text
        .parse()
        .map_err(|error| field.invalid_with(diagnostics, error, &hint))
        .ok()?;
    let Some(platform) = managed.filter(|_| version.major == 1) else {
        return Some(version);
    };
    let message = format!(
        "the patch number of {} has no effect: {platform} chooses the patch",
        field.path
    );
    field
        .report(diagnostics, Code::NoEffect, message)
        .hint(format!("write \"1.{}\"", version.minor));
    Some(KubernetesVersion::first_of(version.minor))
}
