//! The KMS keys that encrypt a cluster's keyring and volumes.

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_sdk_kms::primitives::Blob;
use serde_json::json;
use windlass_hint::{ContextWithHint, Hinted, hinted};
use windlass_plan::Desired;
use windlass_protocol::Explanation;

use crate::api::clients::Api;
use crate::kind::Kind;

/// Encrypts and decrypts the data key that protects a cluster's keyring (its private keys in the
/// state store), for `spec.keyEncryption.kms`.
pub struct Kms;

/// Returns a client for the key's own region, which its ARN names.
async fn client_for(key: &str) -> aws_sdk_kms::Client {
    Api::connect(key.split(':').nth(3).unwrap_or_default())
        .await
        .kms()
}

/// Returns the alias's ARN, if the resource is an etcd volume whose key is named by an alias. EC2
/// reports a volume's key by the key's own ARN, so the alias would show as a change in every plan.
pub(crate) fn alias_of_volume(resource: &Desired) -> Option<&str> {
    resource.properties["kms_key_id"]
        .as_str()
        .filter(|key| resource.id.kind == Kind::Volume && key.contains(":alias/"))
}

/// Gives each etcd volume the ARN of the key that its alias points to.
pub(crate) async fn resolve_aliases(desired: &mut [Desired]) -> anyhow::Result<()> {
    for resource in desired {
        let Some(alias) = alias_of_volume(resource) else {
            continue;
        };
        let reply = send!(client_for(alias).await.describe_key().key_id(alias));
        let reply = reply.context_with_hint(|| {
            hinted(
                format!("can't look up {alias}, the KMS key of {}", resource.id),
                "correct kmsKeyId in spec.etcdClusters, or set it to the key's own ARN",
            )
        })?;
        let key = reply
            .key_metadata
            .and_then(|key| key.arn)
            .context("KMS DescribeKey returned no ARN")?;
        resource.properties["kms_key_id"] = json!(key);
    }
    Ok(())
}

#[async_trait]
impl windlass_pki::Kms for Kms {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, Hinted> {
        let reply = send!(
            client_for(key)
                .await
                .encrypt()
                .key_id(key)
                .plaintext(Blob::new(plain))
        );
        reply
            .map_err(|error| Explanation::of(&error).into_hinted())?
            .ciphertext_blob
            .map(Blob::into_inner)
            .ok_or_else(|| Hinted::new("KMS Encrypt returned no ciphertext", Vec::new()))
    }

    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, Hinted> {
        let reply = send!(
            client_for(key)
                .await
                .decrypt()
                .key_id(key)
                .ciphertext_blob(Blob::new(wrapped))
        );
        reply
            .map_err(|error| Explanation::of(&error).into_hinted())?
            .plaintext
            .map(Blob::into_inner)
            .ok_or_else(|| Hinted::new("KMS Decrypt returned no plaintext", Vec::new()))
    }
}
