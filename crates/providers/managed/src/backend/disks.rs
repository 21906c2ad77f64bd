//! Finds and deletes the disks of a managed cluster's PersistentVolumes.
//!
//! A disk is deleted only if it is *proven* to be the cluster's, and the PersistentVolumes are part
//! of that proof. If the Kubernetes API is out of reach, the disks that can't be proven without it
//! stay. AKS can't leave them, so there the deletion is refused unless it has `--delete-volumes`.
//!
//! `record_ownership` tags disks with the cluster's id before a deletion, so that the proof
//! outlives the API.

use std::rc::Rc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use windlass_gce::GkeDisks;
use windlass_plan::Plan;
use windlass_provider::{
    CloudAccount, DiskLossCheck, ManagedApi, OwnershipRecorder, PersistentDisks, Volume,
};
use windlass_spec::Lockfile;

use super::provider::ManagedProvider;
use crate::volumes;

const WITHOUT_AWS: &str =
    "this build of Windlass lacks the feature aws, so it can't delete an EBS volume";

pub(super) struct EksVolumes {
    pub provider: Rc<ManagedProvider>,
    /// This is absent in a build without AWS's SDK, which can only list the volumes.
    pub account: Option<Rc<dyn CloudAccount>>,
}

#[async_trait(?Send)]
impl PersistentDisks for EksVolumes {
    async fn list_disks(&self, lockfile: &Lockfile) -> Result<Vec<Volume>> {
        let in_api = self
            .provider
            .volumes_in_api(lockfile)
            .await
            .unwrap_or_default();
        let in_api = volumes::on_eks(&in_api);
        let Some(account) = &self.account else {
            let unproven = |volume| Volume {
                is_proven: false,
                ..volume
            };
            return Ok(in_api.into_iter().map(unproven).collect());
        };
        account
            .find_volumes(lockfile, &self.provider.name_on_eks(), &in_api)
            .await
    }

    async fn delete_disk(&self, lockfile: &Lockfile, volume: &Volume) -> Result<()> {
        self.account
            .as_ref()
            .context(WITHOUT_AWS)?
            .delete_disk(lockfile, volume)
            .await
    }
}

#[async_trait(?Send)]
impl OwnershipRecorder for EksVolumes {
    async fn record_ownership(
        &self,
        lockfile: &Lockfile,
        plan: &Plan,
        volumes: &[Volume],
    ) -> Result<()> {
        match &self.account {
            Some(account) => account.tag_with_cluster_id(lockfile, plan, volumes).await,
            None => Ok(()),
        }
    }
}

pub(super) struct GkeVolumes(pub Rc<ManagedProvider>);

impl GkeVolumes {
    fn disks(&self, lockfile: &Lockfile) -> Result<GkeDisks> {
        GkeDisks::new(self.0.context.store.access(), lockfile)
    }
}

#[async_trait(?Send)]
impl PersistentDisks for GkeVolumes {
    async fn list_disks(&self, lockfile: &Lockfile) -> Result<Vec<Volume>> {
        let provider = &self.0;
        let in_api = provider.volumes_in_api(lockfile).await.unwrap_or_default();
        let disks = self.disks(lockfile)?;
        let mut found = disks.list(&provider.context.name).await?;
        let cluster = provider
            .cluster_in_state(lockfile)
            .await?
            .unwrap_or_default();
        let project = lockfile
            .location
            .as_ref()
            .map_or("", |location| &location.project);
        for mut volume in volumes::on_gke(&in_api, project) {
            if !found.iter().any(|labelled| labelled.id == volume.id) {
                volume.is_proven =
                    volume.is_proven && disks.is_made_by(&volume.id, &cluster).await?;
                found.push(volume);
            }
        }
        Ok(found)
    }

    async fn delete_disk(&self, lockfile: &Lockfile, volume: &Volume) -> Result<()> {
        self.disks(lockfile)?.delete(volume).await
    }
}

#[async_trait(?Send)]
impl OwnershipRecorder for GkeVolumes {
    async fn record_ownership(
        &self,
        lockfile: &Lockfile,
        _: &Plan,
        volumes: &[Volume],
    ) -> Result<()> {
        let disks = self.disks(lockfile)?;
        for volume in volumes {
            disks.label(&volume.id).await?;
        }
        Ok(())
    }
}

pub(super) struct AksVolumes(pub Rc<ManagedProvider>);

impl AksVolumes {
    async fn list(&self, lockfile: &Lockfile) -> Result<Vec<Volume>> {
        let provider = &self.0;
        let Some(cluster) = provider.cluster_in_state(lockfile).await? else {
            return Ok(Vec::new());
        };
        let control_plane = provider
            .control_plane(lockfile)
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
}

#[async_trait(?Send)]
impl PersistentDisks for AksVolumes {
    async fn list_disks(&self, lockfile: &Lockfile) -> Result<Vec<Volume>> {
        Ok(self.list(lockfile).await.unwrap_or_default())
    }

    /// Does nothing, because the disk has already been deleted with the cluster's node resource
    /// group.
    async fn delete_disk(&self, _: &Lockfile, _: &Volume) -> Result<()> {
        Ok(())
    }
}

#[async_trait(?Send)]
impl DiskLossCheck for AksVolumes {
    async fn check_disks_can_stay(&self, lockfile: &Lockfile) -> Result<()> {
        if self.0.cluster_in_state(lockfile).await?.is_none() {
            return Ok(());
        }
        volumes::refuse_loss_on_aks(&self.0.context.name, self.list(lockfile).await)
    }
}
