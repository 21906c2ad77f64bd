//! Why a rolling update (a *roll*) stops before it is done.

use std::fmt;
use std::time::Duration;

use windlass_hint::Hinted;
use windlass_plan::roll::{Step, WaitReason};
use windlass_spec::ClusterName;

use super::progress::while_running;

/// The error of a roll downcasts to this, unless the store or the cloud could no longer be read.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RollError {
    /// The operator has pressed Ctrl-C.
    Interrupted,
    /// The step's own error is the next in the chain of causes.
    StepFailed { step: Step },
    /// A new machine has failed, and will not get better by itself.
    NodeFailed {
        cluster: ClusterName,
        node: BlockedNode,
    },
    /// These nodes have waited for longer than the validation timeout.
    TimedOut {
        cluster: ClusterName,
        timeout: Duration,
        nodes: Vec<BlockedNode>,
    },
}

/// A node that the roll can't get past.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BlockedNode {
    pub name: String,
    pub reason: WaitReason,
    /// What is known to be wrong with this node, or with the one that blocks it. Each line ends in
    /// a newline.
    pub diagnosis: String,
}

impl fmt::Display for RollError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => f.write_str("interrupted"),
            Self::StepFailed { step } => {
                let node = step.node.as_deref().unwrap_or("the rolling update");
                write!(f, "{node} failed while {}", while_running(step.kind))
            }
            Self::NodeFailed { node, .. } => {
                let BlockedNode {
                    name, diagnosis, ..
                } = node;
                let text = format!("{name} has failed, and will not become Ready\n{diagnosis}");
                f.write_str(text.trim_end())
            }
            Self::TimedOut { timeout, nodes, .. } => {
                let text: String = nodes.iter().map(|node| node.timed_out(*timeout)).collect();
                f.write_str(text.trim_end())
            }
        }
    }
}

impl std::error::Error for RollError {}

impl BlockedNode {
    fn timed_out(&self, timeout: Duration) -> String {
        let Self {
            name,
            reason,
            diagnosis,
        } = self;
        let seconds = timeout.as_secs();
        match reason {
            WaitReason::NotReady => {
                format!("{name} did not become Ready within {seconds}s\n{diagnosis}")
            }
            _ => format!("{name} has waited for {seconds}s, because {reason}\n{diagnosis}"),
        }
    }
}

impl RollError {
    /// The next move, if there is more to do than to run the command again.
    fn hint(&self) -> Option<String> {
        let (cluster, nodes) = match self {
            Self::Interrupted | Self::StepFailed { .. } => return None,
            Self::NodeFailed { cluster, node } => (cluster, std::slice::from_ref(node)),
            Self::TimedOut { cluster, nodes, .. } => (cluster, nodes.as_slice()),
        };
        let status = format!("`windlass status --name {cluster}`");
        if nodes.iter().any(|node| node.reason == WaitReason::NoApi) {
            return Some(format!(
                "run {status} to see what is wrong with the API, or add --cloudonly to \
                 continue without the API and without draining nodes"
            ));
        }
        Some(format!(
            "run {status} to see what is wrong; if a change to the manifest is the cause, \
             correct or revert the manifest, and run `windlass up --name {cluster} --yes`"
        ))
    }
}

/// Builds the error of a roll that `failure` has stopped, with the operator's next moves.
pub(super) fn stopped_by(failure: anyhow::Error) -> anyhow::Error {
    let mut hints = Vec::new();
    if let Some(hint) = failure
        .downcast_ref::<RollError>()
        .and_then(RollError::hint)
    {
        hints.push(hint);
        hints.push(
            "fix the cause first; only then run the same command again to continue from here"
                .into(),
        );
    } else {
        hints.push("run the same command again to continue from here".into());
    }
    Hinted::new("the rolling update has stopped", hints).caused_by(failure)
}
