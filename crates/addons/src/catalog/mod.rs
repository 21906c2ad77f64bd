//! The built-in addons, and from them and the manifest's own items to releases.

mod aws;
mod calico;
mod cilium;
mod cloud_controller;
mod common;
mod gce;
mod networks;
mod scaling;

use std::ops::RangeInclusive;

use serde_json::json;
use windlass_spec::{ACCOUNT, AddonItem, Cloud, Cluster};

use crate::draft::{Draft, at, most_nodes, split_image};
use crate::needs::Needs;
use crate::release::{Chart, Release, ServiceRole};

const SYSTEM: &str = "kube-system";
/// The releases that can have a role of their own, with the service account of their controller.
const CONTROLLERS: [(&str, &str); 7] = [
    ("cloud-controller-manager", "cloud-controller-manager"),
    ("aws-ebs-csi-driver", "ebs-csi-controller-sa"),
    (
        "aws-load-balancer-controller",
        "aws-load-balancer-controller",
    ),
    (
        "aws-node-termination-handler",
        "aws-node-termination-handler",
    ),
    ("cluster-autoscaler", "cluster-autoscaler"),
    ("external-dns", "external-dns"),
    ("cert-manager", "cert-manager"),
];

#[derive(Debug, Clone)]
pub struct Addon {
    pub release: Release,
    pub needs: Needs,
    /// Those that its operator starts, which no rendering shows.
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

/// Oldest first, each with the Kubernetes minors that its maker supports.
type Versions = &'static [(&'static str, RangeInclusive<u32>)];
/// Its maker names no range.
const ALL: RangeInclusive<u32> = 0..=u32::MAX;

enum Source {
    /// The repository and the chart's name.
    Published(&'static str, &'static str, Versions),
    /// Its templates and its CustomResourceDefinitions.
    Own(&'static str, &'static str),
}

struct Definition {
    name: &'static str,
    /// Its part of the manifest.
    section: &'static str,
    source: Source,
    namespace: &'static str,
    after: &'static [&'static str],
    is_early: bool,
    /// For an image that follows the Kubernetes minor: its tags from 1.32 on.
    tags: &'static [&'static str],
    /// Sets its main image.
    image: fn(&mut Draft, &str),
    fill: fn(&mut Draft),
}

impl Definition {
    const fn new(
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
            namespace: SYSTEM,
            after: &[],
            is_early: false,
            tags: &[],
            image,
            fill,
        }
    }
}

fn set_image(draft: &mut Draft, path: &str, image: &str) {
    let (repository, tag) = split_image(image);
    draft.set(path, json!({ "repository": repository, "tag": tag }));
}

fn definitions(cloud: Cloud) -> impl Iterator<Item = Definition> {
    let controller = if cloud == Cloud::Gce {
        cloud_controller::GCE
    } else {
        cloud_controller::AWS
    };
    let networks = calico::DEFINITIONS
        .into_iter()
        .chain(cilium::DEFINITIONS)
        .chain(networks::DEFINITIONS);
    networks
        .chain([controller])
        .chain(common::DEFINITIONS)
        .chain(scaling::DEFINITIONS)
        .chain(aws::DEFINITIONS)
        .chain([gce::DISKS, gce::INGRESS])
}

/// The cluster's releases, for API servers of this minor. The built-in ones come first.
pub fn addons(cluster: &Cluster, minor: u32) -> Vec<Addon> {
    let (enabled, items) = (&cluster.addons.enabled, &cluster.addons.items);
    let built_in =
        definitions(cluster.cloud).filter(|definition| enabled.contains(definition.name));
    let built_in = built_in.map(|definition| {
        built(
            &definition,
            cluster,
            minor,
            &items.get(definition.name).cloned().unwrap_or_default(),
        )
    });
    let own = items
        .iter()
        .filter(|(name, _)| !enabled.contains(name.as_str()))
        .map(|(name, item)| operators_own(cluster, name, item));
    let mut addons: Vec<Addon> = built_in.chain(own).collect();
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
        .unwrap_or(most_nodes(cluster).div_ceil(25).max(1).saturating_mul(600))
}

fn operators_own(cluster: &Cluster, name: &str, item: &AddonItem) -> Addon {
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

fn built(definition: &Definition, cluster: &Cluster, minor: u32, item: &AddonItem) -> Addon {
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

    // For a pod network, kOps' `version` is the chart's. Elsewhere it is the image's.
    let (of_chart, of_image) = if definition.section.starts_with("networking") {
        (draft.word("version"), None)
    } else {
        (None, draft.word("version"))
    };
    let (pinned, name) = (item.version.as_deref().or(of_chart), definition.name);
    let (chart, mut doubt) = match (&definition.source, &item.repository) {
        (Source::Published(repository, chart, versions), other) => {
            let (version, doubt) = choose(name, versions, pinned, minor);
            let (repository, name) = (
                other.clone().unwrap_or(repository.to_string()),
                item.chart.clone().unwrap_or(chart.to_string()),
            );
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
        (Source::Own(..), Some(_)) => (operators_own(cluster, name, item).release.chart, None),
        (Source::Own(templates, definitions), None) => {
            draft.set("image.tag", &item.version);
            let files = [
                ("templates/all.yaml", templates),
                ("crds/all.yaml", definitions),
            ]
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
        doubt = doubt.or(its_minor.filter(|own| *own != minor).map(|_| Doubt {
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
        role: role(definition, cluster).filter(|_| !draft.needs.permissions.is_empty()),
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

fn role(definition: &Definition, cluster: &Cluster) -> Option<ServiceRole> {
    let aws = cluster.aws.as_ref().filter(|_| {
        at(
            &cluster.addons.spec,
            "iam.useServiceAccountExternalPermissions",
        ) == true
    })?;
    let (_, account) = CONTROLLERS
        .iter()
        .find(|(name, _)| *name == definition.name)?;
    let name = crate::role_name(&cluster.name, definition.namespace, account);
    Some(ServiceRole {
        account: account.to_string(),
        arn: format!(
            "arn:{}:iam::{ACCOUNT}:role{}{name}",
            aws.place.partition().0,
            crate::role_path(&cluster.name)
        ),
    })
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
