//! Plans a managed cluster through OpenTofu, and adds to its deletion the load balancers that its
//! controllers have created.
//!
//! `inventory` returns the desired and the existing resources for an apply, and `observe` returns
//! everything that a deletion must remove. An observed resource's `needs` are the resources that
//! may be deleted only after it.

use anyhow::{Context, Result};
use async_trait::async_trait;
use windlass_plan::{Observed, ResourceId, ResourceKind, Step};
use windlass_provider::{
    CloudAccount, Disruptions, Infrastructure, InventoryRequest, LoadBalancerObject, ManagedApi,
    ManagedRemains, Observation, ProviderContext, ResourceInventory, TerraformExport,
    TerraformRequest, cloud_labels_in_history,
};
use windlass_spec::Lockfile;
use windlass_terraform::{AwsTagOwnership, Module};
use windlass_tofu::Attributes;

use super::provider::ManagedProvider;
use crate::inputs::CLUSTER_ID_TAG;
use crate::service::Service;
use crate::{disruption, eks};

fn ids<'a>(resources: impl IntoIterator<Item = &'a Observed>) -> Vec<ResourceId> {
    resources
        .into_iter()
        .map(|resource| resource.id.clone())
        .collect()
}

impl ManagedProvider {
    /// Lists the Kubernetes objects, such as Services, that have a cloud load balancer. If the API
    /// does not answer, this only warns, because a cluster whose API is broken must still be
    /// deletable.
    async fn load_balancer_objects(&self, lockfile: &Lockfile) -> Result<Vec<Observed>> {
        let control_plane = match self.service {
            Service::Eks { .. } | Service::Gke => self.control_plane(lockfile).await?,
            // AKS keeps its load balancers in the node resource group, which is deleted with the
            // cluster.
            Service::Aks => None,
        };
        let Some(control_plane) = control_plane else {
            return Ok(Vec::new());
        };
        match control_plane.load_balancer_objects().await {
            Ok(objects) => Ok(objects),
            Err(error) => {
                self.context.ui.warn(&format!(
                    "warning: the cluster's Services and PersistentVolumes can't be listed, so its load balancers and \
                     disks are looked for only in the cloud: {error:#}"
                ));
                Ok(Vec::new())
            }
        }
    }

    /// Adds the load balancers that an EKS cluster's controllers have created to its deletion. The
    /// load balancers are deleted after the control plane and the nodes, whose controllers would
    /// create them again, and before the network, whose deletion they would block.
    async fn add_aws_load_balancers(
        &self,
        account: &dyn CloudAccount,
        lockfile: &Lockfile,
        observation: &mut Observation,
    ) -> Result<()> {
        let resources = &mut observation.resources;
        let find = |kind| {
            resources
                .iter()
                .find(|resource| resource.id.kind == ResourceKind::Terraform(kind))
        };
        let remains = ManagedRemains {
            name: self.name_on_eks(),
            dedicated_network: find(eks::VPC)
                .and_then(|vpc| vpc.properties["id"].as_str())
                .map(str::to_owned),
            has_control_plane: find(eks::CLUSTER).is_some(),
        };
        let found = account.find_load_balancers(lockfile, &remains).await?;
        let is_compute = |resource: &Observed| {
            matches!(
                resource.id.kind,
                ResourceKind::Terraform(eks::CLUSTER | eks::POOL)
            )
        };
        let network = ids(resources.iter().filter(|resource| !is_compute(resource)));
        for resource in resources.iter_mut().filter(|resource| is_compute(resource)) {
            resource.needs.extend(ids(&found.resources));
        }
        for resource in found.resources {
            resources.push(resource.needs(network.clone()));
        }
        observation.unproven = found.unproven;
        Ok(())
    }
}

#[async_trait(?Send)]
impl Infrastructure for ManagedProvider {
    async fn inventory(&self, request: InventoryRequest<'_>) -> Result<ResourceInventory> {
        let InventoryRequest {
            cluster, lockfile, ..
        } = request;
        let service = &self.service;
        let pools = &service.schema().pools;
        let model = |known: &Attributes| {
            Ok(service.model(&service.inputs(cluster, lockfile, Some(known))?))
        };
        let (desired, mut resources) = self.tofu.inventory(&lockfile.id, model).await?;
        pools.add_drains(&desired, &mut resources);

        let known = self.tofu.refreshed_attributes();
        let inputs = service.inputs(cluster, lockfile, Some(&known))?;
        service.check_change(&inputs)?;
        inputs.refuse_lockout_before_drain(&resources)?;
        pools.refuse_replacement_under_one_name(&resources)?;
        let observation = Observation {
            resources,
            ..Observation::default()
        };
        Ok(ResourceInventory {
            desired,
            observation,
        })
    }

    /// The Kubernetes objects that have load balancers are deleted first, while their controllers
    /// run.
    async fn observe(&self, lockfile: &Lockfile) -> Result<Observation> {
        let mut observation = Observation {
            resources: self.tofu.observe(&lockfile.id).await?,
            ..Observation::default()
        };
        let objects = self.load_balancer_objects(lockfile).await?;
        if let Some(account) = self.service.load_balancer_account() {
            self.add_aws_load_balancers(account, lockfile, &mut observation)
                .await?;
        }
        let in_cloud = ids(&observation.resources);
        for object in objects {
            observation.resources.push(object.needs(in_cloud.clone()));
        }
        Ok(observation)
    }

    /// Deletes a load balancer, or a Kubernetes object that has one. All other steps go to
    /// OpenTofu.
    async fn execute(&self, lockfile: &Lockfile, step: &Step, _: Option<&str>) -> Result<()> {
        if LoadBalancerObject::of(step.resource.kind).is_some() {
            let ProviderContext { name, ui, .. } = &self.context;
            let control_plane = self
                .control_plane(lockfile)
                .await?
                .context("the cluster has no control plane")?;
            return control_plane
                .delete_load_balancer_object(name, step, &**ui)
                .await;
        }
        let account = self
            .service
            .load_balancer_account()
            .with_context(|| format!("a managed cluster has no {}", step.resource))?;
        account.delete_load_balancer(lockfile, step).await
    }
}

impl Disruptions for ManagedProvider {
    fn group_disrupted_by(&self, step: &Step) -> Option<String> {
        disruption::group_disrupted_by(step)
    }
}

#[async_trait(?Send)]
impl TerraformExport for ManagedProvider {
    async fn module(&self, request: TerraformRequest<'_>) -> Result<Module> {
        let inputs = self
            .service
            .inputs(request.cluster, request.lockfile, None)?;
        self.service.check_change(&inputs)?;
        let mut module = self.service.model(&inputs);
        module.aws_tags = match self.service {
            Service::Eks { .. } => {
                let history = cloud_labels_in_history(&self.context.state()).await;
                Some(AwsTagOwnership {
                    id_key: CLUSTER_ID_TAG.into(),
                    id: request.lockfile.id.to_string(),
                    earlier_keys: history.into_iter().map(|(key, _)| key).collect(),
                    earlier_prefixes: vec!["kubernetes.io/role/".into()],
                })
            }
            Service::Gke | Service::Aks => None,
        };
        Ok(module)
    }
}
