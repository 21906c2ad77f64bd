//! All that the manifest decides about a group's nodes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::asset::{Asset, Origin};
use crate::cluster::Cluster;
use crate::fields::{self, Class, Entry};
use crate::group::{Group, Role};
use crate::lockfile::Lockfile;
use crate::names::{KubernetesVersion, Revision};
use crate::network::Network;
use crate::settings::{NodeSettings, SecretName, is_default};
use crate::taint::Taint;

/// Each unit, and the section of the manifest that shapes it.
pub(crate) const SECTIONS: [(&str, &str); 6] = [
    ("kube-apiserver", "kubeAPIServer"),
    ("kube-controller-manager", "kubeControllerManager"),
    ("kube-scheduler", "kubeScheduler"),
    ("kube-proxy", "kubeProxy"),
    ("kubelet", "kubelet"),
    ("containerd", "containerd"),
];

const OF_IMAGE: &str = "image";
const NODE_UNITS: [&str; 2] = ["kubelet", "kube-proxy"];

/// kubelet sets these itself, unless it is told to protect the kernel's settings. Then it only insists on them.
pub const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm.overcommit_memory", "1"),
    ("vm.panic_on_oom", "0"),
    ("kernel.panic", "10"),
    ("kernel.panic_on_oops", "1"),
    ("kernel.keys.root_maxkeys", "1000000"),
    ("kernel.keys.root_maxbytes", "25000000"),
];

/// What a provider's machines share with something else, or leave to it.
#[derive(Debug, Clone, Copy, Default)]
pub struct MachineTraits {
    pub shares_kernel: bool,
    pub shares_disk: bool,
    /// The cloud names the machines, and routes `kubenet`.
    pub is_in_cloud: bool,
    /// A machine is never replaced. It is handed each new config.
    pub is_in_place: bool,
}

/// An immutable document, named by its hash.
///
/// It holds no group size and none of the agent's own defaults, so neither scaling nor a new Windlass makes a node
/// stale. For the same reason, a field that is added later must be left out while it has its default.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeConfig {
    pub group: String,
    pub role: Role,
    pub kubernetes_version: KubernetesVersion,
    /// Of a control plane whose kubelet and kube-proxy wait for the other API servers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kubelet_version: Option<KubernetesVersion>,
    pub network: Network,
    pub assets: BTreeMap<String, Asset>,
    pub node_labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub additional_sans: Vec<String>,
    #[serde(flatten)]
    pub settings: NodeSettings,
    /// The version of each secret that these nodes get.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<SecretName, Revision>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ssh_keys: Vec<String>,
    /// A control plane's machine is given the way to it when it is made.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backup_store: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_in_cloud: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_in_place: bool,
}

impl NodeConfig {
    /// `secrets` has the current version of each that is stored.
    pub fn new(
        cluster: &Cluster,
        group: &Group,
        lock: &Lockfile,
        traits: MachineTraits,
        secrets: &BTreeMap<SecretName, Revision>,
    ) -> Self {
        let is_control_plane = group.role == Role::ControlPlane;
        let is_users = |asset: &Asset| group.settings.containerd.skip_install && asset.is_runtime();
        let assets = lock
            .assets_for(lock.architecture_of(group))
            .iter()
            .filter(|asset| (is_control_plane || !asset.control_plane_only) && !is_users(asset));
        let mut secrets = secrets.clone();
        secrets.retain(|name, _| {
            *name != SecretName::EncryptionConfig
                || (is_control_plane && cluster.has_encryption_config)
        });
        Self {
            group: group.name.clone(),
            role: group.role,
            kubernetes_version: cluster.kubernetes_version.clone(),
            kubelet_version: None,
            network: cluster.network.clone(),
            assets: assets
                .filter_map(|asset| for_image(asset, &group.settings))
                .map(|asset| (asset.name.clone(), asset))
                .collect(),
            node_labels: group.labels.clone(),
            taints: group.taints.clone(),
            additional_sans: if is_control_plane {
                cluster.additional_sans.clone()
            } else {
                Vec::new()
            },
            settings: fitted(group.settings.clone(), traits),
            secrets,
            ssh_keys: cluster.ssh_keys.clone(),
            backup_store: cluster.backup_store.clone().filter(|_| is_control_plane),
            is_in_cloud: traits.is_in_cloud,
            is_in_place: traits.is_in_place,
        }
    }

    /// A worker's config, with the Kubernetes programs of an `older` config's kubelet.
    pub fn with_programs_of(&self, older: &Self) -> Self {
        let mut assets = self.assets.clone();
        let is_theirs = |asset: &Asset| {
            asset
                .programs
                .iter()
                .any(|program| NODE_UNITS.contains(&program.as_str()))
        };
        assets.retain(|_, asset| !is_theirs(asset));
        assets.extend(
            older
                .assets
                .clone()
                .into_iter()
                .filter(|(_, asset)| is_theirs(asset)),
        );
        Self {
            kubernetes_version: older.kubelet().clone(),
            assets,
            ..self.clone()
        }
    }

    /// A control plane's config, with the kubelet and kube-proxy of an `older` one.
    pub fn with_kubelet_of(&self, older: &Self) -> Self {
        let mut config = Self {
            kubernetes_version: self.kubernetes_version.clone(),
            ..self.with_programs_of(older)
        };
        for unit in NODE_UNITS {
            match older.settings.components.get(unit) {
                Some(component) => config
                    .settings
                    .components
                    .insert(unit.into(), component.clone()),
                None => config.settings.components.remove(unit),
            };
        }
        Self {
            kubelet_version: Some(older.kubelet().clone())
                .filter(|version| *version != self.kubernetes_version),
            ..config
        }
    }

    /// The version of its kubelet.
    pub fn kubelet(&self) -> &KubernetesVersion {
        self.kubelet_version
            .as_ref()
            .unwrap_or(&self.kubernetes_version)
    }

    /// The release of a program that is not Kubernetes' own, if that is known.
    pub fn release_of(&self, asset: &str) -> Option<KubernetesVersion> {
        crate::catalog::release_of(
            self.assets
                .get(asset)
                .filter(|asset| asset.version != OF_IMAGE)?,
        )
    }

    pub fn revision(&self) -> Revision {
        Revision::of(self)
    }

    /// What in the manifest decides the property at a dotted path of this document.
    pub fn field_of(&self, path: &str) -> String {
        match path.splitn(4, '.').collect::<Vec<_>>()[..] {
            ["components", unit, ref rest @ ..] => self.component_field(unit, rest),
            ["kubeletVersion"] => "spec.kubernetesVersion, for kubelet".into(),
            ["backupStore"] => "spec.etcdClusters[main].backups.backupStore".into(),
            ["kernelModules", ..] => "the kernel modules that addons need".into(),
            ["cgroupDriver"] => "spec.kubelet.cgroupDriver".into(),
            ["secrets", name] => format!("secret {name}"),
            ["sshKeys"] => "SSHCredential spec.publicKey".into(),
            ["assets", name, ..] => format!("spec.assets, for {name}"),
            _ => format!("spec.{path}"),
        }
    }

    fn component_field(&self, unit: &str, path: &[&str]) -> String {
        let Some((_, section)) = SECTIONS.iter().find(|(name, _)| *name == unit) else {
            let name = unit.strip_prefix("etcd-").unwrap_or("main");
            return format!(
                "spec.etcdClusters[{name}]{}",
                path.last().map_or(String::new(), |last| format!(".{last}"))
            );
        };
        let field = match path {
            ["flags", rest] => {
                let (flag, key) = rest.split_at(rest.find('.').unwrap_or(rest.len()));
                if let Some(origin) = self
                    .settings
                    .components
                    .get(unit)
                    .and_then(|component| component.origins.0.get(flag))
                {
                    return format!("{origin}{key}");
                }
                let has_it = |class| matches!(class, Class::Flag { name, .. } if name == flag);
                find(fields::shared(section), &has_it).unwrap_or(format!("extraArgs.{flag}")) + key
            }
            ["config", key] => find(
                fields::shared(section),
                &|class| matches!(class, Class::Setting(name) if name == *key),
            )
            .unwrap_or_default(),
            ["environment", name] => format!("env.{name}"),
            ["disabled"] => "disabled".into(),
            _ => path.last().copied().unwrap_or_default().into(),
        };
        format!("spec.{section}.{field}")
    }
}

/// An image that brings its containerd has a runc on the search path too, and none of Debian's programs.
fn for_image(asset: &Asset, settings: &NodeSettings) -> Option<Asset> {
    match asset.name.as_str() {
        _ if !settings.containerd.is_of_image => Some(asset.clone()),
        "containerd" => Some(Asset {
            version: OF_IMAGE.into(),
            origin: Origin::System {
                folder: "/usr/bin".into(),
            },
            sha256: None,
            ..asset.clone()
        }),
        name => (name != "runc" && asset.is_downloaded()).then(|| asset.clone()),
    }
}

/// The path of the first field whose class fits.
fn find(section: &Entry, fits: &dyn Fn(Class) -> bool) -> Option<String> {
    section
        .fields
        .iter()
        .find_map(|entry| match fits(entry.class) {
            true => Some(entry.name.to_owned()),
            false => Some(format!("{}.{}", entry.name, find(entry, fits)?)),
        })
}

/// Adds what these machines need, under what the manifest says.
fn fitted(mut settings: NodeSettings, traits: MachineTraits) -> NodeSettings {
    let defaults = [
        // Swap and the size of the connection table belong to whoever owns the kernel.
        (traits.shares_kernel, "kubelet", "fail-swap-on", "false"),
        (
            traits.shares_kernel,
            "kube-proxy",
            "conntrack-max-per-core",
            "0",
        ),
        // Evicting pods or dropping images can't free a disk that others have filled.
        (
            traits.shares_disk,
            "kubelet",
            "eviction-hard",
            "memory.available<100Mi",
        ),
        (
            traits.shares_disk,
            "kubelet",
            "image-gc-high-threshold",
            "100",
        ),
    ];
    for (_, unit, flag, value) in defaults.into_iter().filter(|(applies, ..)| *applies) {
        settings
            .component_mut(unit)
            .flags
            .entry(flag.into())
            .or_insert(value.into());
    }
    settings.kernel_modules.retain(|_| !traits.shares_kernel);
    if !traits.shares_kernel
        && settings
            .component_mut("kubelet")
            .flag("protect-kernel-defaults")
            == Some("true")
    {
        for (key, value) in KUBELET_SYSCTLS {
            settings
                .sysctl_parameters
                .entry(key.into())
                .or_insert(value.into());
        }
    }
    settings
        .components
        .retain(|unit, component| unit == "etcd-events" || !is_default(component));
    settings
}
