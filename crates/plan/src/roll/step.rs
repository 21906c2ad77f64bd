//! What a roll does, and why it waits.

use std::fmt;

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Act {
    /// Store a snapshot of etcd, from this node's member.
    Snapshot,
    /// Cordon it, and evict its pods.
    Drain,
    /// Have a control plane give up its leaderships, and leave the balancers.
    Withdraw,
    /// Take its member out of etcd.
    Expel,
    /// End its machine, for another to take its place. A control plane's pin then moves.
    Terminate,
    /// End its machine for good.
    Retire,
    /// Delete what is left of a retired instance.
    Forget,
    /// Make a machine, on trial.
    Launch,
    /// Start a stopped machine, as it was.
    Start,
    /// Restart services on it, which puts it on trial.
    Restart,
    /// Hand its machine a new config, which puts it on trial. It fails if the machine goes back to the one before.
    Swap,
    /// End its trial.
    Confirm,
    /// Undo a drain and a withdrawal.
    Restore,
    /// Let workers have their new configs. It has no node.
    Release,
}

impl Act {
    /// Whether it can be dropped halfway, and undone by [`Act::Restore`].
    pub fn can_be_cancelled(self) -> bool {
        matches!(
            self,
            Self::Snapshot | Self::Drain | Self::Withdraw | Self::Confirm
        )
    }
}

impl fmt::Display for Act {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Step {
    pub act: Act,
    pub node: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wait {
    pub node: String,
    pub reason: Reason,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reason {
    NotReady,
    MemberLags {
        cluster: String,
    },
    OtherControlPlane {
        node: String,
    },
    NoQuorum {
        cluster: String,
    },
    QuorumAfterwards {
        cluster: String,
        healthy: usize,
        needed: usize,
    },
    OnlyCopy {
        cluster: String,
    },
    NoAnswer,
    NoApi,
    GroupIsShort {
        available: usize,
        least: usize,
        missing: Option<String>,
    },
    Canary,
    Concurrency {
        limit: usize,
    },
}

impl Reason {
    /// The other node whose trouble causes the wait.
    pub fn culprit(&self) -> Option<&str> {
        match self {
            Self::OtherControlPlane { node } => Some(node),
            Self::GroupIsShort { missing, .. } => missing.as_deref(),
            _ => None,
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotReady => write!(f, "it is on trial, and not Ready"),
            Self::MemberLags { cluster } => {
                write!(f, "its member of etcd {cluster} has not caught up")
            }
            Self::OtherControlPlane { node } => {
                write!(f, "control plane {node} or its etcd member is not healthy")
            }
            Self::NoQuorum { cluster } => {
                write!(f, "no member of etcd {cluster} answers with a quorum")
            }
            Self::QuorumAfterwards {
                cluster,
                healthy,
                needed,
            } => {
                write!(
                    f,
                    "without it, etcd {cluster} would have {healthy} healthy members, and its quorum is {needed}"
                )
            }
            Self::OnlyCopy { cluster } => {
                write!(
                    f,
                    "its disk is lost, and the data of etcd {cluster} would end with its machine"
                )
            }
            Self::NoAnswer => write!(f, "its agent does not answer"),
            Self::NoApi => write!(f, "the API does not answer"),
            Self::GroupIsShort {
                available,
                least,
                missing,
            } => {
                write!(
                    f,
                    "its group has {available} available nodes, and must keep {least}"
                )?;
                missing
                    .iter()
                    .try_for_each(|node| write!(f, "; {node} is not Ready"))
            }
            Self::Canary => write!(f, "the canary goes first"),
            Self::Concurrency { limit } => write!(f, "maxConcurrentNodes is {limit}"),
        }
    }
}

/// The planner's answer. With steps under way, both lists may be empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Next {
    Go {
        steps: Vec<Step>,
        waits: Vec<Wait>,
    },
    Done,
    /// This will not get better by itself.
    Failed(Wait),
    /// These have lasted longer than the roll's patience.
    TimedOut(Vec<Wait>),
}
