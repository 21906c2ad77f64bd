//! The control planes' copy of the cluster's keys and secrets, which commands keep in sync.

use std::sync::Arc;

use anyhow::Result;
use windlass_pki::{Keyring, Kms, PrivateDocument};
use windlass_protocol::ConfigSummary;
use windlass_spec::{Revision, Secret, SecretName};
use windlass_state::Prefix;
use windlass_state::documents::key_sync;

#[derive(Clone)]
pub(crate) struct SyncedKeys {
    pub prefix: Prefix,
    pub kms: Option<Arc<dyn Kms>>,
}

impl SyncedKeys {
    async fn open(&self, encrypted: PrivateDocument) -> Result<Secret> {
        Ok(encrypted
            .open_with_kms(self.kms.as_deref(), key_sync::LABEL, None)
            .await?)
    }

    pub async fn keyring(&self) -> Result<Keyring> {
        let text = self
            .open(self.prefix.require(&key_sync::keyring()).await?)
            .await?;
        Ok(windlass_state::decode(
            "the keyring",
            text.expose().as_bytes(),
        )?)
    }

    pub async fn secret(&self, version: &Revision) -> Result<Secret> {
        self.open(self.prefix.require(&key_sync::secret(version)).await?)
            .await
    }

    /// Returns the registry logins that a config names. Returns `None` if it names none, or if that
    /// secret was deleted since the config was created.
    pub async fn registry_logins(&self, config: &ConfigSummary) -> Result<Option<Secret>> {
        let Some(version) = config.secrets.get(&SecretName::DockerConfig.to_string()) else {
            return Ok(None);
        };
        let Some(encrypted) = self.prefix.read(&key_sync::secret(version)).await? else {
            return Ok(None);
        };
        self.open(encrypted).await.map(Some)
    }
}
