//! Replacing corrupt etcd members from the healthy majority. `up` does this between its plan and
//! its rolling update.
//!
//! A *report* is the status that the Windlass agent on each node writes, which can be read without
//! the Kubernetes API. A machine that has no address is stopped. `ETCD_CLUSTERS[0]` is the etcd
//! cluster `main`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use windlass_hint::{ContextWithHint, hinted};
use windlass_plan::etcd_maintenance::{Integrity, Maintenance, Repair, plan_repair};
use windlass_plan::roll::MemberState;
use windlass_plan::{Plan, ResourceKind};
use windlass_protocol::Task;
use windlass_protocol::{Failure, Report, Stage};
use windlass_provider::{Machine, Machines};
use windlass_retry::Poller;
use windlass_spec::Lockfile;
use windlass_state::Lease;
use windlass_state::documents::{ActiveRevisions, ETCD_CLUSTERS};

use crate::nodes::agent_requests::AgentClient;
use crate::nodes::list_machines;
use crate::nodes::node_set::NodeSet;
use crate::nodes::revisions::active_revisions;
use crate::session::Session;
use crate::wait::{Wait, pace_of_reports, wait_until};

/// How long members that are starting may take to show whether they are corrupt, or to form a
/// majority.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(90);
/// A new member may have to receive a large database.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// By the time that etcd has exited this often, the node's agent has read etcd's log, and would
/// have reported a corruption.
const EXITS_UNTIL_DIAGNOSED: u32 = 8;

/// What is done about the corruption in one etcd cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdRepair {
    /// This is `main` or `events`.
    pub etcd_cluster: &'static str,
    /// Without a healthy majority, no member is touched.
    pub has_majority: bool,
    pub replaced_members: Vec<String>,
    pub clears_alarm: bool,
    /// Whether members that do not answer yet could still make a majority.
    #[serde(skip)]
    may_recover: bool,
}

impl fmt::Display for EtcdRepair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cluster = self.etcd_cluster;
        if !self.has_majority {
            return write!(
                f,
                "etcd {cluster} is corrupt, and has no healthy majority to repair it from"
            );
        }
        let replace = |member| {
            format!(
                "move the files of the corrupt member {member} aside, and copy the data from \
                 the healthy members"
            )
        };
        let mut steps: Vec<String> = self.replaced_members.iter().map(replace).collect();
        if self.clears_alarm {
            steps.push("clear the alarm CORRUPT once all members hold the same data".into());
        }
        write!(f, "repair etcd {cluster}: {}", steps.join("; "))
    }
}

/// Returns the repairs for an apply's preview. `node_set` has the machines that the apply's plan
/// was made from.
pub(crate) async fn find_repairs(
    session: &Session,
    lockfile: &Lockfile,
    revisions: &ActiveRevisions,
    node_set: &NodeSet,
) -> Result<Vec<EtcdRepair>> {
    let machines = match session.self_hosted(lockfile)?.machines {
        Machines::Named(_) | Machines::Hosts(_) => node_set.machines.values().cloned().collect(),
        // On a cloud, planning reads no reports, so the machines are listed again.
        Machines::ScalingGroups(groups) => groups.list(lockfile).await?,
    };
    Ok(plan_repairs(revisions, &machines))
}

/// Repairs etcd after `plan` has run. It reads the reports again, since a control plane that the
/// plan has started shows only now that its files are corrupt. `shown` are the repairs that the
/// operator has seen in the preview.
pub(crate) async fn repair_etcd(
    session: &Session,
    lockfile: &Lockfile,
    plan: &Plan,
    shown: &[EtcdRepair],
    lease: &Lease,
) -> Result<()> {
    let repairs = await_diagnosis(session, lockfile, plan).await?;
    let name = &session.name;
    if let Some(repair) = repairs.iter().find(|repair| !repair.has_majority) {
        // A restore also starts `events` anew, and must not take a healthy `main` back in time for
        // that.
        let first = if repair.etcd_cluster == ETCD_CLUSTERS[0] {
            String::new()
        } else {
            format!("`windlass backup create --name {name}` to save the current data, and then ")
        };
        bail!(hinted(
            format!("{repair}"),
            format!(
                "no member was touched; run {first}`windlass backup restore latest --name \
                 {name}` to preview a restore"
            )
        ));
    }
    let agent_client = AgentClient::new(session, lockfile, lease)?;
    for repair in &repairs {
        if !shown.contains(repair) {
            session.ui.warn(&repair.to_string());
        }
        let repairer = Repairer {
            session,
            lockfile,
            lease,
            agent_client: &agent_client,
            repair,
        };
        repairer.run().await.context_with_hint(|| {
            hinted(
                format!("can't repair etcd {}", repair.etcd_cluster),
                format!("run `windlass status --name {name}` to see the state of each member"),
            )
        })?;
    }
    Ok(())
}

/// Returns the repairs that are needed, after waiting for members that are still starting. A
/// healthy cluster is looked at only once.
async fn await_diagnosis(
    session: &Session,
    lockfile: &Lockfile,
    plan: &Plan,
) -> Result<Vec<EtcdRepair>> {
    let instance_steps = plan
        .steps
        .iter()
        .filter(|step| step.resource.kind == ResourceKind::Instance);
    let started: HashSet<&String> = instance_steps.map(|step| &step.resource.name).collect();
    let is_pending = |machine: &Machine| {
        let was_started = started.contains(&machine.instance.name);
        let runs_etcd = machine.instance.etcd_member.is_some() && machine.address.is_some();
        runs_etcd
            && machine
                .report
                .as_ref()
                .map_or(was_started, |report| is_undiagnosed(report, was_started))
    };
    let revisions = active_revisions(session).await?;
    let mut poller = Poller::new(DIAGNOSIS_TIMEOUT, pace_of_reports(&session.state()));
    loop {
        let machines = list_machines(session, lockfile).await?;
        let repairs = plan_repairs(&revisions, &machines);
        let may_change =
            machines.iter().any(is_pending) || repairs.iter().any(|repair| repair.may_recover);
        if !may_change || poller.has_timed_out() {
            return Ok(repairs);
        }
        session.ui.waiting(&Wait::EtcdMembersStarting);
        poller.wait(&Wait::EtcdMembersStarting).await;
    }
}

/// Carries out the repair of one etcd cluster.
struct Repairer<'a> {
    session: &'a Session,
    lockfile: &'a Lockfile,
    lease: &'a Lease,
    agent_client: &'a AgentClient<'a>,
    repair: &'a EtcdRepair,
}

impl Repairer<'_> {
    async fn run(&self) -> Result<()> {
        let cluster = self.repair.etcd_cluster;
        let ui = &self.session.ui;
        let on_wait = |wait: &Wait| ui.waiting(wait);
        tracing::info!(cluster, members = ?self.repair.replaced_members, "repairing etcd");
        // All members are replaced before any is waited for, since etcd adds no learner while a
        // voter is down.
        for member in &self.repair.replaced_members {
            self.replace_member(member).await?;
        }
        if self.repair.clears_alarm {
            wait_until(DIAGNOSIS_TIMEOUT, &on_wait, async || {
                self.clear_alarm().await
            })
            .await?;
        }
        for member in &self.repair.replaced_members {
            wait_until(REJOIN_TIMEOUT, &on_wait, async || {
                self.require_rejoined(member).await
            })
            .await?;
            ui.warn(&format!(
                "replaced member {member} of etcd {cluster}; its old files are set aside on \
                 its disk"
            ));
        }
        Ok(())
    }

    async fn replace_member(&self, member: &str) -> Result<()> {
        let machines = list_machines(self.session, self.lockfile).await?;
        let machine = running_machine_of(member, &machines)
            .with_context(|| format!("the machine of etcd member {member} has stopped"))?;
        self.session.ui.doing(&format!(
            "replacing the member of etcd {} on {}",
            self.repair.etcd_cluster, machine.instance.name
        ));
        self.lease.confirm().await?;
        self.maintain(machine, Maintenance::ReplaceIfCorrupt).await
    }

    async fn clear_alarm(&self) -> Result<()> {
        let machines = list_machines(self.session, self.lockfile).await?;
        let can_clear_it = |member: &&String| {
            !self.repair.replaced_members.contains(member)
                && integrity(member, self.repair.etcd_cluster, &machines) != Integrity::Unknown
        };
        let mut members = machines
            .iter()
            .filter_map(|machine| machine.instance.etcd_member.as_ref());
        let machine = members
            .find(can_clear_it)
            .and_then(|member| running_machine_of(member, &machines));
        self.maintain(
            machine.ok_or(Wait::NoHealthyMember)?,
            Maintenance::DisarmCorrupt,
        )
        .await
    }

    async fn require_rejoined(&self, member: &str) -> Result<()> {
        let cluster = self.repair.etcd_cluster;
        let machines = list_machines(self.session, self.lockfile).await?;
        let found = integrity(member, cluster, &machines);
        // The request is repeated, because the agent does nothing if it can't confirm the damage at
        // that moment, as between two starts of etcd.
        if found == Integrity::Unreadable
            && let Some(machine) = running_machine_of(member, &machines)
        {
            self.maintain(machine, Maintenance::ReplaceIfCorrupt)
                .await?;
        }
        if found != Integrity::Sound {
            bail!(Wait::MemberCatchingUp {
                cluster,
                member: member.into()
            });
        }
        Ok(())
    }

    async fn maintain(&self, machine: &Machine, action: Maintenance) -> Result<()> {
        let task = Task::MaintainEtcd {
            cluster: self.repair.etcd_cluster.into(),
            action,
        };
        self.agent_client.run_task(&machine.instance, task).await?;
        Ok(())
    }
}

fn running_machine_of<'a>(member: &str, machines: &'a [Machine]) -> Option<&'a Machine> {
    machines.iter().find(|machine| {
        machine.instance.etcd_member.as_deref() == Some(member) && machine.address.is_some()
    })
}

/// Returns what the agent's report says about the data of `member` in the etcd cluster `cluster`.
fn integrity(member: &str, cluster: &str, machines: &[Machine]) -> Integrity {
    let Some(report) =
        running_machine_of(member, machines).and_then(|machine| machine.report.as_ref())
    else {
        return Integrity::Unknown;
    };
    if let Some(integrity) = report.etcd_integrity.get(cluster) {
        return integrity.clone();
    }
    // An agent of 0.1.0 reports only its member's health. That is enough here, since the agent that
    // repairs a member asks all the others itself first.
    let is_healthy = report
        .etcd
        .get(cluster)
        .is_some_and(|status| status.state == MemberState::Healthy);
    if report.agent.is_none() && is_healthy {
        Integrity::Sound
    } else {
        Integrity::Unknown
    }
}

fn plan_repairs(revisions: &ActiveRevisions, machines: &[Machine]) -> Vec<EtcdRepair> {
    let of_cluster = |etcd_cluster: &'static str| {
        // `pins` has one entry for each control plane, keyed by the name of its etcd member.
        let members: BTreeMap<String, Integrity> = revisions
            .pins
            .keys()
            .map(|member| (member.clone(), integrity(member, etcd_cluster, machines)))
            .collect();
        match plan_repair(&members) {
            Repair::NotNeeded => None,
            Repair::Replace {
                members,
                clears_alarm,
            } => Some(EtcdRepair {
                etcd_cluster,
                has_majority: true,
                replaced_members: members,
                clears_alarm,
                may_recover: false,
            }),
            Repair::NoMajority { may_recover } => Some(EtcdRepair {
                etcd_cluster,
                has_majority: false,
                replaced_members: Vec::new(),
                clears_alarm: false,
                may_recover,
            }),
        }
    };
    ETCD_CLUSTERS.into_iter().filter_map(of_cluster).collect()
}

/// Whether a control plane's next reports may show a corruption that this report does not.
/// `was_started` says that the plan has just had a step for the machine.
fn is_undiagnosed(report: &Report, was_started: bool) -> bool {
    if report.predates_etcd_maintenance()
        || report.failure.as_ref().is_some_and(Failure::is_lasting)
    {
        return false;
    }
    let is_before_etcd = matches!(
        report.stage,
        Stage::Network
            | Stage::Disk
            | Stage::Certificates
            | Stage::Assets
            | Stage::Machine
            | Stage::Services
    );
    let is_unknown = |(cluster, integrity): (&String, &Integrity)| {
        let unit = if cluster == ETCD_CLUSTERS[0] {
            "etcd".to_owned()
        } else {
            format!("etcd-{cluster}")
        };
        let exits = report
            .services
            .iter()
            .find(|service| service.name == unit)
            .map_or(0, |service| service.exits);
        let is_silent = report
            .etcd
            .get(cluster)
            .is_none_or(|status| status.version.is_none());
        let is_starting = was_started && report.stage == Stage::Etcd;
        *integrity == Integrity::Unknown
            && is_silent
            && exits < EXITS_UNTIL_DIAGNOSED
            && (is_starting || exits > 0)
    };
    (was_started && is_before_etcd && !report.is_stuck())
        || report.etcd_integrity.iter().any(is_unknown)
}
