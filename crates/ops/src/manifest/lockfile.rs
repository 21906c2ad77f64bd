//! The lockfile that an apply will store: the cluster's id, its API endpoint, and the exact files
//! that its nodes run.
//!
//! An asset is one of those files, such as kubelet or etcd. The catalog is Windlass's built-in list
//! of the versions that go with each version of Kubernetes. An asset is pinned once its checksum is
//! recorded.

use anyhow::Result;
use futures::future::try_join_all;
use windlass_hint::{ContextWithHint, hinted};
use windlass_provider::Backend;
use windlass_spec::{
    Architecture, Asset, AssetSettings, Cluster, ClusterId, KubernetesVersion, Lockfile, Origin,
    catalog,
};

use crate::session::Session;

/// Returns the lockfile for `cluster`, keeping the choices of the `stored` one wherever the
/// manifest allows. A cluster without a stored lockfile gets a new random id.
pub(crate) async fn next_lockfile(
    session: &Session,
    cluster: &Cluster,
    stored: Option<&Lockfile>,
    backend: &Backend,
) -> Result<Lockfile> {
    let endpoint = backend.api_endpoint(cluster, stored)?;
    let version = &cluster.kubernetes_version;
    let is_new_version = stored.is_none_or(|lockfile| lockfile.kubernetes_version != *version);
    if is_new_version && !catalog::is_tested(version) && !cluster.platform.is_managed() {
        session.ui.warn(&format!(
            "warning: Windlass is not tested with the minor version of Kubernetes {version}; \
             `windlass get versions` lists the tested ones"
        ));
    }
    let architectures: Vec<Architecture> = cluster
        .groups
        .iter()
        .filter_map(|group| group.architecture)
        .collect();
    let architecture = match stored {
        Some(lockfile) => lockfile.architecture,
        None => architectures
            .first()
            .copied()
            .unwrap_or_else(windlass_protocol::architecture),
    };
    let other_architecture = architectures
        .into_iter()
        .find(|other| *other != architecture);
    let (assets, other_assets) = tokio::try_join!(
        pin_assets(session, cluster, stored, Some(architecture)),
        pin_assets(session, cluster, stored, other_architecture)
    )?;
    for asset in assets
        .iter()
        .filter(|asset| asset.is_downloaded() && asset.sha256.is_none())
    {
        session.ui.warn(&format!(
            "warning: {} {} is unpinned: its checksum can't be read offline",
            asset.name, asset.version
        ));
    }

    let id = stored.map_or_else(
        || ClusterId::from_random(windlass_pki::random()),
        |lockfile| lockfile.id.clone(),
    );
    let dns_owner = match stored {
        Some(lockfile) => lockfile.dns_owner.clone(),
        None => Some(format!("windlass-{id}")),
    };
    let mut lockfile = Lockfile {
        other_assets,
        dns_owner,
        ..Lockfile::new(
            cluster,
            id,
            architecture,
            assets,
            (endpoint.host, endpoint.port),
        )
    };
    let stored_host = stored.and_then(|lockfile| lockfile.host.clone());
    lockfile.host = stored_host
        .or_else(|| runs_on_this_host(backend, &lockfile).then(windlass_state::host_name));
    Ok(lockfile)
}

/// The release files for one architecture, with their checksums. The nodes of a managed cluster run
/// none of ours.
async fn pin_assets(
    session: &Session,
    cluster: &Cluster,
    stored: Option<&Lockfile>,
    architecture: Option<Architecture>,
) -> Result<Vec<Asset>> {
    let Some(architecture) = architecture.filter(|_| !cluster.platform.is_managed()) else {
        return Ok(Vec::new());
    };
    let version = &cluster.kubernetes_version;
    let assets = match stored {
        Some(lockfile) => next_assets(lockfile, architecture, version, &cluster.assets)?,
        None => catalog::assets(version, &cluster.assets, architecture)?,
    };
    let pinned = try_join_all(assets.iter().map(|asset| session.cache.pin(asset))).await;
    pinned.context_with_hint(|| {
        let hint = if cluster.platform.traits().is_local {
            format!(
                "the asset source `packages` has these versions: {}",
                catalog::packaged_versions()
            )
        } else {
            "`windlass get versions` lists the versions; without internet access, set \
             spec.assets.fileRepository"
                .into()
        };
        hinted(
            format!("can't find the release files for Kubernetes {version}"),
            hint,
        )
    })
}

/// Whether the cluster's machines run on this host, as a local cluster's do. Such a cluster can be
/// managed only from here, because the machines' copy of the state is on this host's disk.
fn runs_on_this_host(backend: &Backend, lockfile: &Lockfile) -> bool {
    backend.as_self_hosted().is_some_and(|backend| {
        backend.machines.hosts().is_none() && backend.storage.node_storage(lockfile).copy.is_some()
    })
}

/// Returns the files for this version of Kubernetes. A file in the lockfile stays unless a change
/// of the manifest affects it, so a newer catalog alone changes nothing. A new minor version of
/// Kubernetes brings the catalog's version of every component, or a cluster would keep its first
/// containerd for ever.
pub(crate) fn next_assets(
    lockfile: &Lockfile,
    architecture: Architecture,
    version: &KubernetesVersion,
    wanted: &AssetSettings,
) -> Result<Vec<Asset>> {
    let mut settings = lockfile.asset_settings.clone();
    let mut locked = lockfile.assets_for(architecture).to_vec();
    follow_mirror(&mut locked, &mut settings, wanted);
    if lockfile.kubernetes_version == *version && settings == *wanted && !locked.is_empty() {
        return Ok(locked);
    }
    let is_same_minor = lockfile.kubernetes_version.line() == version.line();
    let before =
        catalog::assets(&lockfile.kubernetes_version, &settings, architecture).unwrap_or_default();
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

/// Returns the manifest's asset settings, with an explicit version for each component that the
/// lockfile keeps at a different version from the catalog's.
pub(crate) fn locked_settings(
    lockfile: Option<&Lockfile>,
    architecture: Architecture,
    cluster: &Cluster,
) -> Result<AssetSettings> {
    let mut settings = cluster.assets.clone();
    let Some(lockfile) = lockfile else {
        return Ok(settings);
    };
    let current = catalog::assets(&cluster.kubernetes_version, &settings, architecture)?;
    for kept in next_assets(
        lockfile,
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

/// Points the locked files to a mirror's new address, and keeps their checksums.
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
    fn older_cluster() -> (Cluster, Lockfile) {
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
        let lockfile = Lockfile::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            Architecture::Amd64,
            assets,
            Default::default(),
        );
        (cluster, lockfile)
    }

    #[test]
    fn locked_components_stay_until_the_minor_changes() {
        let (cluster, lockfile) = older_cluster();
        let at = |version: &str| {
            next_assets(
                &lockfile,
                Architecture::Amd64,
                &version.parse().unwrap(),
                &cluster.assets,
            )
            .unwrap()
        };
        assert_eq!(at("1.34.3"), lockfile.assets);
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
        let (cluster, lockfile) = older_cluster();
        let settings = locked_settings(Some(&lockfile), Architecture::Amd64, &cluster).unwrap();
        assert_eq!(
            catalog::assets(&cluster.kubernetes_version, &settings, Architecture::Amd64).unwrap(),
            lockfile.assets
        );
    }
}
