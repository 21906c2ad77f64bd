//! Judging the health of each node from its agent's report and from the API.
//!
//! A *report* is the status that the Windlass agent on each node writes, which can be read without
//! the Kubernetes API. A node is being *validated* from when a rolling update has replaced or
//! restarted it until it is seen to be Ready.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use windlass_k8s::{has_our_cordon, is_cordoned, node_address, why_node_not_ready};
use windlass_plan::roll::{Health, Mark};
use windlass_protocol::{Report, Stage};

use crate::health::{Failure, of_report};
use crate::nodes::node_set::NodeSet;
use crate::wait::NotReady;

/// What the Kubernetes API shows.
#[derive(Default)]
pub(super) struct ApiView {
    /// The Nodes by name. They are absent if the API does not answer.
    pub nodes: Option<HashMap<String, Node>>,
    /// What is wrong with the pods on each node that is being validated, and is Ready otherwise.
    pub pod_problems: HashMap<String, NotReady>,
}

impl ApiView {
    pub fn with_nodes(nodes: Vec<Node>) -> Self {
        let nodes = nodes
            .into_iter()
            .map(|node| (node.name_any(), node))
            .collect();
        Self {
            nodes: Some(nodes),
            pod_problems: HashMap::new(),
        }
    }
}

/// Whether somebody other than Windlass has cordoned the node.
pub(super) fn has_operators_cordon(node: &Node) -> bool {
    is_cordoned(node) && !has_our_cordon(node)
}

/// What it takes for a node to count as Ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadinessCheck {
    /// Its agent reports that it is healthy, and the API agrees.
    AgentAndApi,
    /// Its agent reports that it is healthy. `--cloudonly` and previews go by this.
    Agent,
    /// Its agent has come as far as it can. With `--cloudonly` and the API down, no boot can
    /// finish.
    BootProgress,
}

/// One observation of the machines and the API, with the rule by which a node counts as Ready.
#[derive(Clone, Copy)]
pub(super) struct ClusterView<'a> {
    pub node_set: &'a NodeSet,
    pub api: &'a ApiView,
    pub check: ReadinessCheck,
}

impl<'a> ClusterView<'a> {
    pub fn report(&self, name: &str) -> Option<&'a Report> {
        self.node_set.machines.get(name)?.report.as_ref()
    }

    pub fn health(&self, name: &str) -> Health {
        match self.node_set.machines.get(name) {
            None => Health::Absent,
            Some(machine) if machine.address.is_none() => Health::Stopped,
            Some(machine) if machine.report.as_ref().is_some_and(Report::is_stuck) => {
                Health::Failed
            }
            Some(_) if self.why_not_ready(name).is_some() => Health::NotReady,
            Some(_) => Health::Ready,
        }
    }

    pub fn has_operators_cordon(&self, name: &str) -> bool {
        let node = self.api.nodes.as_ref().and_then(|nodes| nodes.get(name));
        node.is_some_and(has_operators_cordon)
    }

    /// Returns `None` if the node counts as Ready.
    pub fn why_not_ready(&self, name: &str) -> Option<NotReady> {
        let Some(machine) = self.node_set.machines.get(name) else {
            return Some(NotReady::NoAgentReport);
        };
        if machine.is_terminating() {
            return Some(NotReady::TerminatedByCloud);
        }
        let Some(report) = &machine.report else {
            return Some(match machine.read_failure.clone() {
                Some(failure) => NotReady::HostUnreachable {
                    cause: failure.message,
                },
                None => NotReady::NoAgentReport,
            });
        };
        if self.check == ReadinessCheck::BootProgress {
            let is_booting = report.stage != Stage::Running && report.waiting.is_none();
            return is_booting.then_some(NotReady::Booting {
                stage: report.stage,
            });
        }
        let has_failing_service = report
            .services
            .iter()
            .any(|service| service.problem.is_some());
        if report.stage != Stage::Running || report.is_validating || has_failing_service {
            let failure = of_report(name, report).into_iter().next()?;
            return Some(NotReady::AgentProblem {
                message: failure.message,
            });
        }
        if self.check == ReadinessCheck::Agent {
            return None;
        }

        let record = self.node_set.node_records.get(name);
        let is_validating = record.is_some_and(|record| record.mark == Some(Mark::Validating));
        let Some(nodes) = &self.api.nodes else {
            // A moment without the API must not make a control plane pass for broken, which would
            // skip the safety checks before its update.
            return is_validating.then_some(NotReady::NoApi);
        };
        // The Node of an earlier machine of this name may still say Ready, so the address must
        // match too.
        let Some(node) = nodes
            .get(name)
            .filter(|node| node_address(node) == machine.address)
        else {
            return Some(NotReady::NoNode);
        };
        if let Some(message) = why_node_not_ready(node) {
            return Some(NotReady::NodeCondition { message });
        }
        // If DNS works on no node, that is not this node's fault, and the fix may need a node that
        // has yet to roll.
        if let Some(message) = &report.dns_problem
            && is_validating
            && self.dns_works_somewhere()
        {
            return Some(NotReady::Dns {
                message: message.clone(),
            });
        }
        self.api.pod_problems.get(name).cloned()
    }

    /// All that is known to be wrong with a node, with the last lines of its logs.
    pub fn diagnosis(&self, name: &str) -> String {
        let agent_failures = self
            .report(name)
            .map(|report| of_report(name, report))
            .unwrap_or_default();
        match self.health(name) {
            Health::Ready | Health::Absent => String::new(),
            Health::Stopped => format!("{name}: the machine is stopped\n"),
            _ if !agent_failures.is_empty() => {
                agent_failures.iter().map(Failure::in_full).collect()
            }
            _ => self
                .why_not_ready(name)
                .map(|cause| format!("{name}: {cause}\n"))
                .unwrap_or_default(),
        }
    }

    fn dns_works_somewhere(&self) -> bool {
        let mut reports = self
            .node_set
            .machines
            .values()
            .filter_map(|machine| machine.report.as_ref());
        reports.any(|report| report.stage == Stage::Running && report.dns_problem.is_none())
    }
}
