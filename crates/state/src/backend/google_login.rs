//! Finding Google's credentials, for its buckets and for its other services.
//!
//! The variables and their order are those of Google's provider for Terraform, so that Windlass and
//! the OpenTofu that it runs act as the same principal.

use std::fmt;
use std::time::Duration;

use google_cloud_auth::credentials::{
    AccessToken, AccessTokenCredentials, AccessTokenCredentialsProvider, CacheableResource,
    CredentialsProvider, EntityTag, external_account, external_account_authorized_user,
    impersonated, mds, service_account, user_account,
};
use google_cloud_auth::errors::CredentialsError;
use http::header::AUTHORIZATION;
use http::{Extensions, HeaderMap, HeaderValue};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::timeout;
use windlass_hint::hinted;
use windlass_retry::Backoff;

use super::Access;
use crate::Cause;

/// What to do when Google refuses the credentials, or when there are none.
pub const GOOGLE_LOGIN_HINT: &str =
    "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";

/// Each of these variables holds a credentials file's path or its contents. The first one that is
/// set is used.
const FILE_VARIABLES: [&str; 4] = [
    "GOOGLE_CREDENTIALS",
    "GOOGLE_CLOUD_KEYFILE_JSON",
    "GCLOUD_KEYFILE_JSON",
    "GOOGLE_APPLICATION_CREDENTIALS",
];
const GCLOUD_FILE: &str = ".config/gcloud/application_default_credentials.json";
const METADATA_SERVER: &str = "169.254.169.254";

/// The library sets no timeout of its own. A credentials file may name a command that takes a while
/// to print a token.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(60);
/// Outside Google's cloud the address usually does not answer at all.
const METADATA_TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 4;

enum Source {
    Token(String),
    File { origin: String, contents: Value },
    MetadataServer(String),
    Nothing,
}

/// The login that a `gs://` store and the calls to Google's other services use.
pub struct GoogleLogin {
    source: Source,
    /// The service account that is impersonated with the credentials of `source`.
    impersonated: Option<String>,
    /// The library's credentials cache their token, and renew it before it expires.
    credentials: Mutex<Option<AccessTokenCredentials>>,
}

impl fmt::Debug for GoogleLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GoogleLogin")
    }
}

impl GoogleLogin {
    /// Reads the credentials file, if there is one, and makes no call.
    pub fn new(access: &Access) -> Result<Self, Cause> {
        Ok(Self {
            source: Source::find(access).map_err(|cause| hinted(cause, GOOGLE_LOGIN_HINT))?,
            impersonated: access.variable("GOOGLE_IMPERSONATE_SERVICE_ACCOUNT"),
            credentials: Mutex::default(),
        })
    }

    /// Returns an access token that has not expired.
    pub async fn token(&self) -> Result<String, Cause> {
        let limit = match (&self.source, &self.impersonated) {
            (Source::MetadataServer(_), None) => METADATA_TIMEOUT,
            _ => TOKEN_TIMEOUT,
        };
        let mut cached = self.credentials.lock().await;
        let mut backoff = Backoff::with_attempts(ATTEMPTS);
        loop {
            // The library caches a failure, some kinds forever, so credentials that have failed are
            // built again.
            let credentials = match cached.take() {
                Some(credentials) => credentials,
                None => self.build().map_err(|cause| self.failure(cause))?,
            };
            let outcome = timeout(limit, credentials.access_token()).await;
            match outcome {
                Ok(Ok(AccessToken { token })) => {
                    *cached = Some(credentials);
                    return Ok(token);
                }
                Ok(Err(error)) => {
                    let cause = crate::describe(&error);
                    if !error.is_transient() || !backoff.wait("Google gave no access token").await {
                        return Err(self.failure(cause));
                    }
                }
                Err(_) => {
                    return Err(
                        self.failure(format!("there was no answer within {} s", limit.as_secs()))
                    );
                }
            }
        }
    }

    fn build(&self) -> Result<AccessTokenCredentials, String> {
        let built = match &self.source {
            Source::Token(token) => Ok(FixedToken(token.clone()).into()),
            Source::MetadataServer(host) => mds::Builder::default()
                .with_endpoint(format!("http://{host}"))
                .build_access_token_credentials(),
            Source::File { contents, .. } => {
                let json = contents.clone();
                match contents["type"].as_str().unwrap_or_default() {
                    "authorized_user" => {
                        user_account::Builder::new(json).build_access_token_credentials()
                    }
                    "service_account" => {
                        service_account::Builder::new(json).build_access_token_credentials()
                    }
                    "external_account" => {
                        external_account::Builder::new(json).build_access_token_credentials()
                    }
                    "external_account_authorized_user" => {
                        external_account_authorized_user::Builder::new(json)
                            .build_access_token_credentials()
                    }
                    "impersonated_service_account" => {
                        impersonated::Builder::new(json).build_access_token_credentials()
                    }
                    other => return Err(format!("the type {other:?} is not supported")),
                }
            }
            Source::Nothing => return Err("there are no Google credentials".into()),
        };
        let built = match (built, &self.impersonated) {
            (Ok(source), Some(account)) => {
                impersonated::Builder::from_source_credentials(source.into())
                    .with_target_principal(account)
                    .build_access_token_credentials()
            }
            (built, _) => built,
        };
        built.map_err(|error| crate::describe(&error))
    }

    /// Names the credentials that have failed, since several variables can give them.
    fn failure(&self, cause: String) -> Cause {
        let origin = match &self.source {
            Source::Token(_) => "GOOGLE_OAUTH_ACCESS_TOKEN".to_owned(),
            Source::File { origin, .. } => format!("the credentials in {origin}"),
            Source::MetadataServer(host) => {
                format!("the metadata server at {host}, as no other credentials are set")
            }
            Source::Nothing => return cause.into(),
        };
        match &self.impersonated {
            Some(account) => format!("can't impersonate {account} with {origin}: {cause}").into(),
            None => format!("can't log in with {origin}: {cause}").into(),
        }
    }
}

impl Source {
    fn find(access: &Access) -> Result<Self, String> {
        if let Some(token) = access.variable("GOOGLE_OAUTH_ACCESS_TOKEN") {
            return Ok(Self::Token(token.trim().into()));
        }
        for name in FILE_VARIABLES {
            let Some(value) = access.variable(name) else {
                continue;
            };
            if value.trim_start().starts_with('{') {
                return Self::parse(name.into(), &value);
            }
            // The value is left out of the error, since it may be a key in another encoding.
            let text = std::fs::read_to_string(&value).map_err(|error| {
                format!("{name} is neither JSON nor a file that can be read: {error}")
            })?;
            return Self::parse(format!("{value} ({name})"), &text);
        }
        if let Some(home) = access.variable("HOME") {
            let path = format!("{home}/{GCLOUD_FILE}");
            if std::path::Path::new(&path).exists() {
                let text = std::fs::read_to_string(&path)
                    .map_err(|error| format!("can't read {path}: {error}"))?;
                return Self::parse(path, &text);
            }
        }
        Ok(match access.variable("GCE_METADATA_HOST") {
            Some(host) => Self::MetadataServer(host),
            None if access.may_ask_google_metadata => Self::MetadataServer(METADATA_SERVER.into()),
            None => Self::Nothing,
        })
    }

    fn parse(origin: String, text: &str) -> Result<Self, String> {
        match serde_json::from_str(text) {
            Ok(contents) => Ok(Self::File { origin, contents }),
            Err(error) => Err(format!("the credentials in {origin} are not JSON: {error}")),
        }
    }
}

/// An access token that the operator has set in `GOOGLE_OAUTH_ACCESS_TOKEN`.
struct FixedToken(String);

impl fmt::Debug for FixedToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FixedToken")
    }
}

impl CredentialsProvider for FixedToken {
    async fn headers(
        &self,
        _: Extensions,
    ) -> Result<CacheableResource<HeaderMap>, CredentialsError> {
        let mut value = HeaderValue::from_str(&format!("Bearer {}", self.0))
            .map_err(|error| CredentialsError::from_source(false, error))?;
        value.set_sensitive(true);
        Ok(CacheableResource::New {
            entity_tag: EntityTag::new(),
            data: HeaderMap::from_iter([(AUTHORIZATION, value)]),
        })
    }
}

impl AccessTokenCredentialsProvider for FixedToken {
    async fn access_token(&self) -> Result<AccessToken, CredentialsError> {
        Ok(AccessToken {
            token: self.0.clone(),
        })
    }
}
