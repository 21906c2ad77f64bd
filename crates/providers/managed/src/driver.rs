//! The provider.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;
use windlass_gce::{Gce, GkeDisks};
use windlass_node::Contents;
use windlass_ops::{
    AccountCheck, CloudAccount, ControlPlane, Engine, LOAD_BALANCER_OBJECTS, Launch, Observation,
    Provider, Session, Site, Ui, Volume, cloud_labels_in_history,
};
use windlass_plan::{Desired, Plan, ResourceId, Step};
use windlass_spec::{Asset, Cloud, Cluster, ClusterName, KubernetesVersion, Lock, MachineTraits};
use windlass_state::Store;
use windlass_terraform::{AwsTagOwnership, Module};
use windlass_tofu::{Known, Part, Tofu};

use crate::service::{ID, Inputs, OWN, Service};
use crate::{aks, eks, eks_addons, gke, volumes};

const NO_MACHINES: &str = "the cloud runs this cluster's machines";
const WITHOUT_AWS: &str =
    "this build of Windlass lacks the feature aws, so it can't delete an EBS volume";
/// A pool that is deleted by itself waits for PodDisruptionBudgets, which can't hold while its whole cluster goes. Only
/// EKS wants its pools deleted first.
const DELETED_WITH_CLUSTER: [Part; 3] = [
    Part {
        kind: eks_addons::ADDON,
        of: eks::CLUSTER,
    },
    Part {
        kind: gke::POOL,
        of: gke::CLUSTER,
    },
    Part {
        kind: aks::POOL,
        of: aks::CLUSTER,
    },
];

pub struct Managed {
    pub(crate) name: ClusterName,
    pub(crate) store: Store,
    pub(crate) tofu: Tofu,
    pub(crate) ui: Rc<dyn Ui>,
    /// Absent in a build without AWS's SDK.
    aws: Option<Box<dyn CloudAccount>>,
    /// It finds and deletes the disks of a cluster on GKE.
    pub(crate) gce: Gce,
}

pub(crate) fn service(cloud: Cloud) -> Service {
    match cloud {
        Cloud::Eks => eks::SERVICE,
        Cloud::Gke => gke::SERVICE,
        _ => aks::SERVICE,
    }
}

pub(crate) fn inputs<'a>(
    cluster: &'a Cluster,
    lock: &'a Lock,
    known: Option<&'a Known>,
) -> Result<Inputs<'a>> {
    let managed = cluster
        .managed
        .as_ref()
        .context("the cluster is not a managed one")?;
    Ok(Inputs {
        cluster,
        managed,
        lock,
        known,
    })
}

impl Managed {
    pub fn new(session: &Session) -> Self {
        Self {
            name: session.name.clone(),
            store: session.store.clone(),
            tofu: Tofu::new(session).with_parts(&DELETED_WITH_CLUSTER),
            ui: session.ui.clone(),
            aws: None,
            gce: Gce::new(session, None),
        }
    }

    pub fn with_aws(self, account: Box<dyn CloudAccount>) -> Self {
        Self {
            aws: Some(account),
            ..self
        }
    }

    /// The account of a cluster on EKS.
    pub(crate) fn aws(&self, lock: &Lock) -> Option<&dyn CloudAccount> {
        self.aws.as_deref().filter(|_| lock.cloud == Cloud::Eks)
    }
}

#[async_trait(?Send)]
impl Provider for Managed {
    fn traits(&self) -> MachineTraits {
        MachineTraits::default()
    }

    fn api_endpoint(&self, _: &Cluster, _: Option<&Lock>) -> Result<(String, u16)> {
        Ok((String::new(), 443))
    }

    fn check_agent(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn site(&self, lock: &Lock) -> Site {
        windlass_ops::site_in_store(&self.store, &self.name, lock)
    }

    fn disk(&self, member: &str) -> ResourceId {
        ResourceId::new("disks", member)
    }

    fn engine(&self) -> Option<&dyn Engine> {
        Some(&self.tofu)
    }

    fn group_disrupted_by(&self, step: &Step) -> Option<String> {
        crate::disruption::group_disrupted_by(step)
    }

    async fn control_plane(&self, lock: &Lock) -> Result<Option<ControlPlane>> {
        let service = service(lock.cloud);
        let Some(own) = self
            .tofu
            .attributes(&lock.id, &format!("{}.{OWN}", service.kind))
            .await?
        else {
            return Ok(None);
        };
        let [server, authority, version] =
            (service.access)(&own).map(|value| value.as_str().filter(|text| !text.is_empty()));
        let (command, arguments, hint) = (service.plugin)(&own, lock);
        // One that is still being made lacks some of these.
        let whole = || {
            Some(ControlPlane {
                server: format!("https://{}", server?.trim_start_matches("https://")),
                authority: String::from_utf8(BASE64_STANDARD.decode(authority?).ok()?).ok()?,
                version: KubernetesVersion::first_of(version?.split('.').nth(1)?.parse().ok()?),
                plugin: json!({
                    "apiVersion": "client.authentication.k8s.io/v1beta1", "command": command, "args": arguments,
                    "installHint": hint, "provideClusterInfo": lock.cloud == Cloud::Gke,
                }),
            })
        };
        Ok(whole())
    }

    async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        _: &str,
    ) -> Result<(Vec<Desired>, Observation)> {
        let service = service(cluster.cloud);
        let model = |known: &Known| Ok((service.model)(&inputs(cluster, lock, Some(known))?));
        let (desired, mut resources) = self.tofu.survey(&lock.id, model).await?;
        service.pools.add_drains(&desired, &mut resources);

        let known = self.tofu.surveyed();
        let given = inputs(cluster, lock, Some(&known))?;
        (service.check_change)(&given)?;
        given.refuse_lockout_before_drain(&resources)?;
        service
            .pools
            .refuse_replacement_under_one_name(&resources)?;
        Ok((
            desired,
            Observation {
                resources,
                ..Observation::default()
            },
        ))
    }

    async fn terraform(&self, cluster: &Cluster, lock: &Lock, _: &str, _: &str) -> Result<Module> {
        let service = service(cluster.cloud);
        let given = inputs(cluster, lock, None)?;
        (service.check_change)(&given)?;
        let mut module = (service.model)(&given);
        if lock.cloud == Cloud::Eks {
            let history = cloud_labels_in_history(&self.store.cluster(&self.name)).await;
            module.aws_tags = Some(AwsTagOwnership {
                id_key: ID.into(),
                id: lock.id.to_string(),
                earlier_keys: history.into_iter().map(|(key, _)| key).collect(),
                earlier_prefixes: vec!["kubernetes.io/role/".into()],
            });
        }
        Ok(module)
    }

    async fn check_account(&self, cluster: &Cluster, lock: &Lock) -> Vec<AccountCheck> {
        let Ok(given) = inputs(cluster, lock, None) else {
            return Vec::new();
        };
        self.check_account_for(&given).await
    }

    async fn observe(&self, lock: &Lock) -> Result<Observation> {
        self.observe_for_deletion(lock).await
    }

    async fn volumes(&self, lock: &Lock) -> Result<Vec<Volume>> {
        self.find_volumes(lock).await
    }

    async fn delete_volume(&self, lock: &Lock, volume: &Volume) -> Result<()> {
        match lock.cloud {
            // It has gone with the node resource group.
            Cloud::Aks => Ok(()),
            Cloud::Gke => self.gce.delete_volume(lock, volume).await,
            _ => {
                self.aws(lock)
                    .context(WITHOUT_AWS)?
                    .delete_disk(lock, volume)
                    .await
            }
        }
    }

    async fn check_volumes_can_stay(&self, lock: &Lock) -> Result<()> {
        if lock.cloud != Cloud::Aks || self.cluster_in_state(lock).await?.is_none() {
            return Ok(());
        }
        volumes::refuse_loss_on_aks(&self.name, self.volumes_on_aks(lock).await)
    }

    async fn record_ownership(&self, lock: &Lock, plan: &Plan, volumes: &[Volume]) -> Result<()> {
        if lock.cloud == Cloud::Gke {
            let disks = GkeDisks::new(self.store.access(), lock)?;
            for volume in volumes {
                disks.label(&volume.id).await?;
            }
        }
        match self.aws(lock) {
            Some(account) => account.tag_with_cluster_id(lock, plan, volumes).await,
            None => Ok(()),
        }
    }

    async fn check(&self, _: &Plan, _: &dyn Ui) -> Result<()> {
        Ok(())
    }

    async fn prepare(&self, _: &Plan, _: &Lock, _: &dyn Ui) -> Result<()> {
        Ok(())
    }

    async fn execute(&self, step: &Step, lock: &Lock, _: Option<&Launch>) -> Result<()> {
        if LOAD_BALANCER_OBJECTS.contains(&step.resource.kind) {
            let control_plane = self
                .control_plane(lock)
                .await?
                .context("the cluster has no control plane")?;
            return control_plane
                .delete_load_balancer_object(&self.name, step, &*self.ui)
                .await;
        }
        let account = self
            .aws(lock)
            .with_context(|| format!("a managed cluster has no {}", step.resource))?;
        account.delete_load_balancer(lock, step).await
    }

    async fn examine_snapshot(&self, _: &Asset, _: &Path, _: &dyn Ui) -> Result<Contents> {
        bail!(NO_MACHINES)
    }
}
