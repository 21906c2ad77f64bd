//! What the hosts should have, and what they have.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use futures::future::join_all;
use serde_json::json;
use windlass_node::Report;
use windlass_ops::{Agents, Machine, Observation, instance_id, instance_resource};
use windlass_plan::{Condition, Desired, Observed, ResourceId};
use windlass_spec::{Cluster, Instance, Lock};

use crate::checks::{Needs, ports_between};
use crate::copy::Listing;
use crate::facts::{Facts, report_in};
use crate::fleet::{Enrolled, Fleet, Host};
use crate::script::{self, Script};
use crate::shell::{NotOurs, Shell, locked};

pub(crate) const HOST: &str = "host";
pub(crate) const DISK: &str = "disk";

fn host_id(node: &Instance) -> ResourceId {
    ResourceId::new(HOST, &node.name)
}

fn disk_id(node: &Instance) -> Option<ResourceId> {
    node.etcd_member
        .as_ref()
        .map(|member| ResourceId::new(DISK, member))
}

/// A host of the manifest.
struct Candidate<'a> {
    needs: Needs<'a>,
    listed: &'a windlass_spec::Host,
    node: Instance,
    record: Option<Enrolled>,
    facts: Result<Facts>,
    /// It has this cluster's marker.
    is_ours: bool,
    faults: Vec<String>,
}

async fn look(shell: &std::sync::Arc<Shell>) -> Result<Facts> {
    let mut facts = Facts::default();
    facts.add(&shell.run(Script::plain("look")).await?);
    Ok(facts)
}

fn machine(host: &Host, report: Option<Report>, out_of_reach: Option<String>) -> Machine {
    locked(&host.shell.known).serves_api = report.as_ref().is_some_and(|own| {
        own.has_healthy("kube-apiserver")
            && own
                .answer
                .as_ref()
                .is_none_or(|answer| !answer.has_withdrawn)
    });
    Machine {
        address: Some(host.record.private_address),
        report,
        out_of_reach,
        ..Machine::stopped(host.record.node.clone())
    }
}

impl Candidate<'_> {
    /// A node keeps its address for as long as its host has that.
    fn address(&self) -> Option<Ipv4Addr> {
        let (facts, kept) = (
            self.facts.as_ref().ok(),
            self.record.as_ref().map(|own| own.private_address),
        );
        let kept =
            kept.filter(|own| facts.is_none_or(|facts| self.is_ours && facts.has_address(*own)));
        self.listed
            .private_address
            .or(kept)
            .or_else(|| facts?.default_address())
    }

    fn is_new(&self) -> bool {
        !self.is_ours && self.facts.is_ok()
    }

    /// The changes of the manifest that a node can't go through.
    fn misfit(&self) -> Option<String> {
        let (facts, cure) = (
            self.facts.as_ref().ok()?,
            "take it out of the manifest, apply that, and add it again",
        );
        if let Some(marker) = facts.marker().filter(|_| !self.is_ours) {
            let name = marker.owner.split_once(' ').unwrap_or_default().1;
            return Some(format!(
                "it is host {name} of cluster {}, whose state is in {}; take it out of that, or if that has let it go, run `windlass metal discard {}`",
                marker.cluster, marker.store, self.listed.login
            ));
        }
        let record = self.record.as_ref()?;
        let moves = facts
            .node_address()
            .is_some_and(|own| facts.has_address(own) && Some(own) != self.address());
        match () {
            _ if record.node.role != self.node.role => {
                Some(format!("its role can't change; {cure}"))
            }
            _ if moves => Some(format!("its node's address can't change; {cure}")),
            _ if !self.is_ours && record.login != self.listed.login && !record.is_given_up => {
                Some(format!(
                    "this is another machine than the one at {}; {cure}",
                    record.login
                ))
            }
            _ => None,
        }
    }
}

impl Fleet {
    pub async fn machines(&self) -> Result<Vec<Machine>> {
        let of = async |host: Host| match host.run(Script::plain("report")).await.map(script::found)
        {
            Ok(found) => found.map(|bytes| machine(&host, report_in(&bytes), None)),
            Err(error) if error.is::<NotOurs>() => None,
            Err(error) => Some(machine(&host, None, Some(format!("{error:#}")))),
        };
        Ok(join_all(self.hosts().await?.into_iter().map(of))
            .await
            .into_iter()
            .flatten()
            .collect())
    }

    /// A host that is out of reach is taken to be as it was left. `seen` has the facts that are known already.
    pub async fn observe(&self, mut seen: BTreeMap<String, Result<Facts>>) -> Result<Observation> {
        let (records, hosts) = (self.records().await?, self.hosts().await?);
        let unseen = hosts.iter().filter(|host| !seen.contains_key(host.name()));
        let (listing, looks) = tokio::join!(
            self.listing(),
            join_all(unseen.map(async |host| (host.name().to_owned(), look(&host.shell).await)))
        );
        seen.extend(looks);
        let (listing, mut observation) = (listing?, Observation::default());
        for host in records.into_values().map(|record| self.host_of(record)) {
            let (node, facts) = (&host.record.node, seen.get(host.name()));
            let mut resource = Observed::new(host_id(node), json!(host.record));
            resource.properties["group"] = json!(node.group);
            let disk = disk_id(node).map(|id| Observed::new(id, json!({})).needs([host_id(node)]));
            let instance = Observed::new(instance_id(&node.name), json!(node))
                .needs(disk_id(node))
                .needs([host_id(node)]);
            let repair = |cause: &str| Condition::NeedsRepair(cause.into());
            match facts {
                Some(Ok(facts)) if facts.is_of(&host.owner) => {
                    let is_behind =
                        Listing::parse(facts.all("copy")) != listing.part_for(node.role);
                    observation.resources.push(match () {
                        _ if host.record.is_given_up => {
                            resource.condition(repair("it was given up, and is back"))
                        }
                        _ if is_behind => {
                            resource.condition(repair("its copy of the state is behind"))
                        }
                        _ => resource,
                    });
                    observation
                        .resources
                        .extend(disk.filter(|_| facts.has("disk")));
                    if facts.has("boot") {
                        observation.resources.push(match facts.node_address() {
                            Some(own) if !facts.has_address(own) => {
                                instance.condition(Condition::NeedsReplacing(format!(
                                    "its host no longer has the address {own}"
                                )))
                            }
                            _ if !facts.has("agent") => {
                                instance.condition(repair("its agent is stopped"))
                            }
                            _ => instance,
                        });
                        observation
                            .machines
                            .push(machine(&host, facts.report(), None));
                    }
                }
                Some(Err(error)) if !host.record.is_given_up => {
                    observation
                        .resources
                        .extend([resource].into_iter().chain(disk).chain([instance]));
                    observation
                        .machines
                        .push(machine(&host, None, Some(format!("{error:#}"))));
                }
                Some(Ok(_)) => observation
                    .resources
                    .push(resource.condition(repair("it has none of the cluster's files"))),
                _ => observation.resources.push(resource),
            }
        }
        Ok(observation)
    }

    /// Fails with the faults of all hosts together.
    pub async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        agents: &Agents,
    ) -> Result<(Vec<Desired>, Observation)> {
        let (records, instances) = (self.records().await?, cluster.instances());
        let listed = cluster
            .groups
            .iter()
            .flat_map(|group| group.hosts.iter().flatten().map(move |host| (group, host)));
        let visits = listed.zip(instances).map(|((group, listed), node)| {
            let record = records.get(&node.name).cloned();
            self.visit(
                Needs {
                    cluster,
                    lock,
                    group,
                },
                listed,
                node,
                record,
            )
        });
        let mut candidates = join_all(visits).await;
        for candidate in &mut candidates {
            // Hosts that are in the cluster too, since a new agent or containerd reaches them in place.
            if let Ok(facts) = &candidate.facts {
                candidate
                    .faults
                    .extend(candidate.needs.binary_faults(facts, agents));
            }
        }
        compare(&mut candidates).await;

        // A host that is lost must not keep the others from leaving.
        let removes = records
            .keys()
            .any(|name| !candidates.iter().any(|own| own.node.name == *name));
        for own in &mut candidates {
            let is_as_recorded = own
                .record
                .as_ref()
                .is_some_and(|record| record.login == own.listed.login);
            match (
                &own.facts,
                own.record.as_ref().map(|record| record.is_given_up),
            ) {
                (Err(_), Some(true)) => own
                    .faults
                    .push("it is given up; take it out of the manifest".into()),
                (Err(_), _) if removes && is_as_recorded => {}
                (Err(error), given_up) => {
                    own.faults
                        .extend(format!("{error:#}").lines().map(str::to_owned));
                    let hint = format!(
                        "hint: if it is gone for good, run `windlass metal give-up {}`",
                        own.node.name
                    );
                    own.faults.extend(given_up.map(|_| hint));
                }
                _ => {}
            }
        }
        let unfit = candidates.iter().filter(|own| !own.faults.is_empty());
        let said: String = unfit
            .clone()
            .map(|own| format!("\n  {}:\n    {}", own.node.name, own.faults.join("\n    ")))
            .collect();
        ensure!(
            said.is_empty(),
            "{} of {} hosts are not fit, so nothing was changed:{said}",
            unfit.count(),
            candidates.len()
        );

        let mut desired = Vec::new();
        for own @ Candidate { node, .. } in &candidates {
            let agent = cluster
                .metal
                .as_ref()
                .and_then(|metal| metal.agents.get(&own.needs.architecture()).cloned());
            let private_address = own.address().unwrap_or(Ipv4Addr::UNSPECIFIED);
            let record = Enrolled {
                login: own.listed.login.clone(),
                private_address,
                node: node.clone(),
                agent,
                is_given_up: false,
            };
            desired.push(Desired::new(
                host_id(node),
                json!(record),
                format!("{}, whose node is at {private_address}", record.login),
            ));
            desired.extend(
                disk_id(node)
                    .map(|id| Desired::new(id, json!({}), "etcd's data, which outlives its node")),
            );
            desired.push(instance_resource(node).needs(disk_id(node)));
        }
        Ok((
            desired,
            self.observe(
                candidates
                    .into_iter()
                    .map(|own| (own.node.name, own.facts))
                    .collect(),
            )
            .await?,
        ))
    }

    async fn visit<'a>(
        &self,
        needs: Needs<'a>,
        listed: &'a windlass_spec::Host,
        node: Instance,
        record: Option<Enrolled>,
    ) -> Candidate<'a> {
        let shell = Shell::of(&listed.login);
        let facts = look(&shell).await;
        // One that the state no longer lists has been let go, and may have missed anything since.
        let is_ours = record.is_some()
            && facts
                .as_ref()
                .is_ok_and(|facts| facts.is_of(&self.owner(&node.name)));
        let mut own = Candidate {
            needs,
            listed,
            node,
            record,
            facts,
            is_ours,
            faults: Vec::new(),
        };
        own.faults.extend(own.misfit());
        if let Ok(facts) = own.facts.as_mut().map_err(drop).and_then(|facts| {
            (!is_ours && !facts.has("marker"))
                .then_some(facts)
                .ok_or(())
        }) {
            match shell.run(needs.inspection()).await {
                Ok(output) => {
                    facts.add(&output);
                    own.faults
                        .extend(needs.faults(facts, jiff::Timestamp::now().as_second()));
                }
                Err(error) => own.facts = Err(error),
            }
        }
        own
    }
}

/// The faults that show only between hosts. Those between two that are in the cluster are left to `status`.
async fn compare(candidates: &mut [Candidate<'_>]) {
    let all: Vec<(&Candidate, Ipv4Addr)> = candidates
        .iter()
        .filter_map(|own| Some((own, own.address()?)))
        .collect();
    let of = async |own: &Candidate<'_>| {
        let Ok(facts) = &own.facts else {
            return Vec::new();
        };
        let Some(address) = own.address() else {
            return vec!["it has no default route; give it one, or set its privateAddress".into()];
        };
        let others = || {
            all.iter()
                .filter(|(other, _)| other.node.name != own.node.name)
        };
        let mut faults = Vec::new();
        if own.is_new() {
            let peers: Vec<_> = others()
                .map(|(other, address)| (other.node.name.as_str(), *address))
                .collect();
            faults = own.needs.of_address(facts, address, &peers);
            let hostname = facts.one("hostname");
            let namesake = others().find(|(other, _)| {
                other
                    .facts
                    .as_ref()
                    .is_ok_and(|theirs| theirs.one("hostname") == hostname)
            });
            faults.extend(match (peers.iter().find(|(_, peer)| *peer == address), namesake) {
                (Some((name, _)), _) => {
                    Some(format!("{name} has its address {address} too; list each machine once, or set privateAddress"))
                }
                (_, other) => other
                    .map(|(other, _)| format!("{} has its host name {hostname:?} too; rename one", other.node.name)),
            });
        }
        let targets =
            others().filter(|(other, _)| other.facts.is_ok() && (own.is_new() || other.is_new()));
        let targets: Vec<String> = targets
            .flat_map(|(other, address)| {
                ports_between(own.node.role, other.node.role)
                    .into_iter()
                    .map(move |port| format!("{address}/{port}"))
            })
            .collect();
        if !targets.is_empty() {
            let mut found = Facts::default();
            match Shell::of(&own.listed.login)
                .run(Script::new("probe", targets))
                .await
            {
                Ok(output) => found.add(&output),
                Err(error) => faults.push(format!("{error:#}")),
            }
            let mut blocked: Vec<&str> = found.all("blocked").collect();
            blocked.sort();
            faults.extend((!blocked.is_empty()).then(|| {
                format!(
                    "it can't reach {}; open that in the firewalls",
                    blocked.join(", ")
                )
            }));
        }
        faults
    };
    let found = join_all(candidates.iter().map(of)).await;
    candidates
        .iter_mut()
        .zip(found)
        .for_each(|(own, faults)| own.faults.extend(faults));
}
