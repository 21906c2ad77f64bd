//! The list of a cluster's instances.

use std::fmt;
use std::net::Ipv4Addr;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::Serialize;
use windlass_node::Stage;
use windlass_node::api::{call, node_address};
use windlass_spec::{KubernetesVersion, Role};

use crate::provider::Machine;
use crate::session::Session;
use crate::validate::not_ready;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum InstanceStatus {
    Ready,
    NotReady,
    /// The node runs, but the API does not answer.
    Unknown,
    Starting,
    /// A stage or a service keeps failing.
    Failed,
    Stopped,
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
        let is_its = |node: &&Node| node.name_any() == machine.instance.name && node_address(node) == machine.address;
        let status = match (&machine.report, nodes) {
            _ if machine.address.is_none() => InstanceStatus::Stopped,
            (Some(report), _) if report.is_stuck() => InstanceStatus::Failed,
            (report, _) if report.as_ref().is_none_or(|report| report.stage != Stage::Running) => {
                InstanceStatus::Starting
            }
            (_, None) => InstanceStatus::Unknown,
            (_, Some(nodes)) if nodes.iter().find(is_its).is_some_and(|node| not_ready(node).is_none()) => {
                InstanceStatus::Ready
            }
            _ => InstanceStatus::NotReady,
        };
        Self {
            name: machine.instance.name.clone(),
            group: machine.instance.group.clone(),
            role: machine.instance.role,
            address: machine.address,
            version: machine.report.as_ref().and_then(|report| report.kubernetes_version.clone()),
            status,
        }
    }
}

impl Session {
    pub async fn instances(&self) -> Result<Vec<InstanceSummary>> {
        let Some(lock) = self.stored_lock().await? else { return self.manifest().await.map(|_| Vec::new()) };
        let machines = self.provider(lock.cloud)?.observe(&lock).await?.machines;
        let nodes = async { call(kube::Api::<Node>::all(self.api(&lock).await?).list(&Default::default())).await };
        let nodes = nodes.await.ok().map(|list| list.items);
        Ok(machines.iter().map(|machine| InstanceSummary::new(machine, nodes.as_deref())).collect())
    }
}
