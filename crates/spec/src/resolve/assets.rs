//! Resolves where nodes get their binaries and images, and which versions they get.

use super::groups::Base;
use crate::asset::{AssetSettings, AssetSource};
use crate::catalog;
use crate::diagnostic::{Code, Diagnostics, Severity};
use crate::lockfile::Lockfile;
use crate::manifest::Field;
use crate::manifest::readers::{download, parse_url};
use crate::names::KubernetesVersion;
use crate::platform::Platform;

/// Returns the source, the mirror, and the versions and files that the manifest sets for the nodes'
/// binaries.
pub(super) fn resolve(
    spec: &Field,
    platform: Option<Platform>,
    version: &KubernetesVersion,
    lockfile: Option<&Lockfile>,
    diagnostics: &mut Diagnostics,
) -> AssetSettings {
    let source = spec.get("assets.source");
    let repository = spec.get("assets.fileRepository").nonempty();
    let mut settings = AssetSettings {
        source: source.parse(diagnostics),
        file_repository: repository.parse_with(diagnostics, parse_url),
        ..AssetSettings::default()
    };
    let etcd: Vec<Field> = spec
        .get("etcdClusters")
        .items()
        .iter()
        .map(|cluster| cluster.get("version").nonempty())
        .filter(Field::is_set)
        .collect();
    for other in etcd.iter().filter(|other| other.text() != etcd[0].text()) {
        other
            .invalid(diagnostics, format!("it differs from {}", etcd[0].path))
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
            let download = download(&spec.get(section), architecture, diagnostics);
            settings.downloads.extend(
                download
                    .map(|download| (format!("{name}/{}", architecture.to_lowercase()), download)),
            );
        }
    }
    let versions = [
        ("etcd", etcd),
        ("containerd", spec.get("containerd.version").nonempty()),
        ("runc", spec.get("containerd.runc.version").nonempty()),
        ("cni-plugins", spec.get("assets.cniPluginsVersion")),
        ("coredns", spec.get("kubeDNS.version")),
    ];
    for (name, field) in &versions {
        // These projects number their releases as Kubernetes does.
        let version = field.parse::<KubernetesVersion>(diagnostics);
        settings
            .versions
            .extend(version.map(|version| (name.to_string(), version.to_string())));
    }

    let is_production = platform.is_some_and(|platform| !platform.traits().is_local);
    if is_production
        && settings.source.replace(AssetSource::Upstream) == Some(AssetSource::Packages)
    {
        source
            .invalid(
                diagnostics,
                "source `packages` is only available for local clusters",
            )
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
                .invalid(
                    diagnostics,
                    "this needs source upstream, but spec.assets.source is packages",
                )
                .hint("remove it, or set spec.assets.source to upstream");
        }
        if lockfile.is_none_or(|lockfile| lockfile.kubernetes_version != *version)
            && !catalog::is_packaged(version)
        {
            source
                .invalid(
                    diagnostics,
                    format!("source packages has no Kubernetes {version}"),
                )
                .hint(format!(
                    "the packaged versions are {}",
                    catalog::packaged_versions()
                ));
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
            .report(diagnostics, Code::Risky, message)
            .hint("remove it, to get a current CoreDNS");
    }
    let provider = spec.get("kubeDNS.provider");
    match provider.nonempty_text().as_deref() {
        None | Some("CoreDNS") => {}
        Some("KubeDNS") => {
            let message =
                "spec.kubeDNS.provider KubeDNS is obsolete: the cluster's DNS is always CoreDNS"
                    .into();
            provider
                .report(diagnostics, Code::Obsolete, message)
                .hint("use CoreDNS")
                .severity = Severity::Warning;
        }
        Some(_) => provider.invalid_with(
            diagnostics,
            "the only DNS provider is CoreDNS",
            "use CoreDNS",
        ),
    }
    settings
}

/// Makes `containerRegistry` or `containerProxy` the first mirror that containerd tries, in
/// `bases`, the settings that all groups inherit. Returns the URL of `containerRegistry`, to which
/// `windlass get assets --copy` copies images.
pub(super) fn registry(
    spec: &Field,
    bases: &mut [Base],
    diagnostics: &mut Diagnostics,
) -> Option<String> {
    let parse = |text: &str| {
        parse_url(&if text.contains("://") {
            text.to_owned()
        } else {
            format!("https://{text}")
        })
    };
    let [proxy, registry] = ["assets.containerProxy", "assets.containerRegistry"].map(|path| {
        let field = spec.get(path).nonempty();
        let url = field.parse_with(diagnostics, parse)?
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
                    diagnostics,
                    Code::NoEffect,
                    format!(
                        "{} has no effect on nodes, because you provide containerd's config yourself",
                        field.path
                    ),
                );
            }
            for mirrors in containerd.registry_mirrors.values_mut() { mirrors.insert(0, mirror.clone()); }
            containerd
                .registry_mirrors
                .entry("*".into())
                .or_insert(vec![mirror.clone()]);
        }
        Some(url)
    });
    if proxy.is_some() && registry.is_some() {
        spec.get("assets.containerProxy")
            .invalid(diagnostics, "it can't be combined with containerRegistry")
            .hint("remove one of the two");
    }
    registry
}
