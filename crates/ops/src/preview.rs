//! From a manifest to a plan. Nothing is written.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_node::Stage;
use windlass_plan::{Condition, Desired, Observed, Plan, ResourceId, diff};
use windlass_spec::{Asset, Cluster, ClusterId, Instance, Lock, Manifest, NodeConfig, Revision, Role, catalog};
use windlass_state::documents::{self, Publication, discovery};

use crate::provider::{INSTANCE, Machine, Observation, Provider, instance_id};
use crate::session::Session;

pub(crate) const KEYS: &str = "keys";
pub(crate) const AGENT: &str = "agent";
pub(crate) const CONFIG: &str = "config";

/// A plan, with all that is needed to carry it out.
pub struct Preview {
    pub plan: Plan,
    pub(crate) lock: Lock,
    pub(crate) provider: Box<dyn Provider>,
    /// The checksum of this program.
    pub(crate) agent: String,
    /// By group.
    pub(crate) configs: BTreeMap<String, NodeConfig>,
    pub(crate) addons: Vec<Value>,
    pub(crate) publication: Publication,
}

impl Session {
    pub async fn preview(&self, manifest: &Manifest) -> Result<Preview> {
        let stored_lock = self.stored_lock().await?;
        let (cluster, warnings) = manifest.resolve(stored_lock.as_ref())?;
        warnings.0.iter().for_each(|warning| self.ui.warn(&warning.to_string()));
        let provider = self.provider(cluster.cloud)?;
        let lock = self.next_lock(&cluster, stored_lock, &*provider).await?;
        let program = std::env::current_exe().context("can't find this program's file")?;
        provider.check_agent(&program)?;
        let agent = windlass_assets::sha256_of_file(&program).context("can't read this program's file")?;

        let config = |group| NodeConfig::new(&cluster, group, &lock, provider.traits());
        let configs: BTreeMap<_, _> = cluster.groups.iter().map(|group| (group.name.clone(), config(group))).collect();
        let addons = windlass_addons::core_objects(&cluster, &lock);
        let published = self.state().read(&documents::publication()).await?;
        let mut observation = provider.observe(&lock).await?;
        let publication = next_publication(&cluster, &configs, &addons, published.as_ref(), &observation.machines);

        let [keys, agent_id, config] =
            [(KEYS, self.name.as_str()), (AGENT, &agent[..12]), (CONFIG, self.name.as_str())]
                .map(|(kind, name)| ResourceId::new(kind, name));
        let mut desired = vec![
            Desired::new(keys.clone(), json!({}), "the authorities, and the keys for tokens and Secrets"),
            Desired::new(agent_id.clone(), json!({}), "this program, which new machines run as their agent"),
            Desired::new(config.clone(), json!(publication), "the node configs and the core addons")
                .needs([keys.clone()]),
        ];
        let needs = [config.clone(), agent_id.clone()];
        desired.extend(provider.model(&cluster, &lock).into_iter().map(|resource| resource.needs(needs.clone())));

        self.review_instances(&cluster, &configs, &mut observation).await?;
        let has_agent = self.state().discovery().file(&discovery::agent(&agent)).exists();
        let observed = &mut observation.resources;
        observed.extend(self.has_keys(published.is_some()).await?.then(|| Observed::new(keys, json!({}))));
        observed.extend(has_agent.then(|| Observed::new(agent_id, json!({}))));
        observed.extend(published.map(|published| Observed::new(config, json!(published))));
        let plan = windlass_plan::plan(&desired, observed)?;
        Ok(Preview { plan, lock, provider, agent, configs, addons, publication })
    }

    async fn next_lock(&self, cluster: &Cluster, stored: Option<Lock>, provider: &dyn Provider) -> Result<Lock> {
        let endpoint = provider.api_endpoint(cluster, stored.as_ref())?;
        let version = &cluster.kubernetes_version;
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
        Ok(Lock::new(cluster, id, architecture, assets, endpoint))
    }

    /// Keys are made once. New ones for a cluster that has run would lock it out of its own Secrets and disks.
    async fn has_keys(&self, is_published: bool) -> Result<bool> {
        let state = self.state();
        let has_all =
            state.read(&documents::keyring()).await?.is_some() && state.read(&documents::etcd()).await?.is_some();
        ensure!(
            has_all || !is_published,
            "the keys or the etcd record of a cluster that has run are missing from {}\nhint: restore that folder from a copy",
            state.folder().display()
        );
        Ok(has_all && state.discovery().read(&discovery::trust()).await?.is_some())
    }

    /// Adds what the provider can't know: which instances are stale, and which removals were interrupted.
    async fn review_instances(
        &self,
        cluster: &Cluster,
        configs: &BTreeMap<String, NodeConfig>,
        seen: &mut Observation,
    ) -> Result<()> {
        let admissions = documents::admissions(&self.state()).await?;
        let wanted: Vec<String> = cluster.instances().into_iter().map(|instance| instance.name).collect();
        for resource in seen.resources.iter_mut().filter(|resource| resource.id.kind == INSTANCE) {
            let name = &resource.id.name;
            let machine = seen.machines.iter().find(|machine| machine.instance.name == *name && wanted.contains(name));
            let Some(machine) = machine else { continue };
            if let Some(revision) = stale_revision(machine, configs) {
                let running = self.state().require(&documents::node_config(revision)).await?;
                let changes = diff("", &json!(running), &json!(configs[&machine.instance.group]));
                let changes = changes.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
                if never_worked(machine) {
                    resource.condition =
                        Condition::NeedsReplacing(format!("it never worked, and its config changed: {changes}"));
                } else {
                    self.ui.warn(&format!("warning: {name} keeps the config that it started with, without: {changes}"));
                }
            }
            if let Some(cause) = could_not_join(machine) {
                resource.condition = Condition::NeedsReplacing(format!("it could not join: {cause}"));
            }
            if resource.condition == Condition::Sound
                && admissions.get(name).is_some_and(|admission| admission.cordoned)
            {
                resource.condition = Condition::NeedsRepair("an interrupted drain left it cordoned".into());
            }
        }
        for (name, admission) in admissions {
            if !wanted.contains(&name) && !seen.resources.iter().any(|resource| resource.id == instance_id(&name)) {
                let instance = Instance { name, group: admission.group, role: admission.role, etcd_member: None };
                seen.resources.push(Observed::new(instance_id(&instance.name), json!(instance)));
            }
        }
        Ok(())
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

/// The revision that a machine runs, if its group's is another.
fn stale_revision<'a>(machine: &'a Machine, configs: &BTreeMap<String, NodeConfig>) -> Option<&'a Revision> {
    let wanted = configs.get(&machine.instance.group)?.revision();
    machine.report.as_ref()?.revision.as_ref().filter(|running| **running != wanted)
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
    configs: &BTreeMap<String, NodeConfig>,
    addons: &[Value],
    published: Option<&Publication>,
    machines: &[Machine],
) -> Publication {
    let groups: BTreeMap<String, Revision> =
        configs.iter().map(|(name, config)| (name.clone(), config.revision())).collect();
    let pin = |instance: Instance| {
        let is_free = machines.iter().any(|machine| machine.instance == instance && never_worked(machine));
        let member = instance.etcd_member?;
        let pinned = published.and_then(|published| published.pins.get(&member)).filter(|_| !is_free);
        let revision = pinned.unwrap_or(&groups[&instance.group]).clone();
        Some((member, revision))
    };
    let pins = cluster.instances().into_iter().filter_map(pin).collect();
    Publication { groups, pins, addons: Revision::of(&addons) }
}
