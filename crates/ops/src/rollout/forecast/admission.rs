//! Which pods could not be created again after a drain.

use std::collections::HashSet;

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use windlass_k8s::{Webhooks, Workload, controller, must_move};

use super::{Forecast, Obstacle, ObstacleKind};

const CONCURRENT_DRY_RUNS: usize = 16;
/// The dry runs stop after this many refusals. A webhook that is down refuses every workload, and
/// each refusal may take its whole time-out.
const MAX_REFUSALS: usize = 16;

impl Forecast {
    /// Finds the pods on `nodes` whose replacements the API would refuse, by a dry run for one pod
    /// of each workload. It also finds the pods that an admission webhook can't do without. With
    /// `replaces_daemons`, the pods of DaemonSets count too.
    pub async fn refusals(
        &self,
        client: &kube::Client,
        nodes: &[&str],
        replaces_daemons: bool,
    ) -> Result<Vec<Obstacle>> {
        let pods: Vec<(&str, &Pod)> = nodes
            .iter()
            .flat_map(|node| self.pods_on(node).iter().map(move |pod| (*node, pod)))
            .filter(|(_, pod)| pod.metadata.deletion_timestamp.is_none())
            .collect();

        let mut workloads = HashSet::new();
        let samples = pods.iter().filter(|(_, pod)| {
            (replaces_daemons || must_move(pod))
                && controller(pod).is_some_and(|owner| workloads.insert(owner.uid.clone()))
        });
        let dry_runs = samples.map(|&(node, pod)| async move {
            // A dry run that fails for another reason than a refusal is made again by the drain.
            let refusal = Workload::refusal_of(client, pod).await.ok()??;
            let problem = format!("could not be recreated, so the drain would stop: {refusal}");
            Some(Obstacle::new(
                ObstacleKind::Refused,
                node,
                pod,
                &problem,
                "fix or remove the admission webhook, policy or quota that refuses the pod",
            ))
        });
        let refused = stream::iter(dry_runs)
            .buffered(CONCURRENT_DRY_RUNS)
            .filter_map(std::future::ready);
        let mut obstacles: Vec<Obstacle> = refused.take(MAX_REFUSALS).collect().await;

        let webhooks = Webhooks::read(client).await?;
        for (node, pod) in pods.iter().filter(|(_, pod)| must_move(pod)) {
            if let Some(dependence) = webhooks.dependence_on(client, pod).await? {
                let fix = "run a second replica of the webhook, or exempt its pods with a \
                           namespaceSelector";
                obstacles.push(Obstacle::new(
                    ObstacleKind::Refused,
                    node,
                    pod,
                    &dependence.to_string(),
                    fix,
                ));
            }
        }
        Ok(obstacles)
    }
}
