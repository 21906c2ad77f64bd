//! What addons need from the rest of a cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::json;
use windlass_spec::{Cluster, FileAsset, Role};

/// A provider grants and opens exactly these, so a feature that is switched off takes its own away.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Needs {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub permissions: BTreeSet<Permission>,
    /// Between all nodes: `tcp/179`, `udp/4789`, `ip/4` for a protocol, `icmp`, or `pods` for all from the pods' addresses.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ports: BTreeSet<&'static str>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub packages: BTreeSet<&'static str>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub kernel_modules: BTreeSet<&'static str>,
    /// Flags that the manifest may overrule: the unit, the group or none for all, the flag and its value.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub flags: BTreeSet<(&'static str, Option<String>, &'static str, String)>,
    /// On the control planes, by path.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<&'static str, String>,
    /// For the cloud's record of each group, by group.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub group_tags: BTreeMap<String, BTreeMap<String, String>>,
    /// The name of a queue that gets the cloud's notices of ending machines.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replaces_kube_proxy: bool,
    /// containerd must read the files that the addon puts in `/etc/containerd/conf.d`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub adds_to_containerd: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permission {
    pub role: Role,
    pub action: String,
    pub scope: Scope,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Scope {
    Any,
    /// On what has the cluster's tag.
    Owned,
    /// To make something with that tag.
    Creating,
    /// Such as `hostedzone/Z1`.
    Resource(String),
    /// On any KMS key, but only in the calls that EC2 makes for the role in the cluster's region.
    ThroughEc2,
}

/// What EC2 asks of KMS for a role that creates or attaches a volume under a customer managed key.
pub const VOLUME_KEY_ACTIONS: &str = "kms:CreateGrant kms:Decrypt kms:DescribeKey kms:GenerateDataKeyWithoutPlaintext kms:ReEncryptFrom kms:ReEncryptTo";

/// Of all the cluster's addons together.
pub fn needs(cluster: &Cluster) -> Needs {
    let mut all = Needs::default();
    for own in crate::addons(cluster, cluster.kubernetes_version.minor())
        .into_iter()
        .map(|addon| addon.needs)
    {
        let Needs {
            permissions,
            ports,
            packages,
            kernel_modules,
            flags,
            files,
            group_tags,
            queue,
            replaces_kube_proxy,
            adds_to_containerd,
        } = own;
        all.permissions.extend(permissions);
        all.ports.extend(ports);
        all.packages.extend(packages);
        all.kernel_modules.extend(kernel_modules);
        all.flags.extend(flags);
        all.files.extend(files);
        group_tags
            .into_iter()
            .for_each(|(group, tags)| all.group_tags.entry(group).or_default().extend(tags));
        all.queue = all.queue.or(queue);
        all.replaces_kube_proxy |= replaces_kube_proxy;
        all.adds_to_containerd |= adds_to_containerd;
    }
    all
}

/// Adds to each group's settings what its nodes need, whatever their provider.
pub fn meet_needs_of_nodes(cluster: &mut Cluster) {
    let needs = needs(cluster);
    for group in &mut cluster.groups {
        let (settings, is_control_plane) = (&mut group.settings, group.role == Role::ControlPlane);
        let missing: Vec<String> = needs
            .packages
            .iter()
            .map(|name| name.to_string())
            .filter(|name| !settings.packages.contains(name) && !settings.containerd.is_of_image)
            .collect();
        settings.packages.extend(missing);
        settings.kernel_modules = needs
            .kernel_modules
            .iter()
            .map(|name| name.to_string())
            .collect();
        for (unit, only, flag, value) in &needs.flags {
            if (is_control_plane || *unit == "kubelet")
                && only.as_ref().is_none_or(|name| *name == group.name)
            {
                settings
                    .component_mut(unit)
                    .flags
                    .entry(flag.to_string())
                    .or_insert(json!(value));
            }
        }
        for (path, text) in needs.files.iter().filter(|_| is_control_plane) {
            settings.file_assets.insert(
                path.to_string(),
                FileAsset {
                    content: text.as_str().into(),
                    is_base64: false,
                    mode: "0600".into(),
                },
            );
        }
        if needs.replaces_kube_proxy {
            settings.component_mut("kube-proxy").disabled = true;
        }
        if needs.adds_to_containerd {
            settings
                .containerd
                .config_additions
                .entry("imports".into())
                .or_insert(json!(["/etc/containerd/conf.d/*.toml"]));
        }
    }
}
