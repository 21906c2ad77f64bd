//! One-time join tokens, with which a machine proves who it is, and random bytes.

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};
use windlass_spec::Secret;

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("AWS-LC aborts rather than fail to give random bytes");
    bytes
}

/// A secret with which one machine may join the cluster once. The token is never sent to the join
/// service. The machine signs its request with it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JoinToken(Secret);

impl JoinToken {
    pub fn generate() -> Self {
        Self(Secret::new(hex::encode(random::<32>())))
    }

    pub fn sign(&self, message: &str) -> String {
        hex::encode(hmac::sign(&self.key(), message.as_bytes()))
    }

    pub fn has_signed(&self, message: &str, signature: &str) -> bool {
        hex::decode(signature)
            .is_ok_and(|tag| hmac::verify(&self.key(), message.as_bytes(), &tag).is_ok())
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.0.expose().as_bytes())
    }
}
