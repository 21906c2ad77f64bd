//! Which pods would block a drain, or suffer from it.

mod admission;
mod fit;

use std::collections::HashMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::{Api, ResourceExt};
use serde::Serialize;
use windlass_k8s::{
    controller, finalizers, has_ended, is_pod_ready, list_all, list_nodes, must_move, pod_name,
};

pub(super) use self::fit::{HOSTNAME, matches_node};
use self::fit::{Misfit, Placement, selects};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ObstacleKind {
    /// The pod's PodDisruptionBudgets would refuse the eviction even with every pod healthy.
    Blocked,
    /// The pod's PodDisruptionBudget refuses for now, because other pods are not ready.
    Delayed,
    /// The pod fits on no other node.
    NowhereToGo,
    /// The pod has no controller that would create it again.
    Unmanaged,
    /// The API would refuse the pod's replacement.
    Refused,
    /// The pod stays after its eviction until its finalizers are removed.
    Finalizer,
}

/// One pod that would block a drain or suffer from it, as a preview shows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Obstacle {
    #[serde(rename = "type")]
    pub kind: ObstacleKind,
    pub node: String,
    /// The pod, as `namespace/name`.
    pub pod: String,
    /// The PodDisruptionBudgets that are the cause, as `namespace/name`.
    pub budgets: Vec<String>,
    pub message: String,
    pub fix: String,
}

impl Obstacle {
    /// `problem` is the rest of a sentence that starts with the pod and its node.
    fn new(kind: ObstacleKind, node: &str, pod: &Pod, problem: &str, fix: &str) -> Self {
        let pod = pod_name(pod);
        Self {
            kind,
            node: node.into(),
            message: format!("pod {pod} on {node} {problem}"),
            pod,
            budgets: Vec::new(),
            fix: fix.into(),
        }
    }
}

/// The cluster's Nodes, pods and PodDisruptionBudgets, read once, from which drains are predicted.
pub(crate) struct Forecast {
    pub nodes: Vec<Node>,
    /// The pods that have not ended, keyed by node.
    pods: HashMap<String, Vec<Pod>>,
    /// The PodDisruptionBudgets, keyed by namespace.
    budgets: HashMap<String, Vec<PodDisruptionBudget>>,
}

impl Forecast {
    pub async fn read(client: &kube::Client) -> Result<Self> {
        let pods = Api::all(client.clone());
        let budgets = Api::all(client.clone());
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

    fn pods_on(&self, node: &str) -> &[Pod] {
        self.pods.get(node).map_or(&[], Vec::as_slice)
    }

    /// The obstacles to one node's drain. With `has_surge_node`, an empty node like this one is
    /// launched first.
    pub fn of_node(&self, node: &str, has_surge_node: bool) -> Vec<Obstacle> {
        let mut obstacles = Vec::new();
        let mut placement = Placement::new(&self.nodes, &self.pods, node, has_surge_node);
        for pod in self.pods_on(node).iter().filter(|pod| must_move(pod)) {
            if let Some(finalizers) = finalizers(pod) {
                let problem =
                    format!("holds up the drain until something removes its {finalizers}");
                let fix = "make sure that the finalizer's controller runs, or remove the finalizer";
                obstacles.push(Obstacle::new(
                    ObstacleKind::Finalizer,
                    node,
                    pod,
                    &problem,
                    fix,
                ));
            }
            if pod.metadata.deletion_timestamp.is_some() {
                continue;
            }
            if let Some(obstacle) = self.disruption_budget_obstacle(node, pod) {
                obstacles.push(obstacle);
            }
            if controller(pod).is_none() {
                let problem = "has no controller, so nothing will recreate it";
                let fix = "run it under a Deployment, or recreate it yourself afterwards";
                obstacles.push(Obstacle::new(
                    ObstacleKind::Unmanaged,
                    node,
                    pod,
                    problem,
                    fix,
                ));
            } else if let Err(cause) = placement.place(pod) {
                // Windlass runs at most one CoreDNS pod on each node, so in a small cluster an
                // evicted one always waits for the new node. That is harmless while another serves.
                if cause == Misfit::AntiAffinity
                    && is_cluster_dns(pod)
                    && self.has_dns_outside(node)
                {
                    continue;
                }
                let problem = format!("will be Pending until a node has room for it: {cause}");
                let fix =
                    "to avoid that, add a node that it fits on, or set rollingUpdate.maxSurge";
                obstacles.push(Obstacle::new(
                    ObstacleKind::NowhereToGo,
                    node,
                    pod,
                    &problem,
                    fix,
                ));
            }
        }
        obstacles
    }

    /// Whether a CoreDNS pod is ready on a node other than `drained`.
    fn has_dns_outside(&self, drained: &str) -> bool {
        self.pods
            .iter()
            .filter(|(node, _)| *node != drained)
            .flat_map(|(_, pods)| pods)
            .any(|pod| is_cluster_dns(pod) && is_pod_ready(pod))
    }

    /// Returns an obstacle if a PodDisruptionBudget would refuse the pod's eviction. This follows
    /// the rules by which the eviction API applies PodDisruptionBudgets.
    fn disruption_budget_obstacle(&self, node: &str, pod: &Pod) -> Option<Obstacle> {
        let namespace = pod.namespace()?;
        let covers_pod = |budget: &&PodDisruptionBudget| {
            selects(
                budget.spec.as_ref().and_then(|spec| spec.selector.as_ref()),
                pod,
            )
        };
        let budgets: Vec<&PodDisruptionBudget> = self
            .budgets
            .get(&namespace)?
            .iter()
            .filter(covers_pod)
            .collect();
        let names: Vec<String> = budgets
            .iter()
            .map(|budget| format!("{namespace}/{}", budget.name_any()))
            .collect();
        let listed = names.join(" and ");
        let obstacle = |kind, problem: String, fix: &str| {
            Some(Obstacle {
                budgets: names.clone(),
                ..Obstacle::new(kind, node, pod, &problem, fix)
            })
        };
        let budget = match budgets.as_slice() {
            [] => return None,
            [budget] => budget,
            _ => {
                let problem = format!(
                    "can't be evicted, because the PodDisruptionBudgets {listed} overlap on it"
                );
                return obstacle(
                    ObstacleKind::Blocked,
                    problem,
                    "let only one PodDisruptionBudget select the pod",
                );
            }
        };

        let spec = budget.spec.as_ref()?;
        let status = budget.status.as_ref()?;
        let healthy = status.current_healthy;
        let desired = status.desired_healthy;
        let is_pending = pod
            .status
            .as_ref()
            .is_some_and(|status| status.phase.as_deref() == Some("Pending"));
        let lets_unready_pods_go = spec.unhealthy_pod_eviction_policy.as_deref()
            == Some("AlwaysAllow")
            || (healthy >= desired && desired > 0);
        if status.disruptions_allowed > 0
            || is_pending
            || (!is_pod_ready(pod) && lets_unready_pods_go)
        {
            None
        } else if desired >= status.expected_pods {
            let problem = format!(
                "would block the drain: PodDisruptionBudget {listed} needs {desired} of {} pods",
                status.expected_pods
            );
            obstacle(
                ObstacleKind::Blocked,
                problem,
                "add a replica, or loosen the PodDisruptionBudget",
            )
        } else {
            let problem = format!(
                "would delay the drain: PodDisruptionBudget {listed} needs {desired} of its \
                 pods ready, and has {healthy}"
            );
            obstacle(
                ObstacleKind::Delayed,
                problem,
                "get the workload's other pods ready",
            )
        }
    }
}

fn is_cluster_dns(pod: &Pod) -> bool {
    pod.metadata.namespace.as_deref() == Some("kube-system")
        && pod
            .labels()
            .get("k8s-app")
            .is_some_and(|app| app == "kube-dns")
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
    fn coredns_is_warned_of_only_if_no_other_replica_serves() {
        let apart = json!({ "labelSelector": { "matchLabels": { "k8s-app": "kube-dns" } }, "topologyKey": HOSTNAME });
        let spec = json!({ "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [apart] } } });
        let kinds = |namespace: &str, is_other_ready: bool| {
            let mut pods = ["a", "b"].map(|node| {
                let mut pod = pod(node, node, spec.clone());
                pod.metadata.namespace = Some(namespace.into());
                pod.labels_mut().insert("k8s-app".into(), "kube-dns".into());
                pod
            });
            if !is_other_ready {
                pods[1].status = None;
            }
            let nodes = vec![node("a", json!({})), node("b", json!({}))];
            let obstacles = Forecast::new(nodes, pods.into(), Vec::new()).of_node("a", false);
            obstacles.iter().map(|found| found.kind).collect::<Vec<_>>()
        };
        assert_eq!(kinds("kube-system", true), []);
        assert_eq!(kinds("kube-system", false), [ObstacleKind::NowhereToGo]);
        assert_eq!(kinds("team", true), [ObstacleKind::NowhereToGo]);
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
            (json!({}), json!({ "cpu": "400m" }), "its requests", ""),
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
        for (other, spec, alone, with_surge_node) in cases {
            let pods = vec![
                pod("p", "a", spec.clone()),
                pod("q", "a", spec.clone()),
                pod("r", "b", json!({ "cpu": "500m" })),
            ];
            let forecast =
                Forecast::new(vec![node("a", json!({})), node("b", other)], pods, vec![]);
            for (has_surge_node, expected) in [(false, alone), (true, with_surge_node)] {
                let said: String = forecast
                    .of_node("a", has_surge_node)
                    .into_iter()
                    .map(|found| found.message)
                    .collect();
                assert!(
                    said.contains(expected) && said.is_empty() == expected.is_empty(),
                    "{spec} {has_surge_node}: {said}"
                );
            }
        }
    }
}
