//! kubelet's credential provider: it answers with the login that the machine's cloud gives for a
//! registry.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use windlass_protocol::CloudMachine;

use crate::services::CREDENTIAL_PROVIDER_API;

pub async fn registry_login(request: &str, cloud: &dyn CloudMachine) -> Result<String> {
    let request: Value = serde_json::from_str(request).context("kubelet's request is not JSON")?;
    let registry = request["image"]
        .as_str()
        .and_then(|image| image.split('/').next())
        .context("kubelet's request names no image")?;
    let (user, password) = cloud.registry_login(registry).await?;
    let logins = json!({ registry: { "username": user, "password": password } });
    let answer = json!({ "apiVersion": CREDENTIAL_PROVIDER_API, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry", "auth": logins });
    Ok(answer.to_string())
}
