//! Whether a cloud account can hold a managed cluster. Nothing here changes the account.

use async_trait::async_trait;
use serde_json::Value;
use windlass_provider::{AccountCheck, AccountChecker, Subject};
use windlass_spec::{Cluster, Lockfile};
use windlass_state::Access;

use super::provider::ManagedProvider;
use crate::inputs::Inputs;
use crate::schema::CredentialPlugin;
use crate::service::Service;
use crate::{aks, gke};

#[async_trait(?Send)]
impl AccountChecker for ManagedProvider {
    async fn check_account(&self, cluster: &Cluster, lockfile: &Lockfile) -> Vec<AccountCheck> {
        let Ok(inputs) = self.service.inputs(cluster, lockfile, None) else {
            return Vec::new();
        };
        let access = self.context.store.access();
        let mut checks = match &self.service {
            Service::Eks {
                account: Some(account),
            } => account.check_account(cluster, lockfile).await,
            Service::Eks { account: None } => vec![AccountCheck::unknown(
                Subject::Credentials,
                "this build of Windlass lacks the feature aws, so it can't check the account",
                "use a build with the default features",
            )],
            Service::Gke => gke::check_account(access, &inputs).await,
            Service::Aks => {
                let exists = matches!(self.cluster_in_state(lockfile).await, Ok(Some(_)));
                aks::check_account(access, &inputs, exists).await
            }
        };
        checks.extend(check_credential_plugin(access, &inputs));
        checks
    }
}

/// Returns a warning if the binary with which kubeconfigs log in is not on the `PATH`. The cluster
/// comes up without that plugin, but nothing can then reach its API.
fn check_credential_plugin(access: &Access, inputs: &Inputs) -> Option<AccountCheck> {
    let CredentialPlugin {
        binary,
        install_hint,
        ..
    } = (inputs.schema.credential_plugin)(&Value::Null, inputs.lockfile);
    let path = access.variable("PATH").unwrap_or_default();
    if std::env::split_paths(&path).any(|folder| folder.join(binary).is_file()) {
        return None;
    }
    let finding = format!(
        "`{binary}` is not installed, and Windlass and kubectl log in to the cluster with it"
    );
    Some(AccountCheck::unknown(
        Subject::Credentials,
        finding,
        install_hint,
    ))
}
