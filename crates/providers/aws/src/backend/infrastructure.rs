//! Plans and changes a cluster's resources, directly or through Terraform files.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use windlass_plan::{Action, Condition, Observed, Plan, Step};
use windlass_provider::{
    Disruptions, Infrastructure, Observation, PlanCheck, ProviderContext, Survey, SurveyRequest,
    TerraformExport, TerraformRequest, cloud_labels_in_history, node_storage_in_store,
};
use windlass_spec::Lockfile;
use windlass_spec::aws::Aws;
use windlass_terraform::{AwsTagOwnership, Module};

use super::provider::{AwsProvider, settings};
use crate::api::cluster::ClusterClient;
use crate::deletion::controller_resources;
use crate::kind::Kind;
use crate::machines::{listing, surge};
use crate::model::{StoreUrls, model};
use crate::reconcile::{conflicts, execution, inventory, load_balancer_moves};
use crate::resources::driver::Owner;
use crate::resources::driver_of;
use crate::{kms, lookups, tags, terraform};

impl AwsProvider {
    async fn store_urls(&self, lock: &Lockfile) -> Result<StoreUrls> {
        let ProviderContext { name, store, .. } = &self.context;
        for url in [&store.to_string()].into_iter().chain(&lock.backup_store) {
            ensure!(
                url.starts_with("s3://"),
                "machines on AWS can't read the store {url}\nhint: use a bucket, as in --state s3://BUCKET"
            );
        }
        let state = self.context.state();
        let storage = node_storage_in_store(store, name, lock);
        Ok(StoreUrls {
            region: state.region().await?.unwrap_or_default(),
            discovery: state.discovery().to_string(),
            state: state.to_string(),
            keys: storage.keys.to_string(),
            reports: state.below("reports").to_string(),
            dumps: storage.dumps.to_string(),
            backups: storage.backups.to_string(),
        })
    }

    async fn resources_and_machines(&self, client: &ClusterClient) -> Result<Observation> {
        let (found, (instances, groups)) =
            tokio::try_join!(inventory::list(client), listing::with_groups(client))?;
        let machines = listing::machines(&instances, &groups, &found);
        let resources = inventory::observed(client, found)?;
        let _ = self.is_observed.set(());
        Ok(Observation {
            resources,
            machines,
            unproven: Vec::new(),
        })
    }
}

/// A subnet with an id in the manifest is no longer desired, so the plan would delete one of ours.
fn refuse_our_subnet_as_shared(aws: &Aws, resources: &[Observed]) -> Result<()> {
    let is_named_as_shared = |resource: &&Observed| {
        let id = resource.properties["id"].as_str();
        resource.condition == Condition::Sound
            && aws.subnets.iter().any(|subnet| subnet.id.as_deref() == id)
    };
    if let Some(resource) = resources.iter().find(is_named_as_shared) {
        bail!(
            "{} is the cluster's own {}, and can't be borrowed\nhint: remove its id from the manifest",
            resource.properties["id"],
            resource.id
        );
    }
    Ok(())
}

#[async_trait(?Send)]
impl Infrastructure for AwsProvider {
    async fn survey(&self, request: SurveyRequest<'_>) -> Result<Survey> {
        let SurveyRequest {
            cluster,
            lock,
            agent,
        } = request;
        let aws = settings(cluster)?;
        let urls = self.store_urls(lock).await?;
        let client = self.client.get(lock).await?;
        let (looked_up, mut observation) = tokio::try_join!(
            lookups::look_up(client, aws),
            self.resources_and_machines(client)
        )?;
        let mut desired = model(cluster, aws, lock, agent, &looked_up, &urls)?;
        kms::resolve_aliases(&mut desired).await?;

        let resources = &mut observation.resources;
        refuse_our_subnet_as_shared(aws, resources)?;
        load_balancer_moves::review(&aws.subnets, &desired, resources)?;
        conflicts::review(client, &mut desired, resources).await?;
        let history = if tags::ownership::needs_history(resources) {
            cloud_labels_in_history(&self.context.state()).await
        } else {
            BTreeSet::new()
        };
        tags::ownership::hide_foreign(&desired, resources, &history);
        Ok(Survey {
            desired,
            observation,
        })
    }

    async fn observe(&self, lock: &Lockfile) -> Result<Observation> {
        let client = self.client.get(lock).await?;
        let mut observation = self.resources_and_machines(client).await?;
        controller_resources::add(client, &mut observation).await?;
        for instance in surge::surge_nodes(client).await? {
            let group = Kind::AutoScalingGroup.id(&instance.group);
            observation
                .resources
                .push(Observed::instance(&instance).needs([group]));
        }
        Ok(observation)
    }

    async fn execute(&self, lock: &Lockfile, step: &Step, _: Option<&str>) -> Result<()> {
        let client = self.client.get(lock).await?;
        // Another backend may have made the plan, and only an observation resolves its references.
        let observe =
            async || inventory::observed(client, inventory::list(client).await?).map(drop);
        self.is_observed.get_or_try_init(observe).await?;
        let outcome = execution::execute(client, step).await;
        // The roll that follows the plan must compare the machines with the new templates.
        self.launch_templates.lock().await.take();
        outcome
    }
}

#[async_trait(?Send)]
impl PlanCheck for AwsProvider {
    async fn check_plan(&self, plan: &Plan) -> Result<()> {
        for step in plan
            .steps
            .iter()
            .filter(|step| step.action == Action::Update)
        {
            let Some(kind) = Kind::of(&step.resource) else {
                continue;
            };
            let fixed = driver_of(kind).fixed();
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
}

impl Disruptions for AwsProvider {
    /// Auto Scaling replaces instances to reach a new share of Spot instances, and to balance a new
    /// set of zones.
    fn group_disrupted_by(&self, step: &Step) -> Option<String> {
        let rebalances =
            |path: &str| path == "vpc_zone_identifier" || path.starts_with("mixed.on_demand_");
        let is_disruptive = step.resource.kind == Kind::AutoScalingGroup
            && step.changes.iter().any(|change| rebalances(&change.path));
        is_disruptive.then(|| step.resource.name.clone())
    }
}

#[async_trait(?Send)]
impl TerraformExport for AwsProvider {
    async fn module(&self, request: TerraformRequest<'_>) -> Result<Module> {
        let TerraformRequest {
            cluster,
            lock,
            agent,
            proposal,
        } = request;
        let aws = settings(cluster)?;
        let urls = self.store_urls(lock).await?;
        let (looked_up, sources) = terraform::sources(cluster, aws);
        let desired = model(cluster, aws, lock, agent, &looked_up, &urls)?;
        let owner = Owner {
            name: &self.context.name,
            id: &lock.id,
        };
        let mut module =
            terraform::module(cluster, aws, &owner, &desired, sources, &urls, proposal)?;
        let history = cloud_labels_in_history(&self.context.state()).await;
        module.aws_tags = Some(AwsTagOwnership {
            id_key: tags::ID.into(),
            id: lock.id.to_string(),
            earlier_keys: history.into_iter().map(|(key, _)| key).collect(),
            earlier_prefixes: tags::ownership::GENERATED_PREFIXES.map(String::from).into(),
        });
        Ok(module)
    }
}
