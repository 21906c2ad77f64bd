//! Where the binaries come from, and in which versions.

use super::groups::Base;
use crate::asset::{AssetSettings, AssetSource};
use crate::catalog;
use crate::diagnostic::{Code, Diagnostics, Severity};
use crate::lockfile::Lockfile;
use crate::manifest::Field;
use crate::manifest::readers::{download, parse_url};
use crate::names::KubernetesVersion;
use crate::platform::Platform;

pub(super) fn resolve(
    spec: &Field,
    platform: Option<Platform>,
    version: &KubernetesVersion,
    lock: Option<&Lockfile>,
    found: &mut Diagnostics,
) -> AssetSettings {
    let source = spec.get("assets.source");
    let repository = spec.get("assets.fileRepository");
    let mut settings = AssetSettings {
        source: source.parse(found),
        file_repository: repository.parse_with(found, parse_url),
        ..AssetSettings::default()
    };
    let etcd: Vec<Field> = spec
        .get("etcdClusters")
        .items()
        .iter()
        .map(|cluster| cluster.get("version"))
        .filter(Field::is_set)
        .collect();
    for other in etcd.iter().filter(|other| other.text() != etcd[0].text()) {
        other
            .invalid(found, format!("it differs from {}", etcd[0].path))
            .hint("give every etcd cluster the same version");
    }
    let etcd = etcd
        .first()
        .cloned()
        .unwrap_or(spec.get("etcdClusters.version"));
    for (name, section) in [
        ("containerd", "containerd.packages"),
        ("runc", "containerd.runc.packages"),
    ] {
        for architecture in ["Amd64", "Arm64"] {
            let download = download(&spec.get(section), architecture, found);
            settings.downloads.extend(
                download
                    .map(|download| (format!("{name}/{}", architecture.to_lowercase()), download)),
            );
        }
    }
    let versions = [
        ("etcd", etcd),
        ("containerd", spec.get("containerd.version")),
        ("runc", spec.get("containerd.runc.version")),
        ("cni-plugins", spec.get("assets.cniPluginsVersion")),
        ("coredns", spec.get("kubeDNS.version")),
    ];
    for (name, field) in &versions {
        // These projects number their releases as Kubernetes does.
        let version = field.parse::<KubernetesVersion>(found);
        settings
            .versions
            .extend(version.map(|version| (name.to_string(), version.to_string())));
    }

    let is_production = platform.is_some_and(|platform| !platform.traits().is_local);
    if is_production
        && settings.source.replace(AssetSource::Upstream) == Some(AssetSource::Packages)
    {
        source
            .invalid(found, "those packages come with the image of local nodes")
            .hint("remove it");
    }
    if settings.source == Some(AssetSource::Packages) {
        for field in versions
            .iter()
            .map(|(_, field)| field)
            .chain([&repository])
            .filter(|field| field.is_set())
        {
            field
                .invalid(found, "this needs source upstream")
                .hint("remove it, or set spec.assets.source to upstream");
        }
        if lock.is_none_or(|lock| lock.kubernetes_version != *version)
            && !catalog::is_packaged(version)
        {
            source
                .invalid(
                    found,
                    format!("source packages has no Kubernetes {version}"),
                )
                .hint(format!("it has {}", catalog::packaged_versions()));
        }
    }
    let coredns = settings
        .versions
        .get("coredns")
        .and_then(|text| text.parse::<KubernetesVersion>().ok());
    if let Some(coredns) = coredns
        && coredns < *catalog::coredns_for_production()
        && is_production
    {
        let message =
            format!("CoreDNS {coredns} is too old for production, and gets no security fixes");
        spec.get("kubeDNS.version")
            .report(found, Code::Risky, message)
            .hint("remove it, to get a current CoreDNS");
    }
    let provider = spec.get("kubeDNS.provider");
    match provider.word().as_deref() {
        None | Some("CoreDNS") => {}
        Some("KubeDNS") => {
            let message =
                "spec.kubeDNS.provider KubeDNS is obsolete: the cluster's DNS is always CoreDNS"
                    .into();
            provider
                .report(found, Code::Obsolete, message)
                .hint("use CoreDNS")
                .severity = Severity::Warning;
        }
        Some(_) => provider.invalid_with(found, "the only DNS provider is CoreDNS", "use CoreDNS"),
    }
    settings
}

/// Makes the mirrors of images the first that containerd asks. Returns the URL of the one that is copied to.
pub(super) fn registry(
    spec: &Field,
    bases: &mut [Base],
    found: &mut Diagnostics,
) -> Option<String> {
    let parse = |text: &str| {
        parse_url(&if text.contains("://") {
            text.to_owned()
        } else {
            format!("https://{text}")
        })
    };
    let [proxy, registry] = ["assets.containerProxy", "assets.containerRegistry"].map(|path| {
        let field = spec.get(path);
        let url = field
            .word()
            .and(field.parse_with(found, parse))?
            .trim_end_matches('/')
            .to_owned();
        let (scheme, rest) = url.split_once("://")?;
        let mirror = rest.split_once('/').map_or(url.clone(), |(host, path)| {
            format!("{scheme}://{host}/v2/{path}")
        });
        for containerd in bases
            .iter_mut()
            .map(|base| &mut base.group.settings.containerd)
        {
            if containerd.skip_install || containerd.config_override.is_some() {
                field.report(
                    found,
                    Code::NoEffect,
                    format!(
                        "{} has no effect on nodes, whose containerd has a config of yours",
                        field.path
                    ),
                );
            }
            containerd
                .registry_mirrors
                .values_mut()
                .for_each(|mirrors| mirrors.insert(0, mirror.clone()));
            containerd
                .registry_mirrors
                .entry("*".into())
                .or_insert(vec![mirror.clone()]);
        }
        Some(url)
    });
    if proxy.is_some() && registry.is_some() {
        spec.get("assets.containerProxy")
            .invalid(found, "containerRegistry is set too")
            .hint("remove one");
    }
    registry
}
