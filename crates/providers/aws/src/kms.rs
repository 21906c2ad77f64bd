//! The key service that guards a cluster's keys.

use async_trait::async_trait;
use aws_sdk_kms::primitives::Blob;

use crate::api::Api;

pub struct Kms;

/// A key is asked in its own region, which its ARN names.
async fn client(key: &str) -> aws_sdk_kms::Client {
    aws_sdk_kms::Client::new(&Api::connect(key.split(':').nth(3).unwrap_or_default()).await.config)
}

#[async_trait]
impl windlass_pki::Kms for Kms {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, String> {
        let answer = send!(client(key).await.encrypt().key_id(key).plaintext(Blob::new(plain)));
        answer.map_err(|error| error.to_string())?.ciphertext_blob.map(Blob::into_inner).ok_or("it gave nothing".into())
    }

    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, String> {
        let answer = send!(client(key).await.decrypt().key_id(key).ciphertext_blob(Blob::new(wrapped)));
        answer.map_err(|error| error.to_string())?.plaintext.map(Blob::into_inner).ok_or("it gave nothing".into())
    }
}
