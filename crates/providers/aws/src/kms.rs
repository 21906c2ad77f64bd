//! The KMS keys that encrypt a cluster's keyring and volumes.

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_sdk_kms::primitives::Blob;
use serde_json::json;
use windlass_plan::Desired;

use crate::api::clients::Api;
use crate::kind::Kind;

pub struct Kms;

/// A key is asked in its own region, which its ARN names.
async fn client_for(key: &str) -> aws_sdk_kms::Client {
    Api::connect(key.split(':').nth(3).unwrap_or_default())
        .await
        .kms()
}

/// The alias's ARN, if the resource is an etcd volume whose key is named by one. EC2 reports a
/// volume's key by the key's own ARN, so the alias would differ from it in every plan.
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
        let answer = send!(client_for(alias).await.describe_key().key_id(alias));
        let hint = "hint: correct kmsKeyId in spec.etcdClusters, or set it to the key's own ARN";
        let answer = answer.map_err(|error| {
            anyhow::anyhow!("{}: can't look up {alias}: {error:#}\n{hint}", resource.id)
        })?;
        let key = answer
            .key_metadata
            .and_then(|key| key.arn)
            .context("KMS DescribeKey gave no ARN")?;
        resource.properties["kms_key_id"] = json!(key);
    }
    Ok(())
}

#[async_trait]
impl windlass_pki::Kms for Kms {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, String> {
        let answer = send!(
            client_for(key)
                .await
                .encrypt()
                .key_id(key)
                .plaintext(Blob::new(plain))
        );
        answer
            .map_err(|error| error.to_string())?
            .ciphertext_blob
            .map(Blob::into_inner)
            .ok_or("it gave nothing".into())
    }

    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, String> {
        let answer = send!(
            client_for(key)
                .await
                .decrypt()
                .key_id(key)
                .ciphertext_blob(Blob::new(wrapped))
        );
        answer
            .map_err(|error| error.to_string())?
            .plaintext
            .map(Blob::into_inner)
            .ok_or("it gave nothing".into())
    }
}
