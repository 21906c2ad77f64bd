//! Every file, chart and image that a cluster gets from outside, and copying them to its mirrors.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;
use windlass_addons::{Addon, Chart};
use windlass_assets::Registry;
use windlass_helm::Helm;
use windlass_spec::{
    Asset, AssetSettings, AssetSource, Cluster, HookAction, Origin, SecretName, catalog,
};
use windlass_state::Store;

use crate::keys::{secret, secret_names};
use crate::manifest::lockfile::locked_settings;
use crate::manifest::stored::manifest;
use crate::session::Session;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedAsset {
    /// `file`, `chart` or `image`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub source: String,
    pub mirror: Option<String>,
    /// With `--copy`: `copied`, or `present` if the mirror had it.
    pub outcome: Option<&'static str>,
    pub error: Option<String>,
}

impl ListedAsset {
    fn new(
        kind: &'static str,
        source: String,
        mirror: Option<String>,
        copied: Result<Option<bool>>,
    ) -> Self {
        let outcome = copied
            .as_ref()
            .ok()
            .copied()
            .flatten()
            .map(|is_new| if is_new { "copied" } else { "present" });
        Self {
            kind,
            source,
            mirror,
            outcome,
            error: copied.err().map(|error| crate::first_line(&error)),
        }
    }
}

/// The store behind a bucket's public address.
fn store_behind(url: &str) -> Option<String> {
    let (host, path) = url
        .strip_prefix("https://")?
        .split_once('/')
        .unwrap_or((url.strip_prefix("https://")?, ""));
    match host
        .strip_suffix(".amazonaws.com")
        .or(host.strip_suffix(".amazonaws.com.cn"))
    {
        Some(service) if service == "s3" || service.starts_with("s3.") => {
            Some(format!("s3://{path}"))
        }
        Some(service) => Some(format!("s3://{}/{path}", service.rsplit_once(".s3")?.0)),
        None => (host == "storage.googleapis.com").then(|| format!("gs://{path}")),
    }
}

/// The containers' images, and those that a flag names for a program to start.
fn images_in(value: &Value, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(_) if value["kind"] == "CustomResourceDefinition" => {}
        Value::Object(entries) => {
            found.extend(
                value["image"]
                    .as_str()
                    .filter(|image| value["name"].is_string() && !image.is_empty())
                    .map(str::to_owned),
            );
            entries.values().for_each(|value| images_in(value, found));
        }
        Value::Array(items) => items.iter().for_each(|item| images_in(item, found)),
        Value::String(text) if text.starts_with("--") && !text.contains(' ') => found.extend(
            text.split_once("-image=")
                .map(|(_, image)| image.to_owned()),
        ),
        _ => {}
    }
}

/// The checksum is written last, beside the file.
async fn has(store: &Store, path: &str, sha256: &str) -> Result<bool> {
    Ok(store
        .read_mirrored(&format!("{path}.sha256"))
        .await?
        .starts_with(sha256))
}

async fn put(store: &Store, path: &str, file: &std::path::Path, sha256: &str) -> Result<()> {
    store.put_mirrored_file(path, file).await?;
    Ok(store
        .put_mirrored(&format!("{path}.sha256"), format!("{sha256}\n").as_bytes())
        .await?)
}

/// One that fails does not stop the others. Files and charts come `from` another mirror, or from their makers.
/// `files_to` is the store that the manifest's `fileRepository` serves.
pub async fn assets(
    session: &Session,
    copies: bool,
    from: Option<String>,
    files_to: Option<String>,
) -> Result<Vec<ListedAsset>> {
    let lock = session.stored_lock().await?;
    let (mut cluster, _) = manifest(session).await?.resolve(lock.as_ref())?;
    let mirrored = cluster.assets.clone();
    let mut store = None;
    if copies {
        let has_mirror = mirrored.file_repository.is_some() || cluster.addons.registry.is_some();
        ensure!(
            has_mirror,
            "the manifest names no mirror\nhint: set spec.assets.fileRepository, spec.assets.containerRegistry or both"
        );
        if let Some(url) = &mirrored.file_repository {
            let hint = "hint: add --files-to, with the folder or bucket that it serves";
            store = Some(
                session.store.open_other(
                    &files_to
                        .or(store_behind(url))
                        .with_context(|| format!("{url} can't be written to\n{hint}"))?,
                )?,
            );
        }
    }
    let source = mirrored
        .file_repository
        .as_ref()
        .map(|_| AssetSource::Upstream)
        .or(mirrored.source);
    let default = lock
        .as_ref()
        .map_or(windlass_protocol::architecture(), |lock| lock.architecture);
    let architectures: BTreeSet<_> = cluster
        .groups
        .iter()
        .map(|group| group.architecture.unwrap_or(default))
        .collect();
    let mut files = Vec::new();
    for architecture in architectures {
        let used = locked_settings(lock.as_ref(), architecture, &cluster)?;
        let original = AssetSettings {
            file_repository: from.clone(),
            source,
            ..used.clone()
        };
        let assets = |settings: &AssetSettings| {
            catalog::assets(&cluster.kubernetes_version, settings, architecture)
        };
        files.extend(assets(&original)?.into_iter().zip(assets(&used)?));
    }
    cluster.assets = AssetSettings {
        file_repository: from,
        source,
        ..mirrored.clone()
    };
    let mut listed = Vec::new();
    let root = mirrored
        .file_repository
        .as_deref()
        .map(|url| url.trim_end_matches('/'));
    for (original, used) in &files {
        let (source, mirror) = match (&original.origin, &used.origin) {
            (
                Origin::Release { url, .. },
                Origin::Release {
                    url: used,
                    checksum_url,
                },
            ) => (
                url.clone(),
                root.filter(|root| used.starts_with(root))
                    .map(|_| (used, checksum_url)),
            ),
            (Origin::Conda { file }, _) => (format!("conda-forge/{file}"), None),
            _ => continue,
        };
        let below = root.unwrap_or_default().len() + 1;
        let copied = match store.as_ref().zip(mirror) {
            Some((store, (url, list))) => copy_file(
                session,
                original,
                &source,
                store,
                &url[below..],
                &list[below..],
            )
            .await
            .map(Some),
            None => Ok(None),
        };
        listed.push(ListedAsset::new(
            "file",
            source,
            mirror.map(|(url, _)| url.clone()),
            copied,
        ));
    }

    let mut images = own_images(&cluster);
    for addon in windlass_addons::addons(&cluster, cluster.kubernetes_version.minor()) {
        let (chart, path) = (&addon.release.chart, addon.release.chart.mirror_path());
        let copied = async {
            let file = read_chart(session, &cluster, &addon, &mut images)
                .await
                .context("its images are not listed")?;
            let Some((store, path)) = store.as_ref().zip(path.as_ref()) else {
                return Ok(None);
            };
            let sha256 = windlass_assets::sha256_of_file(&file)?;
            if has(store, path, &sha256).await? {
                Ok(Some(false))
            } else {
                put(store, path, &file, &sha256).await.map(|()| Some(true))
            }
        };
        let (copied, source) = (
            copied.await,
            format!("{chart} {}", chart.version().unwrap_or(&addon.release.name)),
        );
        let mirror = root
            .zip(path.as_ref())
            .map(|(root, path)| format!("{root}/{path}"));
        if path.is_some() || copied.is_err() {
            listed.push(ListedAsset::new("chart", source, mirror, copied));
        }
    }

    let has_logins = copies
        && secret_names(session)
            .await?
            .contains(&SecretName::DockerConfig);
    let logins = if has_logins {
        serde_json::from_str(secret(session, SecretName::DockerConfig).await?.expose())?
    } else {
        Value::Null
    };
    let registry = cluster
        .addons
        .registry
        .as_ref()
        .map(|url| Registry::new(url, logins));
    for image in images
        .into_iter()
        .filter(|image| !image.starts_with("localhost/windlass/"))
    {
        let copied = match registry.as_ref().filter(|_| copies) {
            Some(registry) => {
                session.ui.doing(&format!("copying {image}"));
                registry.copy(&image).await.map(Some).map_err(Into::into)
            }
            None => Ok(None),
        };
        listed.push(ListedAsset::new(
            "image",
            image.clone(),
            registry
                .as_ref()
                .and_then(|registry| registry.name_of(&image)),
            copied,
        ));
    }
    Ok(listed)
}

/// Also writes the list of checksums that nodes look for.
async fn copy_file(
    session: &Session,
    asset: &Asset,
    url: &str,
    store: &Store,
    path: &str,
    list: &str,
) -> Result<bool> {
    session.cache.require_online(url)?;
    let sha256 = session
        .cache
        .pin(asset)
        .await?
        .sha256
        .context("it has no checksum")?;
    // Other architectures have lines in the same list.
    let (name, lines) = (
        path.rsplit('/').next().unwrap_or(path),
        store.read_mirrored(list).await?,
    );
    let own = format!("{sha256}  {name}");
    if list != format!("{path}.sha256") && !lines.lines().any(|line| line == own) {
        let others = lines
            .lines()
            .filter(|line| line.split_whitespace().last() != Some(name));
        store
            .put_mirrored(
                list,
                others
                    .chain([&*own, ""])
                    .collect::<Vec<_>>()
                    .join("\n")
                    .as_bytes(),
            )
            .await?;
    }
    if has(store, path, &sha256).await? {
        return Ok(false);
    }
    std::fs::create_dir_all(session.cache.root())?;
    let file = tempfile::NamedTempFile::new_in(session.cache.root())?;
    session
        .cache
        .download(url, &sha256, file.path(), &*session.ui)
        .await?;
    put(store, path, file.path(), &sha256).await.map(|()| true)
}

/// Fetches a chart from its maker, and adds the images that it runs.
async fn read_chart(
    session: &Session,
    cluster: &Cluster,
    addon: &Addon,
    images: &mut BTreeSet<String>,
) -> Result<PathBuf> {
    let (version, release) = (&cluster.kubernetes_version, &addon.release);
    let programs = catalog::assets(
        &catalog::default_version(),
        &AssetSettings::default(),
        windlass_protocol::architecture(),
    )?;
    let program = session
        .cache
        .fetch(
            programs
                .iter()
                .find(|asset| asset.name == "helm")
                .context("the catalog has no helm")?,
            &*session.ui,
        )
        .await?
        .join("helm");
    let helm = Helm {
        program,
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

/// Those that the manifest names outside of any release.
fn own_images(cluster: &Cluster) -> BTreeSet<String> {
    let mut images = BTreeSet::new();
    windlass_addons::core_objects(cluster)
        .iter()
        .for_each(|object| images_in(object, &mut images));
    for settings in cluster.groups.iter().map(|group| &group.settings) {
        images.extend(settings.containerd.sandbox_image.clone());
        images.extend(settings.hooks.values().filter_map(|hook| {
            if let HookAction::ExecContainer { image, .. } = &hook.action {
                Some(image.clone())
            } else {
                None
            }
        }));
    }
    images
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buckets_address_gives_its_store() {
        let urls = [
            "https://s3.us-east-2.amazonaws.com/a/b",
            "https://a.s3.amazonaws.com/b",
            "https://storage.googleapis.com/a/b",
            "https://files.test/a",
        ];
        assert_eq!(
            urls.map(|url| store_behind(url).unwrap_or_default()),
            ["s3://a/b", "s3://a/b", "gs://a/b", ""]
        );
        assert_eq!(
            store_behind("https://a.s3.cn-north-1.amazonaws.com.cn/b").as_deref(),
            Some("s3://a/b")
        );
    }
}
