//! The AWS account of an EKS cluster: its checks, and the resources that the cluster's controllers
//! have created in it.

use std::rc::Rc;

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_ec2::types::Instance;
use windlass_plan::{Plan, Step};
use windlass_provider::{
    AccountCheck, CloudAccount, ManagedRemains, Observation, ProviderContext, Subject, Volume,
};
use windlass_spec::{Cluster, Lockfile};
use windlass_state::Store;

use crate::account;
use crate::api::cluster::LazyClient;
use crate::api::instances;
use crate::deletion::controller_resources::Network;
use crate::deletion::{controller_resources, persistent_volumes};
use crate::reconcile::execution;

/// EKS sets this tag on each instance of a cluster, and nobody else can set it.
const CLUSTER_OF_INSTANCE: &str = "aws:eks:cluster-name";
/// The ids of the zones in which EKS refuses a cluster's subnets. Each account has its own names
/// for them.
const ZONES_WITHOUT_EKS: [&str; 3] = ["use1-az3", "usw1-az2", "cac1-az3"];

struct EksAccount {
    client: LazyClient,
    store: Store,
}

/// Returns the AWS account of a cluster on EKS. The managed provider uses it, because that crate
/// does not have the SDK.
pub fn eks_account(context: &ProviderContext) -> Rc<dyn CloudAccount> {
    Rc::new(EksAccount {
        client: LazyClient::new(&context.name),
        store: context.store.clone(),
    })
}

impl EksAccount {
    async fn check_zones_have_eks(
        &self,
        cluster: &Cluster,
        lockfile: &Lockfile,
    ) -> Result<Vec<AccountCheck>> {
        let listed = send!(
            self.client
                .get(lockfile)
                .await?
                .api
                .ec2
                .describe_availability_zones()
        )?;
        let is_refused = |name: &String| {
            let mut zones = listed
                .availability_zones()
                .iter()
                .filter(|zone| zone.zone_name() == Some(name.as_str()));
            zones.any(|zone| {
                zone.zone_id()
                    .is_some_and(|id| ZONES_WITHOUT_EKS.contains(&id))
            })
        };
        let Some(managed) = cluster.managed() else {
            return Ok(Vec::new());
        };
        let failures = managed
            .zonal_subnets
            .iter()
            .filter(|subnet| is_refused(&subnet.zone))
            .map(|subnet| {
                let finding = format!(
                    "EKS runs no control plane in {}, the zone of subnet {}",
                    subnet.zone, subnet.name
                );
                AccountCheck::failed(Subject::Zones, finding, "put the subnet in another zone")
            });
        Ok(failures.collect())
    }
}

#[async_trait(?Send)]
impl CloudAccount for EksAccount {
    async fn check_account(&self, cluster: &Cluster, lockfile: &Lockfile) -> Vec<AccountCheck> {
        let mut checks = account::check(&self.client, cluster, &self.store, lockfile).await;
        // If the zones can't be listed, the checks above have said so.
        checks.extend(
            self.check_zones_have_eks(cluster, lockfile)
                .await
                .unwrap_or_default(),
        );
        checks
    }

    async fn find_load_balancers(
        &self,
        lockfile: &Lockfile,
        cluster: &ManagedRemains,
    ) -> Result<Observation> {
        let network = Network {
            cluster_name: &cluster.name,
            dedicated_vpc: cluster.dedicated_network.clone(),
            dedicated_subnets: Default::default(),
        };
        let is_ours = |instance: &Instance| {
            cluster.has_control_plane
                && instances::tag(instance, CLUSTER_OF_INSTANCE) == Some(cluster.name.as_str())
        };
        controller_resources::find(self.client.get(lockfile).await?, network, is_ours).await
    }

    async fn delete_load_balancer(&self, lockfile: &Lockfile, step: &Step) -> Result<()> {
        execution::execute(self.client.get(lockfile).await?, step).await
    }

    async fn find_volumes(
        &self,
        lockfile: &Lockfile,
        name: &str,
        in_api: &[Volume],
    ) -> Result<Vec<Volume>> {
        persistent_volumes::list(self.client.get(lockfile).await?, name, in_api).await
    }

    async fn delete_disk(&self, lockfile: &Lockfile, volume: &Volume) -> Result<()> {
        persistent_volumes::delete(self.client.get(lockfile).await?, volume).await
    }

    async fn tag_with_cluster_id(
        &self,
        lockfile: &Lockfile,
        plan: &Plan,
        volumes: &[Volume],
    ) -> Result<()> {
        let client = self.client.get(lockfile).await?;
        for volume in volumes {
            persistent_volumes::tag_with_cluster_id(client, volume).await?;
        }
        controller_resources::tag_with_cluster_id(client, plan).await
    }
}
