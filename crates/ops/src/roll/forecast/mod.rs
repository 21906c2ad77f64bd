//! Which pods would block a drain, or suffer from it.

mod admission;
mod fit;

use std::collections::HashMap;

use anyhow::Result;
pub(super) use fit::{HOSTNAME, matches_node};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use kube::{Api, ResourceExt};
use serde::Serialize;

use crate::drain::{controller, finalizers, has_ended, is_ready, must_move};
use crate::instances::{list_all, list_nodes};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ObstacleKind {
    /// Its budgets would refuse the eviction even with every pod healthy.
    Blocked,
    /// Its budget refuses for now, because other pods are not ready.
    Delayed,
    NowhereToGo,
    /// Nothing will make it again.
    Unmanaged,
    /// The API would refuse its replacement.
    Refused,
    /// It stays after its eviction until its finalizers are removed.
    Finalizer,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Obstacle {
    #[serde(rename = "type")]
    pub kind: ObstacleKind,
    pub node: String,
    /// `namespace/name`.
    pub pod: String,
    pub budgets: Vec<String>,
    pub message: String,
    pub fix: String,
}

pub(crate) struct Forecast {
    pub nodes: Vec<Node>,
    /// By node, without those that have ended.
    pods: HashMap<String, Vec<Pod>>,
    /// By namespace.
    budgets: HashMap<String, Vec<PodDisruptionBudget>>,
}

fn selects(selector: Option<&LabelSelector>, pod: &Pod) -> bool {
    selector
        .and_then(|own| Selector::try_from(own.clone()).ok())
        .is_some_and(|own| own.matches(pod.labels()))
}

impl Forecast {
    pub async fn read(client: &kube::Client) -> Result<Self> {
        let (pods, budgets) = (Api::all(client.clone()), Api::all(client.clone()));
        let (nodes, pods, budgets) =
            tokio::try_join!(list_nodes(client), list_all(&pods), list_all(&budgets))?;
        Ok(Self::new(nodes, pods, budgets))
    }

    fn new(nodes: Vec<Node>, pods: Vec<Pod>, budgets: Vec<PodDisruptionBudget>) -> Self {
        let mut forecast = Self {
            nodes,
            pods: HashMap::new(),
            budgets: HashMap::new(),
        };
        for pod in pods.into_iter().filter(|pod| !has_ended(pod)) {
            let node = pod
                .spec
                .as_ref()
                .and_then(|spec| spec.node_name.clone())
                .unwrap_or_default();
            forecast.pods.entry(node).or_default().push(pod);
        }
        for budget in budgets {
            forecast
                .budgets
                .entry(budget.namespace().unwrap_or_default())
                .or_default()
                .push(budget);
        }
        forecast
    }

    fn pods_on(&self, node: &str) -> impl Iterator<Item = &Pod> + Clone {
        self.pods.get(node).into_iter().flatten()
    }

    /// With `has_spare`, an empty node like this one comes first.
    pub fn of_node(&self, node: &str, has_spare: bool) -> Vec<Obstacle> {
        let (mut found, mut placement) = (Vec::new(), fit::Placement::new(self, node, has_spare));
        for pod in self.pods_on(node).filter(|pod| must_move(pod)) {
            let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
            let mut add = |kind, budgets, what: String, fix: &str| {
                let message = format!("pod {name} on {node} {what}");
                found.push(Obstacle {
                    kind,
                    node: node.into(),
                    pod: name.clone(),
                    budgets,
                    message,
                    fix: fix.into(),
                });
            };
            if let Some(finalizers) = finalizers(pod) {
                let what = format!("holds up the drain until something removes its {finalizers}");
                let fix = "make sure that the finalizer's controller runs, or remove the finalizer";
                add(ObstacleKind::Finalizer, Vec::new(), what, fix);
            }
            if pod.metadata.deletion_timestamp.is_some() {
                continue;
            }
            if let Some((kind, budgets, what, fix)) = self.budget_problem(pod) {
                add(kind, budgets, what, fix);
            }
            if controller(pod).is_none() {
                let what = "has no controller, so nothing will make it again".into();
                add(
                    ObstacleKind::Unmanaged,
                    Vec::new(),
                    what,
                    "run it under a Deployment, or make it again afterwards",
                );
            } else if let Err(cause) = placement.place(pod) {
                let what = format!("has nowhere to go: {cause}");
                add(
                    ObstacleKind::NowhereToGo,
                    Vec::new(),
                    what,
                    "add a node that it fits on, or set rollingUpdate.maxSurge",
                );
            }
        }
        found
    }

    /// As the eviction API decides.
    fn budget_problem(
        &self,
        pod: &Pod,
    ) -> Option<(ObstacleKind, Vec<String>, String, &'static str)> {
        let all = self.budgets.get(&pod.namespace()?)?.iter();
        let budgets: Vec<_> = all
            .filter(|own| {
                selects(
                    own.spec.as_ref().and_then(|spec| spec.selector.as_ref()),
                    pod,
                )
            })
            .collect();
        let names: Vec<String> = budgets
            .iter()
            .map(|own| format!("{}/{}", own.namespace().unwrap_or_default(), own.name_any()))
            .collect();
        let listed = names.join(" and ");
        let [budget] = budgets.as_slice() else {
            let what = format!("can't be evicted, because both budgets {listed} select it");
            return (!names.is_empty()).then_some((
                ObstacleKind::Blocked,
                names,
                what,
                "let only one budget select it",
            ));
        };
        let (spec, status) = (budget.spec.as_ref()?, budget.status.as_ref()?);
        let (healthy, desired) = (status.current_healthy, status.desired_healthy);
        let is_pending = pod
            .status
            .as_ref()
            .is_some_and(|own| own.phase.as_deref() == Some("Pending"));
        let frees_unready = spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
            || (healthy >= desired && desired > 0);
        if status.disruptions_allowed > 0 || is_pending || (!is_ready(pod) && frees_unready) {
            None
        } else if desired >= status.expected_pods {
            let what = format!(
                "would block the drain: budget {listed} needs {desired} of {} pods",
                status.expected_pods
            );
            Some((
                ObstacleKind::Blocked,
                names,
                what,
                "add a replica, or loosen the budget",
            ))
        } else {
            let what = format!(
                "would delay the drain: budget {listed} needs {desired} ready pods, and has {healthy}"
            );
            Some((
                ObstacleKind::Delayed,
                names,
                what,
                "get the workload's other pods ready",
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn node(name: &str, spec: Value) -> Node {
        let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }], "allocatable": { "cpu": "1" } });
        let labels = json!({ "kubernetes.io/hostname": name, "zone": "a" });
        serde_json::from_value(
            json!({ "metadata": { "name": name, "labels": labels }, "spec": spec, "status": status }),
        )
        .unwrap()
    }

    fn pod(name: &str, node: &str, mut spec: Value) -> Pod {
        let owner = json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "1", "controller": true });
        let metadata = json!({ "name": name, "namespace": "n", "labels": { "app": "web" }, "ownerReferences": [owner] });
        spec["containers"] = json!([{ "name": "c", "resources": { "requests": { "cpu": spec["cpu"].as_str().unwrap_or("0") } } }]);
        spec["nodeName"] = json!(node);
        let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }] });
        serde_json::from_value(json!({ "metadata": metadata, "spec": spec, "status": status }))
            .unwrap()
    }

    fn budget(name: &str, healthy: u32, desired: u32, expected: u32) -> PodDisruptionBudget {
        let status = json!({ "currentHealthy": healthy, "desiredHealthy": desired, "expectedPods": expected,
            "disruptionsAllowed": healthy.saturating_sub(desired) });
        let spec = json!({ "selector": { "matchLabels": { "app": "web" } } });
        serde_json::from_value(
            json!({ "metadata": { "name": name, "namespace": "n" }, "spec": spec, "status": status }),
        )
        .unwrap()
    }

    #[test]
    fn a_budget_blocks_for_good_or_for_now() {
        let kinds = |budgets| {
            let forecast = Forecast::new(
                vec![node("a", json!({})), node("b", json!({}))],
                vec![pod("p", "a", json!({}))],
                budgets,
            );
            forecast
                .of_node("a", false)
                .iter()
                .map(|found| (found.kind, found.budgets.join(" ")))
                .collect::<Vec<_>>()
        };
        assert_eq!(kinds(vec![budget("x", 2, 1, 2)]), []);
        assert_eq!(
            kinds(vec![budget("x", 1, 1, 1)]),
            [(ObstacleKind::Blocked, "n/x".into())]
        );
        assert_eq!(
            kinds(vec![budget("x", 1, 1, 2)]),
            [(ObstacleKind::Delayed, "n/x".into())]
        );
        assert_eq!(
            kinds(vec![budget("x", 2, 1, 2), budget("y", 2, 1, 2)]),
            [(ObstacleKind::Blocked, "n/x n/y".into())]
        );
    }

    #[test]
    fn a_pod_has_nowhere_to_go_for_the_reasons_that_the_scheduler_has() {
        let apart = json!({ "labelSelector": { "matchLabels": { "app": "web" } }, "topologyKey": "kubernetes.io/hostname" });
        let apart = json!({ "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [apart] } } });
        let terms = json!([{ "matchExpressions": [{ "key": "zone", "operator": "NotIn", "values": ["b"] }] }]);
        let near = json!({ "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } } });
        let tainted = json!({ "taints": [{ "key": "k", "effect": "NoSchedule" }] });
        let cases = [
            (json!({}), json!({ "cpu": "250m" }), "", ""),
            (json!({}), json!({ "cpu": "400m" }), "room", ""),
            (json!({}), apart, "anti-affinity", "anti-affinity"),
            (json!({}), near, "", ""),
            (
                json!({}),
                json!({ "nodeSelector": { "kubernetes.io/hostname": "a" } }),
                "selects",
                "selects",
            ),
            (tainted.clone(), json!({}), "taints", ""),
            (
                tainted,
                json!({ "tolerations": [{ "key": "k", "operator": "Exists" }] }),
                "",
                "",
            ),
            (
                json!({ "unschedulable": true }),
                json!({}),
                "no other node",
                "",
            ),
        ];
        for (other, spec, alone, with_spare) in cases {
            let pods = vec![
                pod("p", "a", spec.clone()),
                pod("q", "a", spec.clone()),
                pod("r", "b", json!({ "cpu": "500m" })),
            ];
            let forecast =
                Forecast::new(vec![node("a", json!({})), node("b", other)], pods, vec![]);
            for (has_spare, expected) in [(false, alone), (true, with_spare)] {
                let said: String = forecast
                    .of_node("a", has_spare)
                    .into_iter()
                    .map(|found| found.message)
                    .collect();
                assert!(
                    said.contains(expected) && said.is_empty() == expected.is_empty(),
                    "{spec} {has_spare}: {said}"
                );
            }
        }
    }
}
