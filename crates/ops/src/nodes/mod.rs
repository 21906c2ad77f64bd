//! What the state records about each node, and how a command talks to a node's agent.

pub(crate) mod agent_requests;
pub(crate) mod agent_updates;
pub(crate) mod configs;
mod exec;
pub(crate) mod node_set;
pub(crate) mod records;
pub(crate) mod revisions;

use anyhow::Result;
use windlass_provider::Machine;
use windlass_spec::Lockfile;
use windlass_state::documents;

pub use self::agent_updates::AgentVersion;
pub use self::exec::exec;
use self::node_set::NodeSet;
use crate::session::Session;

/// The cluster's machines, with their agents' latest reports.
pub(crate) async fn list_machines(session: &Session, lockfile: &Lockfile) -> Result<Vec<Machine>> {
    session.self_hosted(lockfile)?.machines.list(lockfile).await
}

/// Reads the machines, and the record of every node.
pub(crate) async fn read_node_set(session: &Session, lockfile: &Lockfile) -> Result<NodeSet> {
    let machines = list_machines(session, lockfile).await?;
    let records = documents::node_records(&session.machines_state(lockfile)?).await?;
    let backend = session.backend(lockfile.platform)?;
    Ok(NodeSet::new(records, machines, Some(lockfile), &backend))
}
