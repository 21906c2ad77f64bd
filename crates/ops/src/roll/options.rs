//! What a command asks of a roll.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use windlass_plan::roll::Limits;
use windlass_spec::{Cluster, Role, RollingUpdate};
use windlass_state::documents::Admission;

#[derive(Debug, Clone, Default)]
pub struct RollOptions {
    pub selection: Selection,
    /// No drain, and no wait for the API.
    pub is_cloud_only: bool,
    pub drain_timeout: Duration,
    /// For each new machine, and for each gate.
    pub validation_timeout: Duration,
    /// A machine ends even if its drain has timed out.
    pub ignores_drain_errors: bool,
    pub post_drain_delay: Duration,
    /// After each new machine has turned Ready.
    pub node_interval: Duration,
    pub control_plane_interval: Duration,
}

#[derive(Debug, Clone)]
pub enum Selection {
    /// The stale nodes of these groups and roles, where an empty list means all. With `force`, the others too.
    Stale { groups: Vec<String>, roles: Vec<Role>, force: bool },
    /// One instance, stale or not. `surge` overrules its group's settings.
    Instance { name: String, surge: Option<bool> },
    /// These go for good.
    Removal(HashSet<String>),
}

impl Default for Selection {
    fn default() -> Self {
        Self::Stale { groups: Vec::new(), roles: Vec::new(), force: false }
    }
}

/// The limits and the reach of one roll.
#[derive(Clone, Default)]
pub(super) struct Scope {
    pub selection: Selection,
    pub max_concurrent: usize,
    settings: HashMap<String, RollingUpdate>,
    is_cloud_only: bool,
    /// The group and role of an instance that was named.
    named: Option<(String, Role)>,
}

impl Scope {
    pub fn new(options: &RollOptions, cluster: Option<&Cluster>, named: Option<&Admission>) -> Self {
        let groups = cluster.iter().flat_map(|cluster| &cluster.groups);
        Self {
            selection: options.selection.clone(),
            max_concurrent: cluster.map_or(1, |cluster| cluster.max_concurrent_nodes as usize),
            settings: groups.map(|group| (group.name.clone(), group.rolling_update)).collect(),
            is_cloud_only: options.is_cloud_only,
            named: named.map(|admission| (admission.group.clone(), admission.role)),
        }
    }

    pub fn replaces(&self, group: &str) -> bool {
        self.settings.get(group).is_none_or(|settings| settings.drain_and_terminate)
    }

    pub fn reaches(&self, group: &str, role: Role) -> bool {
        let Selection::Stale { groups, roles, .. } = &self.selection else { return false };
        (groups.is_empty() || groups.iter().any(|own| own == group)) && (roles.is_empty() || roles.contains(&role))
    }

    pub fn selects(&self, name: &str, admission: &Admission) -> bool {
        let is_its_spare =
            || admission.is_spare && self.named.as_ref().is_some_and(|(group, _)| *group == admission.group);
        match &self.selection {
            Selection::Stale { .. } => {
                self.reaches(&admission.group, admission.role) && self.replaces(&admission.group)
            }
            Selection::Instance { name: named, .. } => name == named || is_its_spare(),
            Selection::Removal(names) => names.contains(name),
        }
    }

    pub fn removes(&self, name: &str) -> bool {
        matches!(&self.selection, Selection::Removal(names) if names.contains(name))
    }

    pub fn limits(&self, group: &str) -> Limits {
        let own = self.settings.get(group).copied().unwrap_or_default();
        let (max_surge, max_unavailable) = (own.max_surge as usize, own.max_unavailable as usize);
        match &self.selection {
            Selection::Removal(_) => Limits { max_surge: 0, max_unavailable: usize::MAX },
            Selection::Instance { .. } if self.is_cloud_only => Limits { max_surge: 0, max_unavailable: usize::MAX },
            Selection::Instance { surge: Some(true), .. } => Limits { max_surge: max_surge.max(1), max_unavailable: 0 },
            Selection::Instance { surge: Some(false), .. } => {
                Limits { max_surge: 0, max_unavailable: max_unavailable.max(1) }
            }
            _ if self.is_cloud_only => Limits { max_surge: 0, max_unavailable: max_unavailable.max(1) },
            _ => Limits { max_surge, max_unavailable },
        }
    }
}
