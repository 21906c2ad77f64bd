//! Draining a node pool before its cloud deletes it.
//!
//! No cloud can be left to do that. EKS terminates all the nodes at once and waits only minutes for their pods, GKE
//! ignores PodDisruptionBudgets after an hour at the latest, and AKS says that it does not drain.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::Mutex;
use windlass_plan::{Action, Plan, Step};
use windlass_spec::managed::GROUP_LABEL;
use windlass_state::{Lease, Prefix};

use crate::drain::{CORDONED, Drain, DrainRules, Waiting, persist};
use crate::instances::list_nodes;
use crate::preview::Work;
use crate::roll::DrainOptions;
use crate::session::Session;
use crate::validate::not_ready;

/// The kind of the steps that drain a pool. Such a step has the pool's name in its cloud, and the properties `group`
/// and `nodeLabel`, which is the key of the label in which each node has that name.
pub const POOL_NODES: &str = "pool-nodes";
/// How long a call is tried again while a control plane that has just been changed does not answer.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn explain_deletions(plan: &mut Plan) {
    let created = plan
        .steps
        .iter()
        .filter(|step| step.action == Action::Create);
    let renewed: Vec<String> = created
        .filter_map(|step| step.properties["group"].as_str().map(Into::into))
        .collect();
    for step in plan
        .steps
        .iter_mut()
        .filter(|step| step.action == Action::Delete)
    {
        if step.resource.kind == POOL_NODES {
            step.reason =
                "they are drained first, one at a time, under their PodDisruptionBudgets".into();
        } else if let Some(group) = renewed
            .iter()
            .find(|group| step.properties["group"] == **group)
        {
            step.reason = format!("a new pool of group {group} replaces it");
        }
    }
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true)
}

pub(super) fn has_our_cordon(node: &Node) -> bool {
    is_cordoned(node) && node.annotations().contains_key(CORDONED)
}

/// The pools that one plan deletes.
struct OldPools<'a> {
    client: &'a kube::Client,
    state: &'a Prefix,
    node_label: &'a str,
    names: Vec<&'a str>,
    /// Those of their groups that stay in the manifest, each with its least size.
    groups: Vec<(&'a str, u32)>,
    /// For the drain of each node.
    timeout: Duration,
    waiting: Waiting<'a>,
}

impl OldPools<'_> {
    fn pool_of<'n>(&self, node: &'n Node) -> &'n str {
        node.labels()
            .get(self.node_label)
            .map_or("", String::as_str)
    }

    fn is_old(&self, node: &Node) -> bool {
        self.names.iter().any(|name| *name == self.pool_of(node))
    }

    /// Cordons the nodes of all old pools, so that no pod moves twice, and returns all nodes. Any other node with our
    /// cordon is of a pool that an interrupted command was replacing, and that the manifest now keeps.
    async fn cordon(&self) -> Result<Vec<Node>> {
        let nodes = list_nodes(self.client).await?;
        for node in &nodes {
            if self.is_old(node) && !is_cordoned(node) {
                self.set_unschedulable(node, true).await?;
            } else if !self.is_old(node) && has_our_cordon(node) {
                self.set_unschedulable(node, false).await?;
            }
        }
        Ok(nodes)
    }

    async fn uncordon(&self) -> Result<()> {
        for node in list_nodes(self.client)
            .await?
            .iter()
            .filter(|node| has_our_cordon(node))
        {
            self.set_unschedulable(node, false).await?;
        }
        Ok(())
    }

    async fn set_unschedulable(&self, node: &Node, unschedulable: bool) -> Result<()> {
        Drain {
            state: self.state,
            client: self.client,
            node: &node.name_any(),
        }
        .set_unschedulable(unschedulable)
        .await
    }

    /// A cloud may report a pool as created although its nodes have not joined.
    async fn require_successors(&self) -> Result<()> {
        let nodes = list_nodes(self.client).await?;
        for (group, size) in &self.groups {
            let is_successor = |node: &&Node| {
                node.labels()
                    .get(GROUP_LABEL)
                    .is_some_and(|label| label == group)
                    && !self.is_old(node)
                    && not_ready(node).is_none()
            };
            let ready = nodes.iter().filter(is_successor).count();
            ensure!(
                ready >= *size as usize,
                "group {group} has {ready} of its {size} new nodes Ready"
            );
        }
        Ok(())
    }

    /// `may_drain` is asked about each node once that is cordoned, and so can get no new volume.
    async fn drain(&self, pool: &str, may_drain: impl AsyncFn(&str) -> Result<()>) -> Result<()> {
        persist(self.waiting, self.timeout, async || {
            self.require_successors().await
        })
        .await?;
        let rules = DrainRules {
            timeout: self.timeout,
            is_cut_off: false,
            checks_admission: true,
            replaces_daemons: false,
        };
        let mut drained = BTreeSet::<String>::new();
        // The nodes are listed again each time, because an autoscaler may add one for the pods that were evicted.
        loop {
            let nodes = persist(self.waiting, RETRY_TIMEOUT, async || self.cordon().await).await?;
            let mut names = nodes
                .iter()
                .filter(|node| self.pool_of(node) == pool)
                .map(Node::name_any);
            let Some(name) = names.find(|name| !drained.contains(name)) else {
                return Ok(());
            };
            may_drain(&name).await?;
            let waiting = |reason: &str| (self.waiting)(&format!("draining {name}: {reason}"));
            let drain = Drain {
                state: self.state,
                client: self.client,
                node: &name,
            };
            drain
                .run(rules, &Mutex::new(()), &waiting)
                .await
                .with_context(|| format!("can't drain {name}"))?;
            drained.insert(name);
        }
    }
}

impl Session {
    /// Carries out a step of the kind [`POOL_NODES`].
    pub(crate) async fn drain_pool(
        &self,
        step: &Step,
        plan: &Plan,
        work: &Work,
        options: DrainOptions,
        lease: &Lease,
    ) -> Result<()> {
        let pool = &step.resource.name;
        if options.is_cloud_only {
            self.ui
                .warn(&format!("warning: pool {pool} is deleted without a drain"));
            return Ok(());
        }
        let steps: Vec<&Step> = plan
            .steps
            .iter()
            .filter(|other| other.resource.kind == POOL_NODES)
            .collect();
        let groups = work.cluster.groups.iter();
        let groups = groups.filter(|group| {
            steps
                .iter()
                .any(|step| step.properties["group"] == group.name)
        });
        let client = self.api(&work.lock).await?;
        let state = self.state();
        let waiting = |reason: &str| self.ui.doing(reason);
        let pools = OldPools {
            client: &client,
            state: &state,
            node_label: step.properties["nodeLabel"]
                .as_str()
                .context("the step names no label")?,
            names: steps
                .iter()
                .map(|step| step.resource.name.as_str())
                .collect(),
            groups: groups
                .map(|group| (group.name.as_str(), group.size))
                .collect(),
            timeout: options.timeout,
            waiting: &waiting,
        };
        let may_drain = async |node: &str| -> Result<()> {
            lease.check().await?;
            if options.deletes_node_volumes {
                return Ok(());
            }
            self.require_no_node_volumes(work, node).await
        };
        let outcome = pools.drain(pool, may_drain).await;
        // Without the lease, the cordons may be those of another command.
        if outcome.is_err()
            && lease.check().await.is_ok()
            && let Err(error) = pools.uncordon().await
        {
            self.ui.warn(&format!(
                "warning: nodes of pool {pool} may still be cordoned: {error:#}"
            ));
        }
        outcome.with_context(|| {
            format!("the pool was kept\nhint: `windlass update cluster --name {} --yes` goes on from here", self.name)
        })
    }

    /// A claim may have been bound since the plan was made.
    async fn require_no_node_volumes(&self, work: &Work, node: &str) -> Result<()> {
        let check = self.check_volumes(&work.lock, &[node.to_owned()]).await;
        if let Some(cause) = &check.node_volumes_error {
            bail!("the volumes on {node} can't be checked: {cause}");
        }
        if let Some(volume) = check.node_volumes.first() {
            bail!("{volume}\nhint: move the data, or add --delete-node-volumes to give it up");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
