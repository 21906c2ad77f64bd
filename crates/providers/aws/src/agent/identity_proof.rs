//! Proving who a machine is: it signs a request to STS, and a control plane sends it.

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
/// The signature covers it, so a proof is of no use for another cluster or other keys.
const CLAIM: &str = "x-windlass-claim";
/// Only these headers are taken from a proof. The address and the body are the verifier's own.
const SIGNATURE: [&str; 3] = ["authorization", "x-amz-date", "x-amz-security-token"];

pub(super) struct Caller {
    pub account: String,
    /// The role's id, a colon, and the name of the session, which EC2 sets to the instance's id.
    pub user: String,
}

fn url(config: &SdkConfig) -> String {
    let location = CloudLocation {
        region: config.region().map(ToString::to_string).unwrap_or_default(),
        ..CloudLocation::default()
    };
    format!(
        "{}/",
        config.endpoint_url().map_or(
            format!("https://sts.{}.{}", location.region, location.partition().1),
            |endpoint| endpoint.trim_end_matches('/').into()
        )
    )
}

fn headers(message: &str) -> [(&'static str, String); 3] {
    let claim = hex::encode(Sha256::digest(message));
    [
        ("content-type", "application/x-www-form-urlencoded".into()),
        ("accept", "application/xml".into()),
        (CLAIM, claim),
    ]
}

pub(super) async fn prove(config: &SdkConfig, message: &str) -> Result<Value> {
    let identity = config
        .credentials_provider()
        .context("the machine has no role")?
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
        url(config),
        headers.iter().map(|(name, value)| (*name, value.as_str())),
        SignableBody::Bytes(BODY.as_bytes()),
    )?;
    Ok(sign(request, &parameters)?.output().headers().collect())
}

/// The inner error says why STS does not know the caller.
pub(super) async fn verify(
    config: &SdkConfig,
    message: &str,
    proof: &Value,
) -> Result<Result<Caller, String>> {
    let signature: BTreeMap<&str, &str> = SIGNATURE
        .into_iter()
        .filter_map(|name| Some((name, proof[name].as_str()?)))
        .collect();
    let lists: Vec<&str> = signature
        .get("authorization")
        .into_iter()
        .flat_map(|header| header.split("SignedHeaders=").skip(1))
        .collect();
    let covers = |list: &str| {
        list.split([',', ' '])
            .next()
            .is_some_and(|names| names.split(';').any(|name| name == CLAIM))
    };
    if !matches!(lists[..], [list] if covers(list)) {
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
        client.post(url(config)).body(BODY),
        |request, (name, value)| request.header(name, value),
    );
    let answer = send_signed("STS", "GetCallerIdentity", request).await?;
    let status = answer.status();
    let text = answer.text().await?;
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
    ensure!(status.is_success(), "STS answers {status}");
    let (account, user) = field("Account")
        .zip(field("UserId"))
        .context("STS names no caller")?;
    Ok(Ok(Caller { account, user }))
}
