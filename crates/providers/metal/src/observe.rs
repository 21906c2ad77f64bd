//! Observes the hosts that the state lists: whether each still has the marker file that names this
//! cluster, whether its copy of the state is current, and how its node is.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use futures::future::join_all;
use serde_json::json;
use windlass_plan::{Condition, Observed};
use windlass_protocol::Report;
use windlass_provider::{Machine, Observation, ReadFailure};

use crate::connection::{Connection, NotOurs};
use crate::facts::{Facts, parse_report};
use crate::fleet::{Fleet, Host, disk_id, host_id};
use crate::script::{self, Script};
use crate::ssh::{Unreachable, describe_with_fix};
use crate::state_copy::Listing;

/// The facts of each host by its name, or why they could not be gathered.
pub(crate) type FactsByHost = BTreeMap<String, Result<Facts>>;

pub(crate) async fn gather_facts(connection: &Arc<Connection>) -> Result<Facts> {
    let mut facts = Facts::default();
    facts.add(&connection.run(Script::plain("look")).await?);
    Ok(facts)
}

impl Fleet {
    /// Returns a machine for each host that has a node, or that can't be asked.
    pub async fn machines(&self) -> Result<Vec<Machine>> {
        let machine_on = async |host: Host| match host.run(Script::plain("report")).await {
            Ok(output) => script::found(output).map(|report| machine(&host, parse_report(&report))),
            Err(error) if error.is::<NotOurs>() => None,
            Err(error) => Some(unreachable_machine(&host, &error)),
        };
        let machines = join_all(self.hosts().await?.into_iter().map(machine_on)).await;
        Ok(machines.into_iter().flatten().collect())
    }

    /// Returns the resources and machines that exist. `facts` holds what the preflight checks have
    /// gathered already, and the other hosts are asked now.
    pub async fn observe(&self, mut facts: FactsByHost) -> Result<Observation> {
        let records = self.records().await?;
        let mut unasked = self.hosts().await?;
        unasked.retain(|host| !facts.contains_key(host.name()));
        let ask =
            async |host: &Host| (host.name().to_owned(), gather_facts(&host.connection).await);
        let (listing, answers) = tokio::join!(self.listing(), join_all(unasked.iter().map(ask)));
        let listing = listing?;
        facts.extend(answers);

        let mut observation = Observation::default();
        for record in records.into_values() {
            let host = self.host_of(record);
            match facts.get(host.name()) {
                Some(Ok(facts)) if facts.is_owned_by(&host.owner) => {
                    add_our_host(&host, facts, &listing, &mut observation);
                }
                Some(Ok(_)) => {
                    let condition = needs_repair("it has none of the cluster's files");
                    observation
                        .resources
                        .push(observed_host(&host).condition(condition));
                }
                // A host that is unreachable is taken to be as it was left, so that no step touches
                // it.
                Some(Err(error)) if !host.record.is_given_up => {
                    observation.resources.push(observed_host(&host));
                    observation.resources.extend(observed_disk(&host));
                    observation.resources.push(observed_instance(&host));
                    observation.machines.push(unreachable_machine(&host, error));
                }
                Some(Err(_)) | None => observation.resources.push(observed_host(&host)),
            }
        }
        Ok(observation)
    }
}

/// Adds the host, its etcd disk and its node to the observation, for a host that has this cluster's
/// marker. `listing` is what the hosts' copies of the state should hold.
fn add_our_host(host: &Host, facts: &Facts, listing: &Listing, observation: &mut Observation) {
    let condition = if host.record.is_given_up {
        needs_repair("it was given up, but is reachable again")
    } else if Listing::parse(facts.all("copy")) != listing.part_for(host.record.node.role) {
        needs_repair("its copy of the state is outdated")
    } else {
        Condition::Sound
    };
    observation
        .resources
        .push(observed_host(host).condition(condition));
    if facts.has("disk") {
        observation.resources.extend(observed_disk(host));
    }
    if facts.has("boot") {
        let condition = match facts.node_address() {
            Some(address) if !facts.has_address(address) => {
                Condition::NeedsReplacing(format!("its host no longer has the address {address}"))
            }
            _ if !facts.has("agent") => needs_repair("its agent is stopped"),
            _ => Condition::Sound,
        };
        observation
            .resources
            .push(observed_instance(host).condition(condition));
        observation.machines.push(machine(host, facts.report()));
    }
}

fn needs_repair(reason: &str) -> Condition {
    Condition::NeedsRepair(reason.into())
}

fn observed_host(host: &Host) -> Observed {
    let mut resource = Observed::new(host_id(&host.record.node), json!(host.record));
    resource.set_group(&host.record.node.group);
    resource
}

fn observed_disk(host: &Host) -> Option<Observed> {
    let node = &host.record.node;
    Some(Observed::new(disk_id(node)?, json!({})).needs([host_id(node)]))
}

fn observed_instance(host: &Host) -> Observed {
    let node = &host.record.node;
    Observed::instance(node)
        .needs(disk_id(node))
        .needs([host_id(node)])
}

/// Describes the host's node as a machine. It also notes whether the host serves the API, so that
/// the tunnel to the API tries such hosts first.
fn machine(host: &Host, report: Option<Report>) -> Machine {
    host.connection.state().serves_api = report.as_ref().is_some_and(serves_api);
    Machine {
        address: Some(host.record.private_address),
        report,
        ..Machine::stopped(host.record.node.clone())
    }
}

fn unreachable_machine(host: &Host, error: &anyhow::Error) -> Machine {
    Machine {
        read_failure: Some(ReadFailure {
            message: describe_with_fix(error),
            is_login_failure: error.is::<Unreachable>(),
        }),
        ..machine(host, None)
    }
}

/// Whether the API server is healthy, and its control plane has not stepped down for an update.
fn serves_api(report: &Report) -> bool {
    report.has_healthy("kube-apiserver")
        && report
            .answer
            .as_ref()
            .is_none_or(|answer| !answer.has_stepped_down)
}
