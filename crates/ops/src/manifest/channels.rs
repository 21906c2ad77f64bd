//! What a release channel recommends for a new cluster, and for an upgrade. A channel is a list of
//! recommended Kubernetes versions and machine images, which is built in or is read from a file.
//!
//! A portable cluster has `kubernetesVersion: portable`, which stands for a version that EKS, GKE
//! and AKS all offer.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use windlass_hint::{ContextWithHint, hinted};
use windlass_spec::catalog::{self, Channel, ChannelName};
use windlass_spec::{
    Cluster, InvalidValue, KubernetesVersion, Lockfile, Manifest, Platform, Shape,
};
use windlass_state::{Lease, documents};

use crate::manifest::edit::Edit;
use crate::session::Session;

pub fn read_channel(name: &ChannelName, cloud: Platform) -> Result<Channel> {
    let ChannelName::File(path) = name else {
        return Ok(Channel::built_in(name, cloud));
    };
    let bytes = std::fs::read(path).with_context(|| format!("can't read the channel {path}"))?;
    let text = windlass_spec::decode(&bytes)
        .with_context(|| format!("{path} is not UTF-8 or UTF-16 text"))?;
    Channel::parse(&text).with_context(|| format!("{path} is not a channel file"))
}

/// What `--kubernetes-version` asks an upgrade for.
#[derive(Debug, Clone)]
pub enum Target {
    Exact(KubernetesVersion),
    /// The patch release that the channel recommends for this minor version.
    Minor(u32),
}

impl FromStr for Target {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let minor = text
            .trim_start_matches('v')
            .strip_prefix("1.")
            .and_then(|minor| minor.parse().ok());
        minor.map_or_else(
            || text.parse().map(Self::Exact),
            |minor| Ok(Self::Minor(minor)),
        )
    }
}

impl Target {
    pub fn version(&self, manifest: &Manifest) -> Result<KubernetesVersion> {
        match self {
            Self::Exact(version) => Ok(version.clone()),
            Self::Minor(minor) => read_channel(&manifest.channel(), manifest.platform())?
                .patch(*minor)
                .context_with_hint(|| {
                    hinted(
                        format!("the channel recommends no patch release of Kubernetes 1.{minor}"),
                        "give a full version; `windlass get versions` lists the recommended ones",
                    )
                }),
        }
    }
}

/// Fails if the channel wants an image that this cloud's machines can't have.
fn check_image(channel: &Channel, cloud: Platform, version: &KubernetesVersion) -> Result<()> {
    let is_known = |name: &str| {
        catalog::images()
            .iter()
            .any(|image| image.platform == cloud && image.name == name)
    };
    match channel.image(
        &cloud.to_string(),
        version,
        windlass_protocol::architecture(),
    ) {
        Some(name) if !is_known(name) && cloud.traits().is_local => {
            bail!(hinted(
                format!(
                    "the channel recommends the image {name}, which {cloud} machines can't run"
                ),
                "`windlass get versions` lists the images"
            ))
        }
        _ => Ok(()),
    }
}

/// Reads and checks the channel, if the cluster is new and `spec.channel` names a file. Otherwise
/// it returns `None`.
pub(crate) fn channel_of_new(manifest: &Manifest, is_new: bool) -> Result<Option<Channel>> {
    let name = manifest.channel();
    if !is_new || !matches!(name, ChannelName::File(_)) {
        return Ok(None);
    }
    let channel = read_channel(&name, manifest.platform())?;
    if let Ok((cluster, _)) = manifest.resolve_in(None, Some(&channel)) {
        check_image(&channel, cluster.platform, &cluster.kubernetes_version)?;
        if let Some(least) = channel.required_above(&cluster.kubernetes_version) {
            bail!(hinted(
                format!("the channel requires Kubernetes {least} or newer"),
                "change spec.kubernetesVersion"
            ));
        }
    }
    Ok(Some(channel))
}

/// Sets the Kubernetes version in `edit` to `target` or, without a target, to the next one that the
/// channel recommends.
pub(crate) async fn raise_version(
    session: &Session,
    edit: &mut Edit,
    target: Option<&Target>,
) -> Result<()> {
    let lockfile = session.stored_lockfile().await?;
    let channel = read_channel(&edit.manifest.channel(), edit.manifest.platform())?;
    let (cluster, _) = edit
        .manifest
        .resolve_in(lockfile.as_ref(), Some(&channel))?;
    let version = match target {
        Some(Target::Minor(minor)) if cluster.platform.is_managed() => {
            KubernetesVersion::first_of(*minor)
        }
        Some(target) => target.version(&edit.manifest)?,
        None => {
            // The next version follows from the one that runs, so repeating the command before an
            // apply skips none.
            let running = lockfile
                .as_ref()
                .map_or(&cluster.kubernetes_version, |lockfile| {
                    &lockfile.kubernetes_version
                });
            match next_version(&cluster, &channel, &edit.manifest.channel(), running)? {
                Some(next) if next > cluster.kubernetes_version => next,
                _ => cluster.kubernetes_version.clone(),
            }
        }
    };
    check_image(&channel, cluster.platform, &version)?;
    if let Some(least) = channel.required_above(&version) {
        bail!(hinted(
            format!("the channel requires Kubernetes {least} or newer"),
            format!("add --kubernetes-version {least}")
        ));
    }
    if version == cluster.kubernetes_version {
        return Ok(());
    }
    if cluster.is_portable && target.is_none() {
        edit.portable = Some(version);
    } else {
        let shape = Shape {
            kubernetes_version: Some(version),
            ..Shape::default()
        };
        edit.manifest = shape.apply(&edit.manifest)?;
    }
    Ok(())
}

/// Returns the version to upgrade to from `running`. A managed cluster can have only the minor
/// versions that its cloud offers, and a portable one only those that all clouds offer.
fn next_version(
    cluster: &Cluster,
    channel: &Channel,
    channel_name: &ChannelName,
    running: &KubernetesVersion,
) -> Result<Option<KubernetesVersion>> {
    if !cluster.is_portable && !cluster.platform.is_managed() {
        ensure!(
            *channel_name != ChannelName::None,
            hinted(
                "spec.channel is none, so no version is recommended",
                "add --kubernetes-version"
            )
        );
        return Ok(channel.upgrade_from(running));
    }
    let next = running.minor() + 1;
    let is_offered = if cluster.is_portable {
        next <= catalog::portable_minor()
    } else {
        catalog::offer(cluster.platform, next).is_some()
    };
    let minor = if is_offered { next } else { running.minor() };
    if cluster.platform.is_managed() {
        return Ok(Some(KubernetesVersion::first_of(minor)));
    }
    Ok(channel.patch(minor))
}

/// Records in the lockfile which version `portable` now stands for, if the upgrade has changed
/// that. Nothing else in the lockfile changes until the next apply.
pub(crate) async fn move_portable(session: &Session, edit: &Edit, lease: &Lease) -> Result<()> {
    lease.confirm().await?;
    let moved = |lockfile: Option<Lockfile>| {
        Some(Lockfile {
            portable: Some(edit.portable.clone()?),
            ..lockfile?
        })
    };
    Ok(session
        .state()
        .update(&documents::lockfile(), moved)
        .await?)
}
