//! Defines the Calico addon. It is installed through Tigera's operator, which also scales Typha
//! with the cluster.

use serde_json::{Value, json};

use crate::definition::{Definition, Source, Versions};
use crate::draft::{ALL_ROLES, Draft, split_image};
use crate::needs::{Scope, Traffic};
use crate::platform;

const REPOSITORY: &str = "https://docs.tigera.io/calico/charts";
/// The chart's versions, with the Kubernetes minors that each supports. Earlier versions pass the
/// API's loopback address to pods that are not on the host network, which can't reach it.
const VERSIONS: Versions = &[("v3.32.1", 34..=36)];
const NAMESPACE: &str = "tigera-operator";

pub(super) static DEFINITIONS: [Definition; 2] = [
    Definition {
        namespace: NAMESPACE,
        is_early: true,
        is_version_of_chart: true,
        image: |_, _| {},
        ..Definition::new(
            "calico-crds",
            "networking.calico",
            Source::Published(REPOSITORY, "crd.projectcalico.org.v1", VERSIONS),
            |_| {},
        )
    },
    Definition {
        namespace: NAMESPACE,
        after: &["calico-crds"],
        is_early: true,
        is_version_of_chart: true,
        image: |draft, image| {
            let (repository, version) = split_image(image);
            let (registry, name) = repository
                .split_once('/')
                .unwrap_or(("docker.io", repository));
            draft.set(
                "tigeraOperator",
                json!({ "registry": registry, "image": name, "version": version }),
            );
        },
        ..Definition::new(
            "calico",
            "networking.calico",
            Source::Published(REPOSITORY, "tigera-operator", VERSIONS),
            fill,
        )
    },
];

/// Computes the chart's values from `spec.networking.calico`, and the ports, kernel modules and
/// permissions that the chosen mode needs.
fn fill(draft: &mut Draft) {
    let is_vxlan = draft.string("encapsulationMode") == Some("vxlan");
    let is_bpf = draft.is_on("bpfEnabled");
    let default = if draft.section["crossSubnet"] == false {
        "Always"
    } else {
        "CrossSubnet"
    };
    let mode = draft
        .string(if is_vxlan { "vxlanMode" } else { "ipipMode" })
        .unwrap_or(default);
    let kind = if is_vxlan { "VXLAN" } else { "IPIP" };
    let encapsulation = match mode {
        "Never" => "None".to_owned(),
        "Always" => kind.into(),
        _ => format!("{kind}CrossSubnet"),
    };
    let has_bgp = !is_vxlan || mode == "Never";
    let source_destination_check = draft
        .string("awsSrcDstCheck")
        .unwrap_or(platform::addons_for(draft.cluster.platform).calico_source_destination_check);
    let has_nftables = draft
        .spec("kubeProxy.proxyMode")
        .as_str()
        .is_none_or(|mode| mode == "nftables");
    let state = |is_on| if is_on { "Enabled" } else { "Disabled" };
    let mut resources = draft.requests((100, 10), (100, 20));
    resources["requests"]["cpu"] = draft
        .string("cpuRequest")
        .map_or(resources["requests"]["cpu"].take(), Value::from);
    let network = &draft.cluster.network;
    draft.add(json!({
        "kubernetesServiceEndpoint": { "host": "127.0.0.1", "port": "6443" },
        "priorityClassName": "system-cluster-critical",
        "tolerations": [{ "operator": "Exists" }],
        "dnsPolicy": "Default",
        "manageCRDs": false,
        "apiServer": { "enabled": false },
        "goldmane": { "enabled": false },
        "whisker": { "enabled": false },
        "defaultFelixConfiguration": { "enabled": true, "awsSrcDstCheck": source_destination_check },
        "installation": {
            "cni": { "type": "Calico" },
            "calicoNetwork": {
                "linuxDataplane": if is_bpf { "BPF" } else if has_nftables { "Nftables" } else { "Iptables" },
                "bgp": state(has_bgp),
                "containerIPForwarding": state(draft.is_on("allowIPForwarding")),
                "nodeAddressAutodetectionV4": detection(draft.string("ipv4AutoDetectionMethod").unwrap_or_default()),
                "ipPools": [{ "cidr": network.pods, "encapsulation": encapsulation, "natOutgoing": "Enabled" }],
            },
            "calicoNodeDaemonSet": { "spec": { "template": { "spec": { "containers": [{ "name": "calico-node", "resources": resources }] } } } },
        },
    }));
    draft.copy_fields("installation.calicoNetwork.", "mtu");
    draft.copy_fields(
        "defaultFelixConfiguration.",
        "wireguardEnabled bpfExternalServiceMode bpfKubeProxyIptablesCleanupEnabled bpfLogLevel chainInsertMode iptablesBackend \
         logSeverityScreen prometheusMetricsEnabled prometheusMetricsPort prometheusGoMetricsEnabled prometheusProcessMetricsEnabled",
    );
    if draft.is_on("typhaPrometheusMetricsEnabled") {
        draft.set(
            "installation.typhaMetricsPort",
            draft.section["typhaPrometheusMetricsPort"]
                .as_u64()
                .unwrap_or(9093),
        );
    }
    let registry = draft
        .string("registry")
        .map(|registry| registry.trim_end_matches('/'));
    draft.set(
        "installation.registry",
        registry.map(|registry| format!("{registry}/")),
    );
    draft.set("tigeraOperator.registry", registry);
    let version = draft
        .cluster
        .addons
        .items
        .get("calico")
        .and_then(|item| item.version.as_deref())
        .or(draft.string("version"))
        .unwrap_or(VERSIONS[0].0);
    let image = |name| {
        format!(
            "{}/calico/{name}:v{}",
            registry.unwrap_or("quay.io"),
            version.trim_start_matches('v')
        )
    };
    draft.started_images = [
        "node",
        "cni",
        "typha",
        "kube-controllers",
        "csi",
        "node-driver-registrar",
        "pod2daemon-flexvol",
    ]
    .map(image)
    .into();

    if source_destination_check != "DoNothing" {
        draft.grant(ALL_ROLES, Scope::Any, "ec2:DescribeInstances");
        draft.grant(ALL_ROLES, Scope::Any, "ec2:ModifyNetworkInterfaceAttribute");
    }
    let has_wireguard = draft.is_on("wireguardEnabled");
    let has_tunnel = mode != "Never";
    let needs = &mut draft.needs;
    // The eBPF data plane forwards node ports by VXLAN in every mode.
    let has_vxlan = (has_tunnel && is_vxlan) || is_bpf;
    let has_ipip = has_tunnel && !is_vxlan;
    // Port 5473 is Typha's, 179 is BGP's, 4789 is VXLAN's and 51820 is WireGuard's. IP protocol 4
    // is IP in IP.
    let ports = [
        (true, Traffic::Tcp(5473)),
        (has_bgp, Traffic::Tcp(179)),
        (has_ipip, Traffic::IpProtocol(4)),
        (has_vxlan, Traffic::Udp(4789)),
        (mode != "Always", Traffic::FromPods),
        (has_wireguard, Traffic::Udp(51820)),
    ];
    for (is_needed, port) in ports {
        if is_needed {
            needs.ports.insert(port);
        }
    }
    if has_ipip {
        needs.kernel_modules.insert("ipip");
    }
    if has_vxlan {
        needs.kernel_modules.insert("vxlan");
    }
    if has_wireguard {
        needs.kernel_modules.insert("wireguard");
        needs.packages.insert("wireguard-tools");
    }
    needs.replaces_kube_proxy = is_bpf;
}

/// Translates `ipv4AutoDetectionMethod` to the operator's `nodeAddressAutodetectionV4`.
fn detection(method: &str) -> Value {
    match method.split_once('=').unwrap_or((method, "")) {
        ("first-found", _) => json!({ "firstFound": true }),
        ("can-reach", target) => json!({ "canReach": target }),
        ("interface", pattern) => json!({ "interface": pattern }),
        ("skip-interface", pattern) => json!({ "skipInterface": pattern }),
        ("cidr", ranges) => json!({ "cidrs": ranges.split(',').collect::<Vec<_>>() }),
        _ => json!({ "kubernetes": "NodeInternalIP" }),
    }
}
