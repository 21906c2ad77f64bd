//! The control planes' copy of the cluster's keys and secrets, which commands keep in sync.

use std::sync::Arc;

use anyhow::Result;
use windlass_pki::{Guarded, Keyring, Kms};
use windlass_protocol::ConfigSummary;
use windlass_spec::{Revision, Secret, SecretName};
use windlass_state::Prefix;
use windlass_state::documents::handover;

#[derive(Clone)]
pub(crate) struct SyncedKeys {
    pub prefix: Prefix,
    pub kms: Option<Arc<dyn Kms>>,
}

impl SyncedKeys {
    async fn open(&self, guarded: Guarded) -> Result<Secret> {
        Ok(guarded
            .open_by(self.kms.as_deref(), handover::LABEL, None)
            .await?)
    }

    pub async fn keyring(&self) -> Result<Keyring> {
        let text = self
            .open(self.prefix.require(&handover::keyring()).await?)
            .await?;
        Ok(windlass_state::decode(
            "the keyring",
            text.expose().as_bytes(),
        )?)
    }

    pub async fn secret(&self, version: &Revision) -> Result<Secret> {
        self.open(self.prefix.require(&handover::secret(version)).await?)
            .await
    }

    /// The logins are also absent if the secret was deleted since the config was made.
    pub async fn registry_logins(&self, config: &ConfigSummary) -> Result<Option<Secret>> {
        let Some(version) = config.secrets.get(&SecretName::DockerConfig.to_string()) else {
            return Ok(None);
        };
        let Some(guarded) = self.prefix.read(&handover::secret(version)).await? else {
            return Ok(None);
        };
        self.open(guarded).await.map(Some)
    }
}
