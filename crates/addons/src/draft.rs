//! What a definition fills in, and the helpers that it does so with.

use serde_json::{Value, json};
use windlass_spec::{Cluster, Role};

use crate::needs::{ComponentFlag, Needs, Permission, Scope};

pub(crate) const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
pub(crate) const BOTH: &[Role] = &[Role::ControlPlane, Role::Node];
pub(crate) const CONTROL_PLANES: &[Role] = &[Role::ControlPlane];
pub(crate) const RESOURCES: &str = "cpuRequest=resources.requests.cpu memoryRequest=resources.requests.memory cpuLimit=resources.limits.cpu memoryLimit=resources.limits.memory";

/// Mappings are joined, and anything else is replaced. A null stays, since it tells Helm to drop the chart's default.
pub fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => patch
            .into_iter()
            .for_each(|(key, value)| merge(target.entry(key).or_insert(Value::Null), value)),
        (target, patch) => *target = patch,
    }
}

pub(crate) fn at<'a>(value: &'a Value, path: &str) -> &'a Value {
    path.split('.')
        .filter(|key| !key.is_empty())
        .fold(value, |value, key| &value[key])
}

pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A value as it is written on a command line.
pub(crate) fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        Value::Object(entries) => entries
            .iter()
            .map(|(key, value)| format!("{key}={}", text(value)))
            .collect::<Vec<_>>()
            .join(","),
        other => other.to_string(),
    }
}

/// The repository, and the tag with any digest after it.
pub(crate) fn split_image(image: &str) -> (&str, String) {
    let (name, digest) = image.split_at(image.find('@').unwrap_or(image.len()));
    let (repository, tag) = name
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .unwrap_or((name, "latest"));
    (repository, format!("{tag}{digest}"))
}

/// The most nodes that the cluster may have.
pub(crate) fn max_nodes(cluster: &Cluster) -> u32 {
    cluster.groups.iter().map(|group| group.max_size).sum()
}

pub(crate) struct Draft<'a> {
    pub cluster: &'a Cluster,
    /// The addon's section of the manifest.
    pub section: &'a Value,
    pub values: Value,
    pub needs: Needs,
    pub on_host_network: Vec<String>,
    /// The images that its operator starts, which no rendering shows.
    pub started_images: Vec<String>,
}

impl<'a> Draft<'a> {
    pub fn spec(&self, path: &str) -> &'a Value {
        at(&self.cluster.addons.spec, path)
    }

    pub fn is_on(&self, field: &str) -> bool {
        at(self.section, field) == true
    }

    pub fn word(&self, field: &str) -> Option<&'a str> {
        at(self.section, field).as_str()
    }

    pub fn add(&mut self, values: Value) {
        merge(&mut self.values, values);
    }

    /// A null sets nothing.
    pub fn set(&mut self, path: &str, value: impl serde::Serialize) {
        if !json!(value).is_null() {
            self.add(
                path.rsplit('.')
                    .fold(json!(value), |value, key| json!({ key: value })),
            );
        }
    }

    /// Copies the fields that are set. Each word is `field=path`, or a name that both have; the paths are below `prefix`.
    pub fn take(&mut self, prefix: &str, words: &str) {
        for (field, path) in words
            .split_whitespace()
            .map(|word| word.split_once('=').unwrap_or((word, word)))
        {
            self.set(&format!("{prefix}{path}"), at(self.section, field));
        }
    }

    /// Grows by whole hundreds of nodes, so that adding a node seldom restarts anything. The pairs are a base and a step.
    pub fn requests(&self, cpu: (u32, u32), memory: (u32, u32)) -> Value {
        let hundreds = max_nodes(self.cluster).saturating_sub(1) / 100;
        json!({ "requests": { "cpu": format!("{}m", cpu.0 + cpu.1 * hundreds), "memory": format!("{}Mi", memory.0 + memory.1 * hundreds) } })
    }

    /// Two replicas, if there are that many nodes of these roles.
    pub fn replicas(&self, roles: &[Role]) -> u32 {
        self.cluster
            .groups
            .iter()
            .filter(|group| roles.contains(&group.role))
            .map(|group| group.size)
            .sum::<u32>()
            .clamp(1, 2)
    }

    /// The tolerations of every taint that keeps pods off a control plane.
    pub fn tolerations(&self) -> Value {
        let control_planes = self
            .cluster
            .groups
            .iter()
            .filter(|group| group.role == Role::ControlPlane);
        let keys: std::collections::BTreeSet<&String> = control_planes
            .flat_map(|group| &group.taints)
            .map(|taint| &taint.key)
            .collect();
        keys.into_iter()
            .map(|key| json!({ "key": key, "operator": "Exists" }))
            .collect()
    }

    /// Only control planes have the cloud permissions of controllers.
    pub fn pin_to_control_planes(&mut self, prefix: &str) {
        self.set(
            &format!("{prefix}nodeSelector"),
            json!({ CONTROL_PLANE: "" }),
        );
        self.set(&format!("{prefix}tolerations"), self.tolerations());
    }

    /// Each word is an action, or several in braces: `ec2:Describe{Tags,Vpcs}`.
    pub fn grant(&mut self, roles: &[Role], scope: Scope, words: &str) {
        for word in words.split_whitespace() {
            let (start, rest) = word.split_once('{').unwrap_or((word, "}"));
            let (middles, end) = rest.split_once('}').unwrap_or_default();
            for action in middles.split(',').map(|middle| {
                format!("{start}{middle}{end}").replace("elb:", "elasticloadbalancing:")
            }) {
                self.needs
                    .permissions
                    .extend(roles.iter().map(|&role| Permission {
                        role,
                        action: action.clone(),
                        scope: scope.clone(),
                    }));
            }
        }
    }

    pub fn flag(&mut self, unit: &'static str, flag: &'static str, value: impl ToString) {
        self.needs.flags.insert(ComponentFlag {
            unit,
            group: None,
            name: flag,
            value: value.to_string(),
        });
    }
}
