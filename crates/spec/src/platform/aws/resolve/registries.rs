//! The registries from which kubelet pulls with the login that the machine's role gets from ECR.

use crate::diagnostic::{Code, Diagnostics};
use crate::manifest::Field;
use crate::settings::NodeSettings;

const ECR: [&str; 3] = [
    "*.dkr.ecr.*.amazonaws.com",
    "*.dkr.ecr.*.amazonaws.com.cn",
    "*.dkr.ecr-fips.*.amazonaws.com",
];

/// The registries that get the login for ECR. `sections` are the group's and the cluster's.
pub(super) fn in_ecr(
    settings: &NodeSettings,
    sections: [&Field; 2],
    found: &mut Diagnostics,
) -> Vec<String> {
    let mut registries = ECR.map(String::from).to_vec();
    let field = sections
        .into_iter()
        .map(|section| section.get("useECRCredentialsForMirrors"))
        .find(Field::is_set);
    let Some(field) = field.filter(|field| field.flag() == Some(true)) else {
        return registries;
    };
    if settings.containerd.registry_mirrors.is_empty() {
        field.report(
            found,
            Code::NoEffect,
            format!("{} has no effect without registryMirrors", field.path),
        );
    }
    for registry in settings.containerd.registry_mirrors.keys() {
        // For kubelet a star stands for one part of a name.
        let most_parts = if registry == "*" { 6 } else { 1 };
        registries.extend((1..=most_parts).map(|parts| vec![registry.as_str(); parts].join(".")));
    }
    registries
}

