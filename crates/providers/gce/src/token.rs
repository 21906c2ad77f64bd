//! An instance's identity token, which Google signs.

use std::time::{Duration, Instant};

use anyhow::Context;
use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;
use tokio::sync::Mutex;
use windlass_state::Access;

use crate::api::{items, word};

const ISSUER: &str = "https://accounts.google.com";
/// In seconds, for clocks that differ.
const LEEWAY: i64 = 60;

const KEYS_URL: &str = "https://www.googleapis.com/oauth2/v3/certs";
const REFETCH_KEYS_AFTER: Duration = Duration::from_secs(600);
/// A token may name a key that Google has only just begun to use.
const REFETCH_FOR_UNKNOWN_KEY_AFTER: Duration = Duration::from_secs(10);

/// The public keys with which Google signs identity tokens.
pub(crate) struct GoogleKeys {
    url: String,
    /// A JSON web key set, and when it was fetched.
    cached: Mutex<Option<(Instant, Value)>>,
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

    pub async fn for_token(&self, token: &str) -> anyhow::Result<Value> {
        let wanted = key_id(token);
        let mut cached = self.cached.lock().await;
        if let Some((fetched_at, keys)) = &*cached {
            let has_key = items(&keys["keys"]).any(|key| key["kid"].as_str() == wanted.as_deref());
            if fetched_at.elapsed()
                < if has_key {
                    REFETCH_KEYS_AFTER
                } else {
                    REFETCH_FOR_UNKNOWN_KEY_AFTER
                }
            {
                return Ok(keys.clone());
            }
        }
        let fetch = async {
            let http = reqwest::Client::builder()
                .timeout(Duration::from_secs(60))
                .build()?;
            http.get(&self.url)
                .send()
                .await?
                .error_for_status()?
                .json::<Value>()
                .await
        };
        let keys = fetch.await.context("can't get Google's public keys")?;
        *cached = Some((Instant::now(), keys.clone()));
        Ok(keys)
    }
}

/// A token for this is of no use for another cluster, or for other keys.
pub(crate) fn audience(message: &str) -> String {
    format!("windlass-{}", windlass_assets::sha256(message))
}

fn part(text: &str) -> Option<Value> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()
}

fn key_id(token: &str) -> Option<String> {
    part(token.split('.').next()?)?["kid"]
        .as_str()
        .map(str::to_owned)
}

/// Returns what it says of its instance, or why it is refused. `keys` are Google's, as a JSON web key set.
/// Without `now`, a token that has expired still counts.
pub(crate) fn verify(
    token: &str,
    keys: &Value,
    audience: &str,
    project: &str,
    now: Option<i64>,
) -> Result<Value, &'static str> {
    let signed = || {
        let ((text, signature), id) = (token.rsplit_once('.')?, key_id(token)?);
        let key = items(&keys["keys"]).find(|key| key["kid"] == id)?;
        let [n, e, signature] = [word(&key["n"]), word(&key["e"]), signature].map(|own| {
            BASE64_URL_SAFE_NO_PAD
                .decode(own.trim_end_matches('='))
                .ok()
        });
        // The algorithm is ours to choose, whatever the token names.
        RsaPublicKeyComponents { n: n?, e: e? }
            .verify(&RSA_PKCS1_2048_8192_SHA256, text.as_bytes(), &signature?)
            .ok()?;
        part(text.split_once('.')?.1)
    };
    let claims = signed()
        .filter(|claims| claims["iss"] == ISSUER)
        .ok_or("the token is not signed by Google")?;
    let instance = &claims["google"]["compute_engine"];
    let has_expired = |now: i64| {
        claims["exp"]
            .as_i64()
            .is_none_or(|end| end.saturating_add(LEEWAY) < now)
    };
    match () {
        _ if now.is_some_and(has_expired) => Err("the token has expired"),
        _ if claims["aud"] != audience => Err("the token is for another audience"),
        _ if instance["project_id"] != project => {
            Err("the token is of no instance of the cluster's project")
        }
        _ => Ok(instance.clone()),
    }
}
