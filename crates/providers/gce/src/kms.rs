//! The key service that guards a cluster's keys.

use anyhow::{Context, Result};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use windlass_state::Access;
use windlass_terraform::json::text_or_empty;

use crate::api::client::Api;

pub struct Kms(pub Access);

impl Kms {
    async fn ask(
        &self,
        key: &str,
        [verb, given, wanted]: [&str; 3],
        bytes: &[u8],
    ) -> Result<Vec<u8>> {
        // Google's provider for Terraform reads the same variable.
        let base = self
            .0
            .variable("GOOGLE_KMS_CUSTOM_ENDPOINT")
            .unwrap_or("https://cloudkms.googleapis.com/v1/".into());
        let api = Api::new(&self.0, base)?;
        let body = json!({ given: BASE64_STANDARD.encode(bytes) });
        let answer = api
            .call(
                reqwest::Method::POST,
                &format!("{key}:{verb}"),
                &[],
                Some(&body),
            )
            .await?
            .context("there is no such key")?;
        BASE64_STANDARD
            .decode(text_or_empty(&answer[wanted]))
            .ok()
            .filter(|bytes| !bytes.is_empty())
            .context("it gave nothing")
    }
}

#[async_trait]
impl windlass_pki::Kms for Kms {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, String> {
        self.ask(key, ["encrypt", "plaintext", "ciphertext"], plain)
            .await
            .map_err(|error| format!("{error:#}"))
    }

    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, String> {
        self.ask(key, ["decrypt", "ciphertext", "plaintext"], wrapped)
            .await
            .map_err(|error| format!("{error:#}"))
    }
}
