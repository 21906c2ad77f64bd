//! Moving the pods from the node pools that a plan deletes to those that replace them.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::Mutex;
use windlass_k8s::{
    DrainRules, has_our_cordon, is_cordoned, is_node_ready, list_nodes, set_unschedulable,
    watch_nodes,
};
use windlass_retry::retry_until;
use windlass_spec::managed::GROUP_LABEL;
use windlass_state::Prefix;

use crate::drain::{Drain, Waiting};

/// How long a call is retried. A control plane that has just been changed may not answer at first.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct GroupSize<'a> {
    pub group: &'a str,
    pub min_size: u32,
}

enum PoolWait<'a> {
    NewNodes {
        wanted: &'a GroupSize<'a>,
        ready: usize,
    },
    Draining {
        node: &'a str,
        reason: &'a str,
    },
}

impl fmt::Display for PoolWait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NewNodes { wanted, ready } => {
                let GroupSize { group, min_size } = wanted;
                write!(
                    f,
                    "only {ready} of {min_size} new nodes in group {group} are Ready"
                )
            }
            Self::Draining { node, reason } => write!(f, "draining {node}: {reason}"),
        }
    }
}

/// The pools that one plan deletes.
pub(super) struct OldPools<'a> {
    pub client: &'a kube::Client,
    pub state: &'a Prefix,
    /// The key of the label in which each node has the name of its pool.
    pub node_label: &'a str,
    /// The names of the pools.
    pub names: Vec<&'a str>,
    /// Those of the pools' instance groups that stay in the manifest, and so get new pools.
    pub groups: Vec<GroupSize<'a>>,
    /// The time limit for the drain of each node.
    pub timeout: Duration,
    pub waiting: Waiting<'a>,
}

impl OldPools<'_> {
    /// Drains the nodes of one pool, one at a time. `may_drain` is asked about each node once the
    /// node is cordoned, and so can get no new volume.
    pub async fn drain(
        &self,
        pool: &str,
        may_drain: impl AsyncFn(&str) -> Result<()>,
    ) -> Result<()> {
        watch_nodes(self.client)
            .wait_until(self.timeout, self.waiting, |nodes| {
                self.require_new_nodes(nodes)
            })
            .await?;
        let rules = DrainRules {
            timeout: self.timeout,
            is_cut_off: false,
            checks_admission: true,
            replaces_daemons: false,
        };
        let on_error = |error: &anyhow::Error| (self.waiting)(&format!("{error:#}"));
        let mut drained = BTreeSet::<String>::new();
        // The nodes are listed each time, because an autoscaler may add one for the evicted pods.
        loop {
            let nodes = retry_until(RETRY_TIMEOUT, on_error, async || self.cordon().await).await?;
            let in_pool = nodes.iter().filter(|node| self.pool_of(node) == pool);
            let Some(name) = in_pool
                .map(Node::name_any)
                .find(|name| !drained.contains(name))
            else {
                return Ok(());
            };
            may_drain(&name).await?;
            let waiting = |reason: &str| {
                let wait = PoolWait::Draining {
                    node: &name,
                    reason,
                };
                (self.waiting)(&wait.to_string());
            };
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

    /// Undoes all of Windlass's cordons, and none of the operator's.
    pub async fn uncordon(&self) -> Result<()> {
        for node in list_nodes(self.client).await? {
            if has_our_cordon(&node) {
                set_unschedulable(self.client, &node.name_any(), false).await?;
            }
        }
        Ok(())
    }

    fn pool_of<'n>(&self, node: &'n Node) -> &'n str {
        node.labels()
            .get(self.node_label)
            .map_or("", String::as_str)
    }

    fn is_old(&self, node: &Node) -> bool {
        self.names.iter().any(|name| *name == self.pool_of(node))
    }

    /// Fails until each group has its minimum number of Ready nodes outside the old pools. A cloud
    /// may report a pool as created although its nodes have not joined.
    fn require_new_nodes(&self, nodes: &[Node]) -> Result<(), PoolWait<'_>> {
        for wanted in &self.groups {
            let is_new_and_ready = |node: &&Node| {
                let group = node.labels().get(GROUP_LABEL);
                group.is_some_and(|group| group == wanted.group)
                    && !self.is_old(node)
                    && is_node_ready(node)
            };
            let ready = nodes.iter().filter(is_new_and_ready).count();
            if ready < wanted.min_size as usize {
                return Err(PoolWait::NewNodes { wanted, ready });
            }
        }
        Ok(())
    }

    /// Cordons the nodes of all old pools, so that no pod moves twice, and returns all nodes.
    ///
    /// Any other node that Windlass has cordoned is uncordoned. It belongs to a pool that an
    /// interrupted command was replacing, and that the manifest now keeps.
    async fn cordon(&self) -> Result<Vec<Node>> {
        let nodes = list_nodes(self.client).await?;
        for node in &nodes {
            if self.is_old(node) && !is_cordoned(node) {
                set_unschedulable(self.client, &node.name_any(), true).await?;
            } else if !self.is_old(node) && has_our_cordon(node) {
                set_unschedulable(self.client, &node.name_any(), false).await?;
            }
        }
        Ok(nodes)
    }
}

#[cfg(test)]
mod tests;
