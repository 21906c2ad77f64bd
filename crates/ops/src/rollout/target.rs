//! What a step of a rolling update (a *roll*) is told about its node, and what it hands back.

use std::net::Ipv4Addr;

use windlass_spec::{Instance, Revision};
use windlass_state::documents::NodeRecord;

/// The node of a step, as it was observed when the planner chose the step.
pub(super) struct StepTarget {
    pub instance: Instance,
    pub record: NodeRecord,
    pub address: Option<Ipv4Addr>,
    /// The revision (the hash) of the NodeConfig that the node's agent reports.
    pub revision: Option<Revision>,
    /// Whether the Kubernetes API answers.
    pub has_api: bool,
    /// Whether this node's own API server is failing. A control plane's kubelet hears of no
    /// eviction while its own API server is down.
    pub is_api_server_down: bool,
    /// Whether the node is updated for another reason than a changed config, such as `--force`.
    pub has_replacement_reason: bool,
    /// All nodes whose machines the roll has still to terminate. This node may be among them.
    pub nodes_to_terminate: Vec<String>,
    /// Whether a new machine takes the place of this one.
    pub is_replaced: bool,
    /// Whether the node has never run a pod, or has taken none since a roll checked its volumes.
    pub has_no_unchecked_data: bool,
}

/// What a step that has succeeded hands back.
pub(super) enum StepOutcome {
    Done,
    BackupStored {
        id: String,
    },
    /// A scaling group has launched a machine, under a name that the cloud chose.
    MachineFound {
        name: String,
    },
}

impl StepOutcome {
    /// The name of what the step has created, for its event.
    pub fn created(&self) -> Option<&str> {
        match self {
            Self::Done => None,
            Self::BackupStored { id } => Some(id),
            Self::MachineFound { name } => Some(name),
        }
    }
}
