//! A small, isolated, local copy of any cluster, on which to rehearse a change.

use serde::Serialize;
use serde_json::{Value, json};

use crate::addons::Switch;
use crate::catalog::Channel;
use crate::diagnostic::{Code, Diagnostic, Diagnostics, Severity};
use crate::kind::Kind;
use crate::manifest::{Document, Manifest, set};
use crate::platform::Platform;

const CLOUD_ONLY: &str = "a local cluster can't have it";
const SEPARATE_KEYS: &str = "the twin has its own keys and stores";
const NO_NETWORK: &str = "the twin has no way out to a package server";

/// Fields that would reach beyond the twin.
const ALWAYS: [(&str, &str); 8] = [
    ("spec.keyStore", SEPARATE_KEYS),
    ("spec.secretStore", SEPARATE_KEYS),
    ("spec.keyEncryption", SEPARATE_KEYS),
    ("spec.encryptionConfig", SEPARATE_KEYS),
    ("spec.local.apiPort", "the twin gets a free port"),
    ("spec.packages", NO_NETWORK),
    ("spec.updatePolicy", NO_NETWORK),
    (
        "spec.containerd.skipInstall",
        "the twin's machines have no containerd of their own",
    ),
];

/// Fields that a cloud's pod network allows, and kubenet may not.
const OF_THE_NETWORK: [&str; 9] = [
    "spec.networkCIDR",
    "spec.nonMasqueradeCIDR",
    "spec.podCIDR",
    "spec.serviceClusterIPRange",
    "spec.kubeAPIServer.serviceClusterIPRange",
    "spec.kubeControllerManager.clusterCIDR",
    "spec.kubeProxy.clusterCIDR",
    "spec.kubelet.maxPods",
    "spec.masterKubelet.maxPods",
];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct LeftOut {
    pub reason: String,
    /// `Kind/name`.
    pub document: String,
    /// Empty for the whole document.
    pub path: String,
}

struct Twin {
    values: Vec<Value>,
    left_out: Vec<LeftOut>,
}

impl Manifest {
    /// The twin's manifest, and all that it lacks. It has every control plane, and one or two nodes of each group, as
    /// many as suits the cluster's size in the manifest `before` the change.
    pub fn twin(
        &self,
        before: &Self,
        runs_hooks: bool,
    ) -> Result<(Self, Vec<LeftOut>), Diagnostics> {
        let mut twin = Twin {
            values: self.values(),
            left_out: Vec::new(),
        };
        let workers =
            |value: &&Value| value["spec"]["role"] == "Node" && value["spec"]["minSize"] != 0;
        let most = if before.values().iter().filter(workers).count() > 2 {
            1
        } else {
            2
        };
        for index in 0..twin.values.len() {
            ALWAYS
                .iter()
                .for_each(|(path, reason)| twin.remove(index, path, reason));
            for path in Platform::all_addon_sections()
                .into_iter()
                .filter(|section| !matches!(section.switch, Switch::Network(_)))
                .map(|section| section.path)
                .chain(["addons", "kubeDNS.coreDNSImage"])
            {
                twin.remove(
                    index,
                    &format!("spec.{path}"),
                    "the twin has no way out to a chart or an image",
                );
            }
            if !runs_hooks {
                twin.remove(index, "spec.hooks", "hooks run only with --run-hooks");
            }
            twin.keep_versions(index, self);
            twin.make_local(index, most);
        }
        loop {
            twin.values.retain(|value| !value.is_null());
            let manifest = Self::from_values("the twin's manifest", &twin.values)?;
            let outcome = manifest.resolve(None);
            let (Ok((_, found)) | Err(found)) = &outcome;
            let count = twin.left_out.len();
            // From the end, so that the indices of the items before stay true.
            for diagnostic in found.0.iter().rev() {
                let is_blamed = |document: &Document| {
                    Some(document.kind()) == diagnostic.kind && document.name() == diagnostic.name
                };
                if let Some((index, reason)) = manifest
                    .documents
                    .iter()
                    .position(is_blamed)
                    .zip(reason_to_drop(diagnostic))
                {
                    twin.remove(
                        index,
                        diagnostic
                            .path
                            .strip_suffix(".name")
                            .unwrap_or(&diagnostic.path),
                        reason,
                    );
                }
            }
            if twin.left_out.len() == count {
                twin.left_out.sort();
                return outcome.map(|_| (manifest, twin.left_out));
            }
        }
    }
}

fn reason_to_drop(diagnostic: &Diagnostic) -> Option<&'static str> {
    let is_error = diagnostic.severity == Severity::Error;
    match diagnostic.code {
        Code::Unsupported => Some(CLOUD_ONLY),
        Code::Obsolete if is_error => Some("it is obsolete"),
        Code::NoEffect if diagnostic.path.starts_with("spec.sysctlParameters[") => {
            Some("this sysctl is the whole host's")
        }
        Code::Invalid if OF_THE_NETWORK.contains(&diagnostic.path.as_str()) => Some(CLOUD_ONLY),
        _ => None,
    }
}

impl Twin {
    /// A local cluster has older defaults than the original, and would rehearse other versions than that runs.
    fn keep_versions(&mut self, index: usize, original: &Manifest) {
        let platform = original.platform();
        let value = &mut self.values[index];
        if value["kind"] != Kind::Cluster.as_str()
            || platform.traits().is_local
            || platform.is_managed()
        {
            return;
        }
        set(value, "spec.assets.source", json!("upstream"));
        if value["spec"]["kubernetesVersion"].is_null()
            && let Some(version) =
                Channel::built_in(&original.channel(), platform).default_version()
        {
            set(value, "spec.kubernetesVersion", json!(version));
        }
    }

    fn make_local(&mut self, index: usize, most: u64) {
        let value = &mut self.values[index];
        let spec = value["spec"].clone();
        if value["kind"] == Kind::Cluster.as_str() {
            set(value, "spec.cloudProvider", json!("local"));
            set(value, "spec.local.isolated", json!(true));
            for item in 0..spec["etcdClusters"].as_array().map_or(0, Vec::len) {
                self.remove(
                    index,
                    &format!("spec.etcdClusters[{item}].backups.backupStore"),
                    SEPARATE_KEYS,
                );
            }
            if spec["networking"]
                .as_object()
                .is_some_and(|kinds| kinds.keys().any(|kind| kind != "kubenet"))
            {
                self.remove(
                    index,
                    "spec.networking",
                    "the twin's pod network is kubenet",
                );
                self.remove(index, "spec.kubeProxy.enabled", "kubenet needs kube-proxy");
            }
            if spec["nonMasqueradeCIDR"] == spec["networkCIDR"] {
                self.remove(
                    index,
                    "spec.nonMasqueradeCIDR",
                    "with kubenet, pods have a range of their own",
                );
            }
        } else if ["Bastion", "APIServer"]
            .iter()
            .any(|role| spec["role"] == *role)
        {
            self.remove(index, "", CLOUD_ONLY);
        } else if value["kind"] == Kind::InstanceGroup.as_str() {
            let hosts = spec["hosts"].as_array().map(|hosts| hosts.len() as u64);
            let size = |name| {
                hosts
                    .or(crate::fields::as_integer(&spec[name])
                        .and_then(|size| size.try_into().ok()))
            };
            if spec["role"] == "Node" {
                set(
                    value,
                    "spec.minSize",
                    json!(
                        size("minSize")
                            .or(size("maxSize"))
                            .unwrap_or(most)
                            .min(most)
                    ),
                );
            } else if hosts.is_some() {
                set(value, "spec.minSize", json!(hosts));
            }
            take(value, "spec.maxSize");
        }
    }

    fn remove(&mut self, index: usize, path: &str, reason: &str) {
        let value = &mut self.values[index];
        let name = |value: &Value| crate::yaml::scalar_text(value).unwrap_or_default();
        let document = format!(
            "{}/{}",
            name(&value["kind"]),
            name(&value["metadata"]["name"])
        );
        if let Some(taken) = take(value, path).filter(|taken| !taken.is_null()) {
            // An index would be one of the shortened list.
            let path = match path
                .strip_suffix(']')
                .and_then(|path| path.rsplit_once('['))
                .zip(taken.as_str())
            {
                Some(((list, _), item)) => format!("{list}[{item}]"),
                None => path.to_owned(),
            };
            self.left_out.push(LeftOut {
                reason: reason.into(),
                document,
                path,
            });
        }
    }
}

/// Removes what is at a diagnostic's path, whose keys may hold dots themselves.
fn take(target: &mut Value, path: &str) -> Option<Value> {
    let path = path.strip_prefix('.').unwrap_or(path);
    match target {
        _ if path.is_empty() => Some(target.take()),
        Value::Array(items) => {
            let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
            let index = index.parse().ok().filter(|index| *index < items.len())?;
            if rest.is_empty() {
                Some(items.remove(index))
            } else {
                take(&mut items[index], rest)
            }
        }
        Value::Object(entries) if entries.contains_key(path) => entries.shift_remove(path),
        Value::Object(entries) => entries.iter_mut().find_map(|(key, value)| {
            take(
                value,
                path.strip_prefix(key.as_str())
                    .filter(|rest| rest.starts_with(['.', '[']))?,
            )
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRODUCTION: &str = "
        - apiVersion: kops.k8s.io/v1alpha2
          kind: Cluster
          metadata: {name: prod}
          spec:
            cloudProvider: aws
            keyStore: s3://keys
            networking: {amazonvpc: {}}
            networkCIDR: 172.20.0.0/16
            nonMasqueradeCIDR: 172.20.0.0/16
            subnets: [{name: a, zone: us-east-1a}]
            sysctlParameters: [vm.swappiness=1, net.core.somaxconn=99, fs.file-max=5]
            hooks: [{name: call-home, manifest: Type=oneshot}]
            kubeAPIServer: {featureGates: {AllBeta: 'false'}}
            etcdClusters: [{name: main, backups: {backupStore: 's3://backups'}}, {name: cilium}]
        - {apiVersion: kops.k8s.io/v1alpha2, kind: InstanceGroup, metadata: {name: cp}, spec: {role: Master, minSize: 3}}
        - {apiVersion: kops.k8s.io/v1alpha2, kind: InstanceGroup, metadata: {name: jump}, spec: {role: Bastion}}
        - apiVersion: kops.k8s.io/v1alpha2
          kind: InstanceGroup
          metadata: {name: nodes}
          spec: {role: Node, minSize: 40, maxSize: 90, machineType: m5.large, taints: ['a:NoSchedule']}";

    #[test]
    fn a_twin_keeps_the_settings_and_names_all_that_could_reach_outside() {
        let original = Manifest::parse("prod.yaml", PRODUCTION.as_bytes()).unwrap();
        let (twin, left_out) = original.twin(&original, false).unwrap();
        let (cluster, _) = twin.resolve(None).unwrap();
        assert_eq!(
            cluster.kubernetes_version,
            crate::catalog::default_version_on(Platform::Aws)
        );
        assert_eq!(cluster.assets.source, Some(crate::AssetSource::Upstream));
        assert!(cluster.local().unwrap().isolated && !twin.to_yaml().unwrap().contains("s3://"));
        assert_eq!(
            cluster
                .groups
                .iter()
                .map(|group| (group.size, group.taints.len()))
                .collect::<Vec<_>>(),
            [(3, 1), (2, 1)]
        );
        let settings = &cluster.groups[0].settings;
        assert_eq!(
            settings.components["kube-apiserver"].flag_values(),
            [("feature-gates", "AllBeta=false".into())]
        );
        assert!(
            settings.hooks.is_empty()
                && settings.sysctl_parameters.keys().eq(["net.core.somaxconn"])
        );
        let listed: Vec<String> = left_out
            .iter()
            .map(|item| format!("{} {}", item.document, item.path))
            .collect();
        for part in [
            "jump ",
            "spec.hooks",
            "[vm.swappiness=1]",
            "[fs.file-max=5]",
            "nodes spec.machineType",
            "spec.keyStore",
        ] {
            assert!(
                listed.iter().any(|line| line.ends_with(part)),
                "{part}: {listed:?}"
            );
        }
        assert_eq!(
            original
                .twin(&original, true)
                .unwrap()
                .0
                .resolve(None)
                .unwrap()
                .0
                .groups[0]
                .settings
                .hooks
                .len(),
            1
        );
    }
}
