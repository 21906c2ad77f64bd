//! Why a roll stops before it is done.

use std::fmt;
use std::time::Duration;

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
    /// What is known to be wrong with this node, or with the one that blocks it. Each line ends in a newline.
    pub diagnosis: String,
}

impl fmt::Display for RollError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => f.write_str("interrupted"),
            Self::StepFailed { step } => {
                let node = step.node.as_deref().unwrap_or("it");
                write!(f, "{node} failed while {}", while_running(step.kind))
            }
            Self::NodeFailed { cluster, node } => {
                write!(
                    f,
                    "{} has failed: {}\n{}",
                    node.name, node.reason, node.diagnosis
                )?;
                write_hint(f, cluster, std::slice::from_ref(node))
            }
            Self::TimedOut {
                cluster,
                timeout,
                nodes,
            } => {
                let seconds = timeout.as_secs();
                for BlockedNode {
                    name,
                    reason,
                    diagnosis,
                } in nodes
                {
                    write!(
                        f,
                        "{name} has waited for {seconds}s, because {reason}\n{diagnosis}"
                    )?;
                }
                write_hint(f, cluster, nodes)
            }
        }
    }
}

impl std::error::Error for RollError {}

fn write_hint(
    f: &mut fmt::Formatter<'_>,
    cluster: &ClusterName,
    nodes: &[BlockedNode],
) -> fmt::Result {
    if nodes.iter().any(|node| node.reason == WaitReason::NoApi) {
        write!(
            f,
            "hint: `windlass status --name {cluster}` says what is wrong with the API; --cloudonly goes on without it, and without drains"
        )
    } else {
        write!(
            f,
            "hint: `windlass status --name {cluster}` shows more; correct or revert the manifest, and run `windlass up --name {cluster} --yes`"
        )
    }
}
