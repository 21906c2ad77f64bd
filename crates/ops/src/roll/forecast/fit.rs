//! Whether a pod fits on another node, by the scheduler's commonest filters: node selectors and affinity, taints,
//! anti-affinity between pods on one node, host ports and requests. Volumes and spread constraints are not weighed.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, Pod, PodSpec, Taint, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use super::{Forecast, selects};
use crate::drain::must_move;
use crate::validate::not_ready;

pub(in crate::roll) const HOSTNAME: &str = "kubernetes.io/hostname";

/// What keeps a pod off a node, in the order of the filters. The one that some node came furthest in is told.
const CAUSES: [&str; 6] = [
    "there is no other node that takes pods",
    "it selects no other node",
    "it does not tolerate the other nodes' taints",
    "its anti-affinity keeps it off the other nodes",
    "its host port is taken on the other nodes",
    "no other node has room for its requests",
];

/// Places the pods of one node, one after another.
pub(super) struct Placement<'a> {
    forecast: &'a Forecast,
    from: &'a str,
    spare: Option<Node>,
    placed: HashMap<String, Vec<&'a Pod>>,
}

impl<'a> Placement<'a> {
    pub fn new(forecast: &'a Forecast, from: &'a str, has_spare: bool) -> Self {
        let mut spare = has_spare
            .then(|| {
                forecast
                    .nodes
                    .iter()
                    .find(|node| node.name_any() == from)
                    .cloned()
            })
            .flatten();
        let mut placed = HashMap::new();
        if let Some(spare) = &mut spare {
            let name = format!("spare of {from}");
            placed.insert(
                name.clone(),
                forecast
                    .pods_on(from)
                    .filter(|pod| !must_move(pod))
                    .collect(),
            );
            spare.labels_mut().insert(HOSTNAME.into(), name.clone());
            (
                spare.metadata.name,
                spare.spec.get_or_insert_default().unschedulable,
            ) = (Some(name), None);
        }
        Self {
            forecast,
            from,
            spare,
            placed,
        }
    }

    pub fn place(&mut self, pod: &'a Pod) -> Result<(), &'static str> {
        let (Some(spec), mut furthest) = (&pod.spec, 0) else {
            return Ok(());
        };
        for node in self.forecast.nodes.iter().chain(&self.spare) {
            let name = node.name_any();
            let neighbours = self
                .forecast
                .pods_on(&name)
                .chain(self.placed.get(&name).into_iter().flatten().copied());
            let is_open = || {
                not_ready(node).is_none()
                    && node
                        .spec
                        .as_ref()
                        .is_none_or(|own| own.unschedulable != Some(true))
            };
            let filters: [&dyn Fn() -> bool; 6] = [
                &|| name != self.from && is_open(),
                &|| selects_node(spec, node),
                &|| {
                    node.spec
                        .iter()
                        .flat_map(|own| &own.taints)
                        .flatten()
                        .all(|taint| tolerates(spec, taint))
                },
                &|| {
                    !neighbours
                        .clone()
                        .any(|other| repels(pod, other) || repels(other, pod))
                },
                &|| {
                    !neighbours
                        .clone()
                        .flat_map(host_ports)
                        .any(|port| host_ports(pod).any(|own| own == port))
                },
                &|| has_room(node, pod, neighbours.clone()),
            ];
            match filters.iter().position(|passes| !passes()) {
                Some(failed) => furthest = furthest.max(failed),
                None => {
                    drop(neighbours);
                    self.placed.entry(name).or_default().push(pod);
                    return Ok(());
                }
            }
        }
        Err(CAUSES[furthest])
    }
}

fn selects_node(spec: &PodSpec, node: &Node) -> bool {
    let affinity = spec
        .affinity
        .as_ref()
        .and_then(|own| own.node_affinity.as_ref());
    let required = affinity.and_then(|own| {
        own.required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    spec.node_selector
        .iter()
        .flatten()
        .all(|(key, value)| node.labels().get(key) == Some(value))
        && required.is_none_or(|required| matches_node(required, node))
}

pub(in crate::roll) fn matches_node(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        term.match_expressions
            .iter()
            .flatten()
            .all(|rule| holds(rule, node.labels().get(&rule.key)))
            && term
                .match_fields
                .iter()
                .flatten()
                .all(|rule| holds(rule, node.metadata.name.as_ref()))
    })
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let (mut values, number) = (rule.values.iter().flatten(), |text: Option<&String>| {
        text?.parse::<i64>().ok()
    });
    match rule.operator.as_str() {
        "In" => values.any(|own| Some(own) == value),
        "NotIn" => !values.any(|own| Some(own) == value),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        operator => number(value)
            .zip(number(values.next()))
            .is_some_and(|(a, b)| if operator == "Gt" { a > b } else { a < b }),
    }
}

fn tolerates(spec: &PodSpec, taint: &Taint) -> bool {
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    let covers = |own: &Toleration| {
        [(&own.key, &taint.key), (&own.effect, &taint.effect)]
            .iter()
            .all(|(own, its)| text(own).is_empty() || text(own) == **its)
            && (own.operator.as_deref() == Some("Exists") || text(&own.value) == text(&taint.value))
    };
    taint.effect == "PreferNoSchedule" || spec.tolerations.iter().flatten().any(covers)
}

fn repels(pod: &Pod, other: &Pod) -> bool {
    let affinity = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.affinity.as_ref()?.pod_anti_affinity.as_ref());
    let mut terms = affinity
        .iter()
        .flat_map(|own| &own.required_during_scheduling_ignored_during_execution)
        .flatten();
    terms.any(|term| {
        let is_near = match &term.namespaces {
            Some(listed) if !listed.is_empty() => {
                other.namespace().is_some_and(|own| listed.contains(&own))
            }
            _ => pod.namespace() == other.namespace(),
        };
        is_near && term.topology_key == HOSTNAME && selects(term.label_selector.as_ref(), other)
    })
}

fn host_ports(pod: &Pod) -> impl Iterator<Item = (i32, &str)> {
    let ports = pod
        .spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .flat_map(|container| &container.ports)
        .flatten();
    ports.filter_map(|port| Some((port.host_port?, port.protocol.as_deref().unwrap_or("TCP"))))
}

fn requests(pod: &Pod) -> impl Iterator<Item = (&str, f64)> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let requests = containers
        .flat_map(|own| &own.resources)
        .flat_map(|own| &own.requests)
        .flatten();
    requests
        .map(|(name, quantity)| (name.as_str(), amount(quantity)))
        .chain([("pods", 1.0)])
}

fn amount(quantity: &Quantity) -> f64 {
    windlass_spec::parse_amount(&quantity.0).unwrap_or_default()
}

fn has_room<'a>(node: &Node, pod: &'a Pod, neighbours: impl Iterator<Item = &'a Pod>) -> bool {
    let mut total = BTreeMap::<&str, f64>::new();
    neighbours
        .chain([pod])
        .flat_map(requests)
        .for_each(|(name, amount)| *total.entry(name).or_default() += amount);
    let allocatable = |name: &str| {
        node.status
            .as_ref()?
            .allocatable
            .as_ref()?
            .get(name)
            .map(amount)
    };
    let fits =
        |name| allocatable(name).map_or(name == "pods", |most| total[name] <= most * (1.0 + 1e-9));
    requests(pod).all(|(name, amount)| amount == 0.0 || fits(name))
}
