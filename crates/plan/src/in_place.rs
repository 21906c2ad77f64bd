//! What a machine must go through to get from one config to another.

use std::collections::BTreeSet;

use windlass_spec::{Component, NodeConfig, Role, SecretName};

/// Workers have the last three. Each runs the asset of its name, or etcd.
const SERVICES: [&str; 8] = [
    "etcd",
    "etcd-events",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "containerd",
    "kubelet",
    "kube-proxy",
];
/// The services without which a control plane can't serve.
const SERVING: usize = 3;
/// Parts of the names of kubelet's settings that decide whether a running pod still fits, or that it was made with.
const FOR_PODS: [&str; 12] = [
    "cgroup",
    "cpu",
    "memory",
    "topology",
    "reserved",
    "pods",
    "allocatable",
    "eviction",
    "root-dir",
    "feature",
    "dns",
    "resolv",
];
/// containerd loses sight of its containers if one of these flags changes.
const PLACES: [&str; 3] = ["root", "state", "address"];

#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct Swap {
    pub restarts: BTreeSet<&'static str>,
    /// Otherwise its pods go on running through the restarts.
    pub drains: bool,
}

fn component(config: &NodeConfig, service: &str) -> Option<Component> {
    config.settings.components.get(service).cloned()
}

impl Swap {
    /// For a node whose replacement was asked for.
    pub fn whole() -> Self {
        Self {
            restarts: SERVICES.into(),
            drains: true,
        }
    }

    pub fn between(from: &NodeConfig, to: &NodeConfig) -> Self {
        let (old, new) = (&from.settings, &to.settings);
        let has_other = |name: &str| {
            from.assets.get(name).map(|own| &own.sha256)
                != to.assets.get(name).map(|own| &own.sha256)
        };
        let files: Vec<&String> = (old.file_assets.keys().chain(new.file_assets.keys()))
            .filter(|path| old.file_assets.get(*path) != new.file_assets.get(*path))
            .collect();
        let has_other_cgroups = old.cgroup_driver != new.cgroup_driver;
        let encryption = [from, to].map(|config| config.secrets.get(&SecretName::EncryptionConfig));
        let restarts = |service: &&str| {
            let own = component(to, service);
            let flags = own
                .iter()
                .flat_map(Component::flag_values)
                .map(|(_, value)| value)
                .collect::<Vec<_>>();
            let reads =
                |path: &&String| flags.contains(path) || path.contains(&format!("/{service}"));
            let besides = match *service {
                "kube-apiserver" => {
                    from.additional_sans != to.additional_sans || encryption[0] != encryption[1]
                }
                "containerd" => has_other_cgroups || old.containerd != new.containerd,
                "kubelet" => has_other_cgroups || old.cloud_registries != new.cloud_registries,
                _ => false,
            };
            besides
                || own != component(from, service)
                || has_other(service.trim_end_matches("-events"))
                || files.iter().any(reads)
        };

        let [kubelets, runtimes] = ["kubelet", "containerd"]
            .map(|service| [from, to].map(|config| component(config, service).unwrap_or_default()));
        let for_pods = kubelets.each_ref().map(|own| {
            let matters = |(name, _): &(&String, _)| {
                FOR_PODS
                    .iter()
                    .any(|part| name.to_lowercase().contains(part))
            };
            own.flags
                .iter()
                .chain(&own.config)
                .filter(matters)
                .collect::<Vec<_>>()
        });
        let drains = from.kubelet().minor() != to.kubelet().minor()
            || for_pods[0] != for_pods[1]
            || has_other_cgroups
            || ["containerd", "runc"].into_iter().any(has_other)
            || (old.containerd.skip_install, &old.containerd.config_override)
                != (new.containerd.skip_install, &new.containerd.config_override)
            || PLACES
                .iter()
                .any(|flag| runtimes[0].flag(flag) != runtimes[1].flag(flag));
        let services = &SERVICES[if to.role == Role::ControlPlane {
            0
        } else {
            SERVICES.len() - 3
        }..];
        Self {
            restarts: services.iter().copied().filter(restarts).collect(),
            drains,
        }
    }

    /// Whether a control plane must leave the balancers first.
    pub fn withdraws(&self) -> bool {
        SERVICES[..SERVING]
            .iter()
            .any(|service| self.restarts.contains(service))
    }
}

#[cfg(test)]
mod tests {
    use windlass_spec::{Architecture, ClusterId, Lock, MachineTraits, Manifest, catalog};

    use super::*;

    fn control_plane(fields: &str) -> NodeConfig {
        let text = format!(
            "apiVersion: windlass/v1\nkind: Cluster\nmetadata: {{name: a}}\nspec: {{cloudProvider: metal, {fields}}}\n---\n\
             apiVersion: windlass/v1\nkind: InstanceGroup\nmetadata: {{name: a}}\nspec: {{role: ControlPlane, hosts: [{{name: a}}]}}"
        );
        let (cluster, _) = Manifest::parse("a", text.as_bytes())
            .unwrap()
            .resolve(None)
            .unwrap();
        let mut assets = catalog::assets(
            &cluster.kubernetes_version,
            &cluster.assets,
            Architecture::Amd64,
        )
        .unwrap();
        assets
            .iter_mut()
            .for_each(|asset| asset.sha256 = Some(asset.version.clone()));
        let lock = Lock::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            Architecture::Amd64,
            assets,
            Default::default(),
        );
        NodeConfig::new(
            &cluster,
            &cluster.groups[0],
            &lock,
            MachineTraits::default(),
            &[].into(),
        )
    }

    #[test]
    fn only_what_has_changed_restarts_and_only_some_changes_drain() {
        let kubernetes = "kube-apiserver kube-controller-manager kube-proxy kube-scheduler kubelet";
        let audit = |text| {
            format!(
                "kubeAPIServer: {{auditPolicyFile: /srv/a}}, fileAssets: [{{name: a, path: /srv/a, content: {text}}}]"
            )
        };
        let cases = [
            ("", "sysctlParameters: [vm.swappiness=1]", "", false, false),
            (
                "",
                "kubeScheduler: {logLevel: 4}",
                "kube-scheduler",
                false,
                false,
            ),
            ("", "kubelet: {logLevel: 4}", "kubelet", false, false),
            ("", "kubelet: {maxPods: 50}", "kubelet", true, false),
            (
                "",
                "kubelet: {cgroupDriver: cgroupfs}",
                "containerd kubelet",
                true,
                false,
            ),
            (
                "",
                "containerd: {registryMirrors: {a.test: ['https://b.test']}}",
                "containerd",
                false,
                false,
            ),
            (
                "",
                "containerd: {version: 1.7.1}",
                "containerd",
                true,
                false,
            ),
            (
                "",
                "additionalSans: [a.test]",
                "kube-apiserver",
                false,
                true,
            ),
            (&audit("a"), &audit("b"), "kube-apiserver", false, true),
            (
                "kubernetesVersion: 1.34.0",
                "kubernetesVersion: 1.34.3",
                kubernetes,
                false,
                true,
            ),
        ];
        for (before, after, restarts, drains, withdraws) in cases {
            let swap = Swap::between(&control_plane(before), &control_plane(after));
            let names = Vec::from_iter(swap.restarts.clone()).join(" ");
            assert_eq!(
                (names.as_str(), swap.drains, swap.withdraws()),
                (restarts, drains, withdraws),
                "{after}"
            );
        }
        let [old, new] = ["1.33.4", "1.34.3"].map(|version| {
            control_plane(&format!(
                "kubernetesVersion: {version}, containerd: {{version: 1.7.1, runc: {{version: 1.1.1}}}}"
            ))
        });
        let halfway = new.with_kubelet_of(&old);
        assert!(!Swap::between(&old, &halfway).drains);
        assert_eq!(
            Swap::between(&halfway, &new),
            Swap {
                restarts: ["kubelet", "kube-proxy"].into(),
                drains: true
            }
        );
    }
}
