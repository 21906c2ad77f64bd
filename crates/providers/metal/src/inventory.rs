//! Runs the preflight checks on the manifest's hosts before anything is changed, and lists the
//! resources that each host should have.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use futures::future::join_all;
use serde_json::json;
use windlass_hint::Hinted;
use windlass_plan::Desired;
use windlass_provider::{AgentBinaries, ResourceInventory};
use windlass_spec::{Cluster, Instance, Lockfile};

use crate::checks::{Peer, Requirements, ports_between};
use crate::connection::Connection;
use crate::facts::Facts;
use crate::fleet::{Fleet, HostRecord, disk_id, host_id};
use crate::observe::gather_facts;
use crate::script::Script;
use crate::ssh::{describe_with_fix, give_up_hint};

/// A host of the manifest.
struct Candidate<'a> {
    requirements: Requirements<'a>,
    /// Its entry in the manifest.
    listed: &'a windlass_spec::Host,
    node: Instance,
    /// Its entry in the state, if it is enrolled.
    record: Option<HostRecord>,
    /// What the host has said about itself, or why it could not be asked.
    facts: Result<Facts>,
    /// Whether the state lists it, and it has the marker file that names this cluster.
    is_ours: bool,
    problems: Vec<String>,
    /// The next moves that are printed after the problems of all hosts.
    hints: Vec<String>,
}

impl Fleet {
    /// Checks every host of the manifest, and returns the resources that should exist and those
    /// that do. It fails with the problems of all hosts together, so that the operator can fix them
    /// in one go.
    pub async fn inventory(
        &self,
        cluster: &Cluster,
        lockfile: &Lockfile,
        agents: &AgentBinaries,
    ) -> Result<ResourceInventory> {
        let records = self.records().await?;
        let listed = cluster
            .groups
            .iter()
            .flat_map(|group| group.hosts.iter().flatten().map(move |host| (group, host)));
        let inspections = listed
            .zip(cluster.instances())
            .map(|((group, listed), node)| {
                let record = records.get(&node.name).cloned();
                self.inspect(
                    Requirements {
                        cluster,
                        lockfile,
                        group,
                    },
                    listed,
                    node,
                    record,
                )
            });
        let mut candidates = join_all(inspections).await;
        for candidate in &mut candidates {
            // Enrolled hosts are checked too, because a new agent or containerd reaches them in
            // place.
            if let Ok(facts) = &candidate.facts
                && let Some(problem) = candidate.requirements.binary_problem(facts, agents)
            {
                candidate.problems.push(problem.to_string());
                candidate.hints.extend_from_slice(problem.hints());
            }
        }
        let between_hosts = join_all(
            candidates
                .iter()
                .map(|candidate| candidate.problems_with_peers(&candidates)),
        )
        .await;
        let removes_hosts = records.keys().any(|name| {
            candidates
                .iter()
                .all(|candidate| candidate.node.name != *name)
        });
        for (candidate, problems) in candidates.iter_mut().zip(between_hosts) {
            candidate.problems.extend(problems);
            candidate.check_connection(removes_hosts);
        }
        require_no_problems(&candidates)?;

        let desired = candidates.iter().flat_map(Candidate::resources).collect();
        let facts = candidates
            .into_iter()
            .map(|candidate| (candidate.node.name, candidate.facts));
        let observation = self.observe(facts.collect()).await?;
        Ok(ResourceInventory {
            desired,
            observation,
        })
    }

    /// Gathers a host's facts, and finds the problems that it has by itself.
    async fn inspect<'a>(
        &self,
        requirements: Requirements<'a>,
        listed: &'a windlass_spec::Host,
        node: Instance,
        record: Option<HostRecord>,
    ) -> Candidate<'a> {
        let connection = Connection::to(&listed.login);
        let facts = gather_facts(&connection).await;
        // The marker alone is not enough, because a host that the state no longer lists may have
        // missed any change since.
        let is_ours = record.is_some()
            && facts
                .as_ref()
                .is_ok_and(|facts| facts.is_owned_by(&self.owner(&node.name)));
        let mut candidate = Candidate {
            requirements,
            listed,
            node,
            record,
            facts,
            is_ours,
            problems: Vec::new(),
            hints: Vec::new(),
        };
        candidate.problems.extend(candidate.impossible_change());
        if let Ok(facts) = &mut candidate.facts
            && !is_ours
            && !facts.has("marker")
        {
            match connection.run(requirements.inspection()).await {
                Ok(output) => {
                    facts.add(&output);
                    let now = jiff::Timestamp::now().as_second();
                    candidate.problems.extend(requirements.problems(facts, now));
                }
                Err(error) => candidate.facts = Err(error),
            }
        }
        candidate
    }
}

fn require_no_problems(candidates: &[Candidate<'_>]) -> Result<()> {
    let failed: Vec<String> = candidates
        .iter()
        .filter(|candidate| !candidate.problems.is_empty())
        .map(|candidate| {
            format!(
                "\n  {}:\n    {}",
                candidate.node.name,
                candidate.problems.join("\n    ")
            )
        })
        .collect();
    if failed.is_empty() {
        return Ok(());
    }
    let total = candidates.len();
    let noun = if total == 1 { "host" } else { "hosts" };
    let message = format!(
        "{} of {total} {noun} failed the preflight checks, so nothing was changed:{}",
        failed.len(),
        failed.concat()
    );
    let hints = candidates
        .iter()
        .flat_map(|candidate| candidate.hints.clone())
        .collect();
    bail!(Hinted::new(message, hints))
}

impl Candidate<'_> {
    /// Returns the address of the host's node. That is the manifest's `privateAddress`, or else the
    /// recorded address for as long as the host still has it, or else the address of the host's
    /// default route.
    fn address(&self) -> Option<Ipv4Addr> {
        let facts = self.facts.as_ref().ok();
        let recorded = self.record.as_ref().map(|record| record.private_address);
        let kept = recorded.filter(|address| {
            facts.is_none_or(|facts| self.is_ours && facts.has_address(*address))
        });
        self.listed
            .private_address
            .or(kept)
            .or_else(|| facts?.default_address())
    }

    /// Whether the host answers, and is not yet in the cluster.
    fn is_new(&self) -> bool {
        !self.is_ours && self.facts.is_ok()
    }

    /// Finds a change of the manifest that this host can't go through in place.
    fn impossible_change(&self) -> Option<String> {
        let facts = self.facts.as_ref().ok()?;
        if !self.is_ours
            && let Some(marker) = facts.marker()
        {
            return Some(format!(
                "it is already host {} of cluster {}, whose state is in {}; remove it from that \
                 cluster or, if that cluster no longer uses it, run `windlass metal discard {}`",
                marker.host_name(),
                marker.cluster,
                marker.store,
                self.listed.login
            ));
        }
        let record = self.record.as_ref()?;
        let fix = "remove the host from the manifest, apply that, and then add it again";
        let changes_address = facts
            .node_address()
            .is_some_and(|address| facts.has_address(address) && Some(address) != self.address());
        if record.node.role != self.node.role {
            Some(format!("its role can't change; {fix}"))
        } else if changes_address {
            Some(format!("its node's address can't change; {fix}"))
        } else if !self.is_ours && record.login != self.listed.login && !record.is_given_up {
            Some(format!(
                "this is a different machine from the one that was enrolled at {}; {fix}",
                record.login
            ))
        } else {
            None
        }
    }

    /// Adds the problem of a host whose facts could not be gathered. `removes_hosts` says whether
    /// the manifest has dropped any enrolled host.
    fn check_connection(&mut self, removes_hosts: bool) {
        let Err(error) = &self.facts else { return };
        match &self.record {
            None => self.problems.push(describe_with_fix(error)),
            Some(record) if record.is_given_up => self
                .problems
                .push("it was given up; remove it from the manifest".into()),
            // An unreachable host must not keep other hosts from being removed.
            Some(record) if removes_hosts && record.login == self.listed.login => {}
            Some(_) => {
                self.problems.push(describe_with_fix(error));
                self.hints.push(give_up_hint(&self.node.name));
            }
        }
    }

    /// Finds the problems that show only between hosts. Those between two hosts that are both in
    /// the cluster already are left to `status`.
    async fn problems_with_peers(&self, all: &[Self]) -> Vec<String> {
        let Ok(facts) = &self.facts else {
            return Vec::new();
        };
        let Some(address) = self.address() else {
            return vec!["it has no default route; give it one, or set its privateAddress".into()];
        };
        let others: Vec<(&Self, Ipv4Addr)> = all
            .iter()
            .filter(|other| other.node.name != self.node.name)
            .filter_map(|other| Some((other, other.address()?)))
            .collect();
        let mut problems = Vec::new();
        if self.is_new() {
            let peers: Vec<Peer<'_>> = others
                .iter()
                .map(|(other, address)| Peer {
                    name: &other.node.name,
                    address: *address,
                })
                .collect();
            problems.extend(self.requirements.address_problems(facts, address, &peers));
            problems.extend(Self::find_duplicate(facts, address, &others));
        }
        problems.extend(self.probe_ports(&others).await);
        problems
    }

    /// Finds another host with the same address or host name, which may be the same machine.
    fn find_duplicate(
        facts: &Facts,
        address: Ipv4Addr,
        others: &[(&Self, Ipv4Addr)],
    ) -> Option<String> {
        if let Some((other, _)) = others
            .iter()
            .find(|(_, other_address)| *other_address == address)
        {
            let name = &other.node.name;
            return Some(format!(
                "host {name} has the same address, {address}; list each machine only once, or \
                 set privateAddress"
            ));
        }
        let hostname = facts.one("hostname");
        let has_same_hostname = |other: &Self| {
            other
                .facts
                .as_ref()
                .is_ok_and(|facts| facts.one("hostname") == hostname)
        };
        let (other, _) = others.iter().find(|(other, _)| has_same_hostname(other))?;
        Some(format!(
            "host {} has the same hostname, {hostname:?}; rename one of them",
            other.node.name
        ))
    }

    /// Tries, from this host, each port that its node will need on the others.
    async fn probe_ports(&self, others: &[(&Self, Ipv4Addr)]) -> Option<String> {
        let mut targets = Vec::new();
        for (other, address) in others {
            if other.facts.is_ok() && (self.is_new() || other.is_new()) {
                let ports = ports_between(self.node.role, other.node.role);
                targets.extend(ports.iter().map(|port| format!("{address}/{port}")));
            }
        }
        if targets.is_empty() {
            return None;
        }
        let mut probed = Facts::default();
        match Connection::to(&self.listed.login)
            .run(Script::new("probe", targets))
            .await
        {
            Ok(output) => probed.add(&output),
            Err(error) => return Some(describe_with_fix(&error)),
        }
        let mut blocked: Vec<&str> = probed.all("blocked").collect();
        blocked.sort();
        (!blocked.is_empty()).then(|| {
            format!(
                "it can't reach {}; allow that traffic in the firewalls",
                blocked.join(", ")
            )
        })
    }

    /// The host, its etcd disk if it is a control plane, and its node.
    fn resources(&self) -> Vec<Desired> {
        let node = &self.node;
        let architecture = self.requirements.architecture();
        let settings = self.requirements.cluster.metal();
        let record = HostRecord {
            login: self.listed.login.clone(),
            private_address: self.address().unwrap_or(Ipv4Addr::UNSPECIFIED),
            node: node.clone(),
            agent: settings.and_then(|metal| metal.agents.get(&architecture).cloned()),
            is_given_up: false,
        };
        let purpose = format!(
            "{}, whose node is at {}",
            record.login, record.private_address
        );
        let mut resources = vec![Desired::new(host_id(node), json!(record), purpose)];
        if let Some(disk) = disk_id(node) {
            resources.push(Desired::new(
                disk,
                json!({}),
                "etcd's data, which outlives its node",
            ));
        }
        resources.push(Desired::instance(node).needs(disk_id(node)));
        resources
    }
}

#[cfg(test)]
mod tests {
    use windlass_spec::{Architecture, ClusterId, Manifest};

    use super::*;

    #[test]
    fn a_host_is_enrolled_at_the_manifests_address_or_else_at_that_of_its_default_route() {
        for (field, expected) in [("", "192.0.2.5"), ("privateAddress: 10.0.0.7", "10.0.0.7")] {
            let text = format!(
                "apiVersion: windlass/v1\nkind: Cluster\nmetadata: {{name: a}}\n\
                 spec: {{cloudProvider: metal}}\n---\n\
                 apiVersion: windlass/v1\nkind: InstanceGroup\nmetadata: {{name: a}}\n\
                 spec: {{role: ControlPlane, hosts: [{{name: one, {field}}}]}}"
            );
            let manifest = Manifest::parse("test", text.as_bytes()).unwrap();
            let (cluster, _) = manifest.resolve(None).unwrap();
            let id = ClusterId::from_random([1; 8]);
            let lockfile = Lockfile::new(
                &cluster,
                id,
                Architecture::Amd64,
                Vec::new(),
                Default::default(),
            );
            let group = &cluster.groups[0];
            let mut facts = Facts::default();
            facts.add(b"route=default via 192.0.2.1 dev eth0 src 192.0.2.5");
            let candidate = Candidate {
                requirements: Requirements {
                    cluster: &cluster,
                    lockfile: &lockfile,
                    group,
                },
                listed: &group.hosts.as_ref().unwrap()[0],
                node: cluster.instances().remove(0),
                record: None,
                facts: Ok(facts),
                is_ours: false,
                problems: Vec::new(),
                hints: Vec::new(),
            };
            let host = candidate.resources().remove(0);
            let record: HostRecord = serde_json::from_value(host.properties).unwrap();
            assert_eq!(record.private_address.to_string(), expected);
        }
    }
}
