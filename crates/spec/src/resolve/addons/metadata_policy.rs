//! Whether a network policy must keep pods from the cloud's metadata server, which hands out the
//! node's credentials.
//!
//! On GCE a netfilter rule does that, and on AWS the hop limit of IMDSv2. An eBPF data plane moves
//! packets between a pod and the node's interface directly, where neither protection can be relied
//! on.

use serde_json::Value;

use crate::addons::Addons;
use crate::names::KubernetesVersion;
use crate::network::PodNetwork;
use crate::platform::Platform;

/// Whether the manifest sets a Helm release's version, and that version is older than `line`, a
/// major and a minor number. `section` is the addon's section of the manifest.
fn is_pinned_before(addons: &Addons, release: &str, section: &Value, line: (u32, u32)) -> bool {
    let pinned = addons
        .items
        .get(release)
        .and_then(|item| item.version.as_deref())
        .or(section["version"].as_str());
    pinned
        .and_then(|text| text.parse::<KubernetesVersion>().ok())
        .is_some_and(|version| version.line() < line)
}

/// Whether this cluster's Cilium can enforce the metadata policy. The policy must not make every
/// pod's egress default-deny, which it would if Cilium ignored `enableDefaultDeny`.
fn can_cilium_enforce_it(addons: &Addons) -> bool {
    let section = &addons.spec["networking"]["cilium"];
    let values = addons.values_of("cilium");
    values["policyEnforcementMode"]
        .as_str()
        .or(section["enablePolicy"].as_str())
        != Some("never")
        && values["enableNonDefaultDenyPolicies"] != false
        && section["extraConfig"]["enable-non-default-deny-policies"] != "false"
        && !is_pinned_before(addons, "cilium", section, (1, 16))
}

/// Whether Calico uses its eBPF data plane and can enforce the metadata policy. That takes the
/// ClusterNetworkPolicy, which Calico has had since 3.32.
fn has_calico_bpf_that_can_enforce_it(addons: &Addons) -> bool {
    let section = &addons.spec["networking"]["calico"];
    let data_plane =
        addons.values_of("calico")["installation"]["calicoNetwork"]["linuxDataplane"].as_str();
    data_plane.map_or(section["bpfEnabled"] == true, |name| name == "BPF")
        && !["calico", "calico-crds"]
            .iter()
            .any(|release| is_pinned_before(addons, release, section, (3, 32)))
}

/// Whether to install the metadata policy: the platform must hide its metadata server, and the pod
/// network must be an eBPF data plane that can enforce the policy.
pub(super) fn is_wanted(addons: &Addons, platform: Option<Platform>, network: PodNetwork) -> bool {
    let must_hide_metadata = platform
        .is_some_and(|platform| (platform.definition().addons.hides_metadata_server)(addons));
    must_hide_metadata
        && match network {
            PodNetwork::Cilium => {
                addons.cilium_replaces_kube_proxy() && can_cilium_enforce_it(addons)
            }
            PodNetwork::Calico => has_calico_bpf_that_can_enforce_it(addons),
            _ => false,
        }
}
