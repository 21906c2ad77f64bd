//! Whether a cloud account can hold a managed cluster. Nothing here changes the account.

use serde_json::Value;
use windlass_gce::{GoogleApi, MachineNeeds, ProjectNeeds, check_project};
use windlass_ops::{AccountCheck, Subject};
use windlass_spec::managed::Pool;
use windlass_spec::{Cloud, Share};

use crate::aks_account;
use crate::driver::{Managed, service};
use crate::service::{Inputs, is_spot, root_size};

fn machines_on_gke<'a>(given: &Inputs, pool: &'a Pool) -> MachineNeeds<'a> {
    MachineNeeds {
        group: &pool.name,
        machine_type: &pool.machine_type,
        shares: Share::divide(&pool.places, pool.size, pool.max_size),
        disk_type: "pd-balanced",
        disk_size: root_size(pool).try_into().unwrap_or(u32::MAX),
        is_spot: is_spot(pool),
        has_external_address: !given.has_private_nodes(),
    }
}

impl Managed {
    pub(crate) async fn check_account_for(&self, given: &Inputs<'_>) -> Vec<AccountCheck> {
        let mut checks = match given.cluster.cloud {
            Cloud::Eks => self.check_aws_account(given).await,
            Cloud::Gke => self.check_google_project(given).await,
            _ => {
                let exists = self
                    .cluster_in_state(given.lock)
                    .await
                    .is_ok_and(|cluster| cluster.is_some());
                aks_account::check(self.store.access(), given, exists).await
            }
        };
        checks.extend(self.check_credential_plugin(given));
        checks
    }

    async fn check_aws_account(&self, given: &Inputs<'_>) -> Vec<AccountCheck> {
        match self.aws(given.lock) {
            Some(account) => account.check_account(given.cluster, given.lock).await,
            None => vec![AccountCheck::unknown(
                Subject::Credentials,
                "this build of Windlass lacks the feature aws, so it can't check the account",
                "use a build with the default features",
            )],
        }
    }

    async fn check_google_project(&self, given: &Inputs<'_>) -> Vec<AccountCheck> {
        let needs = ProjectNeeds {
            name: &given.cluster.name,
            id: &given.lock.id,
            place: &given.managed.place,
            apis: vec![GoogleApi::Iam, GoogleApi::Container],
            permissions: vec!["container.clusters.create"],
            machines: given
                .managed
                .pools
                .iter()
                .map(|pool| machines_on_gke(given, pool))
                .collect(),
            disks: Vec::new(),
        };
        check_project(self.store.access(), &needs).await
    }

    /// The cluster comes up without it, but nothing can then reach its API.
    fn check_credential_plugin(&self, given: &Inputs) -> Option<AccountCheck> {
        let (binary, _, fix) = (service(given.cluster.cloud).plugin)(&Value::Null, given.lock);
        let path = self.store.access().variable("PATH").unwrap_or_default();
        if std::env::split_paths(&path).any(|folder| folder.join(binary).is_file()) {
            return None;
        }
        let finding = format!(
            "`{binary}` is not installed, and Windlass and kubectl log in to the cluster with it"
        );
        Some(AccountCheck::unknown(Subject::Credentials, finding, fix))
    }
}
