//! The secrets that nodes use. A change reaches them with the next apply.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use windlass_spec::{Secret, SecretName};
use windlass_state::Lease;

use crate::session::Session;

impl Session {
    pub async fn secret_names(&self) -> Result<Vec<SecretName>> {
        self.manifest().await?;
        Ok(self.inventory().await?.secrets.into_keys().collect())
    }

    pub async fn secret(&self, name: SecretName) -> Result<Secret> {
        let inventory = self.inventory().await?;
        self.open(
            inventory.secrets.get(&name).and_then(|versions| versions.last()).with_context(|| self.no_secret(name))?,
        )
        .await
    }

    fn no_secret(&self, name: SecretName) -> String {
        format!("cluster {} has no secret {name}", self.name)
    }

    pub async fn put_secret(&self, name: SecretName, text: Secret, replace: bool, lease: &Lease) -> Result<()> {
        let (settings, new) = (self.manifest().await?.key_settings()?, read(name, &text)?);
        if self.inventory().await?.secrets.contains_key(&name) {
            ensure!(replace, "the secret {name} exists already\nhint: add --force to replace it");
            let old = self.secret(name).await?;
            if old == text {
                return Ok(());
            }
            let kept = keys_in(&new);
            if name == SecretName::EncryptionConfig && !keys_in(&read(name, &old)?).iter().all(|key| kept.contains(key))
            {
                self.ui.warn("warning: this drops a key, and whatever etcd still holds under it will be unreadable");
            }
        }
        let item = self.put_away(text, None, &settings.secret_store, settings.has_passphrase).await?;
        lease.confirm().await?;
        self.change_inventory(|inventory| inventory.secrets.entry(name).or_default().push(item.clone())).await
    }

    /// Fails if the secret is not there, or must stay.
    pub async fn check_secret_removal(&self, name: SecretName) -> Result<()> {
        ensure!(self.secret_names().await?.contains(&name), self.no_secret(name));
        let is_in_use = self.stored_lock().await?.is_some_and(|lock| lock.has_encryption_config);
        if name == SecretName::EncryptionConfig && is_in_use {
            bail!(
                "etcd's contents are encrypted with the keys in {name}\nhint: replace it with `windlass create secret {name} --force`"
            );
        }
        Ok(())
    }

    pub async fn remove_secret(&self, name: SecretName, lease: &Lease) -> Result<()> {
        self.check_secret_removal(name).await?;
        lease.confirm().await?;
        self.change_inventory(|inventory| {
            inventory.retired.extend(inventory.secrets.remove(&name).unwrap_or_default())
        })
        .await?;
        self.remove_retired().await
    }
}

/// No message quotes the text.
fn read(name: SecretName, text: &Secret) -> Result<Value> {
    if name == SecretName::DockerConfig {
        let config = serde_json::from_str::<Value>(text.expose()).ok().filter(Value::is_object);
        return config.context("this is not a Docker config\nhint: give a JSON file like ~/.docker/config.json");
    }
    let config: Value = windlass_spec::yaml::from_str(text.expose()).ok().context("this is not YAML")?;
    let is_rule = |rule: &Value| {
        ["resources", "providers"].iter().all(|list| rule[list].as_array().is_some_and(|items| !items.is_empty()))
    };
    ensure!(
        config["kind"] == "EncryptionConfiguration"
            && config["resources"].as_array().is_some_and(|rules| rules.iter().all(is_rule)),
        "this is not an EncryptionConfiguration whose rules each have resources and providers"
    );
    Ok(config)
}

/// Each key, and each key service, of an `EncryptionConfiguration`.
fn keys_in(config: &Value) -> Vec<&Value> {
    fn items(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let providers = items(&config["resources"]).flat_map(|rule| items(&rule["providers"]));
    let bodies = providers.filter_map(Value::as_object).flat_map(|provider| provider.values());
    bodies.flat_map(|body| items(&body["keys"]).chain(body.get("name"))).collect()
}
