//! Implements the provider traits for a managed cluster.

mod account;
mod disks;
mod infrastructure;
mod provider;

use std::rc::Rc;

use disks::{AksVolumes, EksVolumes, GkeVolumes};
use provider::ManagedProvider;
use windlass_provider::{
    Backend, DiskLossCheck, Managed, OwnershipRecorder, PersistentDisks, ProviderContext,
};

use crate::service::Service;

/// Builds the backend of a cluster on EKS, GKE or AKS. On EKS and GKE, disks outlive the cluster,
/// so a deletion first tags them with its id (`ownership`). AKS deletes disks with the cluster, so
/// a deletion first checks for that loss (`disk_loss_check`).
pub fn backend(context: &ProviderContext, service: Service) -> Backend {
    let provider = Rc::new(ManagedProvider::new(context, service.clone()));
    let persistent_disks: Rc<dyn PersistentDisks>;
    let ownership: Option<Rc<dyn OwnershipRecorder>>;
    let disk_loss_check: Option<Rc<dyn DiskLossCheck>>;
    match service {
        Service::Eks { account } => {
            let volumes = Rc::new(EksVolumes {
                provider: provider.clone(),
                account,
            });
            persistent_disks = volumes.clone();
            ownership = Some(volumes);
            disk_loss_check = None;
        }
        Service::Gke => {
            let volumes = Rc::new(GkeVolumes(provider.clone()));
            persistent_disks = volumes.clone();
            ownership = Some(volumes);
            disk_loss_check = None;
        }
        Service::Aks => {
            let volumes = Rc::new(AksVolumes(provider.clone()));
            persistent_disks = volumes.clone();
            ownership = None;
            disk_loss_check = Some(volumes);
        }
    }
    Backend::Managed(Managed {
        infrastructure: provider.clone(),
        api: provider.clone(),
        account: provider.clone(),
        terraform: provider.clone(),
        opentofu: provider.tofu.clone(),
        persistent_disks,
        disruptions: provider,
        ownership,
        disk_loss_check,
    })
}
