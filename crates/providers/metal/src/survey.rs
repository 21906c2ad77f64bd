//! Checking the manifest's hosts before anything is changed, and the resources that they should
//! have.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use futures::future::join_all;
use serde_json::json;
use windlass_plan::Desired;
use windlass_provider::{AgentBinaries, Survey};
use windlass_spec::{Cluster, Instance, Lockfile};

use crate::checks::{Peer, Requirements, ports_between};
use crate::connection::Connection;
use crate::facts::Facts;
use crate::fleet::{Fleet, HostRecord, disk_id, host_id};
use crate::observe::gather_facts;
use crate::script::Script;

/// A host of the manifest.
struct Candidate<'a> {
    requirements: Requirements<'a>,
    /// Its entry in the manifest.
    listed: &'a windlass_spec::Host,
    node: Instance,
    /// Its entry in the state, if it is enrolled.
    record: Option<HostRecord>,
    facts: Result<Facts>,
    /// Whether it is enrolled and has this cluster's marker.
    is_ours: bool,
    faults: Vec<String>,
}

impl Fleet {
    /// Fails with the faults of all hosts together, so that the operator can fix them in one go.
    pub async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lockfile,
        agents: &AgentBinaries,
    ) -> Result<Survey> {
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
                        lock,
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
            if let Ok(facts) = &candidate.facts {
                let faults = candidate.requirements.binary_faults(facts, agents);
                candidate.faults.extend(faults);
            }
        }
        let between_hosts = join_all(
            candidates
                .iter()
                .map(|candidate| candidate.faults_with_peers(&candidates)),
        )
        .await;
        let removes_hosts = records.keys().any(|name| {
            candidates
                .iter()
                .all(|candidate| candidate.node.name != *name)
        });
        for (candidate, faults) in candidates.iter_mut().zip(between_hosts) {
            candidate.faults.extend(faults);
            let faults = candidate.connection_faults(removes_hosts);
            candidate.faults.extend(faults);
        }
        require_no_faults(&candidates)?;

        let desired = candidates.iter().flat_map(Candidate::resources).collect();
        let facts = candidates
            .into_iter()
            .map(|candidate| (candidate.node.name, candidate.facts));
        let observation = self.observe(facts.collect()).await?;
        Ok(Survey {
            desired,
            observation,
        })
    }

    /// Gathers a host's facts, and finds the faults that it has by itself.
    async fn inspect<'a>(
        &self,
        requirements: Requirements<'a>,
        listed: &'a windlass_spec::Host,
        node: Instance,
        record: Option<HostRecord>,
    ) -> Candidate<'a> {
        let connection = Connection::to(&listed.login);
        let facts = gather_facts(&connection).await;
        // A host that the state no longer lists may have missed any change since, whatever its
        // marker says.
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
            faults: Vec::new(),
        };
        candidate.faults.extend(candidate.impossible_change());
        if let Ok(facts) = &mut candidate.facts
            && !is_ours
            && !facts.has("marker")
        {
            match connection.run(requirements.inspection()).await {
                Ok(output) => {
                    facts.add(&output);
                    let now = jiff::Timestamp::now().as_second();
                    candidate.faults.extend(requirements.faults(facts, now));
                }
                Err(error) => candidate.facts = Err(error),
            }
        }
        candidate
    }
}

fn require_no_faults(candidates: &[Candidate<'_>]) -> Result<()> {
    let unfit: Vec<String> = candidates
        .iter()
        .filter(|candidate| !candidate.faults.is_empty())
        .map(|candidate| {
            format!(
                "\n  {}:\n    {}",
                candidate.node.name,
                candidate.faults.join("\n    ")
            )
        })
        .collect();
    ensure!(
        unfit.is_empty(),
        "{} of {} hosts are not fit, so nothing was changed:{}",
        unfit.len(),
        candidates.len(),
        unfit.concat()
    );
    Ok(())
}

impl Candidate<'_> {
    /// The address of its node. A node keeps its address for as long as its host has that.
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
                "it is host {} of cluster {}, whose state is in {}; take it out of that, or if that has let it go, run `windlass metal discard {}`",
                marker.host_name(),
                marker.cluster,
                marker.store,
                self.listed.login
            ));
        }
        let record = self.record.as_ref()?;
        let fix = "take it out of the manifest, apply that, and add it again";
        let changes_address = facts
            .node_address()
            .is_some_and(|address| facts.has_address(address) && Some(address) != self.address());
        if record.node.role != self.node.role {
            Some(format!("its role can't change; {fix}"))
        } else if changes_address {
            Some(format!("its node's address can't change; {fix}"))
        } else if !self.is_ours && record.login != self.listed.login && !record.is_given_up {
            Some(format!(
                "this is another machine than the one at {}; {fix}",
                record.login
            ))
        } else {
            None
        }
    }

    /// Says why the host's facts could not be gathered, as lines.
    fn connection_faults(&self, removes_hosts: bool) -> Vec<String> {
        let Err(error) = &self.facts else {
            return Vec::new();
        };
        let mut faults: Vec<String> = format!("{error:#}").lines().map(str::to_owned).collect();
        let Some(record) = &self.record else {
            return faults;
        };
        if record.is_given_up {
            return vec!["it is given up; take it out of the manifest".into()];
        }
        // A host that is lost must not keep the others from leaving.
        if removes_hosts && record.login == self.listed.login {
            return Vec::new();
        }
        faults.push(format!(
            "hint: if it is gone for good, run `windlass metal give-up {}`",
            self.node.name
        ));
        faults
    }

    /// Finds the faults that show only between hosts. Those between two hosts that are both in the
    /// cluster already are left to `status`.
    async fn faults_with_peers(&self, all: &[Self]) -> Vec<String> {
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
        let mut faults = Vec::new();
        if self.is_new() {
            let peers: Vec<Peer<'_>> = others
                .iter()
                .map(|(other, address)| Peer {
                    name: &other.node.name,
                    address: *address,
                })
                .collect();
            faults.extend(self.requirements.address_faults(facts, address, &peers));
            faults.extend(Self::find_duplicate(facts, address, &others));
        }
        faults.extend(self.probe_ports(&others).await);
        faults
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
                "{name} has its address {address} too; list each machine once, or set privateAddress"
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
            "{} has its host name {hostname:?} too; rename one",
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
            Err(error) => return Some(format!("{error:#}")),
        }
        let mut blocked: Vec<&str> = probed.all("blocked").collect();
        blocked.sort();
        (!blocked.is_empty()).then(|| {
            format!(
                "it can't reach {}; open that in the firewalls",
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
