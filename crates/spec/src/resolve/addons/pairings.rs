//! Settings of addons that can't work, alone or together.

use std::net::IpAddr;

use serde_json::Value;

use crate::addons::{AddonFeature, AddonSection};
use crate::diagnostic::{Code, Diagnostics};
use crate::manifest::Field;
use crate::names::{KubernetesVersion, alternatives, check_dns_name};
use crate::network::{Network, PodNetwork};
use crate::platform::Platform;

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
    platform: Option<Platform>,
    network: &Network,
    found: &mut Diagnostics,
) {
    for (path, words) in WORDS {
        let field = spec.get(path);
        let allowed = words.trim_start_matches(',').split(' ').collect::<Vec<_>>();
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
        of_calico(&at, platform, network),
        of_cilium(&at),
        of_the_rest(&at, network),
    ]
    .concat();
    for (_, path, cause, hint) in errors.into_iter().filter(|(is_so, ..)| *is_so) {
        spec.get(path).invalid(found, cause).hint(hint);
    }
    if let Some(platform) = platform {
        check_features(spec, &at, platform, found);
    }
    check_dns(&spec.get("kubeDNS"), network, found);
}

/// Reports the settings that need another platform.
fn check_features(spec: &Field, at: &At, platform: Platform, found: &mut Diagnostics) {
    // Where the autoscaler can't run at all, its whole section is reported instead.
    let has_autoscaler = platform.runs_addon(AddonSection::CLUSTER_AUTOSCALER);
    let is_true = |value: &Value| value == true;
    let uses: [(AddonFeature, &str, &Test); 7] = [
        (AddonFeature::CiliumEni, "networking.cilium.ipam", &|ipam| {
            ipam == "eni"
        }),
        (
            AddonFeature::CalicoSourceDestinationCheck,
            "networking.calico.awsSrcDstCheck",
            &|mode| mode.is_string() && mode != "DoNothing",
        ),
        (
            AddonFeature::CertManagerHostedZones,
            "certManager.hostedZoneIDs",
            &|zones| zones[0].is_string(),
        ),
        (
            AddonFeature::AutoscalerStaticInstanceList,
            "clusterAutoscaler.awsUseStaticInstanceList",
            &is_true,
        ),
        (
            AddonFeature::AutoscalerPriceExpander,
            "clusterAutoscaler.expander",
            &|expanders| has_autoscaler && has_word(expanders, "price"),
        ),
        (
            AddonFeature::StorageClasses,
            "snapshotController.installDefaultClass",
            &is_true,
        ),
        (
            AddonFeature::StorageClasses,
            "cloudConfig.manageStorageClasses",
            &is_true,
        ),
    ];
    for (feature, path, is_used) in uses {
        if is_used(at(path)) && !platform.has_addon_feature(feature) {
            let others = alternatives(
                Platform::ALL
                    .iter()
                    .filter(|other| other.has_addon_feature(feature)),
            );
            spec.get(path)
                .report(
                    found,
                    Code::Unsupported,
                    format!("this value of spec.{path} needs cloud {others}"),
                )
                .hint("remove it");
        }
    }
}

/// Whether it is so, the field to blame, the cause and the hint.
type Rule = (bool, &'static str, &'static str, &'static str);
type Test<'a> = dyn Fn(&Value) -> bool + 'a;
type At<'a> = dyn Fn(&str) -> &'a Value + 'a;

fn has_word(list: &Value, word: &str) -> bool {
    list.as_str()
        .is_some_and(|text| text.split(',').any(|listed| listed == word))
}

#[rustfmt::skip]
fn of_calico(at: &At, platform: Option<Platform>, network: &Network) -> Vec<Rule> {
    let calico = at("networking.calico");
    let is_bpf = calico["bpfEnabled"] == true;
    let is_vxlan = calico["encapsulationMode"] == "vxlan";
    let proxy = at("kubeProxy");
    let is_used = |mode: &Value| mode.is_string() && mode != "Never";
    let mode = &calico[if is_vxlan { "vxlanMode" } else { "ipipMode" }];
    let is_always = mode == "Always" || (mode.is_null() && calico["crossSubnet"] == false);
    let is_nftables = proxy["proxyMode"].is_null() || proxy["proxyMode"] == "nftables";
    let version = calico["version"].as_str().map(|text| text.parse::<KubernetesVersion>().ok().filter(|version| version.line() >= (3, 32)));
    let is_detection = |text: &str| DETECTIONS.iter().any(|known| text == *known || (known.ends_with('=') && text.starts_with(known)));
    vec![
        (is_bpf && proxy["enabled"] == true, "networking.calico.bpfEnabled", "the eBPF data plane takes kube-proxy's place", "remove spec.kubeProxy.enabled"),
        (network.provider == PodNetwork::Calico && !is_bpf && proxy["enabled"] == false, "kubeProxy.enabled", "without it no Service works", "set spec.networking.calico.bpfEnabled"),
        (!is_bpf && calico["bpfExternalServiceMode"] == "DSR", "networking.calico.bpfExternalServiceMode", "DSR is a mode of the eBPF data plane", "set bpfEnabled"),
        (is_vxlan && is_used(&calico["ipipMode"]), "networking.calico.ipipMode", "the encapsulation is vxlan", "use vxlanMode"),
        (!is_vxlan && is_used(&calico["vxlanMode"]), "networking.calico.vxlanMode", "the encapsulation is ipip", "set encapsulationMode to vxlan"),
        (calico["crossSubnet"].as_bool().is_some_and(|is_so| is_so == is_always), "networking.calico.crossSubnet", "ipipMode or vxlanMode says otherwise", "remove it"),
        (platform.is_some_and(|platform| platform.has_addon_feature(AddonFeature::CalicoSourceDestinationCheck)) && calico["awsSrcDstCheck"] == "Enable" && !is_always, "networking.calico.awsSrcDstCheck", "AWS would drop the pods' packets within a subnet", "use Disable, or encapsulate Always"),
        (!is_bpf && calico["nftablesMode"].is_string() && (calico["nftablesMode"] == "Enabled") != is_nftables, "networking.calico.nftablesMode", "Calico and kube-proxy must both use nftables, or neither", "remove it, and set spec.kubeProxy.proxyMode"),
        (version.is_some_and(|version| version.is_none()), "networking.calico.version", "it must be a whole version, from v3.32.0", "remove it"),
        (calico["ipv4AutoDetectionMethod"].as_str().is_some_and(|text| !is_detection(text)), "networking.calico.ipv4AutoDetectionMethod", "Calico has no such method", "use first-found, kubernetes-internal-ip, can-reach=, interface=, skip-interface= or cidr="),
        (calico["typhaPrometheusMetricsPort"].is_number() && calico["typhaPrometheusMetricsEnabled"] != true, "networking.calico.typhaPrometheusMetricsPort", "the metrics are off", "set typhaPrometheusMetricsEnabled"),
    ]
}

#[rustfmt::skip]
fn of_cilium(at: &At) -> Vec<Rule> {
    let cilium = at("networking.cilium");
    let proxy = &at("kubeProxy")["enabled"];
    let replaces = cilium["enableNodePort"] == true || proxy == false;
    let is_eni = cilium["ipam"] == "eni";
    let is_native = is_eni || cilium["tunnel"] == "disabled";
    let is_encrypted = cilium["enableEncryption"] == true;
    let serves = cilium["ingress"]["enabled"] == true || cilium["gatewayAPI"]["enabled"] == true;
    let replace = "set enableNodePort";
    vec![
        (cilium["enableNodePort"] == true && proxy == true, "networking.cilium.enableNodePort", "Cilium then takes kube-proxy's place", "remove spec.kubeProxy.enabled"),
        (cilium["enableNodePort"] == false && proxy == false, "kubeProxy.enabled", "without it no Service works", "set spec.networking.cilium.enableNodePort"),
        (cilium["enableRemoteNodeIdentity"] == false, "networking.cilium.enableRemoteNodeIdentity", "Cilium can no longer turn it off", "remove it"),
        (cilium["encryptionType"].is_string() && !is_encrypted, "networking.cilium.encryptionType", "encryption is off", "set enableEncryption"),
        (cilium["nodeEncryption"] == true && !(is_encrypted && cilium["encryptionType"] == "wireguard"), "networking.cilium.nodeEncryption", "it needs WireGuard", "set enableEncryption, and encryptionType to wireguard"),
        (is_eni && cilium["tunnel"].as_str().is_some_and(|tunnel| tunnel != "disabled"), "networking.cilium.tunnel", "addresses of the VPC need no tunnel", "remove it"),
        (cilium["autoDirectNodeRoutes"] == true && !is_native, "networking.cilium.autoDirectNodeRoutes", "the traffic goes through a tunnel", "set tunnel to disabled"),
        (cilium["enableBPFMasquerade"] == true && !replaces, "networking.cilium.enableBPFMasquerade", "it needs Cilium in kube-proxy's place", replace),
        (serves && !replaces, "networking.cilium", "Ingress and the Gateway API need Cilium in kube-proxy's place", replace),
        (serves && cilium["enableL7Proxy"] == false, "networking.cilium.enableL7Proxy", "Ingress and the Gateway API need it", "remove it"),
        (cilium["bpfLBSockHostNSOnly"] == true && cilium["bpfLBSock"] != true, "networking.cilium.bpfLBSockHostNSOnly", "bpfLBSock is off", "set bpfLBSock"),
        (cilium["clusterID"].as_u64() > Some(0) && cilium["clusterName"].is_null(), "networking.cilium.clusterID", "a cluster with an id needs a name", "set clusterName"),
        (cilium["hubble"]["metrics"][0].is_string() && cilium["hubble"]["enabled"] != true, "networking.cilium.hubble.metrics", "Hubble is off", "set hubble.enabled"),
    ]
}

#[rustfmt::skip]
fn of_the_rest(at: &At, network: &Network) -> Vec<Rule> {
    let handler = at("nodeTerminationHandler");
    let scaler = at("clusterAutoscaler");
    let logs = at("logShipper");
    let login = at("authentication.aws");
    let needs_proxy = matches!(network.provider, PodNetwork::Flannel | PodNetwork::AmazonVpc);
    let needs_ranges = network.provider == PodNetwork::Flannel || (network.provider == PodNetwork::Cilium && at("networking.cilium.ipam") != "eni");
    let has_queue = handler["enableSQSTerminationDraining"] != false;
    let has_name = logs["output"].as_object().is_some_and(|keys| keys.keys().any(|key| key.eq_ignore_ascii_case("name")));
    let mappings = login["identityMappings"].as_array().map_or(&[][..], Vec::as_slice);
    let priorities = scaler["customPriorityExpanderConfig"].as_object();
    vec![
        (needs_proxy && at("kubeProxy.enabled") == false, "kubeProxy.enabled", "this pod network serves no Service by itself", "remove it"),
        (needs_ranges && at("kubeControllerManager.allocateNodeCIDRs") == false, "kubeControllerManager.allocateNodeCIDRs", "this pod network needs a range for each node", "remove it"),
        (at("kubeDNS.nodeLocalDNS.enabled") == true && at("kubelet.clusterDNS").as_str().is_some_and(|server| server != at("kubeDNS.nodeLocalDNS.localIP").as_str().unwrap_or("169.254.20.10")),
            "kubelet.clusterDNS", "pods would not ask the node's own cache", "remove it"),
        (at("metricsServer.enabled") == true && at("kubelet.authenticationTokenWebhook") == false, "kubelet.authenticationTokenWebhook", "metrics-server logs in to kubelets by token", "remove it"),
        (has_queue && handler["enableRebalanceMonitoring"] == true && handler["enableRebalanceDraining"] != true, "nodeTerminationHandler.enableRebalanceMonitoring", "with a queue, the handler drains on every notice", "set enableRebalanceDraining, or enableSQSTerminationDraining to false"),
        (priorities.is_some_and(|all| !all.is_empty()) && !has_word(&scaler["expander"], "priority"), "clusterAutoscaler.customPriorityExpanderConfig", "the expander is not priority", "set expander to priority"),
        (priorities.is_some_and(|all| all.keys().any(|key| key.parse::<u32>().is_err())), "clusterAutoscaler.customPriorityExpanderConfig", "each key must be a whole number", "write the priority as the key"),
        (logs["enabled"] == true && !has_name, "logShipper", "its output needs a name", "add output, with the name and keys of a Fluent Bit output"),
        (!mappings.is_empty() && !has_word(&login["backendMode"], "CRD"), "authentication.aws.identityMappings", "only the backend CRD reads them", "add CRD to backendMode"),
        (mappings.iter().any(|mapping| mapping["arn"].is_null() || mapping["username"].is_null()), "authentication.aws.identityMappings", "each needs an arn and a username", "add them"),
        (login.is_object() && at("kubeAPIServer.authenticationTokenWebhookConfigFile").is_string(), "kubeAPIServer.authenticationTokenWebhookConfigFile", "the API server takes one such webhook, and spec.authentication.aws is another", "remove one"),
        (at("certManager.nameservers")[3].is_string(), "certManager.nameservers", "a pod takes at most three", "remove some"),
    ]
}

fn check_dns(section: &Field, network: &Network, found: &mut Diagnostics) {
    for (key, actual) in [
        ("domain", network.dns_domain.clone()),
        ("serverIP", network.dns_service().to_string()),
    ] {
        if section.get(key).word().is_some_and(|text| text != actual) {
            section.get(key).invalid_with(
                found,
                format!("the cluster's is {actual}"),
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
