//! Private documents as they are stored: plain, or encrypted with a passphrase or by a key service.

use argon2::{Algorithm, Argon2, Params, Version};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use windlass_spec::Secret;

use crate::{Error, random};

/// RFC 9106's choice for machines that can't spare 2 GiB.
const COST: Cost = Cost {
    memory_kib: 64 << 10,
    passes: 3,
    lanes: 4,
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "encryption", rename_all = "camelCase")]
pub enum Guarded {
    None {
        text: Secret,
    },
    /// AES-256-GCM, under a key from Argon2id. The salt and the nonce are in hexadecimal, and the rest in Base64.
    Passphrase {
        argon2id: Cost,
        salt: String,
        nonce: String,
        ciphertext: String,
    },
    /// AES-256-GCM, under a key of its own that the service's `key` has wrapped.
    Kms {
        key: String,
        wrapped: String,
        nonce: String,
        ciphertext: String,
    },
}

/// A cloud's key service, which encrypts a few bytes under a key that never leaves it.
#[async_trait::async_trait]
pub trait Kms: Send + Sync {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, String>;
    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, String>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    memory_kib: u32,
    passes: u32,
    lanes: u32,
}

impl Guarded {
    /// `label` is bound to the ciphertext, so that one document can't be passed off as another.
    pub fn seal(text: Secret, label: &str, passphrase: Option<&Secret>) -> Result<Self, Error> {
        let Some(passphrase) = passphrase else {
            return Ok(Self::None { text });
        };
        let salt = random::<16>();
        let (nonce, ciphertext) =
            encrypt(&key(passphrase, &salt, COST)?, &text, label).ok_or(Error::KeyDerivation)?;
        Ok(Self::Passphrase {
            argon2id: COST,
            salt: hex::encode(salt),
            nonce,
            ciphertext,
        })
    }

    pub async fn seal_by(
        kms: &dyn Kms,
        key: &str,
        text: Secret,
        label: &str,
    ) -> Result<Self, Error> {
        let own = random::<32>();
        let wrapped = BASE64_STANDARD.encode(
            kms.wrap(key, &own)
                .await
                .map_err(|cause| Error::Kms(key.into(), cause))?,
        );
        let (nonce, ciphertext) = encrypt(&own, &text, label).ok_or(Error::KeyDerivation)?;
        Ok(Self::Kms {
            key: key.into(),
            wrapped,
            nonce,
            ciphertext,
        })
    }

    pub fn open(&self, label: &str, passphrase: Option<&Secret>) -> Result<Secret, Error> {
        match (self, passphrase) {
            (Self::None { text }, None) => Ok(text.clone()),
            (
                Self::Passphrase {
                    argon2id,
                    salt,
                    nonce,
                    ciphertext,
                },
                Some(passphrase),
            ) => {
                let key = key(
                    passphrase,
                    &hex::decode(salt).map_err(|_| Error::KeyDerivation)?,
                    *argon2id,
                )?;
                decrypt(&key, nonce, ciphertext, label).ok_or(Error::WrongPassphrase)
            }
            // Whoever can write the store, and lacks the passphrase, must not be able to put plain keys in.
            _ => Err(Error::WrongPassphrase),
        }
    }

    /// As [`Guarded::open`], also for a document that a key service guards.
    pub async fn open_by(
        &self,
        kms: Option<&dyn Kms>,
        label: &str,
        passphrase: Option<&Secret>,
    ) -> Result<Secret, Error> {
        let (
            Self::Kms {
                key,
                wrapped,
                nonce,
                ciphertext,
            },
            None,
        ) = (self, passphrase)
        else {
            return self.open(label, passphrase);
        };
        let failed = |cause: &str| Error::Kms(key.clone(), cause.into());
        let kms = kms.ok_or_else(|| failed("this Windlass was built without its cloud"))?;
        let own = kms
            .unwrap(key, &BASE64_STANDARD.decode(wrapped).unwrap_or_default())
            .await
            .map_err(|cause| failed(&cause))?;
        decrypt(&own, nonce, ciphertext, label).ok_or_else(|| failed("the document is damaged"))
    }
}

/// Returns the nonce and the ciphertext.
fn encrypt(key: &[u8], text: &Secret, label: &str) -> Option<(String, String)> {
    let (nonce, mut bytes) = (random(), text.expose().as_bytes().to_vec());
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).ok()?);
    key.seal_in_place_append_tag(
        Nonce::assume_unique_for_key(nonce),
        Aad::from(label),
        &mut bytes,
    )
    .ok()?;
    Some((hex::encode(nonce), BASE64_STANDARD.encode(bytes)))
}

fn decrypt(key: &[u8], nonce: &str, ciphertext: &str, label: &str) -> Option<Secret> {
    let (key, mut bytes) = (
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).ok()?),
        BASE64_STANDARD.decode(ciphertext).ok()?,
    );
    let nonce = Nonce::try_assume_unique_for_key(&hex::decode(nonce).ok()?).ok()?;
    String::from_utf8(
        key.open_in_place(nonce, Aad::from(label), &mut bytes)
            .ok()?
            .to_vec(),
    )
    .ok()
    .map(Secret::new)
}

fn key(passphrase: &Secret, salt: &[u8], cost: Cost) -> Result<[u8; 32], Error> {
    let params = Params::new(cost.memory_kib, cost.passes, cost.lanes, None)
        .ok()
        .filter(|_| cost.memory_kib <= 4 << 20 && cost.passes <= 64);
    let mut key = [0; 32];
    let argon2 = Argon2::new(
        Algorithm::Argon2id,
        Version::V0x13,
        params.ok_or(Error::KeyDerivation)?,
    );
    argon2
        .hash_password_into(passphrase.expose().as_bytes(), salt, &mut key)
        .map_err(|_| Error::KeyDerivation)?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_passphrase_and_the_label_open_it() {
        let secret = |text: &str| Secret::new(text.into());
        let sealed = Guarded::seal(secret("the key"), "a", Some(&secret("right"))).unwrap();
        assert!(!serde_json::to_string(&sealed).unwrap().contains("the key"));
        assert_eq!(
            sealed.open("a", Some(&secret("right"))).unwrap(),
            secret("the key")
        );
        for (label, passphrase) in [
            ("a", Some(secret("wrong"))),
            ("b", Some(secret("right"))),
            ("a", None),
        ] {
            assert!(matches!(
                sealed.open(label, passphrase.as_ref()),
                Err(Error::WrongPassphrase)
            ));
        }
    }
}
