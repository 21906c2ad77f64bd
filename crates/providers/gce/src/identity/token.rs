//! Verifies an instance's identity token: a JWT from the metadata server, which Google signs and
//! which names the instance.

use std::time::Duration;

use anyhow::{Context, Result};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, JwkSet};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use windlass_state::Access;

use crate::api::logging;

const ISSUER: &str = "https://accounts.google.com";
/// A token still counts for this long after it has expired, because clocks differ.
const LEEWAY_SECONDS: u64 = 60;

const KEYS_URL: &str = "https://www.googleapis.com/oauth2/v3/certs";
const REFETCH_KEYS_AFTER: Duration = Duration::from_secs(600);
/// A token may name a key that Google has only just begun to use.
const REFETCH_FOR_UNKNOWN_KEY_AFTER: Duration = Duration::from_secs(10);

/// The public keys with which Google signs identity tokens.
pub(crate) struct GoogleKeys {
    url: String,
    /// The keys, and when they were fetched.
    cached: Mutex<Option<(Instant, JwkSet)>>,
}

impl GoogleKeys {
    pub fn new(access: &Access) -> Self {
        Self {
            url: access
                .variable("WINDLASS_GOOGLE_KEYS_URL")
                .unwrap_or(KEYS_URL.into()),
            cached: Mutex::default(),
        }
    }

    /// Returns Google's keys from the cache, or fetches them again. The cache expires sooner if it
    /// lacks the key that `token` names.
    pub async fn for_token(&self, token: &str) -> Result<JwkSet> {
        let mut cached = self.cached.lock().await;
        if let Some((fetched_at, keys)) = &*cached {
            let lifetime = match signing_key(token, keys) {
                Some(_) => REFETCH_KEYS_AFTER,
                None => REFETCH_FOR_UNKNOWN_KEY_AFTER,
            };
            if fetched_at.elapsed() < lifetime {
                return Ok(keys.clone());
            }
        }
        let fetch = async {
            let http = reqwest::Client::builder()
                .timeout(Duration::from_secs(60))
                .build()?;
            logging::send(http.get(&self.url))
                .await?
                .error_for_status()?
                .json::<JwkSet>()
                .await
        };
        let keys = fetch.await.context("can't get Google's public keys")?;
        *cached = Some((Instant::now(), keys.clone()));
        Ok(keys)
    }
}

/// Returns the audience that binds a token to `message`. The message names a cluster and public
/// keys, so the token is of no use for another cluster, or for other keys.
pub(crate) fn audience(message: &str) -> String {
    format!("windlass-{}", windlass_assets::sha256(message))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Expiry {
    Enforced,
    Ignored,
}

/// What a token says about the instance that asked for it.
#[derive(Debug, Deserialize)]
pub(crate) struct InstanceClaims {
    project_id: String,
    pub instance_id: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the token is not signed by Google")]
    NotFromGoogle,
    #[error("the token has expired")]
    Expired,
    #[error("the token is for another audience")]
    OtherAudience,
    #[error("the token does not belong to an instance in the cluster's project")]
    OtherProject,
}

fn signing_key(token: &str, keys: &JwkSet) -> Option<DecodingKey> {
    let key_id = jsonwebtoken::decode_header(token).ok()?.kid?;
    let AlgorithmParameters::RSA(key) = &keys.find(&key_id)?.algorithm else {
        return None;
    };
    // The library refuses a key whose Base64 has padding.
    DecodingKey::from_rsa_components(key.n.trim_end_matches('='), key.e.trim_end_matches('=')).ok()
}

/// Checks that Google has signed the token for this audience and for an instance in `project`, and
/// returns what it says about that instance.
pub(crate) fn verify(
    token: &str,
    keys: &JwkSet,
    audience: &str,
    project: &str,
    expiry: Expiry,
) -> Result<InstanceClaims, Refusal> {
    let key = signing_key(token, keys).ok_or(Refusal::NotFromGoogle)?;
    // The algorithm is ours to choose, whatever the token names.
    let mut validation = Validation::new(Algorithm::RS256);
    validation.set_issuer(&[ISSUER]);
    validation.set_required_spec_claims(&["iss", "exp"]);
    validation.validate_exp = expiry == Expiry::Enforced;
    validation.leeway = LEEWAY_SECONDS;
    // The library would accept a list that has our audience among others.
    validation.validate_aud = false;
    let claims = match jsonwebtoken::decode::<Value>(token, &key, &validation) {
        Ok(decoded) => decoded.claims,
        Err(error) if matches!(error.kind(), ErrorKind::ExpiredSignature) => {
            return Err(Refusal::Expired);
        }
        Err(_) => return Err(Refusal::NotFromGoogle),
    };
    if claims["aud"] != audience {
        return Err(Refusal::OtherAudience);
    }
    InstanceClaims::deserialize(&claims["google"]["compute_engine"])
        .ok()
        .filter(|instance| instance.project_id == project)
        .ok_or(Refusal::OtherProject)
}

#[cfg(test)]
pub(super) mod issuer;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::issuer::{Issuer, PROJECT};
    use super::*;

    #[test]
    fn a_token_counts_only_if_every_claim_fits() {
        let google = Issuer::new();
        let now = jiff::Timestamp::now().as_second();
        let outcome = |token: &str| {
            verify(token, &google.keys(), "us", PROJECT, Expiry::Enforced)
                .map(|instance| instance.instance_id)
        };
        let other_project =
            json!({ "compute_engine": { "project_id": "other", "instance_id": "1" } });
        let cases = [
            ("exp", json!(now + 3600), Ok("1")),
            ("exp", json!(now - 3600), Err(Refusal::Expired)),
            ("exp", Value::Null, Err(Refusal::NotFromGoogle)),
            (
                "iss",
                json!("https://other.test"),
                Err(Refusal::NotFromGoogle),
            ),
            ("iss", Value::Null, Err(Refusal::NotFromGoogle)),
            ("aud", json!("them"), Err(Refusal::OtherAudience)),
            ("aud", json!(["us", "them"]), Err(Refusal::OtherAudience)),
            ("aud", Value::Null, Err(Refusal::OtherAudience)),
            ("google", other_project, Err(Refusal::OtherProject)),
            ("google", Value::Null, Err(Refusal::OtherProject)),
        ];
        let mut valid = Issuer::claims("1", "us");
        valid["exp"] = json!(now + 3600);
        for (name, value, expected) in cases {
            let mut claims = valid.clone();
            claims[name] = value;
            assert_eq!(
                outcome(&google.sign("RS256", &claims)),
                expected.map(String::from),
                "{claims}"
            );
        }
        for token in [
            google.sign("none", &valid),
            google.sign("HS256", &valid),
            Issuer::new().sign("RS256", &valid),
            String::new(),
        ] {
            assert_eq!(outcome(&token), Err(Refusal::NotFromGoogle));
        }
    }
}
