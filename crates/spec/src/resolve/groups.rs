//! Instance groups.

use std::collections::{BTreeMap, HashSet};

use super::field::Field;
use crate::cluster::{Group, Kubelet, Role};
use crate::diagnostic::{Code, Diagnostics};
use crate::manifest::{Kind, Manifest};
use crate::names::check_dns_name;
use crate::taint::{Taint, check_label};

/// An instance's name, `<group>-<number>`, is a host name and a label value, which end at 63 characters.
const MAX_NAME: usize = 56;
/// The most nodes that Kubernetes supports.
const MAX_SIZE: u32 = 5000;
/// A node's /24 has 253 addresses for pods.
const MAX_PODS: u32 = 253;
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// Each group with its `spec`, control planes first.
pub(super) fn resolve<'a>(manifest: &'a Manifest, cluster: &Field, found: &mut Diagnostics) -> Vec<(Group, Field<'a>)> {
    let cluster_name = cluster.get("metadata.name").text().unwrap_or_default();
    let defaults = kubelet(&cluster.get("spec.kubelet"), Kubelet::default(), found);
    let mut names = HashSet::new();
    let mut groups = Vec::new();
    for document in manifest.of_kind(Kind::InstanceGroup) {
        let root = Field::root(document);
        let name = document.name();
        if let Err(error) = check_dns_name(&name, MAX_NAME) {
            root.get("metadata.name").invalid(found, error);
        }
        if !names.insert(name.clone()) {
            root.get("metadata.name").invalid(found, format!("there is another group named {name:?}"));
        }
        if let Some((path, owner)) = document.owner().filter(|(_, owner)| *owner != cluster_name) {
            let message = format!("group {name:?} belongs to cluster {owner:?}, not to {cluster_name:?}");
            found.add(document.report(Code::Invalid, &path, message));
        }
        let spec = root.get("spec");
        groups.extend(group(name, &spec, &defaults, found).map(|group| (group, spec)));
    }
    groups.sort_by(|(a, _), (b, _)| (a.role, &a.name).cmp(&(b.role, &b.name)));
    groups
}

fn group(name: String, spec: &Field, defaults: &Kubelet, found: &mut Diagnostics) -> Option<Group> {
    let role: Option<Role> = spec.get("role").required(found).parse(found);
    let mut taints = taints(&spec.get("taints"), found);
    let own_labels = labels(&spec.get("nodeLabels"), found);
    let kubelet = kubelet(&spec.get("kubelet"), defaults.clone(), found);
    let role = role?;
    let (size, max_size) = sizes(spec, role, found);

    let role_label = if role == Role::ControlPlane { CONTROL_PLANE } else { "node-role.kubernetes.io/node" };
    let mut labels =
        BTreeMap::from([("kops.k8s.io/instancegroup".into(), name.clone()), (role_label.into(), "".into())]);
    labels.extend(own_labels);
    if role == Role::ControlPlane && !taints.iter().any(|taint| taint.key == CONTROL_PLANE) {
        taints.push(Taint { key: CONTROL_PLANE.into(), value: String::new(), effect: "NoSchedule".into() });
    }
    Some(Group { name, role, size, max_size, labels, taints, kubelet })
}

fn sizes(spec: &Field, role: Role, found: &mut Diagnostics) -> (u32, u32) {
    let (min, max) = (spec.get("minSize"), spec.get("maxSize"));
    let size = min.count().unwrap_or(role.default_size().min(max.count().unwrap_or(u32::MAX)));
    let max_size = max.count().unwrap_or(size);
    if size.max(max_size) > MAX_SIZE {
        let field = if size > MAX_SIZE { min } else { max };
        field.invalid(found, format!("Kubernetes supports at most {MAX_SIZE} nodes"));
        return (1, 1);
    }
    if max_size < size {
        max.invalid(found, format!("{max_size} is less than minSize, {size}"));
    } else if max_size > size {
        max.report(found, Code::NoEffect, format!("nothing scales a local group up to maxSize: it runs {size}"))
            .hint("raise minSize to get more instances");
    }
    (size, max_size)
}

fn taints(list: &Field, found: &mut Diagnostics) -> Vec<Taint> {
    let mut taints: Vec<Taint> = Vec::new();
    for item in list.items() {
        let Some(taint) = item.parse::<Taint>(found) else { continue };
        if taints.iter().any(|other| (&other.key, &other.effect) == (&taint.key, &taint.effect)) {
            item.invalid(found, "another taint has the same key and effect");
        }
        taints.push(taint);
    }
    taints
}

fn labels(map: &Field, found: &mut Diagnostics) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    for (key, field) in map.entries() {
        let value = field.text().unwrap_or_default();
        if let Err(error) = check_label(key, &value) {
            field.invalid(found, error);
        }
        labels.insert(key.clone(), value);
    }
    labels
}

fn kubelet(section: &Field, mut kubelet: Kubelet, found: &mut Diagnostics) -> Kubelet {
    let max_pods = section.get("maxPods");
    if max_pods.count().is_some_and(|count| !(1..=MAX_PODS).contains(&count)) {
        max_pods.invalid(found, format!("a node has addresses for 1 to {MAX_PODS} pods"));
    }
    kubelet.max_pods = max_pods.count().or(kubelet.max_pods);
    kubelet.log_level = section.get("logLevel").count().or(kubelet.log_level);
    kubelet.cgroup_driver = section.get("cgroupDriver").parse(found).unwrap_or(kubelet.cgroup_driver);
    for (gate, field) in section.get("featureGates").entries() {
        if gate.is_empty() || !gate.chars().all(|c| c.is_ascii_alphanumeric()) {
            field.invalid(found, "a gate's name has only letters and digits");
        }
        kubelet.feature_gates.extend(field.required(found).parse(found).map(|on: bool| (gate.clone(), on)));
    }
    let anonymous = section.get("anonymousAuth");
    if anonymous.flag() == Some(true) {
        anonymous.invalid(found, "a kubelet never serves anonymous requests").hint("remove it, or set it to false");
    }
    kubelet
}
