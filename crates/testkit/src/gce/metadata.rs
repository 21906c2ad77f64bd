//! The GCE mock's metadata server, and the keys that its identity tokens are signed with.

use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::{PROJECT, word};

/// A defect that a test can ask the metadata server to put into its identity tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    Forged,
    Expired,
    OfAnotherProject,
    OfAnotherMachine,
    ForAnotherAudience,
    /// The token is valid, but no group lists its instance.
    OfNoGroup,
}

pub(super) struct Signer {
    google_key: KeyPair,
    forger_key: KeyPair,
}

impl Signer {
    pub fn new() -> Self {
        let [google_key, forger_key] =
            [(); 2].map(|()| KeyPair::generate(KeySize::Rsa2048).expect("a key"));
        Self {
            google_key,
            forger_key,
        }
    }

    /// Returns the public key that Google would publish, as a JWKS.
    pub fn keys(&self) -> Value {
        let key = self.google_key.public_key();
        let [n, e] = [
            key.modulus().big_endian_without_leading_zero(),
            key.exponent().big_endian_without_leading_zero(),
        ]
        .map(|number| BASE64_URL_SAFE_NO_PAD.encode(number));
        json!({ "keys": [{ "kid": "one", "kty": "RSA", "alg": "RS256", "n": n, "e": e }] })
    }

    fn token(&self, instance: &Value, audience: &str, flaw: Option<Flaw>) -> String {
        let unless = |breaking_flaw: Flaw, value: &str| {
            if flaw == Some(breaking_flaw) {
                "another".to_owned()
            } else {
                value.into()
            }
        };
        let issued =
            jiff::Timestamp::now().as_second() - if flaw == Some(Flaw::Expired) { 7200 } else { 0 };
        let machine = json!({
            "project_id": unless(Flaw::OfAnotherProject, PROJECT), "instance_id": unless(Flaw::OfAnotherMachine, word(&instance["id"])),
            "instance_name": instance["name"], "zone": word(&instance["zone"]).rsplit('/').next(),
        });
        let claims = json!({ "iss": "https://accounts.google.com", "aud": unless(Flaw::ForAnotherAudience, audience), "iat": issued, "exp": issued + 3600, "google": { "compute_engine": machine } });
        let text = [json!({ "alg": "RS256", "kid": "one" }), claims]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let key = if flaw == Some(Flaw::Forged) {
            &self.forger_key
        } else {
            &self.google_key
        };
        let mut signature = [0; 256];
        key.sign(
            &RSA_PKCS1_SHA256,
            &aws_lc_rs::rand::SystemRandom::new(),
            text.as_bytes(),
            &mut signature,
        )
        .expect("the signature");
        format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }

    /// Answers an instance's request for metadata, or returns `None` for an unknown path. The
    /// mock's access token is simply the instance's name. An identity token is given only for
    /// `format=full`, because without that Google's token names no instance.
    pub fn answer(
        &self,
        instance: &Value,
        path: &str,
        query: impl Fn(&str) -> String,
        flaw: Option<Flaw>,
    ) -> Option<String> {
        Some(match path.strip_prefix("/computeMetadata/v1/instance/")? {
            field @ ("name" | "id") => word(&instance[field]).into(),
            "zone" => format!("projects/1/zones/{}", word(&instance["zone"]).rsplit('/').next()?),
            "service-accounts/default/token" => {
                json!({ "access_token": instance["name"], "expires_in": 3600, "token_type": "Bearer" }).to_string()
            }
            "service-accounts/default/identity" if query("format") == "full" => {
                self.token(instance, &query("audience"), flaw)
            }
            _ => return None,
        })
    }
}
