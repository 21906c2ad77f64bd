//! What a roll tells of its progress.

use jiff::Timestamp;
use serde::Serialize;
use windlass_plan::roll::Act;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    Started,
    /// Said when the reason is another than before.
    Waiting,
    Finished,
    Failed,
    Cancelled,
    /// The roll makes for a safe point.
    Stopping,
    Done,
}

#[derive(Debug, Clone, Serialize)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub time: Timestamp,
    pub node: Option<String>,
    pub step: Option<Act>,
    pub message: String,
    /// How long the step, or the whole roll, has taken.
    pub seconds: Option<f64>,
}

impl Event {
    pub(super) fn new(
        kind: EventKind,
        node: &str,
        step: Option<Act>,
        message: impl Into<String>,
    ) -> Self {
        let node = Some(node.to_owned()).filter(|node| !node.is_empty());
        Self {
            kind,
            time: Timestamp::now(),
            node,
            step,
            message: message.into(),
            seconds: None,
        }
    }
}

/// The words for a step while it runs, and once it has.
pub(super) fn wording(act: Act) -> (&'static str, &'static str) {
    match act {
        Act::Snapshot => ("taking a backup", "stored backup"),
        Act::Drain => ("draining", "drained"),
        Act::Withdraw => (
            "giving up leadership and leaving the balancers",
            "left the balancers",
        ),
        Act::Expel => ("leaving etcd", "left etcd"),
        Act::Terminate | Act::Retire => ("ending its machine", "ended its machine"),
        Act::Forget => ("deleting what is left of it", "removed"),
        Act::Launch => ("launching a new machine", "launched a new machine"),
        Act::Start => ("starting its stopped machine", "started"),
        Act::Restart => ("restarting its services", "began the restart"),
        Act::Swap => ("changing its config in place", "runs its new config"),
        Act::Confirm => ("ending its trial", "Ready"),
        Act::Restore => ("going back into service", "back in service"),
        Act::Release => (
            "releasing the workers' new configs",
            "released the workers' new configs",
        ),
    }
}
