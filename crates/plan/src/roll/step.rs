//! The steps of a roll.

use std::fmt;

use serde::Serialize;

/// What a step of a rolling update does. The serialized names are those of the JSON events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StepKind {
    /// Store a backup of etcd, from this node's member.
    #[serde(rename = "snapshot")]
    Backup,
    /// Cordon the node, and evict its pods.
    Drain,
    /// Have a control plane give up its leaderships, and leave the load balancers.
    #[serde(rename = "withdraw")]
    StepDown,
    #[serde(rename = "expel")]
    RemoveEtcdMember,
    /// Terminate the machine, so that another can take its place. A control plane is then pinned to
    /// its next NodeConfig.
    Terminate,
    /// Terminate the machine, with no other to take its place.
    #[serde(rename = "retire")]
    Decommission,
    /// Delete the Node, the etcd disk and the record of a decommissioned instance.
    #[serde(rename = "forget")]
    CleanUp,
    /// Launch a new machine, which is then validated.
    Launch,
    /// Start a stopped machine, with the config that it had.
    Start,
    /// Restart services on the node, which is then validated.
    Restart,
    /// Give the machine a new config, after which it is validated. The step fails if the machine
    /// rolls back.
    #[serde(rename = "swap")]
    UpdateInPlace,
    /// Record that the node has passed its validation.
    #[serde(rename = "confirm")]
    ConfirmReady,
    /// Undo [`StepKind::Drain`] and [`StepKind::StepDown`].
    #[serde(rename = "restore")]
    ReturnToService,
    /// Let workers have the new configs that were held back for the control planes.
    #[serde(rename = "release")]
    ReleaseWorkerConfigs,
}

impl StepKind {
    /// Whether the step can be dropped halfway, and undone by [`StepKind::ReturnToService`].
    pub fn can_be_cancelled(self) -> bool {
        matches!(
            self,
            Self::Backup | Self::Drain | Self::StepDown | Self::ConfirmReady
        )
    }
}

impl fmt::Display for StepKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Step {
    pub kind: StepKind,
    /// Only [`StepKind::ReleaseWorkerConfigs`] concerns no node.
    pub node: Option<String>,
}

impl Step {
    pub fn on_node(kind: StepKind, node: &str) -> Self {
        Self {
            kind,
            node: Some(node.to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::StepKind::*;
    use crate::roll::Mark;

    #[test]
    fn steps_and_marks_keep_their_released_names() {
        let steps = [
            (Backup, "snapshot"),
            (Drain, "drain"),
            (StepDown, "withdraw"),
            (RemoveEtcdMember, "expel"),
            (Terminate, "terminate"),
            (Decommission, "retire"),
            (CleanUp, "forget"),
            (Launch, "launch"),
            (Start, "start"),
            (Restart, "restart"),
            (UpdateInPlace, "swap"),
            (ConfirmReady, "confirm"),
            (ReturnToService, "restore"),
            (ReleaseWorkerConfigs, "release"),
        ];
        for (kind, name) in steps {
            assert_eq!(kind.to_string(), name);
        }
        let marks = serde_json::json!([Mark::Terminating, Mark::Validating, Mark::Removing]);
        assert_eq!(marks, serde_json::json!(["ending", "onTrial", "leaving"]));
    }
}
