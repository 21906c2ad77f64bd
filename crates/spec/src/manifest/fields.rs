//! Every field that a manifest may hold. The checks and the reference both come from these tables.

use std::fmt::Write;

use super::Kind;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Type {
    Text,
    Count,
    Flag,
    TextList,
    TextMap,
    /// A mapping, whose fields have rows of their own.
    Section,
    /// A list of such mappings.
    Sections,
}

use Type::{Count, Flag, Section, Sections, Text, TextList, TextMap};

/// A path without list indexes, its type, and what it does.
pub(super) type Field = (&'static str, Type, &'static str);

const HEADER: &[Field] = &[
    ("apiVersion", Text, "`windlass/v1`, `kops.k8s.io/v1alpha2` or `kops/v1alpha2`; all mean the same schema"),
    ("kind", Text, "`Cluster` or `InstanceGroup`"),
    ("metadata", Section, ""),
    ("metadata.name", Text, "A DNS name; a group's has at most 56 characters"),
    ("metadata.labels", TextMap, "Stored with the document. `kops.k8s.io/cluster` names a group's cluster"),
    ("metadata.annotations", TextMap, "Stored with the document"),
    ("metadata.creationTimestamp", Text, "Stored with the document"),
    ("metadata.generation", Count, "Stored with the document"),
    ("spec", Section, ""),
];

const CLUSTER: &[Field] = &[
    ("spec.cloudProvider", Text, "Required. `local`"),
    ("spec.kubernetesVersion", Text, "Like `1.34.3` or `v1.34.3`. Default: the catalog's, resolved once"),
    ("spec.local", Section, ""),
    ("spec.local.isolated", Flag, "No way out for nodes and pods. Default: false"),
    ("spec.local.apiPort", Count, "The API's port on 127.0.0.1. Default: a free one, chosen once"),
    ("spec.additionalSans", TextList, "More names and addresses for the API server's certificate"),
    ("spec.authorization", Section, ""),
    ("spec.authorization.rbac", Section, "Node and RBAC authorization, which is also the default"),
    ("spec.networkCIDR", Text, "The nodes' addresses. Default: `172.20.0.0/16`"),
    ("spec.podCIDR", Text, "The pods' addresses, a /24 for each node. Default: the upper half of `nonMasqueradeCIDR`"),
    ("spec.serviceClusterIPRange", Text, "The Services' addresses. Default: the first eighth of `nonMasqueradeCIDR`"),
    ("spec.nonMasqueradeCIDR", Text, "Pods keep their own address toward this range. Default: `100.64.0.0/10`"),
    ("spec.clusterDNSDomain", Text, "Default: `cluster.local`"),
    ("spec.networking", Section, ""),
    ("spec.networking.kubenet", Section, "The routed pod network, which is also the default"),
    ("spec.etcdClusters", Sections, "Default: `main`, with a member on each control plane"),
    ("spec.etcdClusters.name", Text, "`main`"),
    ("spec.etcdClusters.version", Text, "etcd's version, from source `upstream`"),
    ("spec.etcdClusters.etcdMembers", Sections, "If given, one for each control-plane group, each of size 1"),
    ("spec.etcdClusters.etcdMembers.name", Text, "The member's name, which its disk keeps"),
    ("spec.etcdClusters.etcdMembers.instanceGroup", Text, "The group whose instance runs it"),
    ("spec.containerd", Section, ""),
    ("spec.containerd.version", Text, "containerd's version, from source `upstream`"),
    ("spec.containerd.runc", Section, ""),
    ("spec.containerd.runc.version", Text, "runc's version, from source `upstream`"),
    ("spec.kubeDNS", Section, ""),
    ("spec.kubeDNS.provider", Text, "`CoreDNS`"),
    ("spec.kubeDNS.version", Text, "CoreDNS's version, from source `upstream`"),
    ("spec.assets", Section, ""),
    ("spec.assets.source", Text, "`packages` or `upstream`. Default: `packages` if it has all that is asked for"),
    ("spec.assets.fileRepository", Text, "The URL of a mirror of source `upstream`"),
    ("spec.assets.cniPluginsVersion", Text, "The CNI plugins' version, from source `upstream`"),
];

const GROUP: &[Field] = &[
    ("spec.role", Text, "Required. `ControlPlane` (or `Master`), or `Node`"),
    ("spec.minSize", Count, "How many instances run. Default: 1 control plane or 2 workers, at most `maxSize`"),
    ("spec.maxSize", Count, "The size that the address ranges must fit. Default: `minSize`"),
    ("spec.nodeLabels", TextMap, "Set when a node registers"),
    ("spec.taints", TextList, "`key[=value]:Effect`, set when a node registers"),
];

/// In a `Cluster` for all nodes; a group's own values win.
const KUBELET: &[Field] = &[
    ("spec.kubelet", Section, ""),
    ("spec.kubelet.maxPods", Count, "Default: 110"),
    ("spec.kubelet.logLevel", Count, "kubelet's `--v`"),
    ("spec.kubelet.featureGates", TextMap, "Each `true` or `false`"),
    ("spec.kubelet.cgroupDriver", Text, "`systemd` (default) or `cgroupfs`, for kubelet and containerd alike"),
    ("spec.kubelet.anonymousAuth", Flag, "Only `false`, which is also the default"),
];

/// Fields of kOps, by their section, that are known and not honoured.
const CLUSTER_UNSUPPORTED: &[(&str, &str)] = &[
    (
        "spec",
        "DisableSubnetTags additionalNetworkCIDRs additionalPolicies addons api authentication \
         awsLoadBalancerController certManager channel cloudConfig cloudControllerManager cloudLabels \
         clusterAutoscaler configBase configStore containerRuntime dnsControllerGossipConfig dnsZone docker \
         egressProxy encryptionConfig externalDns externalPolicies fileAssets gossipConfig hooks iam isolateMasters \
         karpenter keyStore kubeAPIServer kubeControllerManager kubeProxy kubeScheduler kubernetesApiAccess \
         masterInternalName masterKubelet masterPublicName metricsServer networkID nodeAuthorization nodePortAccess \
         nodeProblemDetector nodeTerminationHandler ntp packages podIdentityWebhook project rollingUpdate \
         secretStore serviceAccountIssuerDiscovery snapshotController sshAccess sshKeyName subnets sysctlParameters \
         target topology updatePolicy useHostCertificates warmPool",
    ),
    ("spec.assets", "containerProxy containerRegistry"),
    ("spec.authorization", "alwaysAllow"),
    (
        "spec.networking",
        "amazonvpc calico canal cilium classic cni external flannel gce kindnet kopeio kuberouter lyftvpc romana weave",
    ),
];

const GROUP_UNSUPPORTED: &[(&str, &str)] = &[(
    "spec",
    "additionalSecurityGroups additionalUserData associatePublicIp autoscale autoscalePriority capacityRebalance \
     cloudLabels compressUserData containerd cpuCredits detailedInstanceMonitoring externalLoadBalancers fileAssets \
     gcpProvisioningModel guestAccelerators hooks iam image instanceInterruptionBehavior instanceMetadata \
     instanceProtection machineType manager maxInstanceLifetime maxPrice mixedInstancesPolicy packages rollingUpdate \
     rootVolumeDeleteOnTermination rootVolumeEncryption rootVolumeEncryptionKey rootVolumeIops \
     rootVolumeOptimization rootVolumeSize rootVolumeThroughput rootVolumeType securityGroupOverride \
     spotDurationInMinutes subnets suspendProcesses sysctlParameters tenancy updatePolicy volumeMounts volumes \
     warmPool zones",
)];

/// Sections in which kOps has many more fields than are listed here, so an unlisted name may be one of kOps'.
pub(super) const PARTLY_LISTED: [&str; 4] = ["spec.kubelet", "spec.kubeDNS", "spec.containerd", "spec.etcdClusters"];

/// The honoured fields directly inside `section`, by name.
pub(super) fn honoured(kind: Kind, section: &str) -> impl Iterator<Item = (&'static str, Type)> {
    let own = if kind == Kind::Cluster { CLUSTER } else { GROUP };
    HEADER.iter().chain(own).chain(KUBELET).filter_map(move |(path, kind, _)| {
        let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
        (parent == section).then_some((name, *kind))
    })
}

pub(super) fn unsupported(kind: Kind, section: &str) -> impl Iterator<Item = &'static str> {
    let table = if kind == Kind::Cluster { CLUSTER_UNSUPPORTED } else { GROUP_UNSUPPORTED };
    table.iter().filter(move |(parent, _)| *parent == section).flat_map(|(_, names)| names.split_whitespace())
}

impl Type {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Text => "text",
            Count => "a whole number",
            Flag => "true or false",
            TextList => "a list of text",
            TextMap => "a mapping to text",
            Section => "a mapping",
            Sections => "a list of mappings",
        }
    }
}

/// The reference of all honoured fields, as Markdown.
pub fn field_reference() -> String {
    let mut page = String::new();
    let tables = [
        ("Every document", HEADER),
        ("Cluster", CLUSTER),
        ("InstanceGroup", GROUP),
        ("kubelet, in both (a group's values win)", KUBELET),
    ];
    for (title, fields) in tables {
        let _ = write!(page, "\n## {title}\n\n| Field | Type | Meaning |\n| --- | --- | --- |\n");
        for (path, kind, meaning) in fields.iter().filter(|(_, _, meaning)| !meaning.is_empty()) {
            let _ = writeln!(page, "| `{path}` | {} | {meaning} |", kind.describe());
        }
    }
    page
}
