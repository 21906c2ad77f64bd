//! The tables of `get versions`.

use windlass_ops::manifest::{Recommendations, Versions};

use super::text::{or_dash, table};

fn minors(recommendations: &Recommendations) -> String {
    let header = [
        "MINOR",
        "STATUS",
        "RECOMMENDED",
        "END OF LIFE",
        "SUPPORT",
        "ETCD",
        "CONTAINERD",
        "RUNC",
        "CNI",
        "COREDNS",
        "HELM",
    ];
    let rows = recommendations.minors.iter().map(|minor| {
        let is_default =
            minor.recommended.is_some() && minor.recommended == recommendations.default;
        let components = &minor.components;
        [
            minor.minor.clone(),
            if minor.tested { "tested" } else { "known" }.to_owned(),
            or_dash(minor.recommended.as_ref()) + if is_default { " (default)" } else { "" },
            minor.end_of_life.to_string(),
            minor.support.to_string(),
            components.etcd.clone(),
            components.containerd.clone(),
            components.runc.clone(),
            components.cni_plugins.clone(),
            components.coredns.clone(),
            components.helm.clone(),
        ]
    });
    table(header, rows)
}

pub fn versions(versions: &Versions) -> String {
    let mut sections = Vec::new();
    if let Some(locked) = &versions.locked {
        let components = &locked.components;
        sections.push(format!(
            "The cluster has Kubernetes {}, etcd {}, containerd {}, runc {}, CNI plugins {}, \
             CoreDNS {} and Helm {}.\n",
            locked.kubernetes,
            components.etcd,
            components.containerd,
            components.runc,
            components.cni_plugins,
            components.coredns,
            components.helm
        ));
    }
    let title = match &versions.cluster {
        Some(name) => format!("Versions available to cluster {name}"),
        None => "On AWS, GCE and SSH hosts".to_owned(),
    };
    sections.push(format!("{title}:\n{}", minors(&versions.recommendations)));
    if let Some(local) = &versions.local {
        sections.push(format!("In local clusters:\n{}", minors(local)));
    }
    let booted: Vec<String> = versions.booted.iter().map(ToString::to_string).collect();
    sections.push(format!(
        "The tests boot Kubernetes {}, with the components that a local cluster gets for them.\n\
         The other versions in this list are untested.\n",
        booted.join(", ")
    ));

    let images = versions.images.iter().map(|listed| {
        let image = listed.image;
        [
            image.name.clone(),
            image.platform.to_string(),
            image.end_of_life.to_string(),
            listed.support.to_string(),
        ]
    });
    sections.push(table(["IMAGE", "CLOUD", "END OF LIFE", "SUPPORT"], images));

    let managed = &versions.managed;
    let offers = managed.offers.iter().map(|listed| {
        [
            listed.offer.platform.to_string(),
            listed.minor.clone(),
            listed.offer.until.to_string(),
            listed.support.to_string(),
            or_dash(listed.offer.extended_until),
        ]
    });
    sections.push(format!(
        "{}As of {}, from {}. `kubernetesVersion: portable` currently means {}.",
        table(
            ["MANAGED", "MINOR", "UNTIL", "SUPPORT", "PAID UNTIL"],
            offers
        ),
        managed.as_of,
        managed.source,
        managed.portable
    ));
    sections.join("\n")
}
