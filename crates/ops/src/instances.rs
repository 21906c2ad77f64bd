//! The list of a cluster's instances.

use std::collections::HashMap;
use std::fmt;
use std::net::Ipv4Addr;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_node::Stage;
use windlass_node::api::{list_where, node_address};
use windlass_plan::Change;
use windlass_spec::{KubernetesVersion, Role};
use windlass_state::documents;

use crate::provider::Machine;
use crate::roll::Roster;
use crate::session::Session;
use crate::staleness::Configs;
use crate::validate::not_ready;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum InstanceStatus {
    Ready,
    NotReady,
    /// The node runs and the API does not answer, or its host is out of reach.
    Unknown,
    Starting,
    /// A stage or a service keeps failing.
    Failed,
    Stopped,
    /// It still runs, and its cloud has begun to terminate it.
    Terminating,
}

impl fmt::Display for InstanceStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct InstanceSummary {
    pub name: String,
    pub group: String,
    pub role: Role,
    pub address: Option<Ipv4Addr>,
    pub version: Option<KubernetesVersion>,
    pub status: InstanceStatus,
}

impl InstanceSummary {
    /// `nodes` is absent if the API does not answer.
    pub(crate) fn new(machine: &Machine, nodes: Option<&[Node]>) -> Self {
        // The Node of an earlier boot says Ready for most of a minute.
        let is_its = |node: &&Node| {
            node.name_any() == machine.instance.name && node_address(node) == machine.address
        };
        let status = match (&machine.report, nodes) {
            _ if machine.address.is_none() => InstanceStatus::Stopped,
            _ if machine.is_terminating() => InstanceStatus::Terminating,
            _ if machine.out_of_reach.is_some() => InstanceStatus::Unknown,
            (Some(report), _) if report.is_stuck() => InstanceStatus::Failed,
            (report, _)
                if report
                    .as_ref()
                    .is_none_or(|report| report.stage != Stage::Running) =>
            {
                InstanceStatus::Starting
            }
            (_, None) => InstanceStatus::Unknown,
            (_, Some(nodes))
                if nodes
                    .iter()
                    .find(is_its)
                    .is_some_and(|node| not_ready(node).is_none()) =>
            {
                InstanceStatus::Ready
            }
            _ => InstanceStatus::NotReady,
        };
        Self {
            name: machine.instance.name.clone(),
            group: machine.instance.group.clone(),
            role: machine.instance.role,
            address: machine.address,
            version: machine
                .report
                .as_ref()
                .and_then(|report| report.kubernetes_version.clone()),
            status,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedInstance {
    #[serde(flatten)]
    pub summary: InstanceSummary,
    /// Whether a roll would replace it, going by what was applied last.
    pub needs_update: bool,
    pub reasons: Vec<Change>,
}

impl Session {
    pub async fn instances(&self) -> Result<Vec<ListedInstance>> {
        let Some(lock) = self.stored_lock().await? else {
            return self.manifest().await.map(|_| Vec::new());
        };
        if lock.cloud.is_managed() {
            let listed = |node| ListedInstance {
                summary: crate::managed::summary(node),
                needs_update: false,
                reasons: Vec::new(),
            };
            return Ok(list_nodes(&self.api(&lock).await?)
                .await?
                .iter()
                .map(listed)
                .collect());
        }
        let provider = self.provider(lock.cloud)?;
        let machines = provider.machines(&lock).await?;
        let nodes = async { list_nodes(&self.api(&lock).await?).await }
            .await
            .ok();
        let mut roster = Roster::new(
            documents::admissions(&self.machines_state(&lock)?).await?,
            machines.clone(),
            Some(&lock),
            &*provider,
        );
        roster.note_requests(nodes.as_deref().unwrap_or_default());
        let stale = match documents::published(&self.state()).await? {
            Some(publication) => {
                roster
                    .stale_nodes(&publication, &Configs::new(self.state()))
                    .await?
            }
            None => Vec::new(),
        };
        let mut stale: HashMap<_, _> = stale
            .into_iter()
            .map(|node| (node.name, node.reasons))
            .collect();
        let listed = |machine: &Machine| {
            let reasons = stale.remove(&machine.instance.name).unwrap_or_default();
            ListedInstance {
                summary: InstanceSummary::new(machine, nodes.as_deref()),
                needs_update: !reasons.is_empty(),
                reasons,
            }
        };
        Ok(machines.iter().map(listed).collect())
    }
}

pub(crate) async fn list_nodes(client: &kube::Client) -> Result<Vec<Node>> {
    list_all(&kube::Api::all(client.clone())).await
}

/// In pages, so that no single call takes long.
pub(crate) async fn list_all<T: Clone + DeserializeOwned + fmt::Debug>(
    api: &kube::Api<T>,
) -> Result<Vec<T>> {
    list_where(api, Default::default(), |_| true).await
}
