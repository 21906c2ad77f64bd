//! What a roll would do, and what stands in its way. Nothing is written.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;
use windlass_plan::roll::{self, Fate, Mark, Phase};
use windlass_plan::{Action, Change, Condition};
use windlass_spec::{Cluster, ClusterName, Group, Lock, NodeConfig, Role};
use windlass_state::documents::{self, Admission, ForcedRoll, Publication, Standing};

use super::bastions;
use super::forecast::{Forecast, Obstacle, ObstacleKind};
use super::options::{GroupRole, Restarting, RollOptions, Scope, Selection};
use super::roster::Roster;
use super::survey::{ApiView, Proof, Survey};
use super::volumes::VolumeCheck;
use crate::instances::list_nodes;
use crate::preview::Preview;
use crate::provider::{Bastion, INSTANCE, Machine};
use crate::session::Session;
use crate::staleness::Configs;

/// After this long, `--force` starts over rather than go on with an earlier one.
const FORCE_LASTS: SignedDuration = SignedDuration::from_hours(24);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RollPreview {
    pub cluster: ClusterName,
    pub has_changes: bool,
    pub order: Vec<Turn>,
    pub max_concurrent_nodes: usize,
    pub obstacles: Vec<Obstacle>,
    #[serde(flatten)]
    pub volumes: VolumeCheck,
    pub warnings: Vec<String>,
    /// Whether it has more to do than replace bastions.
    #[serde(skip)]
    pub(super) changes_nodes: bool,
    #[serde(skip)]
    pub(super) scope: Scope,
    #[serde(skip)]
    pub(super) requests: HashMap<String, (u32, &'static str)>,
    #[serde(skip)]
    pub(super) forced: Option<ForcedRoll>,
}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    pub name: String,
    pub group: String,
    pub phase: Phase,
    pub reasons: Vec<Change>,
    /// The limits of its group.
    pub max_surge: usize,
    pub max_unavailable: usize,
    /// Absent if its machine is replaced, or only restarts services on request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub in_place: Option<InPlace>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct InPlace {
    pub restarts: Vec<&'static str>,
    pub drains: bool,
    /// Whether a control plane stops serving meanwhile.
    pub withdraws: bool,
}

/// The cluster as the roll will find it.
struct Outset<'a> {
    lock: &'a Lock,
    cluster: &'a Cluster,
    roster: Roster,
    publication: &'a Publication,
    configs: &'a Configs,
}

impl Session {
    /// A roll toward what was applied last.
    pub async fn preview_roll(&self, options: &RollOptions) -> Result<RollPreview> {
        let (lock, publication, configs) = (
            self.lock().await?,
            self.publication().await?,
            Configs::new(self.state()),
        );
        let (cluster, _) = self.manifest().await?.resolve(Some(&lock))?;
        let (provider, mut roster) = (self.provider(lock.cloud)?, self.roster(&lock).await?);
        let resources = if provider.groups().is_none() {
            provider.observe(&lock).await?.resources
        } else {
            Vec::new()
        };
        for resource in resources
            .iter()
            .filter(|resource| resource.id.kind != INSTANCE)
        {
            if let Condition::NeedsRepair(cause) = &resource.condition {
                bail!(
                    "{} needs repair: {cause}\nhint: run `windlass update cluster --name {} --yes` first",
                    resource.id,
                    self.name
                );
            }
        }
        let (mut forced, mut warnings) = (None, Vec::new());
        let bastions = match options.selection {
            Selection::Stale { .. } | Selection::Instance { .. } => {
                bastions::list(&*provider, &cluster, &lock).await?
            }
            Selection::Removal(_) | Selection::Restart(_) => Vec::new(),
        };
        match &options.selection {
            Selection::Instance { name, .. } => {
                let nodes = roster.in_order().into_iter().map(|(name, _)| name.as_str());
                let names: Vec<&str> = nodes
                    .chain(bastions.iter().map(|bastion| bastion.name.as_str()))
                    .collect();
                ensure!(
                    names.contains(&name.as_str()),
                    "cluster {} has no instance {name:?}\nhint: it has {}",
                    self.name,
                    names.join(", ")
                );
                roster.request(name, "its deletion was asked for");
            }
            Selection::Stale {
                groups,
                roles,
                force,
            } => {
                let bastion_groups = cluster.bastion_groups();
                self.require_groups(
                    groups
                        .iter()
                        .filter(|group| !bastion_groups.contains(&group.as_str())),
                    &publication,
                )?;
                ensure!(
                    *roles != [GroupRole::Bastion] || !bastion_groups.is_empty(),
                    "cluster {} has no bastions\nhint: use the role control-plane or node",
                    self.name
                );
                if !options.is_cloud_only
                    && let Ok(nodes) = list_nodes(&self.api(&lock).await?).await
                {
                    roster.note_requests(&nodes);
                }
                if *force {
                    let scope = Scope::new(options, Some(&cluster), None);
                    forced = Some(
                        self.force(&mut roster, &bastions, &scope, &mut warnings)
                            .await?,
                    );
                }
            }
            Selection::Restart(Restarting { groups, .. }) => {
                self.require_groups(groups.iter(), &publication)?
            }
            Selection::Removal(_) => {}
        }
        if !matches!(options.selection, Selection::Restart(_))
            && self
                .has_unapplied_configs(&cluster, &lock, &publication)
                .await?
        {
            warnings.push("the manifest has changes that are not applied, and are no part of this roll; `reconcile cluster` does both".into());
        }
        let outset = Outset {
            lock: &lock,
            cluster: &cluster,
            roster,
            publication: &publication,
            configs: &configs,
        };
        let mut preview = self.draw(outset, options).await?;
        preview.warnings.extend(warnings);
        let selected = bastions::selected(&bastions, &preview.scope, forced.as_ref());
        preview.add_bastions(selected);
        Ok(RollPreview { forced, ..preview })
    }

    fn require_groups<'a>(
        &self,
        mut groups: impl Iterator<Item = &'a String>,
        publication: &Publication,
    ) -> Result<()> {
        match groups.find(|group| !publication.groups.contains_key(*group)) {
            Some(group) => {
                bail!(
                    "cluster {0} has no group {group:?}\nhint: `windlass get instancegroups --name {0}` lists them",
                    self.name
                )
            }
            None => Ok(()),
        }
    }

    async fn has_unapplied_configs(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        publication: &Publication,
    ) -> Result<bool> {
        let (traits, secrets) = (
            self.provider(lock.cloud)?.traits(),
            self.inventory().await?.current_secrets(),
        );
        let mut cluster = cluster.clone();
        windlass_addons::meet_needs_of_nodes(&mut cluster);
        let target =
            |group: &Group| NodeConfig::new(&cluster, group, lock, traits, &secrets).revision();
        let differs = |group: &Group| publication.target(&group.name) != Some(&target(group));
        Ok(cluster.assets != lock.asset_settings || cluster.groups.iter().any(differs))
    }

    async fn force(
        &self,
        roster: &mut Roster,
        bastions: &[Bastion],
        scope: &Scope,
        warnings: &mut Vec<String>,
    ) -> Result<ForcedRoll> {
        let selected = roster
            .admissions
            .iter()
            .filter(|(name, own)| !own.is_spare && scope.selects(name, own));
        let mut forced = ForcedRoll {
            since: Timestamp::now(),
            generations: selected
                .map(|(name, own)| (name.clone(), own.generation))
                .collect(),
        };
        let bastions = bastions
            .iter()
            .filter(|bastion| scope.reaches(&bastion.group, GroupRole::Bastion));
        forced
            .generations
            .extend(bastions.map(|bastion| (bastion.name.clone(), 0)));
        let is_same = |earlier: &ForcedRoll| {
            // A cloud's new machines have new names.
            let is_in_groups = roster
                .machines
                .values()
                .any(|machine| machine.in_group.is_some());
            forced.since < earlier.since + FORCE_LASTS
                && (is_in_groups || earlier.generations.keys().eq(forced.generations.keys()))
                && earlier
                    .generations
                    .iter()
                    .any(|(name, generation)| forced.generations.get(name) == Some(generation))
        };
        if let Some(earlier) = self
            .state()
            .read(&documents::forced_roll())
            .await?
            .filter(is_same)
        {
            warnings.push(format!(
                "this goes on with the --force of {:.0}, and spares the nodes that it replaced",
                earlier.since
            ));
            forced = earlier;
        }
        roster.requests.extend(
            forced
                .generations
                .iter()
                .map(|(name, generation)| (name.clone(), (*generation, "--force"))),
        );
        Ok(forced)
    }

    /// The cluster's pods, and those on these nodes that could not be created again.
    async fn forecast_drains(
        &self,
        lock: &Lock,
        nodes: &[&str],
        are_replaced: bool,
    ) -> Result<(Forecast, Vec<Obstacle>)> {
        let client = self.api(lock).await?;
        let forecast = Forecast::read(&client).await?;
        let refusals = forecast.refusals(&client, nodes, are_replaced).await?;
        Ok((forecast, refusals))
    }

    /// Adds the volumes that the plan would destroy, and what stands in the way of its removals. A pod may find room on
    /// a node that the plan adds.
    pub async fn forecast_removals(&self, preview: &mut Preview) {
        preview.volumes = self.check_volumes_of_plan(preview).await;
        let of = |action| {
            preview
                .plan
                .steps
                .iter()
                .filter(move |step| step.resource.kind == INSTANCE && step.action == action)
        };
        let names: Vec<&str> = of(Action::Delete)
            .map(|step| step.resource.name.as_str())
            .collect();
        if names.is_empty() {
            return;
        }
        match self
            .forecast_drains(&preview.work.lock, &names, false)
            .await
        {
            Ok((mut forecast, refusals)) => {
                forecast
                    .nodes
                    .retain(|node| !names.contains(&node.name_any().as_str()));
                let matters = |found: &Obstacle| {
                    found.kind != ObstacleKind::NowhereToGo || of(Action::Create).next().is_none()
                };
                preview.obstacles = names
                    .iter()
                    .flat_map(|name| forecast.of_node(name, false))
                    .filter(matters)
                    .chain(refusals)
                    .collect();
            }
            Err(error) => self.ui.warn(&format!(
                "warning: what would block a drain is not known: {}",
                crate::first_line(&error)
            )),
        }
    }

    /// Adds the roll that follows a plan.
    pub async fn add_roll(&self, preview: &mut Preview, options: &RollOptions) -> Result<()> {
        let work = &preview.work;
        if work.cluster.managed.is_some() {
            return Ok(());
        }
        let (mut roster, is_in_groups) = (work.roster.clone(), work.provider.groups().is_some());
        if is_in_groups {
            // The plan has done without the marks and the reports.
            let whole = self.roster(&work.lock).await?;
            for (name, admission) in &mut roster.admissions {
                whole
                    .admissions
                    .get(name)
                    .into_iter()
                    .for_each(|own| admission.clone_from(own));
            }
            for (name, machine) in &mut roster.machines {
                machine.report = whole.machines.get(name).and_then(|own| own.report.clone());
            }
        }
        // A worker that the plan makes while its group's config is held starts on the old one.
        for instance in work
            .cluster
            .instances()
            .into_iter()
            .filter(|own| !is_in_groups && work.publication.held.contains_key(&own.group))
        {
            if !roster.admissions.contains_key(&instance.name)
                || !roster.machines.contains_key(&instance.name)
            {
                let granted = work.publication.groups.get(&instance.group).cloned();
                let admission = Admission {
                    granted,
                    ..Admission::new(&instance.group, instance.role, Standing::Closed)
                };
                roster.admissions.insert(instance.name.clone(), admission);
                roster
                    .machines
                    .insert(instance.name.clone(), Machine::stopped(instance));
            }
        }
        let outset = Outset {
            lock: &work.lock,
            cluster: &work.cluster,
            roster,
            publication: &work.publication,
            configs: &work.configs,
        };
        let mut roll = self.draw(outset, options).await?;
        let bastion_groups = work.cluster.bastion_groups();
        let stale = preview
            .stale_nodes
            .iter()
            .filter(|stale| bastion_groups.contains(&stale.group.as_str()));
        roll.add_bastions(stale.cloned().collect());
        preview.has_changes |= roll.has_changes;
        preview.roll = Some(roll);
        Ok(())
    }

    async fn draw(&self, outset: Outset<'_>, options: &RollOptions) -> Result<RollPreview> {
        let Outset {
            lock,
            cluster,
            roster,
            publication,
            configs,
        } = outset;
        let named = if let Selection::Instance { name, .. } = &options.selection {
            roster.admissions.get(name)
        } else {
            None
        };
        let (scope, api) = (
            Scope::new(options, Some(cluster), named),
            ApiView::default(),
        );
        let survey = Survey {
            scope: &scope,
            roster: &roster,
            publication,
            configs,
            api: &api,
            proof: Proof::Report,
        };
        let (mut scene, groups) = survey.scene().await?;
        let mut stale: HashMap<_, _> = roster
            .stale_nodes(publication, configs)
            .await?
            .into_iter()
            .map(|own| (own.name.clone(), own))
            .collect();

        let restart = if let Selection::Restart(own) = &options.selection {
            Some(own)
        } else {
            None
        };
        stale.retain(|_, _| restart.is_none());
        let control_planes = || {
            scene
                .nodes
                .iter()
                .filter_map(|node| Some((node, node.control_plane.as_ref()?)))
        };
        let stays_held = restart.is_none()
            && control_planes().any(|(node, own)| own.is_behind && !node.is_selected);
        let takes_snapshot = restart.is_none()
            && control_planes().any(|(node, own)| node.is_selected && own.is_risky);
        // With the control planes rolled, a node is stale if it differs from what its group ends up with.
        for node in scene
            .nodes
            .iter_mut()
            .filter(|node| !stays_held && stale.contains_key(&node.name))
        {
            node.fate = Fate::Replace;
        }
        let mut order = Vec::new();
        for (phase, node) in roll::order(&scene) {
            let roll::Limits {
                max_surge,
                max_unavailable,
            } = scene.groups[node.group];
            let (name, group) = (node.name.clone(), groups[node.group].clone());
            let reasons = stale
                .remove(&name)
                .map(|own| own.reasons)
                .unwrap_or_default();
            let target = publication.target(&group).filter(|_| restart.is_none());
            let in_place = roster
                .swap(&name, target, publication, configs)
                .await?
                .map(|swap| InPlace {
                    withdraws: swap.withdraws(),
                    drains: swap.drains,
                    restarts: swap
                        .restarts
                        .into_iter()
                        .filter(|own| {
                            phase == Phase::ControlPlane || Restarting::is_on_workers(own)
                        })
                        .collect(),
                });
            order.push(Turn {
                in_place,
                name,
                group,
                phase,
                reasons,
                max_surge,
                max_unavailable: max_unavailable.min(roster.admissions.len()),
            });
        }

        let mut warnings = Vec::new();
        let first: Vec<&Turn> = order
            .iter()
            .take_while(|turn| turn.phase == Phase::ControlPlane)
            .collect();
        if let ([only], 1, true) = (
            first.as_slice(),
            cluster.etcd_members.len(),
            restart.is_none_or(|own| own.withdraws),
        ) && only.in_place.as_ref().is_none_or(|own| own.withdraws)
        {
            warnings.push(format!(
                "{} is the only control plane, so the API will be down during its turn; pods keep running",
                only.name
            ));
        }
        let pins = configs.of_pins(publication).await?;
        if first.len() > 1
            && takes_snapshot
            && pins
                .iter()
                .any(|pin| pin.kubernetes_version.minor() < lock.kubernetes_version.minor())
        {
            let verb = if first[0].in_place.is_some() {
                "changed"
            } else {
                "replaced"
            };
            warnings.push(format!(
                "all control planes but the last are {verb} twice, so that no kubelet is newer than an API server"
            ));
        }
        if stays_held && order.len() + stale.len() > first.len() {
            warnings
                .push("workers keep the old version until every control plane has rolled".into());
        }
        let mut kept: Vec<&String> = stale
            .values()
            .map(|own| &own.group)
            .filter(|group| !scope.replaces(group))
            .collect::<HashSet<_>>()
            .into_iter()
            .collect();
        kept.sort();
        warnings.extend(kept.iter().map(|group| {
            format!("group {group} keeps its stale nodes, because its drainAndTerminate is false")
        }));
        let on_trial = scene.nodes.iter().filter(|node| {
            node.is_selected && node.mark == Some(Mark::OnTrial) && node.fate == Fate::Keep
        });
        warnings.extend(on_trial.map(|node| {
            format!(
                "an earlier roll made {}, which must turn Ready first",
                node.name
            )
        }));
        let drained = || {
            order
                .iter()
                .filter(|turn| turn.in_place.as_ref().is_none_or(|own| own.drains))
        };
        if options.is_cloud_only
            && order.iter().any(|turn| turn.in_place.is_none())
            && restart.is_none()
        {
            warnings.push(
                "--cloudonly ends machines with their pods on them, whatever their budgets say"
                    .into(),
            );
        }

        let mut obstacles = Vec::new();
        if drained().next().is_some() && !options.is_cloud_only && restart.is_none() {
            let surges = |turn: &Turn| {
                turn.max_surge > 0 && roster.admissions[&turn.name].role == Role::Node
            };
            let names: Vec<&str> = drained().map(|turn| turn.name.as_str()).collect();
            match self
                .forecast_drains(lock, &names, drained().any(|turn| turn.in_place.is_none()))
                .await
            {
                Ok((forecast, refusals)) => {
                    obstacles.extend(
                        drained().flat_map(|turn| forecast.of_node(&turn.name, surges(turn))),
                    );
                    obstacles.extend(refusals);
                }
                Err(error) => warnings.push(format!(
                    "what would block a drain is not known: {}",
                    crate::first_line(&error)
                )),
            }
        }
        let in_place: HashSet<&String> = order
            .iter()
            .filter(|turn| turn.in_place.is_some())
            .map(|turn| &turn.name)
            .collect();
        let doomed = scene
            .nodes
            .iter()
            .filter(|node| node.loses_machine() && !in_place.contains(&node.name));
        let volumes = self
            .check_volumes(
                lock,
                &doomed.map(|node| node.name.clone()).collect::<Vec<_>>(),
            )
            .await;
        let (has_changes, max_concurrent_nodes) = (roll::has_work(&scene), scope.max_concurrent);
        let (cluster, requests) = (self.name.clone(), roster.requests);
        Ok(RollPreview {
            cluster,
            has_changes,
            changes_nodes: has_changes,
            order,
            max_concurrent_nodes,
            obstacles,
            volumes,
            warnings,
            scope,
            requests,
            forced: None,
        })
    }
}
