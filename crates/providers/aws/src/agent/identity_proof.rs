//! Proves a machine's identity when it joins the cluster.
//!
//! The machine signs a GetCallerIdentity request with its instance role, and passes only the
//! signature on. A control plane sends that request to STS, whose reply says who signed it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use aws_config::SdkConfig;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use serde_json::Value;
use sha2::{Digest, Sha256};
use windlass_spec::aws::CloudLocation;

use crate::api::logging::send_signed;

const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";
/// The header that holds the *claim*: the hash of the message with which the machine asks to join.
/// The signature covers it, so a proof can't be reused for another cluster or for other public
/// keys.
const CLAIM_HEADER: &str = "x-windlass-claim";
/// Only these headers are taken from a proof. The verifier chooses the URL and the body, so that a
/// machine can't make it send any other request.
const SIGNATURE_HEADERS: [&str; 3] = ["authorization", "x-amz-date", "x-amz-security-token"];

/// The signer of a proof, as STS reports it.
pub(super) struct Caller {
    pub account: String,
    /// The role's id, a colon, and the name of the session, which EC2 sets to the instance's id.
    pub user: String,
}

fn sts_url(config: &SdkConfig) -> String {
    let location = CloudLocation {
        region: config.region().map(ToString::to_string).unwrap_or_default(),
        ..CloudLocation::default()
    };
    match config.endpoint_url() {
        Some(endpoint) => format!("{}/", endpoint.trim_end_matches('/')),
        None => format!(
            "https://sts.{}.{}/",
            location.region,
            location.partition().1
        ),
    }
}

/// Returns the headers that the signer and the verifier must both put into the request.
fn headers(message: &str) -> [(&'static str, String); 3] {
    let claim = hex::encode(Sha256::digest(message));
    [
        ("content-type", "application/x-www-form-urlencoded".into()),
        ("accept", "application/xml".into()),
        (CLAIM_HEADER, claim),
    ]
}

/// Returns the signature headers for `message`, as a JSON object.
pub(super) async fn prove(config: &SdkConfig, message: &str) -> Result<Value> {
    let identity = config
        .credentials_provider()
        .context("this instance has no IAM role")?
        .provide_credentials()
        .await?
        .into();
    let region = config.region().map(ToString::to_string).unwrap_or_default();
    let parameters = aws_sigv4::sign::v4::SigningParams::builder()
        .identity(&identity)
        .region(&region)
        .name("sts");
    let parameters = parameters
        .time(SystemTime::now())
        .settings(SigningSettings::default())
        .build()?
        .into();
    let headers = headers(message);
    let request = SignableRequest::new(
        "POST",
        sts_url(config),
        headers.iter().map(|(name, value)| (*name, value.as_str())),
        SignableBody::Bytes(BODY.as_bytes()),
    )?;
    Ok(sign(request, &parameters)?.output().headers().collect())
}

/// Returns who has signed the proof. The inner error says why the proof is rejected, and the outer
/// error why it could not be checked.
pub(super) async fn verify(
    config: &SdkConfig,
    message: &str,
    proof: &Value,
) -> Result<Result<Caller, String>> {
    let signature: BTreeMap<&str, &str> = SIGNATURE_HEADERS
        .into_iter()
        .filter_map(|name| Some((name, proof[name].as_str()?)))
        .collect();
    let signed_header_lists: Vec<&str> = signature
        .get("authorization")
        .into_iter()
        .flat_map(|header| header.split("SignedHeaders=").skip(1))
        .collect();
    let covers_claim = |list: &str| {
        list.split([',', ' '])
            .next()
            .is_some_and(|names| names.split(';').any(|name| name == CLAIM_HEADER))
    };
    if !matches!(signed_header_lists[..], [list] if covers_claim(list)) {
        return Ok(Err("the signature does not cover the claim".into()));
    }
    let client = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .timeout(Duration::from_secs(8))
        .build()?;
    let all = signature
        .into_iter()
        .map(|(name, value)| (name, value.to_owned()))
        .chain(headers(message));
    let request = all.fold(
        client.post(sts_url(config)).body(BODY),
        |request, (name, value)| request.header(name, value),
    );
    let reply = send_signed("STS", "GetCallerIdentity", request).await?;
    let status = reply.status();
    let text = reply.text().await?;
    let field = |name: &str| {
        Some(
            text.split_once(&format!("<{name}>"))?
                .1
                .split_once('<')?
                .0
                .to_owned(),
        )
    };
    if status == reqwest::StatusCode::FORBIDDEN {
        return Ok(Err(format!(
            "STS refuses the signature: {}",
            field("Code").unwrap_or_default()
        )));
    }
    ensure!(
        status.is_success(),
        "STS GetCallerIdentity failed with HTTP {status}"
    );
    let (account, user) = field("Account")
        .zip(field("UserId"))
        .context("STS GetCallerIdentity returned no account and user")?;
    Ok(Ok(Caller { account, user }))
}
