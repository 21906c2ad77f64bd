//! Stands in for Google as the issuer of identity tokens.

use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::prelude::{BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::jwk::JwkSet;
use serde_json::{Value, json};

pub(crate) const PROJECT: &str = "project-1";

pub(crate) struct Issuer(KeyPair);

impl Issuer {
    pub fn new() -> Self {
        Self(KeyPair::generate(KeySize::Rsa2048).unwrap())
    }

    /// The modulus has padding, which a reader must tolerate.
    pub fn keys(&self) -> JwkSet {
        let key = self.0.public_key();
        let modulus = BASE64_URL_SAFE.encode(key.modulus().big_endian_without_leading_zero());
        let exponent = BASE64_URL_SAFE.encode(key.exponent().big_endian_without_leading_zero());
        let key = json!({ "kid": "one", "kty": "RSA", "n": modulus, "e": exponent });
        serde_json::from_value(json!({ "keys": [key] })).unwrap()
    }

    /// The claims of a token that expired long ago.
    pub fn claims(instance_id: &str, audience: &str) -> Value {
        let instance = json!({ "project_id": PROJECT, "instance_id": instance_id });
        json!({ "iss": "https://accounts.google.com", "aud": audience, "exp": 1, "google": { "compute_engine": instance } })
    }

    /// The signature is always RS256, whichever `algorithm` the header names.
    pub fn sign(&self, algorithm: &str, claims: &Value) -> String {
        let header = json!({ "alg": algorithm, "kid": "one" });
        let text = [&header, claims]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let mut signature = [0; 256];
        let random = aws_lc_rs::rand::SystemRandom::new();
        self.0
            .sign(&RSA_PKCS1_SHA256, &random, text.as_bytes(), &mut signature)
            .unwrap();
        format!("{text}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}
