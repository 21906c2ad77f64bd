//! The etcd members, as the control planes' reports show them.
//!
//! A *report* is the status that the Windlass agent on each node writes, which can be read without
//! the Kubernetes API.

use std::collections::BTreeMap;

use serde::Serialize;
use windlass_plan::roll::MemberState;
use windlass_protocol::MemberStatus;
use windlass_state::documents::ETCD_CLUSTERS;

use crate::health::{Cause, Failure, FailureKind};
use crate::nodes::node_set::NodeSet;

/// The etcd cluster that every control plane has a member of.
const MAIN: &str = ETCD_CLUSTERS[0];

#[derive(Debug, Serialize)]
pub struct Member {
    pub cluster: String,
    pub member: String,
    pub node: String,
    #[serde(flatten)]
    pub status: MemberStatus,
}

/// Lists the members of all etcd clusters, those of `main` first. The report of an agent that
/// `failures` shows to be silent is old, and is ignored.
pub(super) fn members(node_set: &NodeSet, failures: &[Failure]) -> Vec<Member> {
    let is_silent = |node: &str| {
        failures
            .iter()
            .any(|failure| failure.cause == Cause::SilentAgent && failure.name == node)
    };
    let mut members = Vec::new();
    for (node, record) in node_set.in_order() {
        let Some(member) = &record.member else {
            continue;
        };
        let running = node_set
            .machines
            .get(node)
            .filter(|machine| machine.address.is_some());
        let mut statuses = match running.and_then(|machine| machine.report.as_ref()) {
            Some(report) if !is_silent(node) => report.etcd.clone(),
            _ => BTreeMap::new(),
        };
        statuses.entry(MAIN.into()).or_insert(MemberStatus {
            state: if running.is_some() {
                MemberState::Unknown
            } else {
                MemberState::Down
            },
            is_leader: false,
            version: None,
            bytes: None,
            alarms: Vec::new(),
        });
        members.extend(statuses.into_iter().map(|(cluster, status)| Member {
            cluster,
            member: member.clone(),
            node: node.clone(),
            status,
        }));
    }
    members.sort_by_key(|member| member.cluster != MAIN);
    members
}

/// Returns a failure if so many members of `main` are down that it has no quorum. A cluster of one
/// member never gets this failure, because the failure of that one control plane says more.
pub(super) fn lost_quorum(members: &[Member]) -> Option<Failure> {
    let main = || members.iter().filter(|member| member.cluster == MAIN);
    let size = main().count();
    let down: Vec<&str> = main()
        .filter(|member| member.status.state == MemberState::Down)
        .map(|member| member.node.as_str())
        .collect();
    if size <= 1 || size - down.len() > size / 2 {
        return None;
    }
    let message = format!(
        "etcd has lost its quorum: {} of {size} members are down ({})",
        down.len(),
        down.join(", ")
    );
    Some(Failure::new(
        FailureKind::Etcd,
        MAIN,
        Cause::LostQuorum,
        message,
    ))
}
