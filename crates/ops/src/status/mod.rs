//! All about a cluster on one screen. Only the pods need the API.

mod causes;

use anyhow::Result;
pub use causes::Problem;
use jiff::Timestamp;
use serde::Serialize;
use windlass_node::{MemberStatus, ReleaseState};
use windlass_plan::Change;
use windlass_plan::roll::MemberState;
use windlass_spec::{ClusterName, KubernetesVersion, Role};
use windlass_state::documents::backups::Backup;
use windlass_state::documents::{self, ETCD_CLUSTERS};

use crate::agents::{self, AgentVersion};
use crate::certificates::{self, ListedCertificate};
use crate::instances::{InstanceStatus, InstanceSummary};
use crate::roll::Roster;
use crate::session::Session;
use crate::staleness::{Configs, StaleNode};
use crate::validate::{Failure, Patience};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub cluster: ClusterName,
    pub healthy: bool,
    pub kubernetes_version: KubernetesVersion,
    pub api: String,
    pub api_answers: bool,
    /// What is running, or was left unfinished.
    pub operations: Vec<String>,
    pub control_planes: Vec<InstanceSummary>,
    pub etcd: Vec<Member>,
    pub groups: Vec<GroupStatus>,
    pub stale_nodes: Vec<StaleNode>,
    /// The edits of the stored manifest since it was applied last.
    pub unapplied_changes: Vec<Change>,
    pub agents: Vec<AgentVersion>,
    pub addons: Vec<AddonStatus>,
    pub last_backup: Option<Backup>,
    pub next_expiry: Option<ListedCertificate>,
    /// Causes before their effects.
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Member {
    pub cluster: String,
    pub member: String,
    pub node: String,
    #[serde(flatten)]
    pub status: MemberStatus,
}

#[derive(Debug, Serialize)]
pub struct GroupStatus {
    pub name: String,
    pub role: Role,
    pub size: u32,
    pub ready: usize,
    pub stale: usize,
}

#[derive(Debug, Serialize)]
pub struct AddonStatus {
    pub name: String,
    /// A release's. `core` is `deployed`, `pending` or `failed`.
    pub state: ReleaseState,
}

fn members(roster: &Roster, silent: &[&String]) -> Vec<Member> {
    let mut members = Vec::new();
    for (node, member) in roster
        .in_order()
        .into_iter()
        .filter_map(|(name, own)| Some((name, own.member.as_ref()?)))
    {
        let machine = roster
            .machines
            .get(node)
            .filter(|machine| machine.address.is_some());
        let mut reported = machine
            .and_then(|own| own.report.clone())
            .filter(|_| !silent.contains(&node))
            .unwrap_or_default()
            .etcd;
        let state = if machine.is_some() {
            MemberState::Unknown
        } else {
            MemberState::Down
        };
        reported
            .entry(ETCD_CLUSTERS[0].into())
            .or_insert(MemberStatus {
                state,
                is_leader: false,
                version: None,
                bytes: None,
                alarms: Vec::new(),
            });
        members.extend(reported.into_iter().map(|(cluster, status)| Member {
            cluster,
            member: member.clone(),
            node: node.clone(),
            status,
        }));
    }
    members.sort_by_key(|member| member.cluster != ETCD_CLUSTERS[0]);
    members
}

fn lost_quorum(members: &[Member]) -> Option<Failure> {
    let main: Vec<&Member> = members
        .iter()
        .filter(|member| member.cluster == ETCD_CLUSTERS[0])
        .collect();
    let down: Vec<&str> = main
        .iter()
        .filter(|own| own.status.state == MemberState::Down)
        .map(|own| own.node.as_str())
        .collect();
    let message = format!(
        "etcd has lost its quorum: {} of {} members are down ({})",
        down.len(),
        main.len(),
        down.join(", ")
    );
    (main.len() > 1 && main.len() - down.len() <= main.len() / 2)
        .then(|| Failure::new("Etcd", ETCD_CLUSTERS[0], message))
}

impl Session {
    pub async fn status(&self) -> Result<Status> {
        let validation = self
            .validate(Patience {
                limit: Default::default(),
                fail_fast: false,
            })
            .await?;
        let (lock, publication, inventory) = (
            self.lock().await?,
            self.publication().await?,
            self.inventory().await?,
        );
        let roster = self.roster(&lock).await?;
        let stale_nodes = roster
            .stale_nodes(&publication, &Configs::new(self.state()))
            .await?;
        let is_silent = |failure: &&Failure| failure.service.as_deref() == Some("windlass-agent");
        let etcd = members(
            &roster,
            &validation
                .failures
                .iter()
                .filter(is_silent)
                .map(|failure| &failure.name)
                .collect::<Vec<_>>(),
        );

        let api_answers = !validation
            .failures
            .iter()
            .any(|failure| failure.kind == "API");
        let group = |group: windlass_spec::Group| GroupStatus {
            ready: validation
                .nodes
                .iter()
                .filter(|node| node.group == group.name && node.status == InstanceStatus::Ready)
                .count(),
            stale: stale_nodes
                .iter()
                .filter(|node| node.group == group.name)
                .count(),
            name: group.name,
            role: group.role,
            size: group.size,
        };
        let reports = || roster.machines.values().flat_map(|machine| &machine.report);
        let state =
            match reports().any(|report| report.addons.as_ref() == Some(&publication.addons)) {
                true => ReleaseState::Deployed,
                false if reports().any(|report| report.problems.contains_key("addons")) => {
                    ReleaseState::Failed
                }
                false => ReleaseState::Pending,
            };
        let releases = crate::addons::reported(roster.machines.values(), &publication)
            .into_iter()
            .flatten();
        let addons = [("core", state)]
            .into_iter()
            .chain(releases.map(|(name, own)| (name.as_str(), own.state)));
        let addons = addons
            .map(|(name, state)| AddonStatus {
                name: name.into(),
                state,
            })
            .collect();
        let has_shell = self.provider(lock.cloud)?.shell().is_some();
        let failures = lost_quorum(&etcd).into_iter().chain(validation.failures);
        let mut problems: Vec<Problem> = failures
            .map(|failure| Problem::new(failure, &self.name, has_shell))
            .collect();
        problems.sort_by_key(|problem| problem.cause);
        let manifest = self.manifest().await?;
        let applied = self.state().read(&documents::applied()).await?;
        let unapplied_changes = applied
            .map(|applied| crate::manifests::changes(&applied, &manifest.values()))
            .unwrap_or_default();
        let mut warnings = validation.warnings;
        if !unapplied_changes.is_empty() {
            warnings.push("the stored manifest has edits that were not applied; `windlass up` shows their plan".into());
        }
        if let Err(error) = self.require_current_state().await {
            warnings.push(error.to_string().replace("\nhint:", ";"));
        }
        Ok(Status {
            cluster: self.name.clone(),
            healthy: problems.is_empty(),
            api: self.api_url(&lock).await?.0,
            api_answers,
            operations: self.operations(&roster, inventory.rotation).await?,
            groups: manifest.groups().into_iter().map(group).collect(),
            control_planes: validation
                .nodes
                .into_iter()
                .filter(|node| node.role == Role::ControlPlane)
                .collect(),
            etcd,
            stale_nodes,
            unapplied_changes,
            agents: agents::versions(roster.machines.values()),
            addons,
            last_backup: self.last_backup(&lock).await.ok().and_then(|found| found.0),
            next_expiry: certificates::known(
                &inventory,
                roster.machines.values(),
                Timestamp::now(),
            )
            .into_iter()
            .min_by_key(|own| own.validity.not_after),
            problems,
            warnings,
            kubernetes_version: lock.kubernetes_version,
        })
    }

    async fn operations(
        &self,
        roster: &Roster,
        rotation: Option<documents::Rotation>,
    ) -> Result<Vec<String>> {
        let holder = self.state().holder().await?;
        let unfinished = |what: String, command: String| {
            if holder.is_some() {
                what
            } else {
                format!("{what} is unfinished; run `windlass {command} --yes`")
            }
        };
        let mut operations: Vec<String> = holder
            .iter()
            .map(|holder| format!("held by {holder}"))
            .collect();
        let restore = self.state().read(&documents::restore()).await?;
        operations.extend(restore.map(|own| {
            unfinished(
                format!("the restore of {}", own.backup),
                format!("backup restore {}", own.backup),
            )
        }));
        operations.extend(rotation.map(|own| {
            unfinished(
                format!("the rotation of {}, in stage {},", own.of, own.stage),
                format!("rotate {}", own.of),
            )
        }));
        let in_hand = roster
            .admissions
            .iter()
            .filter(|(_, own)| own.mark.is_some() || own.cordoned || own.is_spare);
        let names: Vec<&str> = in_hand.map(|(name, _)| name.as_str()).collect();
        operations.extend(
            (!names.is_empty())
                .then(|| unfinished(format!("the roll of {}", names.join(", ")), "up".into())),
        );
        Ok(operations
            .into_iter()
            .map(|text| text.trim_end_matches(',').to_owned())
            .collect())
    }
}
