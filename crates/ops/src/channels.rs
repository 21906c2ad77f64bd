//! What a channel recommends for a new cluster, and for an upgrade.

use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use windlass_spec::catalog::{self, Channel, ChannelName};
use windlass_spec::{Cloud, InvalidValue, KubernetesVersion, Lock, Manifest, Shape};
use windlass_state::{Lease, documents};

use crate::manifests::Edit;
use crate::session::Session;

pub fn read_channel(name: &ChannelName, cloud: Cloud) -> Result<Channel> {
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
    /// The channel's patch of this minor.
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
            Self::Minor(minor) => read_channel(&manifest.channel(), manifest.cloud())?.patch(*minor).with_context(|| {
                format!("the channel recommends no patch of 1.{minor}\nhint: `windlass get versions` lists them; or give all three numbers")
            }),
        }
    }
}

/// Fails if the channel wants an image that this cloud's machines can't have.
fn check_image(channel: &Channel, cloud: Cloud, version: &KubernetesVersion) -> Result<()> {
    let is_known = |name: &str| {
        catalog::images()
            .iter()
            .any(|image| image.cloud == cloud && image.name == name)
    };
    match channel.image(&cloud.to_string(), version, windlass_node::architecture()) {
        Some(name) if !is_known(name) && cloud == Cloud::Local => {
            bail!(
                "the channel recommends the image {name}, which {cloud} machines can't run\nhint: `windlass get versions` lists the images"
            )
        }
        _ => Ok(()),
    }
}

impl Session {
    /// The channel's file, if a new cluster must take its version from one.
    pub(crate) fn channel_of_new(
        &self,
        manifest: &Manifest,
        is_new: bool,
    ) -> Result<Option<Channel>> {
        let name = manifest.channel();
        if !is_new || !matches!(name, ChannelName::File(_)) {
            return Ok(None);
        }
        let channel = read_channel(&name, manifest.cloud())?;
        if let Ok((cluster, _)) = manifest.resolve_in(None, Some(&channel)) {
            check_image(&channel, cluster.cloud, &cluster.kubernetes_version)?;
            if let Some(least) = channel.required_above(&cluster.kubernetes_version) {
                bail!(
                    "the channel requires Kubernetes {least} or newer\nhint: change spec.kubernetesVersion"
                );
            }
        }
        Ok(Some(channel))
    }

    /// Sets the version that is asked for or, without one, the channel's next.
    pub async fn raise_version(&self, edit: &mut Edit, target: Option<&Target>) -> Result<()> {
        let (name, lock) = (edit.manifest.channel(), self.stored_lock().await?);
        let channel = read_channel(&name, edit.manifest.cloud())?;
        let (cluster, _) = edit.manifest.resolve_in(lock.as_ref(), Some(&channel))?;
        let running = lock.map_or(cluster.kubernetes_version.clone(), |lock| {
            lock.kubernetes_version
        });
        let next = running.minor() + 1;
        let version = match target {
            Some(Target::Minor(minor)) if cluster.managed.is_some() => {
                KubernetesVersion::first_of(*minor)
            }
            Some(target) => target.version(&edit.manifest)?,
            None if cluster.is_portable || cluster.managed.is_some() => {
                let has_next = if cluster.is_portable {
                    next <= catalog::portable_minor()
                } else {
                    catalog::offer(cluster.cloud, next).is_some()
                };
                let minor = if has_next { next } else { running.minor() };
                let newer = if cluster.managed.is_some() {
                    Some(KubernetesVersion::first_of(minor))
                } else {
                    channel.patch(minor)
                };
                newer
                    .into_iter()
                    .chain([cluster.kubernetes_version.clone()])
                    .max()
                    .unwrap_or(running)
            }
            None => {
                ensure!(
                    name != ChannelName::None,
                    "channel none recommends nothing\nhint: add --kubernetes-version"
                );
                // From what runs, so that the command can be repeated before the change is applied.
                channel
                    .upgrade_from(&running)
                    .into_iter()
                    .chain([cluster.kubernetes_version.clone()])
                    .max()
                    .unwrap_or(running)
            }
        };
        check_image(&channel, cluster.cloud, &version)?;
        if let Some(least) = channel.required_above(&version) {
            return Err(anyhow!(
                "the channel requires Kubernetes {least} or newer\nhint: choose that version"
            ));
        }
        if version != cluster.kubernetes_version && cluster.is_portable && target.is_none() {
            edit.portable = Some(version);
        } else if version != cluster.kubernetes_version {
            edit.manifest = Shape {
                kubernetes_version: Some(version),
                ..Shape::default()
            }
            .apply(&edit.manifest)?;
        }
        Ok(())
    }

    /// Stores what an upgrade has made of `portable`. Nothing else in the lock changes until the next apply.
    pub async fn move_portable(&self, edit: &Edit, lease: &Lease) -> Result<()> {
        lease.confirm().await?;
        let moved = |lock: Option<Lock>| {
            Some(Lock {
                portable: Some(edit.portable.clone()?),
                ..lock?
            })
        };
        Ok(self.state().update(&documents::lock(), moved).await?)
    }
}
