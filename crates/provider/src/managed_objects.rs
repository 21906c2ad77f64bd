//! The Kubernetes objects of a managed cluster that own resources in its cloud: PersistentVolumes,
//! and the Services, Ingresses and Gateways that have load balancers.
//!
//! A deletion of the cluster uses them to find its disks, and to have its controllers delete their
//! load balancers while those controllers still run.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{PersistentVolume, ResourceQuota};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::time::Instant;
use windlass_hint::hinted;
use windlass_k8s::{Watch, call, call_if_found, list_all};
use windlass_plan::{Observed, ResourceId, ResourceKind, Step};
use windlass_spec::ClusterName;

use crate::context::ProviderUi;
use crate::managed::ControlPlane;

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(600);
/// How often an object is read although its watch shows no change, in case the watch has missed
/// one.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// A PersistentVolume whose data is stored by a CSI driver.
#[derive(Debug, Clone, Default)]
pub struct DriverVolume {
    pub driver: String,
    /// The driver's id for the volume.
    pub handle: String,
    pub attributes: BTreeMap<String, String>,
    /// The volume's PersistentVolumeClaim, as `namespace/name`.
    pub claim: Option<String>,
    /// Whether the driver has provisioned the volume for a claim. If not, the disk existed before,
    /// and somebody has written a PersistentVolume for it.
    pub is_provisioned: bool,
}

/// A kind of object that is deleted before its cluster, so that its controller deletes its load
/// balancer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadBalancerObject {
    Service,
    Ingress,
    Gateway,
}

impl LoadBalancerObject {
    const ALL: [Self; 3] = [Self::Service, Self::Ingress, Self::Gateway];

    /// Returns the kind of object that steps of this kind delete, if they delete one.
    pub fn of(kind: ResourceKind) -> Option<Self> {
        Self::ALL.into_iter().find(|object| object.kind() == kind)
    }

    pub fn kind(self) -> ResourceKind {
        ResourceKind::Provider(match self {
            Self::Service => "service",
            Self::Ingress => "ingress",
            Self::Gateway => "gateway",
        })
    }

    fn api_resource(self) -> ApiResource {
        let resource = |group: &str, kind: &str, plural: &str| {
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural)
        };
        match self {
            Self::Service => resource("", "Service", "services"),
            Self::Ingress => resource("networking.k8s.io", "Ingress", "ingresses"),
            Self::Gateway => resource("gateway.networking.k8s.io", "Gateway", "gateways"),
        }
    }

    fn may_have_load_balancer(self, object: &DynamicObject) -> bool {
        match self {
            Self::Service => object.data["spec"]["type"] == "LoadBalancer",
            // A controller that has something to delete holds its Ingress with a finalizer.
            Self::Ingress => !object.finalizers().is_empty(),
            Self::Gateway => true,
        }
    }
}

/// Describes a PersistentVolume, or returns `None` if it is of a type that no CSI driver serves,
/// such as `hostPath`.
fn driver_volume(volume: PersistentVolume) -> Option<DriverVolume> {
    let is_provisioned = volume
        .annotations()
        .contains_key("pv.kubernetes.io/provisioned-by");
    let spec = volume.spec?;
    let claim = spec
        .claim_ref
        .and_then(|claim| Some(format!("{}/{}", claim.namespace?, claim.name?)));
    // CSI drivers serve the older, built-in types of volume too.
    let (driver, handle) = if let Some(csi) = &spec.csi {
        (csi.driver.as_str(), csi.volume_handle.as_str())
    } else if let Some(disk) = &spec.aws_elastic_block_store {
        ("ebs.csi.aws.com", disk.volume_id.rsplit('/').next()?)
    } else if let Some(disk) = &spec.gce_persistent_disk {
        ("pd.csi.storage.gke.io", disk.pd_name.as_str())
    } else if let Some(disk) = &spec.azure_disk {
        ("disk.csi.azure.com", disk.disk_uri.as_str())
    } else {
        (
            "file.csi.azure.com",
            spec.azure_file.as_ref()?.share_name.as_str(),
        )
    };
    let attributes = spec
        .csi
        .as_ref()
        .and_then(|csi| csi.volume_attributes.clone())
        .unwrap_or_default();
    Some(DriverVolume {
        driver: driver.into(),
        handle: handle.into(),
        attributes,
        claim,
        is_provisioned,
    })
}

/// Sets the namespace's quota of load balancers to zero. Otherwise a controller in the cluster
/// could recreate a deleted Service, and the cloud would create a new load balancer for it.
async fn forbid_new_load_balancers(client: &kube::Client, namespace: &str) -> Result<()> {
    let quota: ResourceQuota = serde_json::from_value(json!({
        "metadata": { "name": "windlass-cluster-deletion" },
        "spec": { "hard": { "services.loadbalancers": "0" } },
    }))?;
    let quotas: Api<ResourceQuota> = Api::namespaced(client.clone(), namespace);
    match call(quotas.create(&PostParams::default(), &quota)).await {
        // The quota exists already, or the namespace is being deleted or has been deleted.
        Err(error) if matches!(error.status_code(), Some(403 | 404 | 409)) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => Ok(()),
    }
}

impl ControlPlane {
    pub async fn driver_volumes(&self) -> Result<Vec<DriverVolume>> {
        let volumes: Api<PersistentVolume> = Api::all(self.client()?);
        Ok(list_all(&volumes)
            .await?
            .into_iter()
            .filter_map(driver_volume)
            .collect())
    }

    /// Lists the Services, Ingresses and Gateways that may have a load balancer in the cloud.
    pub async fn load_balancer_objects(&self) -> Result<Vec<Observed>> {
        let client = self.client()?;
        let mut found: Vec<Observed> = Vec::new();
        for kind in LoadBalancerObject::ALL {
            let api: Api<DynamicObject> = Api::all_with(client.clone(), &kind.api_resource());
            let objects = match list_all(&api).await {
                // The cluster does not have the Gateway API's CRDs.
                Err(error) if error.status_code() == Some(404) => continue,
                objects => objects?,
            };
            // A Gateway's controller may recreate a Service for it, so the Services are deleted
            // last.
            let services: Vec<ResourceId> = found
                .iter()
                .map(|object| object.id.clone())
                .filter(|id| id.kind == LoadBalancerObject::Service.kind())
                .collect();
            for object in objects
                .iter()
                .filter(|object| kind.may_have_load_balancer(object))
            {
                let name = format!(
                    "{}/{}",
                    object.namespace().unwrap_or_default(),
                    object.name_any()
                );
                found.push(
                    Observed::new(ResourceId::new(kind.kind(), name), json!({}))
                        .needs(services.clone()),
                );
            }
        }
        Ok(found)
    }

    /// Deletes the step's object and waits until it is gone. Its controller removes its finalizer
    /// only after it has deleted the load balancer.
    pub async fn delete_load_balancer_object(
        &self,
        cluster: &ClusterName,
        step: &Step,
        ui: &dyn ProviderUi,
    ) -> Result<()> {
        let kind = LoadBalancerObject::of(step.resource.kind).with_context(|| {
            format!(
                "{} is not a Service, an Ingress or a Gateway",
                step.resource
            )
        })?;
        let (namespace, name) = step
            .resource
            .name
            .split_once('/')
            .with_context(|| format!("{} has no namespace in its name", step.resource))?;
        let client = self.client()?;
        if kind == LoadBalancerObject::Service {
            forbid_new_load_balancers(&client, namespace).await?;
        }
        let resource = kind.api_resource();
        let api: Api<DynamicObject> = Api::namespaced_with(client, namespace, &resource);
        let activity = format!(
            "waiting for the cloud to delete the load balancer of {}",
            step.resource
        );
        tracing::debug!("{activity}");
        let start = Instant::now();
        // The watch only triggers the next read. A watch retries for ever, whereas a read that
        // fails ends the step.
        let mut watch = Watch::one(api.clone(), name);
        while let Some(object) = call_if_found(api.get(name)).await? {
            if object.metadata.deletion_timestamp.is_none() {
                call_if_found(api.delete(name, &DeleteParams::default())).await?;
            }
            ui.doing(&activity);
            let remaining = CLEANUP_TIMEOUT.saturating_sub(start.elapsed());
            if remaining.is_zero() {
                let finalizers = object.finalizers().join(", ");
                let plural = format!("{}.{}", resource.plural, resource.group);
                let plural = plural.trim_end_matches('.');
                let message = format!(
                    "the controller of {} has not deleted its load balancer, and holds the \
                     object with the finalizer {finalizers}",
                    step.resource
                );
                let events = format!(
                    "`kubectl describe {plural} {name} --namespace {namespace} --context \
                     {cluster}` shows the controller's events"
                );
                bail!(hinted(message, events).and_hint(
                    "if that controller will never run again, remove the object's finalizers \
                         and run this command again"
                ));
            }
            watch.changed(remaining.min(RECHECK_INTERVAL)).await;
        }
        Ok(())
    }
}
