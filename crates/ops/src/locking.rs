//! The lock that an apply will store.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use windlass_spec::{
    Architecture, Asset, AssetSettings, Cloud, Cluster, ClusterId, KubernetesVersion, Lock, Origin,
    catalog,
};

use crate::provider::Provider;
use crate::session::Session;

impl Session {
    pub(crate) async fn next_lock(
        &self,
        cluster: &Cluster,
        stored: Option<Lock>,
        provider: &dyn Provider,
    ) -> Result<Lock> {
        let endpoint = provider.api_endpoint(cluster, stored.as_ref())?;
        let (version, host) = (
            &cluster.kubernetes_version,
            stored.as_ref().and_then(|lock| lock.host.clone()),
        );
        if stored
            .as_ref()
            .is_none_or(|lock| lock.kubernetes_version != *version)
            && !catalog::is_tested(version)
            && cluster.managed.is_none()
        {
            self.ui.warn(&format!(
                "warning: Windlass is not tested with the minor of Kubernetes {version}; `windlass get versions` says what is"
            ));
        }
        let of_groups = || cluster.groups.iter().filter_map(|group| group.architecture);
        let (id, architecture) = match &stored {
            Some(lock) => (lock.id.clone(), lock.architecture),
            None => (
                ClusterId::from_random(windlass_pki::random()),
                of_groups().next().unwrap_or(windlass_node::architecture()),
            ),
        };
        let pinned = async |architecture: Option<Architecture>| {
            let assets = match (architecture.filter(|_| cluster.managed.is_none()), &stored) {
                (None, _) => Vec::new(),
                (Some(own), Some(lock)) => next_assets(lock, own, version, &cluster.assets)?,
                (Some(own), None) => catalog::assets(version, &cluster.assets, own)?,
            };
            try_join_all(assets.iter().map(|asset| self.cache.pin(asset))).await.with_context(|| {
                let hint = match cluster.cloud {
                    Cloud::Local => format!("source packages has {}", catalog::packaged_versions()),
                    _ => "`windlass get versions` lists the versions; without internet access, set spec.assets.fileRepository".into(),
                };
                format!("can't find the release files for Kubernetes {version}\nhint: {hint}")
            })
        };
        let (assets, other_assets) = tokio::try_join!(
            pinned(Some(architecture)),
            pinned(of_groups().find(|own| *own != architecture))
        )?;
        for asset in assets
            .iter()
            .filter(|asset| asset.is_downloaded() && asset.sha256.is_none())
        {
            self.ui.warn(&format!(
                "warning: {} {} is unpinned: its checksum can't be read offline",
                asset.name, asset.version
            ));
        }
        let dns_owner = stored
            .as_ref()
            .map_or(Some(format!("windlass-{id}")), |lock| {
                lock.dns_owner.clone()
            });
        let lock = Lock {
            other_assets,
            dns_owner,
            ..Lock::new(cluster, id, architecture, assets, endpoint)
        };
        let is_here = provider.site(&lock).copy.is_some() && provider.hosts().is_none();
        Ok(Lock {
            host: host.or(is_here.then(windlass_state::host_name)),
            ..lock
        })
    }
}

/// A locked file stays unless the manifest's change bears on it, so a newer catalog alone changes none. Another minor of
/// Kubernetes brings all of that minor's components, or a cluster would keep its first containerd for ever.
pub(crate) fn next_assets(
    lock: &Lock,
    architecture: Architecture,
    version: &KubernetesVersion,
    wanted: &AssetSettings,
) -> Result<Vec<Asset>> {
    let mut settings = lock.asset_settings.clone();
    let mut locked = lock.assets_for(architecture).to_vec();
    follow_mirror(&mut locked, &mut settings, wanted);
    if lock.kubernetes_version == *version && settings == *wanted && !locked.is_empty() {
        return Ok(locked);
    }
    let is_same_minor = lock.kubernetes_version.line() == version.line();
    let before =
        catalog::assets(&lock.kubernetes_version, &settings, architecture).unwrap_or_default();
    let choose = |asset: Asset| match locked.iter().find(|old| old.name == asset.name) {
        Some(old) if before.contains(&asset) && (is_same_minor || old.version == asset.version) => {
            old.clone()
        }
        _ => asset,
    };
    Ok(catalog::assets(version, wanted, architecture)?
        .into_iter()
        .map(choose)
        .collect())
}

/// The manifest's settings, with the version of each component that the lock keeps at another than the catalog's.
pub(crate) fn locked_settings(
    lock: Option<&Lock>,
    architecture: Architecture,
    cluster: &Cluster,
) -> Result<AssetSettings> {
    let mut settings = cluster.assets.clone();
    let Some(lock) = lock else {
        return Ok(settings);
    };
    let current = catalog::assets(&cluster.kubernetes_version, &settings, architecture)?;
    for kept in next_assets(
        lock,
        architecture,
        &cluster.kubernetes_version,
        &cluster.assets,
    )? {
        let differs = current
            .iter()
            .any(|asset| asset.name == kept.name && asset.version != kept.version);
        if differs && matches!(kept.origin, Origin::Release { .. }) {
            settings.versions.insert(kept.name, kept.version);
        }
    }
    Ok(settings)
}

/// The same files, with the same checksums, at a mirror's new address.
fn follow_mirror(assets: &mut [Asset], settings: &mut AssetSettings, wanted: &AssetSettings) {
    let (Some(from), Some(to)) = (&mut settings.file_repository, &wanted.file_repository) else {
        return;
    };
    for asset in assets {
        if let Origin::Release { url, checksum_url } = &mut asset.origin {
            for url in [url, checksum_url] {
                *url = url.replacen(from.trim_end_matches('/'), to.trim_end_matches('/'), 1);
            }
        }
    }
    from.clone_from(to);
}

#[cfg(test)]
mod tests {
    use windlass_spec::catalog::Components;
    use windlass_spec::{AssetSource, Shape};

    use super::*;

    /// A cluster on 1.34.3 with the components that an older catalog gave it.
    fn older_cluster() -> (Cluster, Lock) {
        let manifest = Shape::default()
            .generate(&"dev".parse().unwrap(), "local")
            .unwrap();
        let (mut cluster, _) = manifest.resolve(None).unwrap();
        cluster.kubernetes_version = "1.34.3".parse().unwrap();
        cluster.assets.source = Some(AssetSource::Upstream);
        let versions = [
            ("containerd".into(), "2.1.5".into()),
            ("helm".into(), "4.1.0".into()),
        ]
        .into();
        let older = AssetSettings {
            versions,
            ..cluster.assets.clone()
        };
        let assets =
            catalog::assets(&cluster.kubernetes_version, &older, Architecture::Amd64).unwrap();
        let lock = Lock::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            Architecture::Amd64,
            assets,
            Default::default(),
        );
        (cluster, lock)
    }

    #[test]
    fn locked_components_stay_until_the_minor_changes() {
        let (cluster, lock) = older_cluster();
        let at = |version: &str| {
            next_assets(
                &lock,
                Architecture::Amd64,
                &version.parse().unwrap(),
                &cluster.assets,
            )
            .unwrap()
        };
        assert_eq!(at("1.34.3"), lock.assets);
        assert_eq!(Components::of(&at("1.34.13")).containerd, "2.1.5");
        let of_next_minor = &catalog::minor(&"1.35.11".parse().unwrap())
            .unwrap()
            .components;
        assert_eq!(
            Components::of(&at("1.35.11")).containerd,
            of_next_minor.containerd
        );
    }

    #[test]
    fn a_mirror_is_filled_with_the_locked_components() {
        let (cluster, lock) = older_cluster();
        let settings = locked_settings(Some(&lock), Architecture::Amd64, &cluster).unwrap();
        assert_eq!(
            catalog::assets(&cluster.kubernetes_version, &settings, Architecture::Amd64).unwrap(),
            lock.assets
        );
    }
}
