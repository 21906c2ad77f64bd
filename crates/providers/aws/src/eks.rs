//! What the controllers of an EKS cluster have made in the account.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_ec2::types::Instance;
use windlass_ops::{
    AccountCheck, CloudAccount, ManagedRemains, Observation, Provider, Subject, Volume,
};
use windlass_plan::{Plan, Step};
use windlass_spec::{Cluster, Lock};

use crate::leftovers::{self, Network};
use crate::{Aws, instances, persistent_volumes};

/// EKS sets it on each instance of a cluster, and nobody else can.
const CLUSTER_OF_INSTANCE: &str = "aws:eks:cluster-name";
/// The ids of the zones in which EKS refuses a cluster's subnets. Each account has its own names for them.
const ZONES_WITHOUT_EKS: [&str; 3] = ["use1-az3", "usw1-az2", "cac1-az3"];

impl Aws {
    async fn check_zones_have_eks(
        &self,
        cluster: &Cluster,
        lock: &Lock,
    ) -> Result<Vec<AccountCheck>> {
        let listed = send!(
            self.scope(lock)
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
        let subnets = cluster
            .managed
            .iter()
            .flat_map(|managed| &managed.zonal_subnets);
        let failures = subnets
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
impl CloudAccount for Aws {
    async fn check_account(&self, cluster: &Cluster, lock: &Lock) -> Vec<AccountCheck> {
        let mut checks = Provider::check_account(self, cluster, lock).await;
        // If the zones can't be listed, the checks above have said so.
        checks.extend(
            self.check_zones_have_eks(cluster, lock)
                .await
                .unwrap_or_default(),
        );
        checks
    }

    async fn find_load_balancers(
        &self,
        lock: &Lock,
        cluster: &ManagedRemains,
    ) -> Result<Observation> {
        let network = Network {
            cluster_name: &cluster.name,
            own_vpc: cluster.own_network.clone(),
            own_subnets: Default::default(),
        };
        let is_ours = |instance: &Instance| {
            cluster.has_control_plane
                && instances::tag(instance, CLUSTER_OF_INSTANCE) == Some(cluster.name.as_str())
        };
        leftovers::find(self.scope(lock).await?, network, is_ours).await
    }

    async fn delete_load_balancer(&self, lock: &Lock, step: &Step) -> Result<()> {
        crate::execution::carry_out(self.scope(lock).await?, step).await
    }

    async fn find_volumes(
        &self,
        lock: &Lock,
        name: &str,
        in_api: &[Volume],
    ) -> Result<Vec<Volume>> {
        persistent_volumes::list(self.scope(lock).await?, name, in_api).await
    }

    async fn delete_disk(&self, lock: &Lock, volume: &Volume) -> Result<()> {
        self.delete_volume(lock, volume).await
    }

    async fn tag_with_cluster_id(
        &self,
        lock: &Lock,
        plan: &Plan,
        volumes: &[Volume],
    ) -> Result<()> {
        let scope = self.scope(lock).await?;
        for volume in volumes {
            persistent_volumes::tag_with_cluster_id(scope, volume).await?;
        }
        leftovers::tag_with_cluster_id(scope, plan).await
    }
}
