//! Which addons are switched on.

mod items;
mod metadata_policy;
mod pairings;

use std::collections::BTreeSet;

use super::field::Field;
use crate::addons::{Addons, PodNetwork};
use crate::cluster::{Cloud, Group, Network};
use crate::diagnostic::{Code, Diagnostics, Severity};

const ANY: &[Cloud] = &[Cloud::Local, Cloud::Metal, Cloud::Aws, Cloud::Gce];
const CLOUDS: &[Cloud] = &[Cloud::Aws, Cloud::Gce];
const AWS: &[Cloud] = &[Cloud::Aws];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Switch {
    Network(PodNetwork),
    /// Off without `enabled`.
    Enabled,
    /// On, on its clouds, unless `enabled` is false.
    Default,
    /// On if the section is there.
    Present,
    Provider,
}

/// Each section, what switches it on, where it can run, and its releases.
#[rustfmt::skip]
const SECTIONS: [(&str, Switch, &[Cloud], &[&str]); 21] = [
    ("networking.calico", Switch::Network(PodNetwork::Calico), ANY, &["calico-crds", "calico"]),
    ("networking.cilium", Switch::Network(PodNetwork::Cilium), ANY, &["cilium"]),
    ("networking.amazonvpc", Switch::Network(PodNetwork::AmazonVpc), AWS, &["aws-vpc-cni"]),
    ("networking.flannel", Switch::Network(PodNetwork::Flannel), ANY, &["flannel"]),
    ("kubeDNS.nodeLocalDNS", Switch::Enabled, ANY, &["node-local-dns"]),
    ("metricsServer", Switch::Enabled, ANY, &["metrics-server"]),
    ("clusterAutoscaler", Switch::Enabled, CLOUDS, &["cluster-autoscaler"]),
    ("nodeTerminationHandler", Switch::Default, AWS, &["aws-node-termination-handler"]),
    ("nodeProblemDetector", Switch::Enabled, ANY, &["node-problem-detector"]),
    ("certManager", Switch::Enabled, ANY, &["cert-manager"]),
    ("snapshotController", Switch::Enabled, ANY, &["snapshot-controller"]),
    ("externalDns", Switch::Provider, CLOUDS, &["external-dns"]),
    ("containerd.nvidiaGPU", Switch::Enabled, CLOUDS, &["gpu-operator"]),
    ("logShipper", Switch::Enabled, ANY, &["fluent-bit", "fluent-bit-events"]),
    ("cloudControllerManager", Switch::Default, CLOUDS, &["cloud-controller-manager"]),
    ("cloudConfig.awsEBSCSIDriver", Switch::Default, AWS, &["aws-ebs-csi-driver"]),
    ("cloudConfig.gcpPDCSIDriver", Switch::Default, &[Cloud::Gce], &["gcp-pd-csi-driver"]),
    ("cloudConfig.gceIngressController", Switch::Enabled, &[Cloud::Gce], &["gce-ingress-controller"]),
    ("awsLoadBalancerController", Switch::Enabled, AWS, &["aws-load-balancer-controller"]),
    ("podIdentityWebhook", Switch::Enabled, AWS, &["pod-identity-webhook"]),
    ("authentication.aws", Switch::Present, AWS, &["aws-iam-authenticator"]),
];
/// The fields that say whether an addon is on, and so are of use while it is off.
const SWITCHES: [&str; 4] = ["enabled", "managed", "disable", "provider"];

/// The sections whose charts or images come from outside.
pub(crate) fn sections() -> impl Iterator<Item = &'static str> {
    SECTIONS.iter().map(|(path, ..)| *path)
}

pub(super) fn resolve(
    spec: &Field,
    cloud: Option<Cloud>,
    network: &Network,
    groups: &[(Group, Field)],
    registry: Option<String>,
    found: &mut Diagnostics,
) -> Addons {
    let mut enabled = BTreeSet::new();
    for (path, switch, clouds, releases) in SECTIONS {
        let (section, fits) = (
            spec.get(path),
            cloud.is_none_or(|cloud| clouds.contains(&cloud)),
        );
        let is_on = match switch {
            Switch::Network(provider) => network.provider == provider,
            Switch::Enabled => section.get("enabled").flag() == Some(true),
            Switch::Default => section
                .get("enabled")
                .flag()
                .unwrap_or(fits || section.is_set()),
            Switch::Present => section.is_set(),
            Switch::Provider => {
                section.get("provider").text().as_deref() == Some("external-dns")
                    && section.get("disable").flag() != Some(true)
            }
        } && section.get("managed").flag() != Some(false);
        if is_on && fits {
            enabled.extend(releases);
        } else if is_on {
            let names = clouds
                .iter()
                .map(Cloud::to_string)
                .collect::<Vec<_>>()
                .join(" or ");
            section
                .report(
                    found,
                    Code::Unsupported,
                    format!("{} needs cloud {names}", section.path),
                )
                .hint("remove it");
        } else if !matches!(switch, Switch::Network(_)) {
            for (_, field) in section
                .entries()
                .iter()
                .filter(|(key, field)| field.is_set() && !SWITCHES.contains(&key.as_str()))
            {
                field.report(
                    found,
                    Code::NoEffect,
                    format!(
                        "{} has no effect, because {} is not installed",
                        field.path, releases[0]
                    ),
                );
            }
        }
    }
    let provider = spec.get("externalDns.provider");
    if provider.text().as_deref() == Some("dns-controller") {
        let message = format!(
            "{} dns-controller is obsolete: nodes find the API without DNS, and nothing is installed",
            provider.path
        );
        provider
            .report(found, Code::Obsolete, message)
            .hint("use external-dns for the records of Services and Ingresses")
            .severity = Severity::Warning;
    }
    let cilium = spec.get("networking.cilium");
    if cilium.get("enableEncryption").flag() == Some(true)
        && cilium.get("encryptionType").text().as_deref() != Some("wireguard")
    {
        enabled.insert("cilium-keys");
    }
    let normal = spec.normal("Cluster");
    pairings::check(spec, &normal, cloud, network, found);
    let mut addons = Addons {
        items: items::resolve(
            &spec.get("addons"),
            &enabled,
            network,
            &spec.get("networking.cni"),
            found,
        ),
        groups: groups
            .iter()
            .map(|(group, spec)| (group.name.clone(), spec.normal("InstanceGroup")))
            .collect(),
        spec: normal,
        enabled,
        registry,
        id: String::new(),
        dns_owner: None,
    };
    if metadata_policy::is_wanted(&addons, cloud, network.provider) {
        addons.enabled.insert(Addons::METADATA_POLICY);
    }
    addons
}
