//! Replacing corrupt etcd members from the healthy majority. `up` does this between its plan and its roll.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use windlass_node::{Report, Stage};
use windlass_plan::etcd_maintenance::{Integrity, Maintenance, Repair, plan_repair};
use windlass_state::Lease;
use windlass_state::documents::ETCD_CLUSTERS;

use super::order;
use crate::drain::persist;
use crate::preview::{Preview, Work};
use crate::provider::{INSTANCE, Machine};
use crate::roll::Commander;
use crate::session::Session;

const POLL: Duration = Duration::from_millis(250);
/// How long members that are starting may take to show whether they are corrupt, or to form a majority.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(90);
/// For a new member to receive a large database.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// An agent has long read etcd's log by the time that etcd has exited this often.
const EXITS_UNTIL_DIAGNOSED: u32 = 8;

/// What is done about the corruption in one etcd cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdRepair {
    /// `main` or `events`.
    pub etcd_cluster: &'static str,
    /// Without one nothing is touched.
    pub has_majority: bool,
    pub replaced_members: Vec<String>,
    pub clears_alarm: bool,
    /// Members that do not answer yet could still make a majority.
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
                "set the files of the corrupt member {member} aside, and fill it from the others"
            )
        };
        let mut steps: Vec<String> = self.replaced_members.iter().map(replace).collect();
        steps.extend(
            self.clears_alarm
                .then(|| "clear the alarm CORRUPT once all members hold the same data".into()),
        );
        write!(f, "repair etcd {cluster}: {}", steps.join("; "))
    }
}

impl Session {
    pub async fn add_etcd_repairs(&self, preview: &mut Preview) -> Result<()> {
        let work = &preview.work;
        if !has_running_etcd(work) {
            return Ok(());
        }
        // The plan of a cloud's groups has done without the reports.
        let machines = match work.provider.groups() {
            Some(_) => work.provider.machines(&work.lock).await?,
            None => work.roster.machines.values().cloned().collect(),
        };
        preview.etcd_repairs = repairs(work.publication.pins.keys(), &machines);
        preview.has_changes |= !preview.etcd_repairs.is_empty();
        Ok(())
    }

    /// Looks again, since a control plane that the plan has started shows only now that its files are corrupt.
    pub async fn repair_etcd(&self, preview: &Preview, lease: &Lease) -> Result<()> {
        if !has_running_etcd(&preview.work) || !preview.has_changes {
            return Ok(());
        }
        let Work { provider, lock, .. } = &preview.work;
        let commander = Commander::new(&**provider, lock, self.machines_state(lock)?, lease);
        let repairs = self.diagnose(preview).await?;
        let name = &self.name;
        if let Some(repair) = repairs.iter().find(|repair| !repair.has_majority) {
            // A restore also starts `events` anew, and must not take a healthy `main` back in time for that.
            let first = match repair.etcd_cluster == windlass_state::documents::ETCD_CLUSTERS[0] {
                true => String::new(),
                false => {
                    format!("`windlass backup create --name {name}` saves the present, and then ")
                }
            };
            bail!(
                "{repair}\nhint: no member was touched; {first}`windlass backup restore latest --name {name}` previews a restore"
            );
        }
        for repair in repairs {
            if !preview.etcd_repairs.contains(&repair) {
                self.ui.warn(&repair.to_string());
            }
            self.carry_out_repair(&commander, &repair).await.with_context(|| {
                format!(
                    "can't repair etcd {}\nhint: `windlass status --name {name}` shows each member",
                    repair.etcd_cluster
                )
            })?;
        }
        Ok(())
    }

    /// Waits for as long as the answer is likely to change. A healthy cluster is looked at once.
    async fn diagnose(&self, preview: &Preview) -> Result<Vec<EtcdRepair>> {
        let Work { provider, lock, .. } = &preview.work;
        let instance_steps = preview
            .plan
            .steps
            .iter()
            .filter(|step| step.resource.kind == INSTANCE);
        let started: HashSet<&String> = instance_steps.map(|step| &step.resource.name).collect();
        let publication = self.publication().await?;
        let start = Instant::now();
        loop {
            let machines = provider.machines(lock).await?;
            let repairs = repairs(publication.pins.keys(), &machines);
            let is_pending = |machine: &Machine| {
                let was_started = started.contains(&machine.instance.name);
                let runs_etcd = machine.instance.etcd_member.is_some() && machine.address.is_some();
                runs_etcd
                    && machine
                        .report
                        .as_ref()
                        .map_or(was_started, |report| is_undiagnosed(report, was_started))
            };
            let may_change =
                machines.iter().any(is_pending) || repairs.iter().any(|repair| repair.may_recover);
            if !may_change || start.elapsed() > DIAGNOSIS_TIMEOUT {
                return Ok(repairs);
            }
            self.ui.doing("waiting: etcd's members are starting");
            tokio::time::sleep(self.state().pace(POLL)).await;
        }
    }

    async fn carry_out_repair(&self, commander: &Commander<'_>, repair: &EtcdRepair) -> Result<()> {
        let cluster = repair.etcd_cluster;
        let machines = async || commander.provider.machines(commander.lock).await;
        let waiting = |reason: &str| self.ui.doing(&format!("waiting: {reason}"));
        // All are set aside before any is waited for, since etcd adds no learner while a voter is down.
        for member in &repair.replaced_members {
            let machines = machines().await?;
            let node = &machine_of(member, &machines)
                .context("the member's machine has stopped")?
                .instance
                .name;
            self.ui
                .doing(&format!("replacing the member of etcd {cluster} on {node}"));
            commander.lease.confirm().await?;
            order(
                commander,
                node,
                member,
                cluster,
                Maintenance::ReplaceIfCorrupt,
            )
            .await?;
        }
        if repair.clears_alarm {
            let disarm = async || {
                let machines = machines().await?;
                let members = machines
                    .iter()
                    .filter_map(|machine| machine.instance.etcd_member.as_ref());
                let mut kept = members.filter(|member| !repair.replaced_members.contains(member));
                let member =
                    kept.find(|member| integrity(member, cluster, &machines) != Integrity::Unknown);
                let member = member.context("no healthy member answers")?;
                let node = &machine_of(member, &machines)
                    .context("the member's machine has stopped")?
                    .instance
                    .name;
                order(commander, node, member, cluster, Maintenance::DisarmCorrupt).await
            };
            persist(&waiting, DIAGNOSIS_TIMEOUT, disarm).await?;
        }
        for member in &repair.replaced_members {
            let has_rejoined = async || {
                let machines = machines().await?;
                let found = integrity(member, cluster, &machines);
                // The agent does nothing if it can't confirm the damage at that moment, as between two starts of etcd.
                if let Some(machine) =
                    machine_of(member, &machines).filter(|_| found == Integrity::Unreadable)
                {
                    order(
                        commander,
                        &machine.instance.name,
                        member,
                        cluster,
                        Maintenance::ReplaceIfCorrupt,
                    )
                    .await?;
                }
                let is_sound = found == Integrity::Sound;
                ensure!(
                    is_sound,
                    "the new member {member} of etcd {cluster} has not caught up"
                );
                Ok(())
            };
            persist(&waiting, REJOIN_TIMEOUT, has_rejoined).await?;
            self.ui
                .warn(&format!("replaced member {member} of etcd {cluster}; its old files are set aside on its disk"));
        }
        Ok(())
    }
}

fn has_running_etcd(work: &Work) -> bool {
    work.stored_lock.is_some() && work.cluster.managed.is_none()
}

fn machine_of<'a>(member: &str, machines: &'a [Machine]) -> Option<&'a Machine> {
    machines.iter().find(|machine| {
        machine.instance.etcd_member.as_deref() == Some(member) && machine.address.is_some()
    })
}

fn integrity(member: &str, cluster: &str, machines: &[Machine]) -> Integrity {
    let report = machine_of(member, machines).and_then(|machine| machine.report.as_ref());
    let Some(report) = report else {
        return Integrity::default();
    };
    // An agent of 0.1.0 reports only its member's health. The agent that repairs asks every member itself first.
    let is_healthy = report
        .etcd
        .get(cluster)
        .is_some_and(|status| status.state == windlass_plan::roll::MemberState::Healthy);
    let by_health = if report.agent.is_none() && is_healthy {
        Integrity::Sound
    } else {
        Integrity::default()
    };
    report
        .etcd_integrity
        .get(cluster)
        .cloned()
        .unwrap_or(by_health)
}

fn repairs<'a>(
    members: impl Iterator<Item = &'a String> + Clone,
    machines: &[Machine],
) -> Vec<EtcdRepair> {
    let of_cluster = |etcd_cluster: &'static str| {
        let members: BTreeMap<String, Integrity> = members
            .clone()
            .map(|member| (member.clone(), integrity(member, etcd_cluster, machines)))
            .collect();
        let nothing = EtcdRepair {
            etcd_cluster,
            has_majority: false,
            replaced_members: Vec::new(),
            clears_alarm: false,
            may_recover: false,
        };
        match plan_repair(&members) {
            Repair::NotNeeded => None,
            Repair::Replace {
                members,
                clears_alarm,
            } => Some(EtcdRepair {
                has_majority: true,
                replaced_members: members,
                clears_alarm,
                ..nothing
            }),
            Repair::NoMajority { may_recover } => Some(EtcdRepair {
                may_recover,
                ..nothing
            }),
        }
    };
    ETCD_CLUSTERS.into_iter().filter_map(of_cluster).collect()
}

/// Whether a control plane's next reports may show a corruption that this one does not.
fn is_undiagnosed(report: &Report, was_started: bool) -> bool {
    if report.predates_etcd_maintenance()
        || report
            .failure
            .as_ref()
            .is_some_and(windlass_node::Failure::is_lasting)
    {
        return false;
    }
    let is_before_etcd = [
        Stage::Network,
        Stage::Disk,
        Stage::Certificates,
        Stage::Assets,
        Stage::Machine,
        Stage::Services,
    ]
    .contains(&report.stage);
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
        let status = report.etcd.get(cluster);
        let is_silent = status.is_none_or(|status| status.version.is_none());
        let is_starting = was_started && report.stage == Stage::Etcd;
        *integrity == Integrity::Unknown
            && is_silent
            && exits < EXITS_UNTIL_DIAGNOSED
            && (is_starting || exits > 0)
    };
    (was_started && is_before_etcd && !report.is_stuck())
        || report.etcd_integrity.iter().any(is_unknown)
}
