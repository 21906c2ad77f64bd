//! Finding the address and the credentials of Google Cloud Storage.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey};
use windlass_hint::hinted;

use super::Access;
use super::bucket::{Client, retries};
use super::google_login::{GOOGLE_LOGIN_HINT, GoogleLogin};
use super::transport::Connector;
use crate::Cause;

pub(super) async fn connect(bucket: &str, access: &Access) -> Result<Box<dyn Client>, Cause> {
    let builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_retry(retries())
        .with_http_connector(Connector);
    if let Some(host) = access.variable("STORAGE_EMULATOR_HOST") {
        let url = if host.contains("://") {
            host
        } else {
            format!("http://{host}")
        };
        return Ok(Box::new(
            builder
                .with_config(GoogleConfigKey::BaseUrl, url)
                .with_bearer_token("emulator")
                .build()?,
        ));
    }
    let login = Arc::new(GoogleLogin::new(access)?);
    let client = builder.with_credentials(login.clone()).build()?;
    login
        .token()
        .await
        .map_err(|error| hinted(error.to_string(), GOOGLE_LOGIN_HINT))?;
    Ok(Box::new(client))
}

#[async_trait]
impl CredentialProvider for GoogleLogin {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        match self.token().await {
            Ok(bearer) => Ok(Arc::new(GcpCredential { bearer })),
            Err(error) => Err(object_store::Error::Generic {
                store: "GCS",
                source: hinted(error.to_string(), GOOGLE_LOGIN_HINT).into(),
            }),
        }
    }
}
