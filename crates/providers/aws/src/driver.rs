//! The provider: from the operations' requests to the model and the types of resource.

use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use windlass_node::{Contents, PUBLIC_PORT};
use windlass_ops::{
    AccountCheck, Bastion, Groups, INSTANCE, Launch, Machine, Observation, Provider, Site, Subject,
    Ui, Volume, cloud_labels_in_history, instance_id,
};
use windlass_plan::{Action, Condition, Desired, Observed, Plan, ResourceId, Step};
use windlass_spec::{Asset, Cluster, ClusterName, Lock, MachineTraits, aws};
use windlass_state::{Prefix, Store, documents};
use windlass_terraform::{AwsTagOwnership, Module};

use crate::api::Api;
use crate::execution::carry_out;
use crate::model::{API, Places, model};
use crate::resources::groups::GROUP;
use crate::resources::templates::{TEMPLATE, Template};
use crate::resources::volumes::VOLUME;
use crate::resources::{Found, Kind, Obstacle, Owner, Scope, balancers, kind_of};
use crate::{
    account, balancer_moves, bastions, borrowed, instances, inventory, leftovers,
    persistent_volumes, tag_ownership, tags, termination, terraform,
};

/// A roll makes and deletes a member's disks with it. Here the plan does both.
const DISKS: &str = "disks";

pub struct Aws {
    name: ClusterName,
    store: Store,
    /// It examines snapshots, which needs no cloud.
    host: Option<Box<dyn Provider>>,
    scope: OnceCell<Rc<Scope>>,
    templates: OnceCell<Vec<Found>>,
    is_observed: OnceCell<()>,
}

fn settings(cluster: &Cluster) -> Result<&aws::Aws> {
    cluster.aws.as_ref().context("the cluster is not on AWS")
}

impl Aws {
    pub fn new(name: &ClusterName, store: &Store, host: Option<Box<dyn Provider>>) -> Self {
        let (scope, templates, is_observed) = Default::default();
        Self {
            name: name.clone(),
            store: store.clone(),
            host,
            scope,
            templates,
            is_observed,
        }
    }

    pub(crate) async fn scope(&self, lock: &Lock) -> Result<&Scope> {
        let make = async || {
            let place = lock.place.clone().context("the lock names no region")?;
            let (api, (zone, known)) = (Api::connect(&place.region).await, Default::default());
            anyhow::Ok(Rc::new(Scope {
                api,
                name: self.name.clone(),
                id: lock.id.clone(),
                place,
                zone,
                known,
            }))
        };
        Ok(self.scope.get_or_try_init(make).await?)
    }

    fn reports(&self) -> Prefix {
        self.store.cluster(&self.name).below("reports")
    }

    async fn places(&self, lock: &Lock) -> Result<Places> {
        let (state, site) = (self.store.cluster(&self.name), self.site(lock));
        for store in [&self.store.to_string()]
            .into_iter()
            .chain(&lock.backup_store)
        {
            ensure!(
                store.starts_with("s3://"),
                "machines on AWS can't read the store {store}\nhint: use a bucket, as in --state s3://BUCKET"
            );
        }
        Ok(Places {
            region: state.region().await?.unwrap_or_default(),
            discovery: state.discovery().to_string(),
            state: state.to_string(),
            keys: site.keys.to_string(),
            reports: self.reports().to_string(),
            dumps: site.dumps.to_string(),
            backups: site.backups.to_string(),
        })
    }

    async fn resources_and_machines(&self, scope: &Scope) -> Result<Observation> {
        let (found, (instances, groups)) =
            tokio::try_join!(inventory::list(scope), instances::with_groups(scope))?;
        let machines = instances::machines(&instances, &groups, &found);
        let resources = inventory::observed(scope, found)?;
        let _ = self.is_observed.set(());
        Ok(Observation {
            resources,
            machines,
            unproven: Vec::new(),
        })
    }
}

/// Drops what somebody else's resource does just as well, and adds those that are in the way.
async fn review(
    scope: &Scope,
    desired: &mut Vec<Desired>,
    resources: &mut Vec<Observed>,
) -> Result<()> {
    let seen: HashSet<&ResourceId> = resources.iter().map(|own| &own.id).collect();
    let ask = async |own: &Desired| {
        let (kind, (want, is_whole)) = (
            kind_of(&own.id)?,
            inventory::resolved(scope, &own.properties),
        );
        // A rule or a group can be in nobody's way in what does not exist yet.
        let may_exist = is_whole || (want["name"].is_string() && want["vpc_id"].is_null());
        anyhow::Ok((
            own.id.clone(),
            if may_exist {
                kind.obstacle(scope, &want).await?
            } else {
                None
            },
        ))
    };
    let answers: Vec<_> = stream::iter(desired.iter().filter(|own| !seen.contains(&own.id)))
        .map(ask)
        .buffered(16)
        .try_collect()
        .await?;
    for (id, obstacle) in answers {
        match obstacle {
            Some(Obstacle::Serves) => desired.retain(|own| own.id != id),
            Some(Obstacle::Foreign) => {
                let detail = format!(
                    "it has the name, and lacks the tag {}={}",
                    tags::ID,
                    scope.id
                );
                resources.push(Observed::new(id, json!({})).condition(Condition::Foreign(detail)));
            }
            None => {}
        }
    }
    Ok(())
}

#[async_trait(?Send)]
impl Provider for Aws {
    fn traits(&self) -> MachineTraits {
        MachineTraits {
            is_in_cloud: true,
            ..MachineTraits::default()
        }
    }

    fn api_endpoint(&self, cluster: &Cluster, _: Option<&Lock>) -> Result<(String, u16)> {
        let aws = settings(cluster)?;
        let has_certificate = aws.balancer.as_ref().is_some_and(|own| own.has_certificate);
        Ok((
            aws.api_name.clone().unwrap_or_default(),
            if has_certificate {
                crate::model::CERTIFICATES_PORT
            } else {
                PUBLIC_PORT
            },
        ))
    }

    async fn find_api_host(&self, lock: &Lock) -> Result<String> {
        if !lock.api_host.is_empty() {
            return Ok(lock.api_host.clone());
        }
        let listed = balancers::marked(self.scope(lock).await?)
            .await?
            .into_iter();
        let newest = listed
            .filter(|own| {
                own.load_balancer_name()
                    .is_some_and(|name| name.starts_with(API))
            })
            .max_by_key(|own| own.created_time);
        newest
            .and_then(|own| own.dns_name)
            .context("the API's balancer does not exist\nhint: apply the cluster first")
    }

    async fn image_name(&self, lock: &Lock, image: &str) -> Result<Option<String>> {
        borrowed::image_name(self.scope(lock).await?, image).await
    }

    fn site(&self, lock: &Lock) -> Site {
        windlass_ops::site_in_store(&self.store, &self.name, lock)
    }

    fn disk(&self, member: &str) -> ResourceId {
        ResourceId::new(DISKS, member)
    }

    fn groups(&self) -> Option<&dyn Groups> {
        Some(self)
    }

    /// Auto Scaling replaces instances to reach a new share of Spot instances, and to balance a new set of zones.
    fn group_disrupted_by(&self, step: &Step) -> Option<String> {
        let rebalances =
            |path: &str| path == "vpc_zone_identifier" || path.starts_with("mixed.on_demand_");
        (step.resource.kind == GROUP && step.changes.iter().any(|change| rebalances(&change.path)))
            .then(|| step.resource.name.clone())
    }

    /// Also for a cluster on EKS.
    async fn check_account(&self, cluster: &Cluster, lock: &Lock) -> Vec<AccountCheck> {
        match self.scope(lock).await {
            Ok(scope) => account::check(scope, cluster, &self.store, lock).await,
            Err(error) => vec![account::unchecked(
                Subject::Credentials,
                "The account",
                &error,
            )],
        }
    }

    async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        agent: &str,
    ) -> Result<(Vec<Desired>, Observation)> {
        let (aws, places, scope) = (
            settings(cluster)?,
            self.places(lock).await?,
            self.scope(lock).await?,
        );
        let (facts, mut observation) = tokio::try_join!(
            borrowed::facts(scope, aws),
            self.resources_and_machines(scope)
        )?;
        let mut desired = model(cluster, aws, lock, agent, &facts, &places)?;
        crate::kms::resolve_aliases(&mut desired).await?;
        let borrows = |own: &&Observed| {
            own.condition == Condition::Sound
                && aws
                    .subnets
                    .iter()
                    .any(|subnet| subnet.id.as_deref() == own.properties["id"].as_str())
        };
        if let Some(own) = observation.resources.iter().find(borrows) {
            bail!(
                "{} is the cluster's own {}, and can't be borrowed\nhint: remove its id from the manifest",
                own.properties["id"],
                own.id
            );
        }
        balancer_moves::review(&aws.subnets, &desired, &mut observation.resources)?;
        review(scope, &mut desired, &mut observation.resources).await?;
        let history = if tag_ownership::needs_history(&observation.resources) {
            cloud_labels_in_history(&self.store.cluster(&self.name)).await
        } else {
            Default::default()
        };
        tag_ownership::hide_foreign(&desired, &mut observation.resources, &history);
        Ok((desired, observation))
    }

    async fn terraform(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        agent: &str,
        proposal: &str,
    ) -> Result<Module> {
        let (aws, places) = (settings(cluster)?, self.places(lock).await?);
        let (facts, sources) = terraform::sources(cluster, aws);
        let desired = model(cluster, aws, lock, agent, &facts, &places)?;
        let owner = Owner {
            name: &self.name,
            id: &lock.id,
        };
        let module = terraform::module(cluster, aws, &owner, &desired, sources, &places, proposal)?;
        let history = cloud_labels_in_history(&self.store.cluster(&self.name)).await;
        let ownership = AwsTagOwnership {
            id_key: tags::ID.into(),
            id: lock.id.to_string(),
            earlier_keys: history.into_iter().map(|(key, _)| key).collect(),
            earlier_prefixes: tag_ownership::GENERATED_PREFIXES.map(String::from).into(),
        };
        Ok(Module {
            aws_tags: Some(ownership),
            ..module
        })
    }

    async fn observe(&self, lock: &Lock) -> Result<Observation> {
        let scope = self.scope(lock).await?;
        let mut observation = self.resources_and_machines(scope).await?;
        leftovers::add(scope, &mut observation).await?;
        for instance in instances::surge_nodes(scope).await? {
            observation.resources.push(
                Observed::new(instance_id(&instance.name), json!(instance))
                    .needs(self.resource(&instance.group)),
            );
        }
        Ok(observation)
    }

    async fn machines(&self, lock: &Lock) -> Result<Vec<Machine>> {
        let (scope, reports) = (self.scope(lock).await?, self.reports());
        let writers = async { Ok(documents::report_writers(&reports).await?) };
        let (templates, (instances, groups), writers) = tokio::try_join!(
            self.templates.get_or_try_init(|| Template.observe(scope)),
            instances::with_groups(scope),
            writers
        )?;
        let writer = |name: &str| {
            writers
                .iter()
                .find(|own| own.rsplit(':').next() == Some(name))
                .cloned()
        };
        let console = |name: &str| format!("aws ec2 get-console-output --instance-id {name}");
        windlass_ops::with_reports(
            instances::machines(&instances, &groups, templates),
            &reports,
            writer,
            console,
        )
        .await
    }

    async fn volumes(&self, lock: &Lock) -> Result<Vec<Volume>> {
        persistent_volumes::list(self.scope(lock).await?, self.name.as_str(), &[]).await
    }

    async fn delete_volume(&self, lock: &Lock, volume: &Volume) -> Result<()> {
        let scope = self.scope(lock).await?;
        persistent_volumes::require_ours(scope, volume).await?;
        // As a step, it waits for an instance that is terminating to let go of the volume.
        let doomed = Observed::new(
            ResourceId::new(VOLUME, &volume.id),
            json!({ "id": volume.id }),
        );
        for step in windlass_plan::plan(&[], &[doomed])?.steps {
            carry_out(scope, &step).await?;
        }
        Ok(())
    }

    /// The EBS CSI driver has given each volume the cluster's id already.
    async fn record_ownership(&self, lock: &Lock, plan: &Plan, _: &[Volume]) -> Result<()> {
        leftovers::tag_with_cluster_id(self.scope(lock).await?, plan).await
    }

    async fn check(&self, plan: &Plan, _: &dyn Ui) -> Result<()> {
        for step in plan
            .steps
            .iter()
            .filter(|step| step.action == Action::Update)
        {
            let fixed = kind_of(&step.resource).map_or(&[][..], |kind| kind.fixed());
            if let Some(change) = step
                .changes
                .iter()
                .find(|change| fixed.contains(&change.path.as_str()))
            {
                bail!(
                    "AWS can't change {} so, and nothing was changed: {change}\nhint: set it back, or add another in its place",
                    step.resource
                );
            }
        }
        Ok(())
    }

    async fn prepare(&self, _: &Plan, _: &Lock, _: &dyn Ui) -> Result<()> {
        Ok(())
    }

    async fn execute(&self, step: &Step, lock: &Lock, _: Option<&Launch>) -> Result<()> {
        let scope = self.scope(lock).await?;
        match (step.resource.kind, step.action) {
            (DISKS, _) => Ok(()),
            (INSTANCE, Action::Delete) => {
                termination::terminate(
                    scope,
                    &step.resource.name,
                    step.properties["isLast"] == true,
                )
                .await
            }
            _ => {
                // Another provider may have made the plan, whose references only an observation can resolve.
                self.is_observed
                    .get_or_try_init(async || {
                        inventory::observed(scope, inventory::list(scope).await?).map(drop)
                    })
                    .await?;
                carry_out(scope, step).await
            }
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
impl Groups for Aws {
    fn resource(&self, group: &str) -> Option<ResourceId> {
        Some(ResourceId::new(GROUP, group))
    }

    fn template(&self, desired: &[Desired], group: &str) -> Option<Value> {
        desired
            .iter()
            .find(|own| own.id.kind == TEMPLATE && own.id.name == group)
            .map(|own| instances::template(&own.properties))
    }

    async fn vacancy(&self, lock: &Lock, group: &str) -> Result<Option<String>> {
        instances::vacancy(self.scope(lock).await?, group).await
    }

    async fn launch_spare(&self, lock: &Lock, group: &str) -> Result<String> {
        instances::launch_spare(self.scope(lock).await?, group).await
    }

    async fn bastions(&self, lock: &Lock) -> Result<Vec<Bastion>> {
        let scope = self.scope(lock).await?;
        bastions::list(
            scope,
            self.templates
                .get_or_try_init(|| Template.observe(scope))
                .await?,
        )
        .await
    }
}
