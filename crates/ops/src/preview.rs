//! From a manifest to a plan. Nothing is written.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde::Serialize;
use serde_json::{Value, json};
use windlass_node::Stage;
use windlass_plan::{Action, Change, Condition, Desired, Observed, Plan, ResourceId, Step};
use windlass_spec::{
    Asset, Cluster, ClusterId, ClusterName, Instance, KeySettings, Lock, NodeConfig, Revision, Role, SecretName,
    catalog,
};
use windlass_state::Prefix;
use windlass_state::documents::{self, Publication, discovery};

use crate::handover::{self, HANDOVER};
use crate::keys::{self, KEYS};
use crate::manifests::Edit;
use crate::provider::{INSTANCE, Machine, Observation, Provider, instance_id};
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
    #[serde(skip)]
    pub(crate) work: Work,
}

pub(crate) struct Work {
    pub stored_lock: Option<Lock>,
    pub lock: Lock,
    pub provider: Box<dyn Provider>,
    /// The checksum of this program.
    pub agent: String,
    pub configs: Configs,
    pub addons: Vec<Value>,
    pub publication: Publication,
    pub keys: KeySettings,
    pub receipt: Revision,
    /// Whether the plan leaves out steps that are pending.
    pub is_narrowed: bool,
}

impl Preview {
    /// Leaves out whatever else is pending, so that removing groups changes no other machine.
    pub fn narrow_to_removal_of(&mut self, groups: &[String]) {
        let removes = |step: &Step| {
            step.action == Action::Delete
                && step.resource.kind == INSTANCE
                && groups.iter().any(|group| step.properties["group"] == *group)
        };
        // With nothing else pending, the new config goes first: DNS may have to move to the control planes.
        let is_harmless = |step: &Step| !step.destructive && [CONFIG, HANDOVER, AGENT].contains(&step.resource.kind);
        if !self.plan.steps.iter().all(|step| removes(step) || is_harmless(step)) {
            self.work.is_narrowed = true;
            self.plan.steps.retain(removes);
            self.plan.steps.iter_mut().for_each(|step| step.after.clear());
            self.work.lock = self.work.stored_lock.clone().unwrap_or(self.work.lock.clone());
        }
        self.stale_nodes.clear();
    }
}

impl Session {
    pub async fn preview(&self, edit: &Edit) -> Result<Preview> {
        self.preview_from(edit, None).await
    }

    /// A cluster that has no lock yet gets the `drawn` one's id, port and checksums.
    pub(crate) async fn preview_from(&self, edit: &Edit, drawn: Option<&Lock>) -> Result<Preview> {
        let (state, stored_lock, inventory) = (self.state(), self.stored_lock().await?, self.inventory().await?);
        let (cluster, warnings) = edit.manifest.resolve(stored_lock.as_ref())?;
        warnings.0.iter().for_each(|warning| self.ui.warn(&warning.to_string()));
        let (provider, secrets) = (self.provider(cluster.cloud)?, inventory.current_secrets());
        ensure!(
            !cluster.has_encryption_config || secrets.contains_key(&SecretName::EncryptionConfig),
            "spec.encryptionConfig is set, and there is no such secret\n\
             hint: store the manifest with `create -f`, then run `windlass create secret encryptionconfig -f FILE`"
        );
        // The machines will be on the host that carries the plan out.
        let drawn = drawn.map(|lock| Lock { host: None, ..lock.clone() });
        let lock = self.next_lock(&cluster, stored_lock.clone().or(drawn), &*provider).await?;
        let program = std::env::current_exe().context("can't find this program's file")?;
        provider.check_agent(&program)?;
        let agent = windlass_assets::sha256_of_file(&program).context("can't read this program's file")?;

        let config = |group| NodeConfig::new(&cluster, group, &lock, provider.traits(), &secrets);
        let mut configs =
            Configs::new(cluster.groups.iter().map(|group| (group.name.clone(), config(group))).collect());
        let addons = windlass_addons::core_objects(&cluster, &lock);
        let published = state.read(&documents::publication()).await?;
        let (site, mut observation) = (provider.site(&lock), provider.observe(&lock).await?);
        let publication = next_publication(&cluster, &configs, &addons, published.as_ref(), &observation.machines);
        let receipt = handover::receipt(&site, &inventory, &lock, &publication);

        let own = |kind| ResourceId::new(kind, &self.name);
        let (agent_id, key_properties) = (
            ResourceId::new(AGENT, &agent[..12]),
            keys::properties(cluster.keys.key_store.as_ref(), cluster.keys.has_passphrase),
        );
        let (home, rest): (Vec<_>, Vec<_>) =
            provider.model(&cluster, &lock).into_iter().partition(|resource| resource.id == site.resource);
        let mut desired = vec![
            Desired::new(own(KEYS), key_properties, "the authorities, and the keys for tokens and Secrets"),
            Desired::new(own(CONFIG), json!(publication), "the node configs and the core addons").needs([own(KEYS)]),
        ];
        desired.extend(home);
        desired.extend([
            Desired::new(agent_id.clone(), json!({}), "this program, which new machines run as their agent")
                .needs([site.resource.clone()]),
            Desired::new(own(HANDOVER), json!({}), "the control planes' own copy of the keys")
                .needs([site.resource.clone(), own(CONFIG)]),
        ]);
        desired.extend(rest.into_iter().map(|resource| resource.needs([own(HANDOVER), agent_id.clone()])));

        let machines_state = site.copy.clone().unwrap_or(state.clone());
        let stale_nodes =
            self.review_instances(&cluster, &mut configs, &publication, &machines_state, &mut observation).await?;
        let observed = &mut observation.resources;
        observed.extend(self.observe_keys(&inventory, &cluster.keys, published.is_some()).await?);
        observed.extend(self.observe_handover(&site, &receipt).await?);
        observed.extend(
            machines_state
                .discovery()
                .file(&discovery::agent(&agent))?
                .exists()
                .then(|| Observed::new(agent_id, json!({}))),
        );
        observed.extend(published.iter().map(|published| Observed::new(own(CONFIG), json!(published))));
        let mut plan = windlass_plan::plan(&desired, observed)?;
        if let Some((step, published)) = plan.steps.iter_mut().find(|step| step.resource.kind == CONFIG).zip(published)
        {
            step.changes = configs.describe(&state, &published, &publication, &addons).await?;
            // Other keys may not read what etcd holds.
            step.destructive = step
                .changes
                .iter()
                .any(|change| change.path.ends_with("secret encryptionconfig") && !change.from.is_null());
        }
        Ok(Preview {
            cluster: self.name.clone(),
            has_changes: !plan.steps.is_empty() || edit.is_change(),
            manifest_changes: edit.changes(),
            plan,
            stale_nodes,
            work: Work {
                stored_lock,
                lock,
                provider,
                agent,
                configs,
                addons,
                publication,
                keys: cluster.keys,
                receipt,
                is_narrowed: false,
            },
        })
    }

    async fn next_lock(&self, cluster: &Cluster, stored: Option<Lock>, provider: &dyn Provider) -> Result<Lock> {
        let endpoint = provider.api_endpoint(cluster, stored.as_ref())?;
        let (version, host) = (&cluster.kubernetes_version, stored.as_ref().and_then(|lock| lock.host.clone()));
        let (id, architecture, assets) = match stored {
            Some(lock) => (lock.id, lock.architecture, moved(lock.assets, &lock.asset_settings, &cluster.assets)),
            None => {
                if !catalog::is_tested(version) {
                    self.ui.warn(&format!("warning: Windlass is not tested with the minor of Kubernetes {version}"));
                }
                let architecture = windlass_node::architecture();
                let assets = catalog::assets(version, &cluster.assets, architecture)?;
                (ClusterId::from_random(windlass_pki::random()), architecture, assets)
            }
        };
        let assets = try_join_all(assets.iter().map(|asset| self.cache.pin(asset))).await.with_context(|| {
            let packaged = catalog::packaged_versions();
            format!("can't find the release files for Kubernetes {version}\nhint: source packages has {packaged}")
        })?;
        for asset in assets.iter().filter(|asset| asset.is_downloaded() && asset.sha256.is_none()) {
            self.ui.warn(&format!(
                "warning: {} {} is unpinned: its checksum can't be read offline",
                asset.name, asset.version
            ));
        }
        let lock = Lock::new(cluster, id, architecture, assets, endpoint);
        Ok(Lock { host: host.or(provider.site(&lock).copy.map(|_| windlass_state::host_name())), ..lock })
    }

    /// Adds what the provider can't know: which instances must be replaced, and which removals were interrupted.
    /// Returns the stale ones that stay.
    async fn review_instances(
        &self,
        cluster: &Cluster,
        configs: &mut Configs,
        publication: &Publication,
        machines_state: &Prefix,
        seen: &mut Observation,
    ) -> Result<Vec<StaleNode>> {
        let (admissions, mut stale) = (documents::admissions(machines_state).await?, Vec::new());
        let wanted: HashSet<String> = cluster.instances().into_iter().map(|instance| instance.name).collect();
        let mut resources: HashMap<_, _> =
            seen.resources.iter_mut().map(|resource| (resource.id.clone(), resource)).collect();
        for machine in seen.machines.iter().filter(|machine| wanted.contains(&machine.instance.name)) {
            let Instance { name, group, etcd_member, .. } = &machine.instance;
            let (Some(resource), admission) = (resources.get_mut(&instance_id(name)), admissions.get(name)) else {
                continue;
            };
            // A machine that is stopped will come back with the config that it was given.
            let given = etcd_member
                .as_ref()
                .and_then(|member| publication.pins.get(member))
                .or(admission.and_then(|admission| admission.granted.as_ref()));
            let reasons = match machine.report.as_ref().and_then(|report| report.revision.as_ref()).or(given) {
                Some(running) => configs.changes_since(&self.state(), group, running).await?,
                None => Vec::new(),
            };
            if let Some(cause) = could_not_join(machine) {
                resource.condition = Condition::NeedsReplacing(format!("it could not join: {cause}"));
            } else if !reasons.is_empty() && never_worked(machine) {
                let fields = reasons.iter().map(|reason| reason.path.as_str()).collect::<Vec<_>>().join(", ");
                resource.condition =
                    Condition::NeedsReplacing(format!("it never worked, and its config changed: {fields}"));
            } else if !reasons.is_empty() {
                stale.push(StaleNode { name: name.clone(), group: group.clone(), reasons });
            }
            if resource.condition == Condition::Sound && admission.is_some_and(|admission| admission.cordoned) {
                resource.condition = Condition::NeedsRepair("an interrupted drain left it cordoned".into());
            }
        }
        let half_gone = admissions
            .into_iter()
            .filter(|(name, _)| !wanted.contains(name) && !resources.contains_key(&instance_id(name)));
        let half_gone: Vec<_> = half_gone
            .map(|(name, admission)| Instance { name, group: admission.group, role: admission.role, etcd_member: None })
            .collect();
        seen.resources
            .extend(half_gone.iter().map(|instance| Observed::new(instance_id(&instance.name), json!(instance))));
        Ok(stale)
    }
}

/// The same files, with the same checksums, at a mirror's new address.
fn moved(mut assets: Vec<Asset>, from: &windlass_spec::AssetSettings, to: &windlass_spec::AssetSettings) -> Vec<Asset> {
    let (Some(from), Some(to)) = (&from.file_repository, &to.file_repository) else { return assets };
    for asset in &mut assets {
        if let windlass_spec::Origin::Release { url, checksum_url } = &mut asset.origin {
            for url in [url, checksum_url] {
                *url = url.replacen(from.trim_end_matches('/'), to.trim_end_matches('/'), 1);
            }
        }
    }
    assets
}

/// Such a machine has run no workload, so a corrected config may replace it at once.
fn never_worked(machine: &Machine) -> bool {
    machine.report.as_ref().is_some_and(|report| report.is_stuck() && !report.was_healthy)
}

/// A new machine gets a new token, which is the cure for one that expired or was spent.
fn could_not_join(machine: &Machine) -> Option<&str> {
    let report = machine.report.as_ref().filter(|_| machine.instance.role == Role::Node && never_worked(machine))?;
    report.failure.as_ref().filter(|_| report.stage == Stage::Certificates).map(|failure| failure.message.as_str())
}

/// A control plane's pin stays where it is, unless that control plane never worked.
fn next_publication(
    cluster: &Cluster,
    configs: &Configs,
    addons: &[Value],
    published: Option<&Publication>,
    machines: &[Machine],
) -> Publication {
    let groups = configs.revisions.clone();
    let pin = |instance: Instance| {
        let member = instance.etcd_member.clone()?;
        let is_free = machines.iter().any(|machine| machine.instance == instance && never_worked(machine));
        let pinned = published.and_then(|published| published.pins.get(&member)).filter(|_| !is_free);
        let revision = pinned.unwrap_or(&groups[&instance.group]).clone();
        Some((member, revision))
    };
    let pins = cluster.instances().into_iter().filter_map(pin).collect();
    Publication { groups, pins, addons: Revision::of(&addons) }
}
