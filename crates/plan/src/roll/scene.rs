//! What a roll sees of a cluster at one moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default)]
pub struct Scene {
    pub groups: Vec<Limits>,
    /// How many workers may be under way at once, in all groups together.
    pub max_concurrent: usize,
    /// In the order in which equals take their turns.
    pub nodes: Vec<Node>,
    /// `main` first.
    pub etcd: Vec<Etcd>,
    pub has_api: bool,
    /// The workers' new configs wait for the control planes.
    pub is_held: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub max_surge: usize,
    pub max_unavailable: usize,
}

#[derive(Debug, Clone)]
pub struct Node {
    pub name: String,
    /// An index into [`Scene::groups`].
    pub group: usize,
    /// Whether this roll may touch it.
    pub is_selected: bool,
    pub fate: Fate,
    /// It is only there while its group rolls. One that is absent and has no mark is a free name.
    pub is_spare: bool,
    pub health: Health,
    pub mark: Option<Mark>,
    /// By us.
    pub is_cordoned: bool,
    pub control_plane: Option<ControlPlane>,
}

#[derive(Debug, Clone, Default)]
pub struct ControlPlane {
    pub member: String,
    /// Its agent has just answered.
    pub answers: bool,
    /// Its API server is older than the workers' new configs.
    pub is_behind: bool,
    /// Its replacement changes what etcd holds, so a backup comes first.
    pub is_risky: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Keep,
    Replace,
    Remove,
    /// Some of its services restart, and its pods stay.
    Restart {
        /// A control plane's API server is among them, or depends on one.
        withdraws: bool,
    },
    /// Its machine stays, and takes its new config.
    Swap {
        drains: bool,
        withdraws: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Absent,
    Stopped,
    NotReady,
    /// It will not get better by itself.
    Failed,
    Ready,
}

/// What a roll stores about an instance, for a command that goes on after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Mark {
    /// Its machine may end at any moment, to be replaced.
    Ending,
    /// Its machine is new, and has not been seen Ready.
    OnTrial,
    /// It is being removed, past the point at which that could be undone.
    Leaving,
}

/// One etcd cluster.
#[derive(Debug, Clone, Default)]
pub struct Etcd {
    pub name: String,
    /// Whether each member votes, from etcd's own list. Absent if no member with a quorum answered.
    pub listed: Option<BTreeMap<String, bool>>,
    /// Each member whose control plane is meant to run it.
    pub states: BTreeMap<String, MemberState>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum MemberState {
    /// It votes, and has just served a linearizable read, so it has applied all that was committed.
    Healthy,
    /// It runs, and is a learner, is behind, has an alarm or has no quorum.
    Lagging,
    /// It runs, and its files are gone.
    DiskLost,
    /// It is known not to run.
    Down,
    Unknown,
}

impl Node {
    pub(super) fn runs(&self) -> bool {
        !matches!(self.health, Health::Absent | Health::Stopped)
    }

    /// Whether the roll has still to terminate its machine, or to take its host out of the cluster.
    pub fn loses_machine(&self) -> bool {
        self.is_selected
            && self.health != Health::Absent
            && (self.is_spare || matches!(self.destiny(), Fate::Replace | Fate::Remove))
    }

    /// A mark outranks the manifest: a command that was asleep may still carry out what it marked.
    pub(super) fn destiny(&self) -> Fate {
        match (self.mark, self.fate) {
            (Some(Mark::Leaving), _) => Fate::Remove,
            (Some(Mark::Ending), Fate::Keep | Fate::Restart { .. }) => Fate::Replace,
            (_, fate) => fate,
        }
    }

    pub(super) fn is_drained_first(&self) -> bool {
        !matches!(self.destiny(), Fate::Swap { drains: false, .. })
    }

    pub(super) fn is_doomed(&self) -> bool {
        matches!(self.mark, Some(Mark::Ending | Mark::Leaving))
    }

    pub(super) fn is_free_name(&self) -> bool {
        self.is_spare && self.health == Health::Absent && self.mark.is_none()
    }

    /// The lowest goes first: what was begun, then what serves nobody.
    pub(super) fn rank(&self) -> [bool; 4] {
        [
            !self.is_doomed(),
            self.mark.is_none(),
            !self.is_cordoned,
            self.health == Health::Ready,
        ]
    }
}
