//! The built-in addons, and from them and the manifest's own items to releases.

mod autoscaler;
mod calico;
mod cilium;
mod common;
mod networks;

use serde_json::json;
use windlass_spec::{AddonItem, Cluster};

use crate::definition::{Definition, SYSTEM, Source, Versions};
use crate::draft::{Draft, at, max_nodes};
use crate::needs::Needs;
use crate::platform::{self, PlatformAddons};
use crate::release::{Chart, Release};

#[derive(Debug, Clone)]
pub struct Addon {
    pub release: Release,
    pub needs: Needs,
    /// The images that its operator starts, which no rendering shows.
    pub started_images: Vec<String>,
    pub doubt: Option<Doubt>,
}

/// Why a release may not work with the minor that it was computed for.
#[derive(Debug, Clone)]
pub struct Doubt {
    pub message: String,
    pub fix: String,
    /// The manifest pins a version that is known not to fit.
    pub is_certain: bool,
}

/// The order is that of the stored list of releases, whose hash must not change without a reason.
fn definitions(platform: &'static PlatformAddons) -> impl Iterator<Item = &'static Definition> {
    let lists: [&'static [Definition]; 8] = [
        &calico::DEFINITIONS,
        &cilium::DEFINITIONS,
        platform.pod_networks,
        &networks::DEFINITIONS,
        platform.cloud_controller.as_slice(),
        &common::DEFINITIONS,
        std::slice::from_ref(&autoscaler::DEFINITION),
        platform.others,
    ];
    lists.into_iter().flatten()
}

/// The cluster's releases, for API servers of this minor. The built-in ones come first.
pub fn addons(cluster: &Cluster, minor: u32) -> Vec<Addon> {
    let enabled = &cluster.addons.enabled;
    let items = &cluster.addons.items;
    let built_in = definitions(platform::addons_for(cluster.platform))
        .filter(|definition| enabled.contains(definition.name));
    let built_in = built_in.map(|definition| {
        from_definition(
            definition,
            cluster,
            minor,
            &items.get(definition.name).cloned().unwrap_or_default(),
        )
    });
    let of_operator = items
        .iter()
        .filter(|(name, _)| !enabled.contains(name.as_str()))
        .map(|(name, item)| from_item(cluster, name, item));
    let mut addons: Vec<Addon> = built_in.chain(of_operator).collect();
    for chart in addons.iter_mut().map(|addon| &mut addon.release.chart) {
        let copy = cluster
            .assets
            .file_repository
            .as_ref()
            .zip(chart.mirror_path());
        if let Chart::Published { mirror, .. } = chart {
            *mirror = copy.map(|(root, path)| format!("{}/{path}", root.trim_end_matches('/')));
        }
    }
    addons
}

/// A DaemonSet may go one node at a time, so each 25 nodes get ten minutes.
fn timeout(cluster: &Cluster, item: &AddonItem) -> u32 {
    item.timeout_seconds
        .unwrap_or(max_nodes(cluster).div_ceil(25).max(1).saturating_mul(600))
}

fn from_item(cluster: &Cluster, name: &str, item: &AddonItem) -> Addon {
    let chart = match item.repository.clone().zip(item.version.clone()) {
        Some((repository, version)) => Chart::Published {
            repository,
            name: item.chart.clone().unwrap_or(name.into()),
            version,
            mirror: None,
        },
        None => Chart::of_objects(&item.objects),
    };
    let release = Release {
        name: name.into(),
        namespace: item.namespace.clone().unwrap_or(SYSTEM.into()),
        chart,
        values: if item.values.is_null() {
            json!({})
        } else {
            item.values.clone()
        },
        on_host_network: Vec::new(),
        role: None,
        after: item.after.clone(),
        is_early: item.is_pod_network,
        timeout_seconds: timeout(cluster, item),
    };
    Addon {
        release,
        needs: Needs::default(),
        started_images: Vec::new(),
        doubt: None,
    }
}

fn from_definition(
    definition: &Definition,
    cluster: &Cluster,
    minor: u32,
    item: &AddonItem,
) -> Addon {
    let section = at(&cluster.addons.spec, definition.section);
    let mut draft = Draft {
        cluster,
        section,
        values: json!({}),
        needs: Needs::default(),
        on_host_network: Vec::new(),
        started_images: Vec::new(),
    };
    (definition.fill)(&mut draft);
    draft.set(
        "image.tag",
        definition
            .tags
            .get(minor.saturating_sub(32) as usize)
            .or(definition.tags.last()),
    );

    let (of_chart, of_image) = if definition.is_version_of_chart {
        (draft.word("version"), None)
    } else {
        (None, draft.word("version"))
    };
    let pinned = item.version.as_deref().or(of_chart);
    let name = definition.name;
    let (chart, mut doubt) = match (&definition.source, &item.repository) {
        (Source::Published(repository, chart, versions), other) => {
            let (version, doubt) = choose(name, versions, pinned, minor);
            let repository = other.clone().unwrap_or(repository.to_string());
            let name = item.chart.clone().unwrap_or(chart.to_string());
            (
                Chart::Published {
                    repository,
                    name,
                    version,
                    mirror: None,
                },
                doubt,
            )
        }
        (Source::Bundled(..), Some(_)) => (from_item(cluster, name, item).release.chart, None),
        (Source::Bundled(templates, crds), None) => {
            draft.set("image.tag", &item.version);
            let files = [("templates/all.yaml", templates), ("crds/all.yaml", crds)]
                .into_iter()
                .filter(|(_, text)| !text.is_empty());
            (
                Chart::Own {
                    files: files
                        .map(|(path, text)| (path.into(), text.to_string()))
                        .collect(),
                },
                None,
            )
        }
    };
    draft.set(
        "image.tag",
        of_image.filter(|_| item.version.is_none() || chart.version().is_some()),
    );
    let image = item.image.as_deref().or(draft.word("image"));
    if let Some(image) = image {
        (definition.image)(&mut draft, image);
    }
    if !item.values.is_null() {
        draft.add(item.values.clone());
    }
    if let Some(tag) = draft.values["image"]["tag"]
        .as_str()
        .filter(|_| !definition.tags.is_empty())
    {
        let is_pinned = !definition.tags.contains(&tag);
        let its_minor = tag
            .trim_start_matches('v')
            .trim_start_matches("1.")
            .split('.')
            .next()
            .and_then(|number| number.parse::<u32>().ok());
        doubt = doubt.or(its_minor
            .filter(|its_minor| *its_minor != minor)
            .map(|_| Doubt {
                message: format!(
                    "{name} should have the cluster's minor, 1.{minor}, and its image is {tag}"
                ),
                fix: "give it an image of that minor, or none".into(),
                is_certain: is_pinned || image.is_some(),
            }));
    }

    let before = definition
        .after
        .iter()
        .filter(|other| cluster.addons.enabled.contains(**other))
        .map(|other| other.to_string());
    let release = Release {
        name: name.into(),
        namespace: definition.namespace.into(),
        chart,
        values: draft.values,
        on_host_network: draft.on_host_network,
        role: (platform::addons_for(cluster.platform).service_role)(cluster, definition)
            .filter(|_| !draft.needs.permissions.is_empty()),
        after: before.chain(item.after.clone()).collect(),
        is_early: definition.is_early,
        timeout_seconds: timeout(cluster, item),
    };
    Addon {
        release,
        needs: draft.needs,
        started_images: draft.started_images,
        doubt,
    }
}

/// The newest version that does not need a newer minor, unless one is pinned.
fn choose(
    name: &str,
    versions: Versions,
    pinned: Option<&str>,
    minor: u32,
) -> (String, Option<Doubt>) {
    let (default, _) = versions
        .iter()
        .rfind(|(_, minors)| *minors.start() <= minor)
        .unwrap_or(&versions[0]);
    let prefix = if default.starts_with('v') { "v" } else { "" };
    let version = pinned.map_or(default.to_string(), |pinned| {
        format!("{prefix}{}", pinned.trim_start_matches('v'))
    });
    let line = |version: &str| version.rsplit_once('.').map(|(line, _)| line.to_owned());
    let doubt = |message, fix: &str, is_certain| {
        Some(Doubt {
            message,
            fix: fix.into(),
            is_certain,
        })
    };
    let doubt = match versions
        .iter()
        .find(|(known, _)| line(known) == line(&version))
    {
        Some((_, minors)) if minors.contains(&minor) => None,
        Some((_, minors)) => {
            let message = format!(
                "the maker of {name} {version} supports Kubernetes 1.{} to 1.{}, and not 1.{minor}",
                minors.start(),
                minors.end()
            );
            let is_worse = line(&version) != line(default);
            doubt(
                message,
                if is_worse {
                    "remove its version from the manifest"
                } else {
                    "try it on a test cluster first, or give it a newer version in spec.addons"
                },
                is_worse,
            )
        }
        None => doubt(
            format!(
                "the catalog does not know whether {name} {version} works with Kubernetes 1.{minor}"
            ),
            "check its maker's notes",
            false,
        ),
    };
    (version, doubt)
}

#[cfg(test)]
mod tests {
    use windlass_spec::Platform;

    use super::*;

    /// The compiler can't see that this crate and `spec` agree, and a release without a definition would not be installed.
    #[test]
    fn every_addon_that_a_platform_can_switch_on_is_defined_for_it() {
        for &platform in Platform::ALL {
            let addons = platform::addons_for(platform);
            let releases = platform.addon_releases();
            for release in &releases {
                assert!(
                    definitions(addons).any(|definition| definition.name == *release),
                    "{platform} has no definition of {release}"
                );
            }
            assert_eq!(
                addons.autoscaler.is_some(),
                releases.contains(&"cluster-autoscaler"),
                "{platform}"
            );
            assert_eq!(
                addons.external_dns.is_some(),
                releases.contains(&"external-dns"),
                "{platform}"
            );
        }
    }
}
