//! The Amazon VPC CNI, Flannel, each node's own DNS cache, and the policy that keeps pods from the metadata server.

use serde_json::json;
use windlass_spec::Addons;

use super::{ALL, Definition, Source, set_image};
use crate::draft::{BOTH, Draft, RESOURCES, items};
use crate::needs::Scope;

pub(super) const DEFINITIONS: [Definition; 4] = [
    Definition {
        is_early: true,
        image: |draft, image| draft.set("image.override", image),
        ..Definition::new(
            "aws-vpc-cni",
            "networking.amazonvpc",
            Source::Published(super::aws::EKS_CHARTS, "aws-vpc-cni", &[("1.22.4", ALL)]),
            amazon_vpc,
        )
    },
    Definition {
        namespace: "kube-flannel",
        is_early: true,
        image: |draft, image| set_image(draft, "flannel.image", image),
        ..Definition::new(
            "flannel",
            "networking.flannel",
            Source::Published(
                "https://flannel-io.github.io/flannel",
                "flannel",
                &[("v0.28.9", ALL)],
            ),
            flannel,
        )
    },
    Definition::new(
        "node-local-dns",
        "kubeDNS.nodeLocalDNS",
        Source::Own(include_str!("../../charts/node-local-dns.yaml"), ""),
        node_local_dns,
    ),
    Definition {
        // Cilium creates its CRDs only once it runs.
        after: &["cilium", "calico"],
        ..Definition::new(
            Addons::METADATA_POLICY,
            Addons::METADATA_POLICY,
            Source::Own(include_str!("../../charts/metadata-policy.yaml"), ""),
            |draft| draft.set("network", draft.cluster.network.provider),
        )
    },
];

/// From a table, so that no node has to ask the cloud about its own type. A mixed group gets its smallest type's limit.
pub(super) fn limit_pods(draft: &mut Draft) {
    let limit_of = |kind: &str| {
        let mut lines = include_str!("../../pod-limits.txt").lines();
        lines.find_map(|line| {
            line.split_once(' ')
                .filter(|(_, kinds)| kinds.split(' ').any(|own| own == kind))?
                .0
                .parse::<u32>()
                .ok()
        })
    };
    for (name, spec) in &draft.cluster.addons.groups {
        let kinds = [&spec["machineType"]]
            .into_iter()
            .chain(items(&spec["mixedInstancesPolicy"]["instances"]));
        let limit = kinds
            .filter_map(|kinds| kinds.as_str())
            .flat_map(|kinds| kinds.split(','))
            .filter_map(limit_of)
            .min();
        draft.needs.flags.extend(
            limit.map(|limit| ("kubelet", Some(name.clone()), "max-pods", limit.to_string())),
        );
    }
}

/// The ECR registry with the VPC CNI's images, where the chart's own can't be used: a login holds in one partition.
fn vpc_cni_registry(region: &str) -> Option<serde_json::Value> {
    let (account, region, domain) = match region {
        "cn-north-1" | "cn-northwest-1" => ("961992271922", "cn-northwest-1", "amazonaws.com.cn"),
        "us-gov-east-1" => ("151742754352", region, "amazonaws.com"),
        "us-gov-west-1" => ("013241004608", region, "amazonaws.com"),
        _ => return None,
    };
    Some(json!({ "account": account, "region": region, "domain": domain }))
}

fn amazon_vpc(draft: &mut Draft) {
    for image in ["image", "init.image", "nodeAgent.image"] {
        draft.set(image, vpc_cni_registry(&draft.region()));
    }
    let name = &draft.cluster.name;
    let tags =
        json!({ "KubernetesCluster": name, format!("kubernetes.io/cluster/{name}"): "owned" })
            .to_string();
    draft.set("env", json!({ "CLUSTER_NAME": name, "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443", "ADDITIONAL_ENI_TAGS": tags }));
    for variable in items(&draft.section["env"]) {
        draft.set(
            "env",
            variable["name"]
                .as_str()
                .map(|name| json!({ name: variable["value"].as_str().unwrap_or_default() })),
        );
    }
    draft.take(
        "",
        "imageName=image.override initImageName=init.image.override networkPolicyAgentImage=nodeAgent.image.override",
    );
    draft.grant(
        BOTH,
        Scope::Any,
        "ec2:{Assign,Unassign}PrivateIpAddresses ec2:{Attach,Detach,Create,Delete}NetworkInterface ec2:ModifyNetworkInterfaceAttribute \
         ec2:Describe{Instances,InstanceTypes,NetworkInterfaces,SecurityGroups,Subnets,Tags} \
         ecr:{GetAuthorizationToken,BatchGetImage,GetDownloadUrlForLayer,BatchCheckLayerAvailability}",
    );
    draft.grant(
        BOTH,
        Scope::Resource("network-interface/*".into()),
        "ec2:CreateTags",
    );
    draft.needs.ports.insert("pods");
    draft.needs.packages.insert("iptables");
    if !items(&draft.section["env"])
        .any(|own| own["name"] == "ENABLE_PREFIX_DELEGATION" && own["value"] == "true")
    {
        limit_pods(draft);
    }
}

/// Its chart takes no address for the API, so it reaches that through kube-proxy.
fn flannel(draft: &mut Draft) {
    let (backend, has_nftables) = (
        draft.word("backend").unwrap_or("vxlan"),
        draft
            .spec("kubeProxy.proxyMode")
            .as_str()
            .is_none_or(|mode| mode == "nftables"),
    );
    let own = json!({ "backend": backend, "enableNFTables": has_nftables, "tolerations": [{ "operator": "Exists" }], "resources": draft.requests((100, 5), (50, 10)) });
    draft.add(json!({ "podCidr": draft.cluster.network.pods, "flannel": own }));
    let resync = draft.section["iptablesResyncSeconds"].as_u64();
    draft.set(
        "flannel.args",
        resync.map(|seconds| {
            json!([
                "--ip-masq",
                "--kube-subnet-mgr",
                format!("--iptables-resync={seconds}")
            ])
        }),
    );
    let (port, module) = match backend {
        "vxlan" => ("udp/8472", Some("vxlan")),
        "wireguard" => ("udp/51820", Some("wireguard")),
        _ => ("pods", None),
    };
    draft.needs.ports.insert(port);
    draft
        .needs
        .kernel_modules
        .extend(module.into_iter().chain(["br_netfilter"]));
}

/// It listens only on its own address and writes no rule, so it works with any kube-proxy, and with none.
fn node_local_dns(draft: &mut Draft) {
    let (address, network) = (
        draft.word("localIP").unwrap_or("169.254.20.10"),
        &draft.cluster.network,
    );
    let cluster = format!("{} {{\n        force_tcp\n    }}", network.dns_service());
    let block = |zones: &str, to: &str, more: &str| {
        format!(
            "{zones} {{\n    errors\n    cache 30\n    reload\n    loop\n    bind {address}\n    forward . {to}\n    prometheus :9253\n{more}}}\n"
        )
    };
    let is_shaped = [
        "kubeDNS.stubDomains",
        "kubeDNS.upstreamNameservers",
        "kubeDNS.externalCoreFile",
    ]
    .iter()
    .any(|path| !draft.spec(path).is_null());
    let outside = if is_shaped || draft.is_on("forwardToKubeDNS") {
        &cluster
    } else {
        "/etc/resolv.conf"
    };
    let corefile = [
        &block(
            &format!("{}:53 in-addr.arpa:53 ip6.arpa:53", network.dns_domain),
            &cluster,
            &format!("    health {address}:3989\n"),
        ),
        &block(".:53", outside, ""),
        draft.word("additionalConfig").unwrap_or_default(),
    ];
    draft.add(json!({
        "image": { "repository": "registry.k8s.io/dns/k8s-dns-node-cache", "tag": "1.26.0" },
        "address": address,
        "corefile": corefile.concat(),
        "resources": { "requests": { "cpu": "25m", "memory": "5Mi" } },
    }));
    draft.take(
        "",
        &format!("podAnnotations externalCoreFile=corefile {RESOURCES}"),
    );
    draft.flag("kubelet", "cluster-dns", address);
    draft.needs.kernel_modules.insert("dummy");
}
