//! What a managed cluster's controllers have made in its cloud, and OpenTofu does not know: load balancers and disks.

use anyhow::{Context, Result};
use windlass_gce::GkeDisks;
use windlass_ops::{DriverVolume, ManagedRemains, Observation, Provider, Volume};
use windlass_plan::{Observed, ResourceId};
use windlass_spec::{Cloud, Lock, shortened};
use windlass_state::documents;

use crate::driver::{Managed, service};
use crate::service::OWN;
use crate::{eks, volumes};

fn ids<'a>(resources: impl IntoIterator<Item = &'a Observed>) -> Vec<ResourceId> {
    resources
        .into_iter()
        .map(|resource| resource.id.clone())
        .collect()
}

impl Managed {
    fn name_on_eks(&self) -> String {
        shortened(&self.name.dashed(), eks::LONGEST_NAME)
    }

    /// First the objects that have load balancers go, while their controllers run. Then the control plane and the
    /// nodes, then the load balancers that are still there, and last the network.
    pub(crate) async fn observe_for_deletion(&self, lock: &Lock) -> Result<Observation> {
        let mut resources = self.tofu.observe(&lock.id).await?;
        let objects = self.load_balancer_objects(lock).await?;
        let mut unproven = Vec::new();
        if let Some(account) = self.aws(lock) {
            let find = |kind| resources.iter().find(|resource| resource.id.kind == kind);
            let remains = ManagedRemains {
                name: self.name_on_eks(),
                own_network: find(eks::VPC)
                    .and_then(|vpc| vpc.properties["id"].as_str())
                    .map(str::to_owned),
                has_control_plane: find(eks::CLUSTER).is_some(),
            };
            let found = account.find_load_balancers(lock, &remains).await?;
            let is_compute =
                |resource: &Observed| [eks::CLUSTER, eks::POOL].contains(&resource.id.kind);
            let network = ids(resources.iter().filter(|resource| !is_compute(resource)));
            for resource in resources.iter_mut().filter(|resource| is_compute(resource)) {
                resource.needs.extend(ids(&found.resources));
            }
            resources.extend(
                found
                    .resources
                    .into_iter()
                    .map(|balancer| balancer.needs(network.clone())),
            );
            unproven = found.unproven;
        }
        let in_cloud = ids(&resources);
        resources.extend(
            objects
                .into_iter()
                .map(|object| object.needs(in_cloud.clone())),
        );
        Ok(Observation {
            resources,
            unproven,
            ..Observation::default()
        })
    }

    /// A cluster whose API is broken must still be deletable, so that is only a warning.
    async fn load_balancer_objects(&self, lock: &Lock) -> Result<Vec<Observed>> {
        // AKS keeps its load balancers in the node resource group, which goes with it.
        if lock.cloud == Cloud::Aks {
            return Ok(Vec::new());
        }
        let Some(control_plane) = self.control_plane(lock).await? else {
            return Ok(Vec::new());
        };
        Ok(control_plane.load_balancer_objects().await.unwrap_or_else(|error| {
            self.ui.warn(&format!(
                "warning: the cluster's Services and PersistentVolumes can't be listed, so its load balancers and \
                 disks are looked for only in the cloud: {error:#}"
            ));
            Vec::new()
        }))
    }

    /// `lock` may be that of a deleted cluster, and the state that of a newer one of the same name.
    async fn is_in_state(&self, lock: &Lock) -> Result<bool> {
        let stored = self
            .store
            .cluster(&self.name)
            .read(&documents::lock())
            .await?;
        Ok(stored.is_some_and(|stored| stored.id == lock.id))
    }

    async fn volumes_in_api(&self, lock: &Lock) -> Result<Vec<DriverVolume>> {
        if !self.is_in_state(lock).await? {
            return Ok(Vec::new());
        }
        match self.control_plane(lock).await? {
            Some(control_plane) => control_plane.driver_volumes().await,
            None => Ok(Vec::new()),
        }
    }

    /// The attributes that OpenTofu has of the cloud's cluster, unless that is gone.
    pub(crate) async fn cluster_in_state(&self, lock: &Lock) -> Result<Option<serde_json::Value>> {
        if !self.is_in_state(lock).await? {
            return Ok(None);
        }
        self.tofu
            .attributes(&lock.id, &format!("{}.{OWN}", service(lock.cloud).kind))
            .await
    }

    pub(crate) async fn volumes_on_aks(&self, lock: &Lock) -> Result<Vec<Volume>> {
        let Some(cluster) = self.cluster_in_state(lock).await? else {
            return Ok(Vec::new());
        };
        let control_plane = self
            .control_plane(lock)
            .await?
            .context("the cluster has no API endpoint")?;
        let group = cluster["node_resource_group"]
            .as_str()
            .context("the cluster names no node resource group")?;
        Ok(volumes::on_aks(
            &control_plane.driver_volumes().await?,
            group,
        ))
    }

    async fn volumes_on_gke(&self, lock: &Lock, in_api: &[DriverVolume]) -> Result<Vec<Volume>> {
        let disks = GkeDisks::new(self.store.access(), lock)?;
        let mut found = self.gce.volumes(lock).await?;
        let cluster = self.cluster_in_state(lock).await?.unwrap_or_default();
        for mut volume in volumes::on_gke(
            in_api,
            lock.place.as_ref().map_or("", |place| &place.project),
        ) {
            if !found.iter().any(|labelled| labelled.id == volume.id) {
                volume.is_proven =
                    volume.is_proven && disks.is_made_by(&volume.id, &cluster).await?;
                found.push(volume);
            }
        }
        Ok(found)
    }

    /// With the API out of reach, fewer disks are proven. The others stay, and on AKS the deletion is refused.
    pub(crate) async fn find_volumes(&self, lock: &Lock) -> Result<Vec<Volume>> {
        if lock.cloud == Cloud::Aks {
            return Ok(self.volumes_on_aks(lock).await.unwrap_or_default());
        }
        let in_api = self.volumes_in_api(lock).await.unwrap_or_default();
        if lock.cloud == Cloud::Gke {
            return self.volumes_on_gke(lock, &in_api).await;
        }
        let in_api = volumes::on_eks(&in_api);
        match self.aws(lock) {
            Some(account) => {
                account
                    .find_volumes(lock, &self.name_on_eks(), &in_api)
                    .await
            }
            None => Ok(in_api
                .into_iter()
                .map(|volume| Volume {
                    is_proven: false,
                    ..volume
                })
                .collect()),
        }
    }
}
