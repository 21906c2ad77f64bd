//! From what was observed to the planner's [`Scene`].

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::Node as ApiNode;
use kube::ResourceExt;
use windlass_node::api::node_address;
use windlass_node::{Answer, Report, Stage};
use windlass_plan::roll::{ControlPlane, Etcd, Fate, Health, Mark, MemberState, Node, Scene};
use windlass_plan::{skew, upgrade};
use windlass_spec::Role;
use windlass_state::documents::{Admission, ETCD_CLUSTERS, Publication, Standing};

use super::options::{Scope, Selection};
use super::roster::Roster;
use crate::provider::Machine;
use crate::staleness::Configs;
use crate::validate::{Failure, not_ready, of_report};

/// What the API shows.
#[derive(Default)]
pub(super) struct ApiView {
    /// Absent if it does not answer.
    pub nodes: Option<HashMap<String, ApiNode>>,
    /// What else keeps a machine on trial from being Ready.
    pub objections: HashMap<String, String>,
}

impl ApiView {
    pub fn new(nodes: Option<Vec<ApiNode>>) -> Self {
        Self {
            nodes: nodes.map(|nodes| {
                nodes
                    .into_iter()
                    .map(|node| (node.name_any(), node))
                    .collect()
            }),
            ..Self::default()
        }
    }
}

/// How a node is found Ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Proof {
    Api,
    Report,
    /// Without an API no boot can finish, so it is enough that the agent has come as far as it can.
    Boot,
}

pub(super) struct Survey<'a> {
    pub scope: &'a Scope,
    pub roster: &'a Roster,
    pub publication: &'a Publication,
    pub configs: &'a Configs,
    pub api: &'a ApiView,
    pub proof: Proof,
}

impl Survey<'_> {
    fn report(&self, name: &str) -> Option<&Report> {
        self.roster.machines.get(name)?.report.as_ref()
    }

    /// Why a running machine is not Ready.
    pub fn objection(&self, name: &str) -> Option<String> {
        if self
            .roster
            .machines
            .get(name)
            .is_some_and(Machine::is_terminating)
        {
            return Some("its cloud is terminating it".into());
        }
        let Some(report) = self.report(name) else {
            let cause = self
                .roster
                .machines
                .get(name)
                .and_then(|machine| machine.out_of_reach.clone());
            return cause.or(Some("its agent has not reported yet".into()));
        };
        let is_on_trial = self
            .roster
            .admissions
            .get(name)
            .is_some_and(|own| own.mark == Some(Mark::OnTrial));
        if self.proof == Proof::Boot {
            return report
                .waiting
                .is_none()
                .then(|| format!("in stage {}", report.stage))
                .filter(|_| report.stage != Stage::Running);
        } else if report.stage != Stage::Running
            || report.is_on_trial
            || report
                .services
                .iter()
                .any(|service| service.problem.is_some())
        {
            return of_report(name, report)
                .into_iter()
                .next()
                .map(|failure| failure.message);
        }
        let node = match &self.api.nodes {
            _ if self.proof == Proof::Report => return None,
            Some(nodes) => nodes
                .get(name)
                .filter(|node| node_address(node) == self.roster.machines[name].address),
            // A moment without the API must not make a control plane pass for broken, and skip its gates.
            None => return is_on_trial.then(|| "the API does not answer".into()),
        };
        // DNS that works on no node is not this one's fault, and may need a node that has not had its turn.
        let has_dns = |other: &String| {
            self.report(other)
                .is_some_and(|own| own.stage == Stage::Running && own.dns_problem.is_none())
        };
        let dns = || {
            report
                .dns_problem
                .clone()
                .filter(|_| is_on_trial && self.roster.machines.keys().any(has_dns))
        };
        let problem = node.map_or(Some("its kubelet has not reported yet".into()), not_ready);
        problem
            .or_else(dns)
            .or_else(|| self.api.objections.get(name).cloned())
    }

    /// All that is known to be wrong with a node, with its logs.
    pub fn diagnosis(&self, name: &str) -> String {
        let of_agent = self
            .report(name)
            .map(|report| of_report(name, report))
            .unwrap_or_default();
        match self.health(name) {
            Health::Ready | Health::Absent => String::new(),
            Health::Stopped => format!("{name}: the machine is stopped\n"),
            _ if of_agent.is_empty() => self
                .objection(name)
                .map(|cause| format!("{name}: {cause}\n"))
                .unwrap_or_default(),
            _ => of_agent.iter().map(Failure::in_full).collect(),
        }
    }

    fn health(&self, name: &str) -> Health {
        match self.roster.machines.get(name) {
            None => Health::Absent,
            Some(machine) if machine.address.is_none() => Health::Stopped,
            Some(machine) if machine.report.as_ref().is_some_and(Report::is_stuck) => {
                Health::Failed
            }
            Some(_) if self.objection(name).is_some() => Health::NotReady,
            Some(_) => Health::Ready,
        }
    }

    /// Without etcd, which [`Survey::add_etcd`] adds. The second part names each group.
    pub async fn scene(&self) -> Result<(Scene, Vec<String>)> {
        let (has_api, is_held) = (self.api.nodes.is_some(), !self.publication.held.is_empty());
        let mut scene = Scene {
            max_concurrent: self.scope.max_concurrent,
            has_api,
            is_held,
            ..Scene::default()
        };
        let (mut groups, all) = (Vec::new(), self.roster.in_order());
        for group in all.chunk_by(|a, b| a.1.group == b.1.group) {
            let (first, limits) = (group[0].1, self.scope.limits(&group[0].1.group));
            for (name, admission) in group {
                scene
                    .nodes
                    .push(self.node(name, admission, groups.len()).await?);
            }
            let own = group.iter().filter(|(_, admission)| !admission.is_spare);
            let last = own
                .clone()
                .filter_map(|(name, _)| name.rsplit('-').next()?.parse::<usize>().ok())
                .max()
                .unwrap_or(0);
            let free = Admission {
                is_spare: true,
                ..Admission::new(&first.group, first.role, Standing::Closed)
            };
            let count = if first.role == Role::Node {
                limits.max_surge.min(own.clone().count())
            } else {
                0
            };
            // A cloud's spares have names of its choice.
            let room = count.saturating_sub(group.len() - own.count());
            let names = (1..=count).map(|number| format!("{}-{}", first.group, last + number));
            for name in names
                .filter(|name| !self.roster.admissions.contains_key(name))
                .take(room)
            {
                scene
                    .nodes
                    .push(self.node(&name, &free, groups.len()).await?);
            }
            groups.push(first.group.clone());
            scene.groups.push(limits);
        }
        // A command that was asleep may still end a marked control plane, so that one comes before any other.
        if scene
            .nodes
            .iter()
            .any(|node| node.is_selected && node.control_plane.is_some())
        {
            let marked =
                |node: &&mut Node| node.control_plane.is_some() && node.mark == Some(Mark::Ending);
            scene
                .nodes
                .iter_mut()
                .filter(marked)
                .for_each(|node| node.is_selected = true);
        }
        Ok((scene, groups))
    }

    async fn node(&self, name: &str, admission: &Admission, group: usize) -> Result<Node> {
        let Self {
            publication,
            configs,
            ..
        } = *self;
        let (running, mut next) = (
            self.roster.revision(name, publication),
            publication.groups.get(&admission.group).cloned(),
        );
        let mut control_plane = admission.member.clone().map(|member| ControlPlane {
            member,
            ..ControlPlane::default()
        });
        if let Some(own) = &mut control_plane {
            next = configs
                .next_pin(publication, &own.member, &admission.group)
                .await?;
            if let Some(running) = running {
                let running = configs.get(running).await?;
                if let Some(held) = publication.held.values().next() {
                    own.is_behind = skew::holds_workers(
                        &configs.get(held).await?.kubernetes_version,
                        [&running.kubernetes_version],
                    );
                }
                if let Some(next) = &next {
                    own.is_risky = upgrade::is_risky(&running, &*configs.get(next).await?);
                }
            }
        }
        let is_stale = running
            .zip(next.as_ref())
            .is_some_and(|(running, next)| running != next);
        let health = self.health(name);
        let fate = match &self.scope.selection {
            Selection::Restart(own) if own.is_due(admission.role, self.report(name)) => {
                Fate::Restart {
                    withdraws: own.withdraws,
                }
            }
            Selection::Restart(_) => Fate::Keep,
            _ if self.scope.removes(name) => Fate::Remove,
            _ if is_stale || !self.roster.notes(name, publication).is_empty() => {
                let swap = self
                    .roster
                    .swap(name, next.as_ref(), publication, configs)
                    .await?;
                swap.map_or(Fate::Replace, |swap| Fate::Swap {
                    drains: swap.drains,
                    withdraws: swap.withdraws(),
                })
            }
            _ => Fate::Keep,
        };
        // A spare that has lost its machine is only a name to be freed.
        let is_lost = admission.is_spare
            && health == Health::Absent
            && self.roster.admissions.contains_key(name);
        Ok(Node {
            name: name.into(),
            group,
            is_selected: self.scope.selects(name, admission),
            fate,
            // A restart takes a spare as it finds it.
            is_spare: admission.is_spare
                && (is_lost || !matches!(self.scope.selection, Selection::Restart(_))),
            health,
            mark: admission.mark.or(is_lost.then_some(Mark::Leaving)),
            is_cordoned: admission.cordoned,
            control_plane,
        })
    }

    /// `answers` are by instance. `silent` are the agents that have not answered for long.
    pub async fn add_etcd(
        &self,
        scene: &mut Scene,
        answers: &HashMap<String, Answer>,
        silent: &HashSet<String>,
    ) -> Result<()> {
        scene.etcd = ETCD_CLUSTERS
            .map(|name| Etcd {
                name: name.into(),
                listed: None,
                states: BTreeMap::new(),
            })
            .into();
        for node in &mut scene.nodes {
            let Some(own) = &mut node.control_plane else {
                continue;
            };
            let answer = answers.get(&node.name);
            own.answers = answer.is_some();
            if silent.contains(&node.name)
                && self
                    .roster
                    .machines
                    .get(&node.name)
                    .is_none_or(|machine| machine.out_of_reach.is_none())
                && (node.fate != Fate::Keep
                    || matches!(node.mark, Some(Mark::Ending | Mark::Leaving)))
            {
                node.health = Health::Failed;
            }
            let has_events = match self.roster.revision(&node.name, self.publication) {
                Some(revision) => self
                    .configs
                    .get(revision)
                    .await?
                    .settings
                    .components
                    .contains_key("etcd-events"),
                None => false,
            };
            for etcd in &mut scene.etcd[..1 + usize::from(has_events)] {
                let member = answer.and_then(|answer| answer.members.get(&etcd.name));
                // One that can't even certify itself has started nothing.
                let never_started = self.report(&node.name).is_some_and(|own| {
                    own.revision.is_none() && !own.was_healthy && own.is_stuck()
                });
                let is_down =
                    matches!(node.health, Health::Absent | Health::Stopped) || never_started;
                let state = member.map_or(
                    if is_down {
                        MemberState::Down
                    } else {
                        MemberState::Unknown
                    },
                    |own| own.state,
                );
                etcd.states.insert(own.member.clone(), state);
                etcd.listed = etcd.listed.take().or_else(|| member?.listed.clone());
            }
        }
        scene
            .etcd
            .retain(|etcd| etcd.name == ETCD_CLUSTERS[0] || !etcd.states.is_empty());
        Ok(())
    }
}
