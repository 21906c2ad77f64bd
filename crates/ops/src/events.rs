//! The events by which a rolling update reports its progress. `-o json` prints one on each line.

use jiff::Timestamp;
use serde::Serialize;
use windlass_plan::roll::{StepKind, WaitReason};

use crate::wait::Wait;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    Started,
    /// A node has a new reason to wait. The event is not repeated while the reason stays the same.
    Waiting,
    Finished,
    Failed,
    Cancelled,
    /// The roll has failed or was interrupted, and now heads for a safe point.
    Stopping,
    Done,
}

#[derive(Debug, Clone, Serialize)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub time: Timestamp,
    pub node: Option<String>,
    pub step: Option<StepKind>,
    pub message: String,
    /// How long the step, or the whole roll, has taken.
    pub seconds: Option<f64>,
    /// For an [`EventKind::Waiting`] event, the typed reason that `message` puts into words.
    #[serde(skip)]
    pub wait: Option<Wait>,
}

impl Event {
    /// Whether the message itself starts with "waiting for", and so needs no such prefix.
    pub fn is_waiting_for_ready(&self) -> bool {
        matches!(
            self.wait,
            Some(Wait::Planner {
                reason: WaitReason::NotReady,
                ..
            })
        )
    }

    /// An event that concerns no node and no step.
    pub(crate) fn new(kind: EventKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            time: Timestamp::now(),
            node: None,
            step: None,
            message: message.into(),
            seconds: None,
            wait: None,
        }
    }
}
