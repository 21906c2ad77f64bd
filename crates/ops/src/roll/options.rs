//! What a command asks of a roll.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use windlass_node::Report;
use windlass_plan::roll::Limits;
use windlass_spec::{Cluster, Revision, Role, RollingUpdate};
use windlass_state::documents::Admission;
use windlass_state::documents::requests::Restart;

#[derive(Debug, Clone, Default)]
pub struct RollOptions {
    pub selection: Selection,
    /// No drain, and no wait for the API.
    pub is_cloud_only: bool,
    pub drain_timeout: Duration,
    /// Whether a machine may be terminated with the data of PersistentVolumes on it.
    pub deletes_node_volumes: bool,
    /// For each new machine, and for each gate.
    pub validation_timeout: Duration,
    /// A machine ends even if its drain has timed out.
    pub ignores_drain_errors: bool,
    pub post_drain_delay: Duration,
    /// After each new machine has turned Ready.
    pub node_interval: Duration,
    pub control_plane_interval: Duration,
    pub bastion_interval: Duration,
}

/// How an apply treats the nodes that it removes.
#[derive(Debug, Clone, Copy, Default)]
pub struct DrainOptions {
    /// How long each node may take to drain.
    pub timeout: Duration,
    /// No drain, and no wait for the API.
    pub is_cloud_only: bool,
    /// Whether a machine may be terminated with the data of PersistentVolumes on it.
    pub deletes_node_volumes: bool,
}

impl RollOptions {
    pub fn drain(&self) -> DrainOptions {
        DrainOptions {
            timeout: self.drain_timeout,
            is_cloud_only: self.is_cloud_only,
            deletes_node_volumes: self.deletes_node_volumes,
        }
    }
}

/// The role of an instance group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GroupRole {
    Bastion,
    /// Its machines are nodes of the cluster.
    Nodes(Role),
}

#[derive(Debug, Clone)]
pub enum Selection {
    /// The stale nodes of these groups and roles, where an empty list means all. With `force`, the others too.
    Stale {
        groups: Vec<String>,
        roles: Vec<GroupRole>,
        force: bool,
    },
    /// One instance, stale or not. `surge` overrules its group's settings.
    Instance {
        name: String,
        surge: Option<bool>,
    },
    /// These go for good.
    Removal(HashSet<String>),
    Restart(Restarting),
}

/// Services that restart in place, node by node.
#[derive(Debug, Clone)]
pub struct Restarting {
    pub(crate) request: Restart,
    /// An empty list means all.
    pub(crate) groups: Vec<String>,
    pub(crate) roles: Vec<Role>,
    /// Whether a control plane must leave the balancers first.
    pub(crate) withdraws: bool,
    /// By role. A node that reports these keys needs no restart.
    pub(crate) keys: Option<[Revision; 2]>,
}

impl Restarting {
    pub const SERVICES: [&str; 10] = [
        "etcd",
        "etcd-events",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "containerd",
        "kubelet",
        "kube-proxy",
        "windlass-agent",
        "windlass-forwarder",
    ];

    /// `service` is one of [`Restarting::SERVICES`].
    pub fn service(service: &str, groups: Vec<String>) -> Self {
        let index = Self::SERVICES.iter().position(|own| *own == service);
        let roles = match index {
            Some(0..5) => vec![Role::ControlPlane],
            Some(9) => vec![Role::Node],
            _ => Vec::new(),
        };
        // Every request restarts the agent.
        let units = (service != "windlass-agent")
            .then(|| format!("{service}.service"))
            .into_iter()
            .collect();
        let request = Restart {
            id: Revision::from_random(windlass_pki::random()),
            units,
            takes_keys: false,
        };
        Self {
            request,
            groups,
            roles,
            withdraws: matches!(index, Some(0..3)),
            keys: None,
        }
    }

    pub(super) fn is_on_workers(service: &str) -> bool {
        Self::SERVICES[5..].contains(&service)
    }

    pub(crate) fn is_due(&self, role: Role, report: Option<&Report>) -> bool {
        let has_keys = |report: &Report| {
            self.keys
                .as_ref()
                .is_some_and(|keys| report.keys.as_ref() == Some(&keys[role as usize]))
        };
        report.is_none_or(|report| {
            report.restarted.as_ref() != Some(&self.request.id) && !has_keys(report)
        })
    }
}

impl Default for Selection {
    fn default() -> Self {
        Self::Stale {
            groups: Vec::new(),
            roles: Vec::new(),
            force: false,
        }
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
    pub fn new(
        options: &RollOptions,
        cluster: Option<&Cluster>,
        named: Option<&Admission>,
    ) -> Self {
        let groups = cluster.iter().flat_map(|cluster| &cluster.groups);
        Self {
            selection: options.selection.clone(),
            max_concurrent: cluster.map_or(1, |cluster| cluster.max_concurrent_nodes as usize),
            settings: groups
                .map(|group| (group.name.clone(), group.rolling_update))
                .collect(),
            is_cloud_only: options.is_cloud_only,
            named: named.map(|admission| (admission.group.clone(), admission.role)),
        }
    }

    pub fn replaces(&self, group: &str) -> bool {
        self.settings
            .get(group)
            .is_none_or(|settings| settings.drain_and_terminate)
    }

    pub fn reaches(&self, group: &str, role: GroupRole) -> bool {
        let (groups, has_role) = match &self.selection {
            Selection::Stale { groups, roles, .. } => {
                (groups, roles.is_empty() || roles.contains(&role))
            }
            Selection::Restart(Restarting { groups, roles, .. }) => (
                groups,
                matches!(role, GroupRole::Nodes(role) if roles.is_empty() || roles.contains(&role)),
            ),
            _ => return false,
        };
        has_role && (groups.is_empty() || groups.iter().any(|name| name == group))
    }

    pub fn selects(&self, name: &str, admission: &Admission) -> bool {
        let is_its_spare = || {
            admission.is_spare
                && self
                    .named
                    .as_ref()
                    .is_some_and(|(group, _)| *group == admission.group)
        };
        match &self.selection {
            Selection::Stale { .. } => {
                self.reaches(&admission.group, GroupRole::Nodes(admission.role))
                    && self.replaces(&admission.group)
            }
            Selection::Instance { name: named, .. } => name == named || is_its_spare(),
            Selection::Removal(names) => names.contains(name),
            Selection::Restart(_) => {
                self.reaches(&admission.group, GroupRole::Nodes(admission.role))
            }
        }
    }

    pub fn removes(&self, name: &str) -> bool {
        matches!(&self.selection, Selection::Removal(names) if names.contains(name))
    }

    pub fn limits(&self, group: &str) -> Limits {
        let own = self.settings.get(group).copied().unwrap_or_default();
        let (max_surge, max_unavailable) = (own.max_surge as usize, own.max_unavailable as usize);
        match &self.selection {
            Selection::Removal(_) => Limits {
                max_surge: 0,
                max_unavailable: usize::MAX,
            },
            Selection::Instance { .. } if self.is_cloud_only => Limits {
                max_surge: 0,
                max_unavailable: usize::MAX,
            },
            Selection::Instance {
                surge: Some(true), ..
            } => Limits {
                max_surge: max_surge.max(1),
                max_unavailable: 0,
            },
            Selection::Instance {
                surge: Some(false), ..
            } => Limits {
                max_surge: 0,
                max_unavailable: max_unavailable.max(1),
            },
            Selection::Restart(_) => Limits {
                max_surge: 0,
                max_unavailable: max_unavailable.max(1),
            },
            _ if self.is_cloud_only => Limits {
                max_surge: 0,
                max_unavailable: max_unavailable.max(1),
            },
            _ => Limits {
                max_surge,
                max_unavailable,
            },
        }
    }
}
