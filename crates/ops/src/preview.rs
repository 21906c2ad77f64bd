//! From a manifest to a plan. Nothing is written.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use windlass_node::Stage;
use windlass_plan::etcd::Phase;
use windlass_plan::roll::Mark;
use windlass_plan::upgrade::Finding;
use windlass_plan::{Action, Change, Condition, Desired, Observed, Plan, ResourceId, Step};
use windlass_spec::{
    Cluster, ClusterName, Instance, KeySettings, Lock, NodeConfig, Revision, Role, SecretName,
    catalog,
};
use windlass_state::documents::{self, Admission, ETCD_CLUSTERS, Publication, discovery};

use crate::agent_check::unpinned_architectures;
use crate::agents::{self, AGENTS};
use crate::handover::HANDOVER;
use crate::keys::{self, KEYS};
use crate::manifests::Edit;
use crate::provider::{Groups, INSTANCE, Machine, Observation, Provider, instance_id};
use crate::roll::{Obstacle, RollPreview, Roster, VolumeCheck, bastions};
use crate::session::Session;
use crate::staleness::{Configs, StaleNode};

pub(crate) const AGENT: &str = "agent";
pub(crate) const CONFIG: &str = "config";

/// A plan, with all that is needed to carry it out. It serializes as what a reviewer needs.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub cluster: ClusterName,
    /// Whether carrying it out would change anything.
    pub has_changes: bool,
    /// How the manifest differs from the stored one.
    pub manifest_changes: Vec<Change>,
    #[serde(flatten)]
    pub plan: Plan,
    /// The nodes that the plan leaves on another config than their group's.
    pub stale_nodes: Vec<StaleNode>,
    /// What the pre-flight says of a change of versions.
    pub findings: Vec<Finding>,
    /// The pods that would block the removal of an instance, or suffer from it.
    pub obstacles: Vec<Obstacle>,
    /// The PersistentVolumes whose data is on the machines that the plan terminates.
    #[serde(flatten)]
    pub volumes: VolumeCheck,
    /// The roll that follows the plan, if the command makes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub roll: Option<RollPreview>,
    /// The corrupt etcd members that are replaced between the plan and the roll.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub etcd_repairs: Vec<crate::EtcdRepair>,
    #[serde(skip)]
    pub(crate) work: Work,
}

pub(crate) struct Work {
    pub stored_lock: Option<Lock>,
    pub lock: Lock,
    pub provider: Box<dyn Provider>,
    /// The checksum of this program.
    pub agent: String,
    pub cluster: Cluster,
    /// The instances that the plan leaves as they are, or starts.
    pub roster: Roster,
    pub configs: Configs,
    /// The addon lists that the publication names.
    pub addons: Vec<Vec<Value>>,
    pub publication: Publication,
    pub keys: KeySettings,

    /// Whether the plan leaves out steps that are pending.
    pub is_narrowed: bool,
}

impl Preview {
    /// Leaves out whatever else is pending, so that removing groups changes no other machine.
    pub fn narrow_to_removal_of(&mut self, groups: &[String]) -> Result<()> {
        let of_members = |action| {
            self.plan
                .steps
                .iter()
                .any(|step| step.action == action && !step.properties["etcdMember"].is_null())
        };
        ensure!(
            !of_members(Action::Create) || !of_members(Action::Delete),
            "control planes of the manifest do not exist yet, and etcd would shrink without them\nhint: run `windlass update cluster --name {} --yes` first",
            self.cluster
        );
        let removes = |step: &Step| {
            (step.action == Action::Delete
                && groups
                    .iter()
                    .any(|group| step.properties["group"] == *group))
                || (step.action == Action::Update && step.properties["followsGroups"] == true)
        };
        // With nothing else pending, the new config goes first: DNS may have to move to the control planes.
        let is_harmless = |step: &Step| {
            !step.destructive && [CONFIG, HANDOVER, AGENT, AGENTS].contains(&step.resource.kind)
        };
        if !self
            .plan
            .steps
            .iter()
            .all(|step| removes(step) || is_harmless(step))
        {
            self.work.is_narrowed = true;
            self.findings.clear();
            self.plan.steps.retain(removes);
            let kept: HashSet<ResourceId> = self
                .plan
                .steps
                .iter()
                .map(|step| step.resource.clone())
                .collect();
            self.plan
                .steps
                .iter_mut()
                .for_each(|step| step.after.retain(|other| kept.contains(other)));
            self.work.lock = self
                .work
                .stored_lock
                .clone()
                .unwrap_or(self.work.lock.clone());
        }
        self.stale_nodes.clear();
        Ok(())
    }
}

impl Session {
    pub async fn preview(&self, edit: &Edit) -> Result<Preview> {
        self.preview_from(edit, None, true).await
    }

    /// A cluster that has no lock yet gets the `drawn` one's id, port and checksums. Unless it `surveys`, the plan has only
    /// the state's own steps.
    pub(crate) async fn preview_from(
        &self,
        edit: &Edit,
        drawn: Option<&Lock>,
        surveys: bool,
    ) -> Result<Preview> {
        let (state, etcd, trust) = (
            self.state(),
            documents::etcd(ETCD_CLUSTERS[0]),
            discovery::trust(),
        );
        let discovery = state.discovery();
        let plan = || Box::pin(self.draw_plan(edit, drawn, surveys));
        let check_state =
            async || tokio::try_join!(self.require_current_state(), self.require_whole_state());
        let work = async {
            // All at once, since each round trip to a bucket counts. Whoever needs one of them reports its error.
            let _ = tokio::join!(
                self.stored_lock(),
                self.inventory(),
                documents::published(&state),
                state.read(&etcd),
                discovery.read(&trust)
            );
            check_state().await.ok()?;
            Some(plan().await)
        };
        if let Some(preview) = self.store.remembering(work).await {
            return preview;
        }
        // Another command may have saved a checkpoint since the inventory was read, so only fresh reads can refuse.
        check_state().await?;
        self.store.remembering(plan()).await
    }

    async fn draw_plan(&self, edit: &Edit, drawn: Option<&Lock>, surveys: bool) -> Result<Preview> {
        let (state, stored_lock, inventory) = (
            self.state(),
            self.stored_lock().await?,
            self.inventory().await?,
        );
        let channel = self.channel_of_new(&edit.manifest, stored_lock.is_none())?;
        let moved = stored_lock.clone().map(|lock| Lock {
            portable: edit.portable.clone().or(lock.portable),
            ..lock
        });
        let (mut cluster, warnings) = edit.manifest.resolve_in(moved.as_ref(), channel.as_ref())?;
        for warning in catalog::end_of_life_warnings(
            &cluster.kubernetes_version,
            cluster.cloud,
            &cluster.images(),
            crate::today(),
        ) {
            self.ui.warn(&format!(
                "warning: {warning}; `windlass get versions` lists the others"
            ));
        }
        warnings
            .0
            .iter()
            .for_each(|warning| self.ui.warn(&warning.to_string()));
        if cluster.managed.is_some() {
            return self.draw_managed(edit, cluster, drawn, surveys).await;
        }
        self.locate_issuer(&mut cluster).await?;
        windlass_addons::meet_needs_of_nodes(&mut cluster);
        let (provider, secrets) = (self.provider(cluster.cloud)?, inventory.current_secrets());
        ensure!(
            !cluster.has_encryption_config || secrets.contains_key(&SecretName::EncryptionConfig),
            "spec.encryptionConfig is set, and there is no such secret\n\
             hint: store the manifest with `create -f`, and then the secret: `windlass create secret encryptionconfig --name {} -f -` reads it from standard input",
            self.name
        );
        let lock = self
            .next_lock(&cluster, stored_lock.clone().or(drawn.cloned()), &*provider)
            .await?;
        let agent = crate::provider::agent(&*provider, &self.cache)?;
        cluster.addons.id = lock.id.to_string();
        cluster.addons.dns_owner.clone_from(&lock.dns_owner);

        let configs = Configs::new(state.clone());
        let target = |group| {
            configs.add(NodeConfig::new(
                &cluster,
                group,
                &lock,
                provider.traits(),
                &secrets,
            ))
        };
        let targets: BTreeMap<_, _> = cluster
            .groups
            .iter()
            .map(|group| (group.name.clone(), target(group)))
            .collect();
        let addons = crate::addons::list(&cluster, cluster.kubernetes_version.minor());
        let published = documents::published(&state).await?;
        let site = provider.site(&lock);
        let machines_state = site.copy.clone().unwrap_or(state.clone());
        let survey = async {
            if surveys {
                provider.survey(&cluster, &lock, &agent).await
            } else {
                Ok(Default::default())
            }
        };
        // Hosts are sent theirs with their other programs, and an agent that no group runs is not uploaded.
        let needs_no_upload =
            provider.hosts().is_some() || unpinned_architectures(&cluster, &lock).is_empty();
        let has_agent = async {
            Ok(needs_no_upload
                || machines_state
                    .discovery()
                    .has_file(&discovery::agent(&agent))
                    .await?)
        };
        let handed = async { Ok(site.keys.read(&documents::handover::receipt()).await?) };
        let ((model, mut observation), has_agent, handed) =
            tokio::try_join!(survey, has_agent, handed)?;
        if provider.groups().is_some() {
            self.check_images(&cluster, &lock, &*provider, surveys)
                .await?;
        }
        // A cloud's groups may have thousands of machines, whose admissions matter only to a removal.
        let removes = observation
            .resources
            .iter()
            .any(|own| !model.iter().any(|wanted| wanted.id == own.id));
        let admissions = if provider.groups().is_none() || removes {
            documents::admissions(&machines_state).await?
        } else {
            [].into()
        };
        if let Some(groups) = provider.groups() {
            for Machine {
                instance, in_group, ..
            } in &mut observation.machines
            {
                in_group
                    .iter_mut()
                    .zip(groups.template(&model, &instance.group))
                    .for_each(|(own, next)| own.template = next);
            }
        }
        let mut roster = Roster::new(
            admissions,
            observation.machines.clone(),
            stored_lock.as_ref(),
            &*provider,
        );

        // Until an epoch of etcd has started, there is nothing that a pin could protect.
        let record = machines_state
            .read(&documents::etcd(ETCD_CLUSTERS[0]))
            .await?;
        let stored_record = state.read(&documents::etcd(ETCD_CLUSTERS[0])).await?;
        let is_unborn = !observation
            .machines
            .iter()
            .any(|machine| machine.instance.role == Role::ControlPlane)
            && [record, stored_record.filter(|own| own.backup.is_some())]
                .iter()
                .flatten()
                .any(|own| own.phase == Phase::Unclaimed);
        let running = published.as_ref().filter(|_| !is_unborn);
        let members: Vec<&String> = roster
            .admissions
            .values()
            .flat_map(|admission| &admission.member)
            .collect();
        let mut publication = configs
            .next_publication(&cluster, &targets, Revision::of(&addons), running, &members)
            .await?;
        publication.proposal = published.as_ref().and_then(|own| own.proposal.clone());
        let wanted_agents = agents::wanted_builds(&cluster, &lock, &agent);
        if provider.groups().is_some() {
            publication.agents = wanted_agents.clone();
        }
        let addons = configs
            .hold_addons(&cluster, &mut publication, addons, running, &roster)
            .await?;
        let findings = match running {
            Some(running) => {
                self.preflight(&cluster, &lock, running, &targets, &configs, &roster)
                    .await?
            }
            None => Vec::new(),
        };
        let receipt = self.receipt(&site, &lock, Some(&publication)).await?;

        let own = |kind| ResourceId::new(kind, &self.name);
        let (agent_id, key_properties) = (
            ResourceId::new(AGENT, &agent[..12]),
            keys::properties(cluster.keys.key_store.as_ref(), (&cluster.keys).into()),
        );
        let (home, rest): (Vec<_>, Vec<_>) = model
            .into_iter()
            .partition(|resource| site.is_in(&resource.id));
        let homes: Vec<ResourceId> = home.iter().map(|resource| resource.id.clone()).collect();
        let has_new_home = homes
            .iter()
            .any(|id| !observation.resources.iter().any(|own| own.id == *id));
        let mut desired = vec![
            Desired::new(
                own(KEYS),
                key_properties,
                "the authorities, and the keys for tokens and Secrets",
            ),
            Desired::new(
                own(CONFIG),
                json!(publication),
                "the node configs and the core addons",
            )
            .needs([own(KEYS)]),
        ];
        desired.extend(home);
        desired.extend([
            Desired::new(
                agent_id.clone(),
                json!({}),
                "this program, which new machines run as their agent",
            )
            .needs(homes.clone()),
            Desired::new(
                own(HANDOVER),
                json!({}),
                "the control planes' own copy of the keys",
            )
            .needs(homes)
            .needs([own(CONFIG)]),
        ]);
        desired.extend(
            rest.into_iter()
                .map(|resource| resource.needs([own(HANDOVER), agent_id.clone()])),
        );

        // Only a restore lowers the pins.
        let oldest = configs
            .of_pins(&publication)
            .await?
            .iter()
            .map(|pin| pin.kubernetes_version.minor())
            .min();
        for resource in observation
            .resources
            .iter_mut()
            .filter(|resource| resource.id.kind == INSTANCE)
        {
            if let Some(revision) = roster.revision(&resource.id.name, &publication)
                && Some(configs.get(revision).await?.kubelet().minor()) > oldest
            {
                resource.condition = Condition::NeedsReplacing(
                    "its kubelet is newer than the restored API servers".into(),
                );
            }
        }
        match provider.groups() {
            Some(groups) => review_groups(&cluster, groups, &mut roster, &mut observation),
            None => review_instances(&cluster, &*provider, &mut roster, &mut observation)?,
        }
        // A cloud's machines follow the publication by themselves.
        let outdated = if provider.groups().is_none() {
            agents::outdated(&roster, &wanted_agents)
        } else {
            Vec::new()
        };
        if !outdated.is_empty() {
            let (update, found) = agents::resource(&self.name, &outdated);
            // New machines join through control planes that are at least as new as they are.
            for instance in desired
                .iter_mut()
                .filter(|resource| resource.id.kind == INSTANCE)
            {
                instance.needs.push(update.id.clone());
            }
            desired.push(update.needs([own(HANDOVER), agent_id.clone()]));
            observation.resources.push(found);
        }
        let mut stale_nodes = roster.stale_nodes(&publication, &configs).await?;
        if surveys && stored_lock.is_some() {
            stale_nodes.extend(bastions::stale_after(&desired, &*provider, &cluster, &lock).await?);
        }
        let observed = &mut observation.resources;
        observed.extend(
            self.observe_keys(&inventory, &cluster.keys, published.is_some())
                .await?,
        );
        observed
            .extend(handed.map(|found| self.observed_handover(found == receipt && !has_new_home)));
        observed.extend(has_agent.then(|| Observed::new(agent_id, json!({}))));
        observed.extend(
            published
                .iter()
                .map(|published| Observed::new(own(CONFIG), json!(published))),
        );
        let mut plan = windlass_plan::plan(&desired, observed)?;
        if let Some((step, published)) = plan
            .steps
            .iter_mut()
            .find(|step| step.resource.kind == CONFIG)
            .zip(published)
        {
            step.changes = configs
                .describe(&published, &publication, &addons[0])
                .await?;
            // Other keys may not read what etcd holds.
            step.destructive = step.changes.iter().any(|change| {
                change.path.ends_with("secret encryptionconfig") && !change.from.is_null()
            });
            step.destructive |= step.changes.iter().any(crate::addons::removes_a_release);
        }
        Ok(Preview {
            cluster: self.name.clone(),
            has_changes: !plan.steps.is_empty() || edit.is_change(),
            manifest_changes: edit.changes(),
            plan,
            stale_nodes,
            findings,
            obstacles: Vec::new(),
            volumes: VolumeCheck::default(),
            roll: None,
            etcd_repairs: Vec::new(),
            work: Work {
                roster,
                stored_lock,
                lock,
                provider,
                agent,
                configs,
                addons,
                publication,
                keys: cluster.keys.clone(),
                cluster,
                is_narrowed: false,
            },
        })
    }
}

/// The machines of a group that has left the manifest are drained, and leave etcd, before the cloud's group goes.
fn review_groups(
    cluster: &Cluster,
    groups: &dyn Groups,
    roster: &mut Roster,
    seen: &mut Observation,
) {
    let listed: HashSet<String> = seen
        .resources
        .iter()
        .filter(|own| own.id.kind == INSTANCE)
        .map(|own| own.id.name.clone())
        .collect();
    let instances = roster
        .admissions
        .iter()
        .map(|(name, admission)| roster.instance(name, admission));
    for instance in instances
        .filter(|instance| !cluster.wants(instance))
        .collect::<Vec<_>>()
    {
        roster.admissions.remove(&instance.name);
        if !listed.contains(&instance.name) {
            seen.resources.push(
                Observed::new(instance_id(&instance.name), json!(instance))
                    .needs(groups.resource(&instance.group)),
            );
        }
    }
    roster.admissions.retain(|name, _| !listed.contains(name));
}

/// Adds what the provider can't know: which instances must be replaced, and which removals were interrupted. Those that
/// the plan deletes or makes anew leave the roster.
fn review_instances(
    cluster: &Cluster,
    provider: &dyn Provider,
    roster: &mut Roster,
    seen: &mut Observation,
) -> Result<()> {
    let wanted: HashMap<String, Instance> = cluster
        .instances()
        .into_iter()
        .map(|own| (own.name.clone(), own))
        .collect();
    let groups: HashSet<&String> = cluster
        .groups
        .iter()
        .filter(|group| group.size > 0)
        .map(|group| &group.name)
        .collect();
    let mut resources: HashMap<_, _> = seen
        .resources
        .iter()
        .enumerate()
        .map(|(at, own)| (own.id.clone(), at))
        .collect();
    let mut gone = HashSet::new();
    for (name, admission) in &roster.admissions {
        let (instance, at) = (
            roster.instance(name, admission),
            resources.remove(&instance_id(name)),
        );
        let is_rival = |other: &&Instance| {
            (other.name == *name) != (other.etcd_member == instance.etcd_member)
                && instance.etcd_member.is_some()
        };
        if let Some(other) = wanted
            .get(name)
            .into_iter()
            .chain(wanted.values().filter(|_| instance.etcd_member.is_some()))
            .find(is_rival)
        {
            bail!(
                "{} can't have this role or etcd member while {name} exists as it is\nhint: use a new name",
                other.name
            );
        }
        if !wanted.contains_key(name) {
            // A spare is its roll's to remove, once the group can do without it.
            if admission.is_spare && groups.contains(&admission.group) {
                gone.insert(instance_id(name));
                continue;
            }
            let disk = instance
                .etcd_member
                .as_ref()
                .map(|member| provider.disk(member));
            seen.resources.extend(
                at.is_none()
                    .then(|| Observed::new(instance_id(name), json!(instance)).needs(disk)),
            );
        } else if let Some(condition) =
            condition(admission, roster.machines.get(name), &wanted[name])
        {
            let at = at.unwrap_or_else(|| {
                seen.resources
                    .push(Observed::new(instance_id(name), json!(instance)));
                seen.resources.len() - 1
            });
            seen.resources[at].condition = condition;
        }
    }
    seen.resources
        .retain(|resource| !gone.contains(&resource.id));
    let is_remade = |own: &&Observed| matches!(own.condition, Condition::NeedsReplacing(_));
    let remade: HashSet<&String> = seen
        .resources
        .iter()
        .filter(is_remade)
        .map(|own| &own.id.name)
        .collect();
    roster.admissions.retain(|name, _| {
        gone.contains(&instance_id(name)) || (wanted.contains_key(name) && !remade.contains(name))
    });
    for (name, admission) in &mut roster.admissions {
        if let Some(instance) = wanted.get(name) {
            admission.group.clone_from(&instance.group);
            // A surge node that its group has grown to include stays, with its volumes.
            admission.is_spare = false;
        }
    }
    Ok(())
}

fn condition(
    admission: &Admission,
    machine: Option<&Machine>,
    wanted: &Instance,
) -> Option<Condition> {
    if admission.mark == Some(Mark::Leaving) {
        return Some(Condition::NeedsReplacing(
            "its removal was begun, and can't be undone".into(),
        ));
    }
    let machine = machine?;
    // It has run no workload, and a new token is the cure for one that expired or was spent.
    let report = machine
        .report
        .as_ref()
        .filter(|report| report.is_stuck() && !report.was_healthy);
    let failure = report
        .filter(|report| report.stage == Stage::Certificates)
        .and_then(|report| report.failure.as_ref());
    match failure.filter(|_| admission.role == Role::Node) {
        Some(failure) => Some(Condition::NeedsReplacing(format!(
            "it could not join: {}",
            failure.message
        ))),
        None if admission.group != wanted.group => Some(Condition::NeedsRepair(format!(
            "it leaves group {}",
            admission.group
        ))),
        None if admission.is_spare => Some(Condition::NeedsRepair(
            "it was a roll's spare, and now stays".into(),
        )),
        None if admission.cordoned && admission.mark.is_none() && machine.address.is_some() => {
            Some(Condition::NeedsRepair(
                "an interrupted drain left it cordoned".into(),
            ))
        }
        None => None,
    }
}
