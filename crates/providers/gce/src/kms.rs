//! Cloud KMS, which encrypts the data key of a cluster's keyring (its private keys in the state
//! store) for `spec.keyEncryption.kms`.

use anyhow::{Context, Result};
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use windlass_hint::Hinted;
use windlass_protocol::Explanation;
use windlass_state::Access;
use windlass_terraform::json::text_or_empty;

use crate::api::client::Api;

pub struct Kms(pub Access);

impl Kms {
    /// Encrypts or decrypts `bytes` with `key`. The array names the API's method, and the fields of
    /// its request and its reply that hold the bytes.
    async fn call(
        &self,
        key: &str,
        [verb, request_field, reply_field]: [&str; 3],
        bytes: &[u8],
    ) -> Result<Vec<u8>> {
        // Google's provider for Terraform reads the same variable.
        let base = self
            .0
            .variable("GOOGLE_KMS_CUSTOM_ENDPOINT")
            .unwrap_or("https://cloudkms.googleapis.com/v1/".into());
        let api = Api::new(&self.0, base)?;
        let body = json!({ request_field: BASE64_STANDARD.encode(bytes) });
        let reply = api
            .call(
                reqwest::Method::POST,
                &format!("{key}:{verb}"),
                &[],
                Some(&body),
            )
            .await?
            .with_context(|| {
                format!("Cloud KMS {verb} failed with HTTP 404: the key does not exist")
            })?;
        BASE64_STANDARD
            .decode(text_or_empty(&reply[reply_field]))
            .ok()
            .filter(|bytes| !bytes.is_empty())
            .with_context(|| format!("Cloud KMS {verb} returned no {reply_field}"))
    }
}

#[async_trait]
impl windlass_pki::Kms for Kms {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, Hinted> {
        self.call(key, ["encrypt", "plaintext", "ciphertext"], plain)
            .await
            .map_err(|error| Explanation::of(&error).into_hinted())
    }

    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, Hinted> {
        self.call(key, ["decrypt", "ciphertext", "plaintext"], wrapped)
            .await
            .map_err(|error| Explanation::of(&error).into_hinted())
    }
}
