//! The provider: from the operations' requests to the model, OpenTofu and the machines.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use serde_json::{Value, json};
use windlass_node::{Contents, PUBLIC_PORT};
use windlass_ops::{
    AccountCheck, Engine, Groups, INSTANCE, Launch, Machine, Observation, Provider, Session, Site,
    Ui, Volume, instance_id,
};
use windlass_plan::{Action, Desired, Observed, Plan, ResourceId, Step};
use windlass_spec::{Asset, Cluster, ClusterName, Lock, MachineTraits, Revision, gce};
use windlass_state::{Lease, Store, documents};
use windlass_terraform::Module;
use windlass_tofu::{Recorded, Tofu};

use crate::api::{Api, last, word};
use crate::dns::{self, Dns};
use crate::instances::{self, Scope, manages};
use crate::model::{Inputs, MANAGER, Places, TEMPLATE, model};
use crate::reports::Verifier;
use crate::signing::Statement;
use crate::token::GoogleKeys;
use crate::{account, leftovers, names, volumes};

pub struct Gce {
    name: ClusterName,
    store: Store,
    tofu: Tofu,
    /// It examines snapshots, which needs no cloud.
    host: Option<Box<dyn Provider>>,
    scope: OnceCell<Scope>,
    /// By their names, under which they never change.
    templates: RefCell<HashMap<String, Value>>,
    google_keys: GoogleKeys,
    /// The instances, listed once for all the bundles of a dump.
    dumping_instances: tokio::sync::OnceCell<Vec<Value>>,
    has_checked_dns_record: Cell<bool>,
}

fn project(lock: &Lock) -> Result<&str> {
    Ok(&lock
        .place
        .as_ref()
        .context("the lock names no project")?
        .project)
}

fn settings(cluster: &Cluster) -> Result<&gce::Gce> {
    cluster.gce.as_ref().context("the cluster is not on GCE")
}

/// The machines that must be drained before their group shrinks or goes, each with the name of the group's manager.
fn surplus<'a>(
    cluster: &Cluster,
    instances: &'a [Value],
    managers: &'a [Value],
) -> Vec<(&'a Value, &'a Value)> {
    let shares = || {
        cluster
            .gce
            .iter()
            .flat_map(|own| &own.groups)
            .flat_map(|fleet| fleet.shares.iter().map(move |share| (fleet, share)))
    };
    let of = |manager: &'a Value| {
        let most = shares()
            .find(|(fleet, share)| {
                manager["name"] == gce::manager_name(&cluster.name, &fleet.name, &share.zone)
            })
            .map(|(_, share)| share.max_size);
        let mut own: Vec<&Value> = instances
            .iter()
            .filter(|own| {
                manages(manager, own) && (most.is_none() || !names::is_spare(word(&own["name"])))
            })
            .collect();
        own.sort_by_key(|own| word(&own["name"]));
        own.into_iter()
            .skip(most.unwrap_or(0) as usize)
            .map(|own| (own, &manager["name"]))
    };
    // A control plane has a twin only for the moment in which a roll replaces it.
    let is_kept = |manager: &&Value| {
        shares().any(|(fleet, _)| {
            fleet.role == windlass_spec::Role::ControlPlane
                && instances::group_of(manager) == fleet.name
        })
    };
    managers
        .iter()
        .filter(|own| !is_kept(own))
        .flat_map(of)
        .collect()
}

impl Gce {
    pub fn new(session: &Session, host: Option<Box<dyn Provider>>) -> Self {
        let (scope, templates) = Default::default();
        Self {
            name: session.name.clone(),
            store: session.store.clone(),
            tofu: Tofu::new(session),
            host,
            scope,
            templates,
            google_keys: GoogleKeys::new(session.store.access()),
            dumping_instances: Default::default(),
            has_checked_dns_record: Cell::new(false),
        }
    }

    fn scope(&self, lock: &Lock) -> Result<&Scope> {
        if let Some(scope) = self.scope.get() {
            return Ok(scope);
        }
        let place = lock.place.as_ref().context("the lock names no project")?;
        let api = Api::compute(
            self.store.access(),
            place.endpoint.as_deref(),
            &place.project,
        )?;
        Ok(self.scope.get_or_init(|| Scope {
            api,
            id: lock.id.clone(),
            region: place.region.clone(),
        }))
    }

    fn verifier<'a>(&'a self, lock: &'a Lock) -> Result<Verifier<'a>> {
        Ok(Verifier {
            cluster: &lock.id,
            project: project(lock)?,
            google_keys: &self.google_keys,
        })
    }

    fn dns<'a>(&'a self, lock: &'a Lock, recorded: &'a Recorded) -> Result<Dns<'a>> {
        Dns::new(
            self.store.access(),
            project(lock)?,
            self.scope(lock)?,
            recorded,
        )
    }

    /// It must come before each plan of OpenTofu's, which would take whatever has the API's name now for its own record.
    async fn let_go_of_lost_dns_record(&self, lock: &Lock, recorded: &Recorded) -> Result<()> {
        if self.dns(lock, recorded)?.has_lost_record().await? {
            self.tofu.forget(dns::API_RECORD);
        }
        self.has_checked_dns_record.set(true);
        Ok(())
    }

    fn inputs<'a>(
        &self,
        cluster: &'a Cluster,
        lock: &'a Lock,
        agent: &'a str,
        previous: &'a Module,
    ) -> Result<Inputs<'a>> {
        let (gce, state, site) = (
            settings(cluster)?,
            self.store.cluster(&self.name),
            self.site(lock),
        );
        for store in [&self.store.to_string()]
            .into_iter()
            .chain(&lock.backup_store)
        {
            ensure!(
                store.starts_with("gs://"),
                "machines on GCE can't read the store {store}\nhint: use a bucket, as in --state gs://BUCKET"
            );
        }
        let [discovery, keys, reports, dumps, backups, state] = [
            state.discovery(),
            site.keys,
            state.below("reports"),
            site.dumps,
            site.backups,
            state,
        ]
        .map(|own| own.to_string());
        Ok(Inputs {
            cluster,
            gce,
            lock,
            agent,
            places: Places {
                state,
                discovery,
                keys,
                reports,
                dumps,
                backups,
            },
            sizes: None,
            dns_zone: None,
            previous,
        })
    }

    async fn template_of(&self, scope: &Scope, manager: &Value) -> Result<Value> {
        let name = last(&manager["instanceTemplate"]);
        if let Some(known) = self.templates.borrow().get(name) {
            return Ok(known.clone());
        }
        let found = scope
            .api
            .get(&format!("global/instanceTemplates/{name}"))
            .await?;
        let template = json!(found.map(|own| instances::made_with(
            &own["properties"]["machineType"],
            &own["properties"]["labels"]
        )));
        self.templates
            .borrow_mut()
            .insert(name.into(), template.clone());
        Ok(template)
    }

    /// Control planes first.
    async fn in_groups(
        &self,
        scope: &Scope,
        instances: &[Value],
        managers: &[Value],
    ) -> Result<Vec<Machine>> {
        let mut machines = Vec::new();
        for manager in managers {
            let template = self.template_of(scope, manager).await?;
            machines.extend(
                instances
                    .iter()
                    .filter(|own| manages(manager, own))
                    .filter_map(|own| instances::machine(own, template.clone())),
            );
        }
        machines.sort_by_cached_key(|own| {
            (
                own.instance.role,
                own.instance.group.clone(),
                own.instance.name.clone(),
            )
        });
        Ok(machines)
    }
}

#[async_trait(?Send)]
impl Provider for Gce {
    fn traits(&self) -> MachineTraits {
        MachineTraits {
            is_in_cloud: true,
            ..MachineTraits::default()
        }
    }

    fn api_endpoint(&self, cluster: &Cluster, _: Option<&Lock>) -> Result<(String, u16)> {
        Ok((
            settings(cluster)?.api_name.clone().unwrap_or_default(),
            PUBLIC_PORT,
        ))
    }

    async fn find_api_host(&self, lock: &Lock) -> Result<String> {
        let Some(place) = lock.place.as_ref().filter(|_| lock.api_host.is_empty()) else {
            return Ok(lock.api_host.clone());
        };
        let own = self.scope(lock)?.addresses().await?;
        let newest = own.iter().max_by_key(|own| {
            word(&own["creationTimestamp"])
                .parse::<jiff::Timestamp>()
                .ok()
        });
        Ok(word(
            &newest.with_context(|| {
                format!(
                    "the API has no address in {}\nhint: apply the cluster first",
                    place.region
                )
            })?["address"],
        )
        .into())
    }

    fn site(&self, lock: &Lock) -> Site {
        windlass_ops::site_in_store(&self.store, &self.name, lock)
    }

    /// A roll leaves a member's disks to the plan.
    fn disk(&self, member: &str) -> ResourceId {
        ResourceId::new("disks", member)
    }

    fn groups(&self) -> Option<&dyn Groups> {
        Some(self)
    }

    fn engine(&self) -> Option<&dyn Engine> {
        Some(self)
    }

    async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        agent: &str,
    ) -> Result<(Vec<Desired>, Observation)> {
        let recorded = self.tofu.recorded().await?;
        let mut inputs = self.inputs(cluster, lock, agent, &recorded.module)?;
        let scope = self.scope(lock)?;
        self.let_go_of_lost_dns_record(lock, &recorded).await?;
        if let Some((wanted, api_name)) = inputs
            .gce
            .place
            .dns
            .as_ref()
            .zip(inputs.gce.api_name.as_ref())
        {
            inputs.dns_zone = Some(
                self.dns(lock, &recorded)?
                    .free_zone(wanted, api_name, &self.name)
                    .await?,
            );
        }
        let (instances, managers) = tokio::try_join!(scope.instances(None), scope.managers())?;
        let sizes = managers
            .iter()
            .map(|own| {
                (
                    word(&own["name"]).to_owned(),
                    own["targetSize"].as_u64().unwrap_or(0),
                )
            })
            .collect();
        let module = model(&Inputs {
            sizes: Some(sizes),
            ..inputs
        })?;
        let (desired, mut resources) = self.tofu.survey(&lock.id, |_| Ok(module.clone())).await?;
        for (own, manager) in surplus(cluster, &instances, &managers) {
            let Some(Machine { instance, .. }) = instances::machine(own, Value::Null) else {
                continue;
            };
            let manager = resources
                .iter()
                .find(|own| own.id.kind == MANAGER && own.properties["name"] == *manager)
                .map(|own| own.id.clone());
            resources
                .push(Observed::new(instance_id(&instance.name), json!(instance)).needs(manager));
        }
        Ok((
            desired,
            Observation {
                resources,
                machines: self.in_groups(scope, &instances, &managers).await?,
                ..Observation::default()
            },
        ))
    }

    async fn terraform(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        agent: &str,
        proposal: &str,
    ) -> Result<Module> {
        let recorded = self.tofu.recorded().await?;
        let inputs = self.inputs(cluster, lock, agent, &recorded.module)?;
        model(&inputs)
            .map(|module| crate::model::with_publication(module, &inputs.places, proposal))
    }

    async fn observe(&self, lock: &Lock) -> Result<Observation> {
        let recorded = self.tofu.recorded().await?;
        // Nothing was ever applied or handed out.
        if recorded.module.required.is_empty() {
            return Ok(Observation::default());
        }
        self.let_go_of_lost_dns_record(lock, &recorded).await?;
        let mut observation = Observation {
            resources: self.tofu.observe(&lock.id).await?,
            ..Observation::default()
        };
        if let Some(wanted) = lock.place.as_ref().and_then(|place| place.dns.as_ref()) {
            self.dns(lock, &recorded)?
                .observe(wanted, &lock.api_host, &mut observation)
                .await?;
        }
        leftovers::observe(self.scope(lock)?, &self.name, lock, &mut observation).await?;
        Ok(observation)
    }

    async fn volumes(&self, lock: &Lock) -> Result<Vec<Volume>> {
        volumes::list(self.scope(lock)?, &self.name).await
    }

    async fn delete_volume(&self, lock: &Lock, volume: &Volume) -> Result<()> {
        volumes::delete(self.scope(lock)?, volume).await
    }

    async fn machines(&self, lock: &Lock) -> Result<Vec<Machine>> {
        let (scope, reports) = (
            self.scope(lock)?,
            self.store.cluster(&self.name).below("reports"),
        );
        let writers = async { Ok(documents::report_writers(&reports).await?) };
        let (instances, managers, writers) =
            tokio::try_join!(scope.instances(None), scope.managers(), writers)?;
        let machines = self.in_groups(scope, &instances, &managers).await?;
        self.verifier(lock)?
            .with_reports(
                machines,
                &instances,
                &reports,
                &writers.into_iter().collect(),
            )
            .await
    }

    async fn verify_bundle(
        &self,
        lock: &Lock,
        dump: &Revision,
        node: &str,
        upload: &[u8],
    ) -> Result<Result<()>> {
        let scope = self.scope(lock)?;
        let instances = self
            .dumping_instances
            .get_or_try_init(|| scope.instances(None))
            .await?;
        let instance = instances
            .iter()
            .find(|instance| instance["name"] == node)
            .context("its machine has ended")?;
        self.verifier(lock)?
            .verify(&Statement::of_bundle(dump, upload), instance)
            .await
    }

    async fn check_account(&self, cluster: &Cluster, lock: &Lock) -> Vec<AccountCheck> {
        account::check_cluster(
            self.store.access(),
            cluster,
            lock,
            &self.store.cluster(&self.name).to_string(),
        )
        .await
    }

    async fn check(&self, plan: &Plan, _: &dyn Ui) -> Result<()> {
        account::require_uniform_access(self.store.access(), plan).await
    }

    async fn prepare(&self, _: &Plan, _: &Lock, _: &dyn Ui) -> Result<()> {
        Ok(())
    }

    async fn execute(&self, step: &Step, lock: &Lock, _: Option<&Launch>) -> Result<()> {
        match (step.resource.kind, step.action) {
            (INSTANCE, Action::Delete) => {
                self.scope(lock)?
                    .end(&step.resource.name, step.properties["isLast"] == true)
                    .await
            }
            (dns::UNTRACKED, Action::Delete) => {
                dns::delete(self.store.access(), project(lock)?, step).await
            }
            (_, Action::Delete) => leftovers::delete(&self.scope(lock)?.api, step).await,
            _ => Ok(()),
        }
    }

    async fn examine_snapshot(
        &self,
        etcd: &Asset,
        snapshot: &Path,
        ui: &dyn Ui,
    ) -> Result<Contents> {
        self.host
            .as_ref()
            .context("a backup is verified in a scratch etcd, which needs a Linux host")?
            .examine_snapshot(etcd, snapshot, ui)
            .await
    }
}

#[async_trait(?Send)]
impl Engine for Gce {
    fn has(&self, resource: &ResourceId) -> bool {
        self.tofu.has(resource)
    }

    async fn run(&self, steps: &[&Step], lease: &Lease) -> Result<()> {
        // A deletion was previewed by another instance of the provider, so OpenTofu is about to plan it again.
        if !self.has_checked_dns_record.get() {
            let lock = self
                .store
                .cluster(&self.name)
                .require(&documents::lock())
                .await?;
            self.let_go_of_lost_dns_record(&lock, &self.tofu.recorded().await?)
                .await?;
        }
        self.tofu.run(steps, lease).await
    }

    /// A deletion finds the DNS records by itself. Their look-ups fail if the zone is missing or the name is taken, and that
    /// must not keep it from finding the rest.
    async fn hand_out(&self, mut module: Module, lease: &Lease) -> Result<()> {
        module
            .blocks
            .retain(|block| !block.kind.contains("google_dns_"));
        self.tofu.hand_out(module, lease).await
    }
}

#[async_trait(?Send)]
impl Groups for Gce {
    fn template(&self, desired: &[Desired], group: &str) -> Option<Value> {
        let own = desired
            .iter()
            .find(|own| own.id.kind == TEMPLATE && own.properties["group"] == group)?;
        Some(instances::made_with(
            &own.properties["machine_type"],
            &own.properties["labels"],
        ))
    }

    async fn vacancy(&self, lock: &Lock, group: &str) -> Result<Option<String>> {
        self.scope(lock)?.vacancy(group).await
    }

    async fn launch_spare(&self, lock: &Lock, group: &str) -> Result<String> {
        self.scope(lock)?.launch_spare(group).await
    }
}
