//! The Helm charts of the cluster's addons. They are also rendered, to find the images they run.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use windlass_addons::{Addon, Chart};
use windlass_helm::Helm;
use windlass_spec::{AssetSettings, Cluster, catalog};
use windlass_state::Store;

use super::ListedAsset;
use super::images::images_in;
use super::mirror::{FileMirror, has_file, put_file};
use crate::session::Session;

/// Lists the charts, copies them if the mirror is writable, and adds their images to `images`.
pub(super) async fn list(
    session: &Session,
    cluster: &Cluster,
    mirror: Option<&FileMirror>,
    images: &mut BTreeSet<String>,
) -> Vec<ListedAsset> {
    let store = mirror.and_then(|mirror| mirror.store.as_ref());
    let mut listed = Vec::new();
    for addon in windlass_addons::addons(cluster, cluster.kubernetes_version.minor()) {
        let chart = &addon.release.chart;
        let path = chart.mirror_path();
        let file = read_chart(session, cluster, &addon, images)
            .await
            .context("the chart can't be read, so its images are not listed");
        let copied = match (file, store.zip(path.as_ref())) {
            (Ok(file), Some((store, path))) => copy_chart(store, path, &file).await.map(Some),
            (Ok(_), None) => Ok(None),
            (Err(error), _) => Err(error),
        };
        // A chart that needs no mirror is listed only to show its error.
        if path.is_some() || copied.is_err() {
            let source = format!("{chart} {}", chart.version().unwrap_or(&addon.release.name));
            let url = mirror
                .zip(path.as_ref())
                .map(|(mirror, path)| format!("{}/{path}", mirror.url));
            listed.push(ListedAsset::new("chart", source, url, copied));
        }
    }
    listed
}

/// Returns false if the mirror already had the chart.
async fn copy_chart(store: &Store, path: &str, file: &Path) -> Result<bool> {
    let sha256 = windlass_assets::sha256_of_file(file)?;
    if has_file(store, path, &sha256).await? {
        return Ok(false);
    }
    put_file(store, path, file, &sha256).await?;
    Ok(true)
}

/// Downloads an addon's chart, adds the images that it runs, and returns the chart's file.
async fn read_chart(
    session: &Session,
    cluster: &Cluster,
    addon: &Addon,
    images: &mut BTreeSet<String>,
) -> Result<PathBuf> {
    let version = &cluster.kubernetes_version;
    let release = &addon.release;
    let binaries = catalog::assets(
        &catalog::default_version(),
        &AssetSettings::default(),
        windlass_protocol::architecture(),
    )?;
    let binary = session
        .cache
        .fetch(
            binaries
                .iter()
                .find(|asset| asset.name == "helm")
                .context("the catalog has no helm")?,
            &*session.ui,
        )
        .await?
        .join("helm");
    let helm = Helm {
        binary,
        home: session.cache.root().join("helm"),
        logins: None,
    };
    if matches!(release.chart, Chart::Published { .. }) && !helm.path_of(&release.chart).exists() {
        session
            .cache
            .require_online(&format!("the chart {}", release.chart))?;
    }
    let file = helm.fetch(&release.chart).await?;
    helm.render(release, &file, version)
        .await?
        .iter()
        .for_each(|object| images_in(object, images));
    images.extend(addon.started_images.iter().cloned());
    Ok(file)
}
