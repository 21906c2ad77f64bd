//! Which pods could not be created again after a drain.

use std::collections::HashSet;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;

use super::{Forecast, Obstacle, ObstacleKind};
use crate::drain::{controller, must_move, pod_name};
use crate::pod_admission::{Webhooks, Workload};

const CONCURRENT_DRY_RUNS: usize = 16;
/// A webhook that is down refuses every workload, and each refusal may take its whole time-out.
const MOST_REFUSALS: usize = 16;

fn obstacle(node: &str, pod: &Pod, what: &str, fix: &str) -> Obstacle {
    let pod = pod_name(pod);
    let message = format!("pod {pod} on {node} {what}");
    Obstacle {
        kind: ObstacleKind::Refused,
        node: node.into(),
        pod,
        budgets: Vec::new(),
        message,
        fix: fix.into(),
    }
}

impl Forecast {
    /// It names one pod of each workload. With `replaces_daemons`, the pods of DaemonSets count too.
    pub async fn refusals(
        &self,
        client: &kube::Client,
        nodes: &[&str],
        replaces_daemons: bool,
    ) -> Result<Vec<Obstacle>> {
        let pods = nodes
            .iter()
            .flat_map(|node| self.pods_on(node).map(move |pod| (*node, pod)));
        let pods: Vec<(&str, &Pod)> = pods
            .filter(|(_, pod)| pod.metadata.deletion_timestamp.is_none())
            .collect();

        let mut owners = HashSet::new();
        let samples = pods.iter().filter(|(_, pod)| {
            (replaces_daemons || must_move(pod))
                && controller(pod).is_some_and(|owner| owners.insert(owner.uid.clone()))
        });
        let dry_runs = samples.map(|&(node, pod)| async move {
            // A request that fails for another reason is made again by the drain.
            let cause = Workload::refusal_of(client, pod).await.ok()??;
            let what = format!("could not be created again, so the drain would stop: {cause}");
            Some(obstacle(
                node,
                pod,
                &what,
                "repair or remove what refuses the pod",
            ))
        });
        let refused = stream::iter(dry_runs)
            .buffered(CONCURRENT_DRY_RUNS)
            .filter_map(std::future::ready);
        let mut found: Vec<Obstacle> = refused.take(MOST_REFUSALS).collect().await;

        let webhooks = Webhooks::read(client).await?;
        for (node, pod) in pods.iter().filter(|(_, pod)| must_move(pod)) {
            if let Some(dependence) = webhooks.dependence_on(client, pod).await? {
                let fix = "run a second replica of the webhook, or exempt its pods with a namespaceSelector";
                found.push(obstacle(node, pod, &dependence.reason, fix));
            }
        }
        Ok(found)
    }
}
