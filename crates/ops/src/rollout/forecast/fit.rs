//! Whether a pod fits on another node.
//!
//! This follows the scheduler's commonest filters: node selectors and affinity, taints,
//! anti-affinity between pods on one node, host ports and requests. It does not weigh volumes or
//! topology spread constraints.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, Pod, PodAffinityTerm, PodSpec, Taint, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use windlass_k8s::{is_cordoned, is_node_ready, must_move};

pub(in crate::rollout) const HOSTNAME: &str = "kubernetes.io/hostname";

/// What keeps a pod off a node, in the order in which the filters run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Misfit {
    Unschedulable,
    NodeSelector,
    Taint,
    AntiAffinity,
    HostPort,
    Resources,
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unschedulable => "no other node is Ready and schedulable",
            Self::NodeSelector => "its nodeSelector or node affinity selects no other node",
            Self::Taint => "it does not tolerate the other nodes' taints",
            Self::AntiAffinity => "its anti-affinity keeps it off the other nodes",
            Self::HostPort => "its host port is taken on the other nodes",
            Self::Resources => "no other node has room for its requests",
        })
    }
}

/// Places the pods of a drained node on the other nodes, one after another.
pub(super) struct Placement<'a> {
    nodes: &'a [Node],
    /// The pods that run now, keyed by node.
    pods: &'a HashMap<String, Vec<Pod>>,
    drained: &'a str,
    /// The extra node that the rolling update would launch before the drain, if any.
    surge_node: Option<Node>,
    /// The pods that have been placed so far, keyed by node.
    placed: HashMap<String, Vec<&'a Pod>>,
}

impl<'a> Placement<'a> {
    pub fn new(
        nodes: &'a [Node],
        pods: &'a HashMap<String, Vec<Pod>>,
        drained: &'a str,
        has_surge_node: bool,
    ) -> Self {
        let mut placement = Self {
            nodes,
            pods,
            drained,
            surge_node: None,
            placed: HashMap::new(),
        };
        // A surge node is like the drained one, under another name, and with only the pods of its
        // DaemonSets.
        if has_surge_node && let Some(node) = nodes.iter().find(|node| node.name_any() == drained) {
            let name = format!("surge node for {drained}");
            let daemons = placement
                .running_on(drained)
                .iter()
                .filter(|pod| !must_move(pod));
            placement.placed.insert(name.clone(), daemons.collect());
            let mut surge_node = node.clone();
            surge_node
                .labels_mut()
                .insert(HOSTNAME.into(), name.clone());
            surge_node.metadata.name = Some(name);
            surge_node.spec.get_or_insert_default().unschedulable = None;
            placement.surge_node = Some(surge_node);
        }
        placement
    }

    /// Places the pod on the first node that it fits on. If the pod fits nowhere, the error is that
    /// of the node which passed the most filters.
    pub fn place(&mut self, pod: &'a Pod) -> Result<(), Misfit> {
        let Some(spec) = &pod.spec else { return Ok(()) };
        let mut closest = Misfit::Unschedulable;
        for node in self.nodes.iter().chain(&self.surge_node) {
            match self.check_fit(pod, spec, node) {
                Err(misfit) => closest = closest.max(misfit),
                Ok(()) => {
                    self.placed.entry(node.name_any()).or_default().push(pod);
                    return Ok(());
                }
            }
        }
        Err(closest)
    }

    fn running_on(&self, node: &str) -> &'a [Pod] {
        self.pods.get(node).map_or(&[], Vec::as_slice)
    }

    fn check_fit(&self, pod: &Pod, spec: &PodSpec, node: &Node) -> Result<(), Misfit> {
        let name = node.name_any();
        if name == self.drained || !is_node_ready(node) || is_cordoned(node) {
            return Err(Misfit::Unschedulable);
        }
        if !selects_node(spec, node) {
            return Err(Misfit::NodeSelector);
        }
        let taints = node
            .spec
            .as_ref()
            .and_then(|spec| spec.taints.as_deref())
            .unwrap_or_default();
        if !taints.iter().all(|taint| tolerates(spec, taint)) {
            return Err(Misfit::Taint);
        }
        let placed = self.placed.get(&name).map_or(&[][..], Vec::as_slice);
        let neighbours = || self.running_on(&name).iter().chain(placed.iter().copied());
        if neighbours().any(|other| repels(pod, other) || repels(other, pod)) {
            return Err(Misfit::AntiAffinity);
        }
        if neighbours()
            .flat_map(host_ports)
            .any(|taken| host_ports(pod).any(|port| port == taken))
        {
            return Err(Misfit::HostPort);
        }
        if !has_room(node, pod, neighbours().collect()) {
            return Err(Misfit::Resources);
        }
        Ok(())
    }
}

pub(super) fn selects(selector: Option<&LabelSelector>, pod: &Pod) -> bool {
    let selector = selector.and_then(|selector| Selector::try_from(selector.clone()).ok());
    selector.is_some_and(|selector| selector.matches(pod.labels()))
}

fn selects_node(spec: &PodSpec, node: &Node) -> bool {
    let affinity = spec
        .affinity
        .as_ref()
        .and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| {
        affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    spec.node_selector
        .iter()
        .flatten()
        .all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|required| matches_node(required, node))
}

pub(in crate::rollout) fn matches_node(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        term.match_expressions
            .iter()
            .flatten()
            .all(|rule| is_satisfied(rule, node.labels().get(&rule.key)))
            && term
                .match_fields
                .iter()
                .flatten()
                .all(|rule| is_satisfied(rule, node.metadata.name.as_ref()))
    })
}

fn is_satisfied(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, limit)| value > limit),
        _ => numbers.is_some_and(|(value, limit)| value < limit),
    }
}

fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    // A toleration that leaves out its key or its effect matches any.
    let matches = |pattern: Option<&str>, value: &str| {
        pattern.is_none_or(|pattern| pattern.is_empty() || pattern == value)
    };
    let covers = |toleration: &Toleration| {
        let has_same_value = toleration.value.as_deref().unwrap_or_default()
            == taint.value.as_deref().unwrap_or_default();
        matches(toleration.key.as_deref(), &taint.key)
            && matches(toleration.effect.as_deref(), &taint.effect)
            && (toleration.operator.as_deref() == Some("Exists") || has_same_value)
    };
    taint.effect == "PreferNoSchedule" || spec.tolerations.iter().flatten().any(covers)
}

fn required_anti_affinity(pod: &Pod) -> Option<&[PodAffinityTerm]> {
    let anti_affinity = pod
        .spec
        .as_ref()?
        .affinity
        .as_ref()?
        .pod_anti_affinity
        .as_ref()?;
    anti_affinity
        .required_during_scheduling_ignored_during_execution
        .as_deref()
}

/// Whether the anti-affinity of `pod` keeps it off a node that runs `other`.
fn repels(pod: &Pod, other: &Pod) -> bool {
    required_anti_affinity(pod)
        .unwrap_or_default()
        .iter()
        .any(|term| {
            let is_in_namespace = match &term.namespaces {
                Some(listed) if !listed.is_empty() => other
                    .namespace()
                    .is_some_and(|namespace| listed.contains(&namespace)),
                _ => pod.namespace() == other.namespace(),
            };
            is_in_namespace
                && term.topology_key == HOSTNAME
                && selects(term.label_selector.as_ref(), other)
        })
}

fn host_ports(pod: &Pod) -> impl Iterator<Item = (i32, &str)> {
    let containers = pod.spec.as_ref().map_or(&[][..], |spec| &spec.containers);
    let ports = containers
        .iter()
        .filter_map(|container| container.ports.as_ref())
        .flatten();
    ports.filter_map(|port| Some((port.host_port?, port.protocol.as_deref().unwrap_or("TCP"))))
}

/// What the pod requests of each resource. It also takes one of the node's `pods`.
fn requests(pod: &Pod) -> impl Iterator<Item = (&str, f64)> {
    let containers = pod.spec.as_ref().map_or(&[][..], |spec| &spec.containers);
    let requests = containers
        .iter()
        .filter_map(|container| container.resources.as_ref()?.requests.as_ref())
        .flatten();
    requests
        .map(|(name, quantity)| (name.as_str(), amount(quantity)))
        .chain([("pods", 1.0)])
}

fn amount(quantity: &Quantity) -> f64 {
    windlass_spec::parse_amount(&quantity.0).unwrap_or_default()
}

fn has_room(node: &Node, pod: &Pod, neighbours: Vec<&Pod>) -> bool {
    let mut total = BTreeMap::<&str, f64>::new();
    for (name, amount) in neighbours
        .into_iter()
        .flat_map(requests)
        .chain(requests(pod))
    {
        *total.entry(name).or_default() += amount;
    }
    let allocatable = |name: &str| {
        node.status
            .as_ref()?
            .allocatable
            .as_ref()?
            .get(name)
            .map(amount)
    };
    // The margin covers the rounding errors of the sum.
    let fits = |name: &str| {
        allocatable(name).map_or(name == "pods", |most| total[name] <= most * (1.0 + 1e-9))
    };
    requests(pod).all(|(name, amount)| amount == 0.0 || fits(name))
}
