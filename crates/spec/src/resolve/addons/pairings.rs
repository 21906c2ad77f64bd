//! Settings of addons that can't work, alone or together.

use std::net::IpAddr;

use serde_json::Value;

use super::super::field::Field;
use crate::addons::PodNetwork;
use crate::cluster::{Cloud, Network};
use crate::diagnostic::{Code, Diagnostics};
use crate::names::{KubernetesVersion, check_dns_name};

/// Each field, and the words that it takes. One with a comma in front takes several, with commas between.
#[rustfmt::skip]
const WORDS: [(&str, &str); 20] = [
    ("networking.calico.encapsulationMode", "ipip vxlan"),
    ("networking.calico.ipipMode", "CrossSubnet Always Never"),
    ("networking.calico.vxlanMode", "CrossSubnet Always Never"),
    ("networking.calico.awsSrcDstCheck", "Disable Enable DoNothing"),
    ("networking.calico.nftablesMode", "Enabled Disabled"),
    ("networking.calico.bpfExternalServiceMode", "Tunnel DSR"),
    ("networking.calico.bpfLogLevel", "Off Info Debug"),
    ("networking.calico.chainInsertMode", "insert append Insert Append"),
    ("networking.calico.iptablesBackend", "Auto Legacy NFT"),
    ("networking.cilium.encryptionType", "ipsec wireguard"),
    ("networking.cilium.ipam", "kubernetes eni"),
    ("networking.cilium.tunnel", "vxlan geneve disabled"),
    ("networking.cilium.identityAllocationMode", "crd"),
    ("networking.cilium.enablePolicy", "default always never"),
    ("networking.cilium.bpfLBAlgorithm", "random maglev"),
    ("networking.flannel.backend", "vxlan host-gw wireguard"),
    ("externalDns.provider", "external-dns dns-controller none"),
    ("cloudConfig.gcpPDCSIDriver.defaultStorageClassName", "standard-csi balanced-csi ssd-csi balanced-storage"),
    ("clusterAutoscaler.expander", ",random most-pods least-waste least-nodes price priority"),
    ("authentication.aws.backendMode", ",CRD MountedFile EKSConfigMap"),
];
const DETECTIONS: [&str; 6] = [
    "first-found",
    "kubernetes-internal-ip",
    "can-reach=",
    "interface=",
    "skip-interface=",
    "cidr=",
];

pub(super) fn check(
    spec: &Field,
    normal: &Value,
    cloud: Option<Cloud>,
    network: &Network,
    found: &mut Diagnostics,
) {
    for (path, words) in WORDS {
        let (field, allowed) = (
            spec.get(path),
            words.trim_start_matches(',').split(' ').collect::<Vec<_>>(),
        );
        let is_allowed = |text: &str| {
            text.split(|c| c == ',' && words.starts_with(','))
                .all(|word| allowed.contains(&word))
        };
        if let Some(text) = field.word().filter(|text| !is_allowed(text)) {
            field.invalid_with(
                found,
                format!("{text:?} is not known"),
                &format!("use one of {}", allowed.join(", ")),
            );
        }
    }
    let at = |path: &str| path.split('.').fold(normal, |value, key| &value[key]);
    let errors = [
        of_calico(&at, cloud, network),
        of_cilium(&at),
        of_the_rest(&at, network),
    ]
    .concat();
    for (_, path, cause, hint) in errors.into_iter().filter(|(is_so, ..)| *is_so) {
        spec.get(path).invalid(found, cause).hint(hint);
    }
    let (is_aws, has_disks) = (
        cloud == Some(Cloud::Aws),
        !matches!(cloud, Some(Cloud::Local | Cloud::Metal)),
    );
    let elsewhere = [
        (
            !is_aws && at("networking.cilium.ipam") == "eni",
            "networking.cilium.ipam",
            "aws",
        ),
        (
            !is_aws
                && at("networking.calico.awsSrcDstCheck")
                    .as_str()
                    .is_some_and(|mode| mode != "DoNothing"),
            "networking.calico.awsSrcDstCheck",
            "aws",
        ),
        (
            !is_aws && at("certManager.hostedZoneIDs")[0].is_string(),
            "certManager.hostedZoneIDs",
            "aws",
        ),
        (
            !is_aws && at("clusterAutoscaler.awsUseStaticInstanceList") == true,
            "clusterAutoscaler.awsUseStaticInstanceList",
            "aws",
        ),
        (
            is_aws && has_word(at("clusterAutoscaler.expander"), "price"),
            "clusterAutoscaler.expander",
            "gce",
        ),
        (
            !has_disks && at("snapshotController.installDefaultClass") == true,
            "snapshotController.installDefaultClass",
            "aws or gce",
        ),
        (
            !has_disks && at("cloudConfig.manageStorageClasses") == true,
            "cloudConfig.manageStorageClasses",
            "aws or gce",
        ),
    ];
    for (_, path, clouds) in elsewhere.into_iter().filter(|(is_so, ..)| *is_so) {
        spec.get(path)
            .report(
                found,
                Code::Unsupported,
                format!("this value of spec.{path} needs cloud {clouds}"),
            )
            .hint("remove it");
    }
    check_dns(&spec.get("kubeDNS"), network, found);
}

/// Whether it is so, the field to blame, the cause and the hint.
type Rule = (bool, &'static str, &'static str, &'static str);
type At<'a> = dyn Fn(&str) -> &'a Value + 'a;

fn has_word(list: &Value, word: &str) -> bool {
    list.as_str()
        .is_some_and(|text| text.split(',').any(|own| own == word))
}

#[rustfmt::skip]
fn of_calico(at: &At, cloud: Option<Cloud>, network: &Network) -> Vec<Rule> {
    let own = at("networking.calico");
    let (is_bpf, is_vxlan, proxy) = (own["bpfEnabled"] == true, own["encapsulationMode"] == "vxlan", at("kubeProxy"));
    let is_used = |mode: &Value| mode.is_string() && mode != "Never";
    let mode = &own[if is_vxlan { "vxlanMode" } else { "ipipMode" }];
    let is_always = mode == "Always" || (mode.is_null() && own["crossSubnet"] == false);
    let is_nftables = proxy["proxyMode"].is_null() || proxy["proxyMode"] == "nftables";
    let version = own["version"].as_str().map(|text| text.parse::<KubernetesVersion>().ok().filter(|version| version.line() >= (3, 32)));
    let is_detection = |text: &str| DETECTIONS.iter().any(|known| text == *known || (known.ends_with('=') && text.starts_with(known)));
    vec![
        (is_bpf && proxy["enabled"] == true, "networking.calico.bpfEnabled", "the eBPF data plane takes kube-proxy's place", "remove spec.kubeProxy.enabled"),
        (network.provider == PodNetwork::Calico && !is_bpf && proxy["enabled"] == false, "kubeProxy.enabled", "without it no Service works", "set spec.networking.calico.bpfEnabled"),
        (!is_bpf && own["bpfExternalServiceMode"] == "DSR", "networking.calico.bpfExternalServiceMode", "DSR is a mode of the eBPF data plane", "set bpfEnabled"),
        (is_vxlan && is_used(&own["ipipMode"]), "networking.calico.ipipMode", "the encapsulation is vxlan", "use vxlanMode"),
        (!is_vxlan && is_used(&own["vxlanMode"]), "networking.calico.vxlanMode", "the encapsulation is ipip", "set encapsulationMode to vxlan"),
        (own["crossSubnet"].as_bool().is_some_and(|is_so| is_so == is_always), "networking.calico.crossSubnet", "ipipMode or vxlanMode says otherwise", "remove it"),
        (cloud == Some(Cloud::Aws) && own["awsSrcDstCheck"] == "Enable" && !is_always, "networking.calico.awsSrcDstCheck", "AWS would drop the pods' packets within a subnet", "use Disable, or encapsulate Always"),
        (!is_bpf && own["nftablesMode"].is_string() && (own["nftablesMode"] == "Enabled") != is_nftables, "networking.calico.nftablesMode", "Calico and kube-proxy must both use nftables, or neither", "remove it, and set spec.kubeProxy.proxyMode"),
        (version.is_some_and(|version| version.is_none()), "networking.calico.version", "it must be a whole version, from v3.32.0", "remove it"),
        (own["ipv4AutoDetectionMethod"].as_str().is_some_and(|text| !is_detection(text)), "networking.calico.ipv4AutoDetectionMethod", "Calico has no such method", "use first-found, kubernetes-internal-ip, can-reach=, interface=, skip-interface= or cidr="),
        (own["typhaPrometheusMetricsPort"].is_number() && own["typhaPrometheusMetricsEnabled"] != true, "networking.calico.typhaPrometheusMetricsPort", "the metrics are off", "set typhaPrometheusMetricsEnabled"),
    ]
}

#[rustfmt::skip]
fn of_cilium(at: &At) -> Vec<Rule> {
    let (own, proxy) = (at("networking.cilium"), &at("kubeProxy")["enabled"]);
    let (replaces, is_eni) = (own["enableNodePort"] == true || proxy == false, own["ipam"] == "eni");
    let (is_native, is_encrypted) = (is_eni || own["tunnel"] == "disabled", own["enableEncryption"] == true);
    let (serves, replace) = (own["ingress"]["enabled"] == true || own["gatewayAPI"]["enabled"] == true, "set enableNodePort");
    vec![
        (own["enableNodePort"] == true && proxy == true, "networking.cilium.enableNodePort", "Cilium then takes kube-proxy's place", "remove spec.kubeProxy.enabled"),
        (own["enableNodePort"] == false && proxy == false, "kubeProxy.enabled", "without it no Service works", "set spec.networking.cilium.enableNodePort"),
        (own["enableRemoteNodeIdentity"] == false, "networking.cilium.enableRemoteNodeIdentity", "Cilium can no longer turn it off", "remove it"),
        (own["encryptionType"].is_string() && !is_encrypted, "networking.cilium.encryptionType", "encryption is off", "set enableEncryption"),
        (own["nodeEncryption"] == true && !(is_encrypted && own["encryptionType"] == "wireguard"), "networking.cilium.nodeEncryption", "it needs WireGuard", "set enableEncryption, and encryptionType to wireguard"),
        (is_eni && own["tunnel"].as_str().is_some_and(|tunnel| tunnel != "disabled"), "networking.cilium.tunnel", "addresses of the VPC need no tunnel", "remove it"),
        (own["autoDirectNodeRoutes"] == true && !is_native, "networking.cilium.autoDirectNodeRoutes", "the traffic goes through a tunnel", "set tunnel to disabled"),
        (own["enableBPFMasquerade"] == true && !replaces, "networking.cilium.enableBPFMasquerade", "it needs Cilium in kube-proxy's place", replace),
        (serves && !replaces, "networking.cilium", "Ingress and the Gateway API need Cilium in kube-proxy's place", replace),
        (serves && own["enableL7Proxy"] == false, "networking.cilium.enableL7Proxy", "Ingress and the Gateway API need it", "remove it"),
        (own["bpfLBSockHostNSOnly"] == true && own["bpfLBSock"] != true, "networking.cilium.bpfLBSockHostNSOnly", "bpfLBSock is off", "set bpfLBSock"),
        (own["clusterID"].as_u64() > Some(0) && own["clusterName"].is_null(), "networking.cilium.clusterID", "a cluster with an id needs a name", "set clusterName"),
        (own["hubble"]["metrics"][0].is_string() && own["hubble"]["enabled"] != true, "networking.cilium.hubble.metrics", "Hubble is off", "set hubble.enabled"),
    ]
}

#[rustfmt::skip]
fn of_the_rest(at: &At, network: &Network) -> Vec<Rule> {
    let (handler, scaler, logs, login) = (at("nodeTerminationHandler"), at("clusterAutoscaler"), at("logShipper"), at("authentication.aws"));
    let needs_proxy = matches!(network.provider, PodNetwork::Flannel | PodNetwork::AmazonVpc);
    let needs_ranges = network.provider == PodNetwork::Flannel || (network.provider == PodNetwork::Cilium && at("networking.cilium.ipam") != "eni");
    let has_queue = handler["enableSQSTerminationDraining"] != false;
    let has_name = logs["output"].as_object().is_some_and(|keys| keys.keys().any(|key| key.eq_ignore_ascii_case("name")));
    let mappings = login["identityMappings"].as_array().map_or(&[][..], Vec::as_slice);
    let priorities = scaler["customPriorityExpanderConfig"].as_object();
    vec![
        (needs_proxy && at("kubeProxy.enabled") == false, "kubeProxy.enabled", "this pod network serves no Service by itself", "remove it"),
        (needs_ranges && at("kubeControllerManager.allocateNodeCIDRs") == false, "kubeControllerManager.allocateNodeCIDRs", "this pod network needs a range for each node", "remove it"),
        (at("kubeDNS.nodeLocalDNS.enabled") == true && at("kubelet.clusterDNS").as_str().is_some_and(|own| own != at("kubeDNS.nodeLocalDNS.localIP").as_str().unwrap_or("169.254.20.10")),
            "kubelet.clusterDNS", "pods would not ask the node's own cache", "remove it"),
        (at("metricsServer.enabled") == true && at("kubelet.authenticationTokenWebhook") == false, "kubelet.authenticationTokenWebhook", "metrics-server logs in to kubelets by token", "remove it"),
        (has_queue && handler["enableRebalanceMonitoring"] == true && handler["enableRebalanceDraining"] != true, "nodeTerminationHandler.enableRebalanceMonitoring", "with a queue, the handler drains on every notice", "set enableRebalanceDraining, or enableSQSTerminationDraining to false"),
        (priorities.is_some_and(|all| !all.is_empty()) && !has_word(&scaler["expander"], "priority"), "clusterAutoscaler.customPriorityExpanderConfig", "the expander is not priority", "set expander to priority"),
        (priorities.is_some_and(|all| all.keys().any(|key| key.parse::<u32>().is_err())), "clusterAutoscaler.customPriorityExpanderConfig", "each key must be a whole number", "write the priority as the key"),
        (logs["enabled"] == true && !has_name, "logShipper", "its output needs a name", "add output, with the name and keys of a Fluent Bit output"),
        (!mappings.is_empty() && !has_word(&login["backendMode"], "CRD"), "authentication.aws.identityMappings", "only the backend CRD reads them", "add CRD to backendMode"),
        (mappings.iter().any(|own| own["arn"].is_null() || own["username"].is_null()), "authentication.aws.identityMappings", "each needs an arn and a username", "add them"),
        (login.is_object() && at("kubeAPIServer.authenticationTokenWebhookConfigFile").is_string(), "kubeAPIServer.authenticationTokenWebhookConfigFile", "the API server takes one such webhook, and spec.authentication.aws is another", "remove one"),
        (at("certManager.nameservers")[3].is_string(), "certManager.nameservers", "a pod takes at most three", "remove some"),
    ]
}

fn check_dns(section: &Field, network: &Network, found: &mut Diagnostics) {
    for (key, own) in [
        ("domain", network.dns_domain.clone()),
        ("serverIP", network.dns_service().to_string()),
    ] {
        if section.get(key).word().is_some_and(|text| text != own) {
            section.get(key).invalid_with(
                found,
                format!("the cluster's is {own}"),
                "remove it; spec.clusterDNSDomain and spec.serviceClusterIPRange decide these",
            );
        }
    }
    let server = |text: &str| {
        text.parse::<IpAddr>()
            .map(drop)
            .or(text.parse::<std::net::SocketAddr>().map(drop))
            .or(Err("this is not an address"))
    };
    let stubs = section.get("stubDomains").entries();
    for (domain, servers) in &stubs {
        if check_dns_name(domain.trim_end_matches('.'), 253).is_err() || servers.items().is_empty()
        {
            servers.invalid(found, "it needs a domain's name, and at least one server");
        }
    }
    let lists = stubs
        .iter()
        .map(|(_, servers)| servers.clone())
        .chain([section.get("upstreamNameservers")]);
    lists
        .flat_map(|list| list.items())
        .for_each(|item| _ = item.parse_with(found, server));
    let local = section.get("nodeLocalDNS.localIP");
    local
        .word()
        .and_then(|_| local.parse::<std::net::Ipv4Addr>(found));
    for (whole, parts) in [
        ("externalCoreFile", ["stubDomains", "upstreamNameservers"]),
        (
            "nodeLocalDNS.externalCoreFile",
            [
                "nodeLocalDNS.additionalConfig",
                "nodeLocalDNS.forwardToKubeDNS",
            ],
        ),
    ] {
        for part in parts
            .map(|path| section.get(path))
            .iter()
            .filter(|part| part.is_set() && section.get(whole).word().is_some())
        {
            part.report(
                found,
                Code::NoEffect,
                format!("{} has no effect beside externalCoreFile", part.path),
            );
        }
    }
    if section.get("affinity").is_set() && !section.get("affinity").value().is_object() {
        section
            .get("affinity")
            .invalid(found, "it must be a mapping");
    }
}
