//! The list of a cluster's instances.

use std::collections::HashMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use serde::Serialize;
use windlass_k8s::list_nodes;
use windlass_plan::Change;
use windlass_provider::Machine;
use windlass_spec::Lockfile;
use windlass_state::documents;

use crate::api_client::api;
use crate::health::InstanceSummary;
use crate::manifest::manifest;
use crate::nodes::configs::Configs;
use crate::nodes::node_set::NodeSet;
use crate::session::Session;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedInstance {
    #[serde(flatten)]
    pub summary: InstanceSummary,
    /// Whether a rolling update would update the instance, going by what was applied last.
    pub needs_update: bool,
    /// Why the instance needs updating.
    pub reasons: Vec<Change>,
}

impl ListedInstance {
    fn new(summary: InstanceSummary, reasons: Vec<Change>) -> Self {
        Self {
            summary,
            needs_update: !reasons.is_empty(),
            reasons,
        }
    }
}

pub async fn instances(session: &Session) -> Result<Vec<ListedInstance>> {
    let Some(lockfile) = session.stored_lockfile().await? else {
        // A cluster that is not applied has no instances, but one that does not exist is an error.
        manifest(session).await?;
        return Ok(Vec::new());
    };
    if lockfile.platform.is_managed() {
        let listed = |node| ListedInstance::new(InstanceSummary::of_managed_node(node), Vec::new());
        return Ok(read_nodes(session, &lockfile)
            .await?
            .iter()
            .map(listed)
            .collect());
    }
    let backend = session.backend(lockfile.platform)?;
    let machines = backend.self_hosted()?.machines.list(&lockfile).await?;
    // The list must also work while the API is down.
    let nodes = read_nodes(session, &lockfile).await.ok();
    let records = documents::node_records(&session.machines_state(&lockfile)?).await?;
    let mut node_set = NodeSet::new(records, machines.clone(), Some(&lockfile), &backend);
    node_set.request_annotated(nodes.as_deref().unwrap_or_default());
    let mut reasons = HashMap::new();
    if let Some(active) = documents::read_active_revisions(&session.state()).await? {
        let configs = Configs::new(session.state());
        for stale in node_set.stale_nodes(&active, &configs).await? {
            reasons.insert(stale.name, stale.reasons);
        }
    }
    let listed = |machine: &Machine| {
        let reasons = reasons.remove(&machine.instance.name).unwrap_or_default();
        ListedInstance::new(InstanceSummary::new(machine, nodes.as_deref()), reasons)
    };
    Ok(machines.iter().map(listed).collect())
}

async fn read_nodes(session: &Session, lockfile: &Lockfile) -> Result<Vec<Node>> {
    Ok(list_nodes(&api(session, lockfile).await?).await?)
}
