//! Lists the registries for which kubelet uses the ECR credentials of the machine's IAM role.

use crate::diagnostic::{Code, Diagnostics};
use crate::manifest::Field;
use crate::settings::NodeSettings;

const ECR: [&str; 3] = [
    "*.dkr.ecr.*.amazonaws.com",
    "*.dkr.ecr.*.amazonaws.com.cn",
    "*.dkr.ecr-fips.*.amazonaws.com",
];

/// Returns the registries as kubelet's match patterns. `sections` are the `containerd` sections of
/// the group and of the cluster.
pub(super) fn in_ecr(
    settings: &NodeSettings,
    sections: [&Field; 2],
    diagnostics: &mut Diagnostics,
) -> Vec<String> {
    let mut registries = ECR.map(String::from).to_vec();
    let field = sections
        .into_iter()
        .map(|section| section.get("useECRCredentialsForMirrors"))
        .find(Field::is_set);
    let Some(field) = field.filter(|field| field.boolean() == Some(true)) else {
        return registries;
    };
    if settings.containerd.registry_mirrors.is_empty() {
        field.report(
            diagnostics,
            Code::NoEffect,
            format!("{} has no effect without registryMirrors", field.path),
        );
    }
    for registry in settings.containerd.registry_mirrors.keys() {
        // In kubelet's patterns, `*` matches only one label of a host name, so "every registry"
        // needs a pattern for each length.
        let max_labels = if registry == "*" { 6 } else { 1 };
        registries.extend((1..=max_labels).map(|parts| vec![registry.as_str(); parts].join(".")));
    }
    registries
}
