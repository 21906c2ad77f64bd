//! The container images that a cluster runs, and copying them to its `containerRegistry`.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;
use windlass_assets::Registry;
use windlass_spec::{Cluster, HookAction, SecretName};

use super::ListedAsset;
use crate::keys::{secret, secret_names};
use crate::session::Session;

/// Lists the images, and copies them if `copies` is set and the cluster has a registry.
pub(super) async fn list(
    session: &Session,
    cluster: &Cluster,
    images: BTreeSet<String>,
    copies: bool,
) -> Result<Vec<ListedAsset>> {
    let logins = if copies {
        docker_config(session).await?
    } else {
        Value::Null
    };
    let registry = cluster
        .addons
        .registry
        .as_ref()
        .map(|url| Registry::new(url, logins));
    let mut listed = Vec::new();
    for image in images {
        // Nodes build these images themselves, so no registry has them.
        if image.starts_with("localhost/windlass/") {
            continue;
        }
        let copied = match &registry {
            Some(registry) if copies => {
                session.ui.doing(&format!("copying {image}"));
                registry.copy(&image).await.map(Some).map_err(Into::into)
            }
            _ => Ok(None),
        };
        let mirrored = registry
            .as_ref()
            .and_then(|registry| registry.name_of(&image));
        listed.push(ListedAsset::new("image", image, mirrored, copied));
    }
    Ok(listed)
}

/// Returns the registry logins in the secret `dockerconfig`, or null if the cluster has none.
async fn docker_config(session: &Session) -> Result<Value> {
    if !secret_names(session)
        .await?
        .contains(&SecretName::DockerConfig)
    {
        return Ok(Value::Null);
    }
    let config = secret(session, SecretName::DockerConfig).await?;
    Ok(serde_json::from_str(config.expose())?)
}

/// Collects the images of an object's containers, and those in flags such as `--sidecar-image=`.
pub(super) fn images_in(value: &Value, found: &mut BTreeSet<String>) {
    match value {
        // A CRD's schema has fields called `image` that name no image.
        Value::Object(_) if value["kind"] == "CustomResourceDefinition" => {}
        Value::Object(entries) => {
            if let Some(image) = value["image"].as_str()
                && value["name"].is_string()
                && !image.is_empty()
            {
                found.insert(image.to_owned());
            }
            entries.values().for_each(|value| images_in(value, found));
        }
        Value::Array(items) => items.iter().for_each(|item| images_in(item, found)),
        Value::String(text) if text.starts_with("--") && !text.contains(' ') => {
            if let Some((_, image)) = text.split_once("-image=") {
                found.insert(image.to_owned());
            }
        }
        _ => {}
    }
}

/// Returns the images that come from no chart: those of the core addons, the sandbox and the hooks.
pub(super) fn outside_charts(cluster: &Cluster) -> BTreeSet<String> {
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
