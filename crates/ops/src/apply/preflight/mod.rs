//! Asking a running cluster what would break if it were upgraded.

mod apis;

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use windlass_plan::cluster::{UpgradeAnswer, UpgradeQuestion};
use windlass_plan::upgrade::{Check, Finding};
use windlass_spec::{KubernetesVersion, Lockfile};

use self::apis::removed_apis;
use crate::api_client::api;
use crate::health::certificates::expiry_warnings;
use crate::keystore::key_inventory;
use crate::nodes::node_set::NodeSet;
use crate::rollout::{Forecast, ObstacleKind};
use crate::session::Session;

/// Runs the checks that need the running cluster: removed APIs, PodDisruptionBudgets that would
/// block a drain, and certificates that expire soon.
///
/// If the API can't be reached, that is a finding and not an error, so the operator still sees the
/// plan and can overrule the finding. A managed cluster has no `node_set`, and no certificates that
/// Windlass has issued.
pub(super) async fn answer(
    session: &Session,
    lockfile: &Lockfile,
    question: &UpgradeQuestion,
    node_set: Option<&NodeSet>,
) -> Result<UpgradeAnswer> {
    let mut answer = UpgradeAnswer::default();
    if let Err(error) = ask_api(session, lockfile, question, &mut answer).await {
        answer.findings.push(Finding::new(
            Check::Api,
            format!("removed APIs and PodDisruptionBudgets could not be checked: {error:#}"),
            "make the cluster healthy on its current version first; `windlass status` shows what \
             is wrong",
        ));
    }
    if let Some(node_set) = node_set {
        for warning in expiry_warnings(&key_inventory(session).await?, node_set.machines.values()) {
            answer.findings.push(
                Finding::new(Check::Certificates, warning.message, warning.fix).required_if(false),
            );
        }
    }
    Ok(answer)
}

/// Adds what the Kubernetes API says to `answer`. After a failure, `answer` keeps what was found
/// until then.
async fn ask_api(
    session: &Session,
    lockfile: &Lockfile,
    question: &UpgradeQuestion,
    answer: &mut UpgradeAnswer,
) -> Result<()> {
    let forecast = Forecast::read(&api(session, lockfile).await?).await?;
    answer.findings = blocking_disruption_budgets(&forecast);
    answer.containerd_versions = containerd_versions(&forecast.nodes);
    answer
        .findings
        .extend(removed_apis(session, lockfile, question).await?);
    Ok(())
}

/// Returns the findings about PodDisruptionBudgets. An upgrade drains every node, so any
/// PodDisruptionBudget that allows no eviction would stop it halfway.
fn blocking_disruption_budgets(forecast: &Forecast) -> Vec<Finding> {
    forecast
        .nodes
        .iter()
        // `false` forecasts each drain without a surge node.
        .flat_map(|node| forecast.of_node(&node.name_any(), false))
        .filter(|obstacle| !obstacle.budgets.is_empty())
        .map(|obstacle| {
            Finding::new(Check::Budget, obstacle.message, obstacle.fix)
                .required_if(obstacle.kind == ObstacleKind::Blocked)
        })
        .collect()
}

fn containerd_versions(nodes: &[Node]) -> BTreeMap<String, KubernetesVersion> {
    let version = |node: &Node| {
        let runtime = &node
            .status
            .as_ref()?
            .node_info
            .as_ref()?
            .container_runtime_version;
        // Distributions add a suffix of their own, as in `containerd://1.7.24~ds1`.
        runtime
            .strip_prefix("containerd://")?
            .split(['~', '-', '+'])
            .next()?
            .parse()
            .ok()
    };
    nodes
        .iter()
        .filter_map(|node| Some((node.name_any(), version(node)?)))
        .collect()
}
