//! What a command asks of the control planes. It never reaches etcd itself.

use serde::{Deserialize, Serialize};
use windlass_plan::etcd_maintenance::Maintenance;
use windlass_spec::Revision;
use windlass_state::Key;
use windlass_state::documents::backups;

/// Each control plane puts an [`Answer`](crate::Answer) into its report whenever `id` changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentRequest {
    pub id: Revision,
    /// The member whose control plane must stay out of service, for as long as new requests keep coming.
    pub withdrawn: Option<String>,
    pub task: Option<AssignedTask>,
}

/// Something that one control plane does once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssignedTask {
    pub id: Revision,
    pub member: String,
    pub duty: Task,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "camelCase")]
pub enum Task {
    /// Take a backup, and answer with its id.
    Backup { reason: backups::Reason },
    /// Take a member out of every etcd cluster.
    #[serde(rename = "expel")]
    RemoveMember { member: String },
    /// `cluster` is `main` or `events`.
    MaintainEtcd {
        cluster: String,
        action: Maintenance,
    },
}

/// Where the request is in the state.
pub fn agent_request_key() -> Key<AgentRequest> {
    Key::new("orders.json")
}

