//! Private documents as they are stored: in plain text, or encrypted with a passphrase or a KMS
//! key. A private document is a cluster's keyring, or one of its secrets.

use argon2::{Algorithm, Argon2, Params, Version};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use windlass_hint::Hinted;
use windlass_spec::Secret;

use crate::{Error, random};

/// The Argon2id parameters that RFC 9106 recommends for machines that can't spare 2 GiB.
const COST: Cost = Cost {
    memory_kib: 64 << 10,
    passes: 3,
    lanes: 4,
};

/// A keyring or a secret in its stored form. The variant is the kind of encryption.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "encryption", rename_all = "camelCase")]
pub enum PrivateDocument {
    None {
        text: Secret,
    },
    /// The text is encrypted with AES-256-GCM, under a key from Argon2id. The salt and the nonce
    /// are in hexadecimal, and the ciphertext is in Base64.
    Passphrase {
        argon2id: Cost,
        salt: String,
        nonce: String,
        ciphertext: String,
    },
    /// The text is encrypted with AES-256-GCM, under a random data key. `wrapped` is that data key,
    /// encrypted with the KMS key `key`.
    Kms {
        key: String,
        wrapped: String,
        nonce: String,
        ciphertext: String,
    },
}

/// A cloud's key management service, which encrypts a few bytes with a key that never leaves it.
#[async_trait::async_trait]
pub trait Kms: Send + Sync {
    async fn wrap(&self, key: &str, plain: &[u8]) -> Result<Vec<u8>, Hinted>;
    async fn unwrap(&self, key: &str, wrapped: &[u8]) -> Result<Vec<u8>, Hinted>;
}

/// The Argon2id parameters. They are stored with each document, so that the default can change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    memory_kib: u32,
    passes: u32,
    lanes: u32,
}

impl PrivateDocument {
    /// Encrypts `text` if there is a passphrase. `label` is bound to the ciphertext, so that one
    /// document can't be passed off as another.
    pub fn seal(text: Secret, label: &str, passphrase: Option<&Secret>) -> Result<Self, Error> {
        let Some(passphrase) = passphrase else {
            return Ok(Self::None { text });
        };
        let salt = random::<16>();
        let (nonce, ciphertext) = encrypt(&derive_key(passphrase, &salt, COST)?, &text, label)
            .ok_or(Error::KeyDerivation)?;
        Ok(Self::Passphrase {
            argon2id: COST,
            salt: hex::encode(salt),
            nonce,
            ciphertext,
        })
    }

    /// Encrypts `text` with a new data key, and that with the KMS key `key`.
    pub async fn seal_with_kms(
        kms: &dyn Kms,
        key: &str,
        text: Secret,
        label: &str,
    ) -> Result<Self, Error> {
        let data_key = random::<32>();
        let wrapped = BASE64_STANDARD.encode(kms.wrap(key, &data_key).await.map_err(|source| {
            Error::Kms {
                key: key.into(),
                source,
            }
        })?);
        let (nonce, ciphertext) = encrypt(&data_key, &text, label).ok_or(Error::KeyDerivation)?;
        Ok(Self::Kms {
            key: key.into(),
            wrapped,
            nonce,
            ciphertext,
        })
    }

    /// Decrypts a document that has a passphrase, or returns the text of a plain one.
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
                let key = derive_key(
                    passphrase,
                    &hex::decode(salt).map_err(|_| Error::KeyDerivation)?,
                    *argon2id,
                )?;
                decrypt(&key, nonce, ciphertext, label).ok_or(Error::WrongPassphrase)
            }
            // A plain document is refused if a passphrase is expected. Otherwise anybody who can
            // write to the store could substitute their own keys.
            _ => Err(Error::WrongPassphrase),
        }
    }

    /// Does what [`PrivateDocument::open`] does, and also decrypts a document that has a KMS key.
    pub async fn open_with_kms(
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
        let kms_error = |source| Error::Kms {
            key: key.clone(),
            source,
        };
        let failed = |cause: &str| kms_error(Hinted::new(cause, Vec::new()));
        let kms =
            kms.ok_or_else(|| failed("this build of Windlass has no support for that cloud"))?;
        let data_key = kms
            .unwrap(key, &BASE64_STANDARD.decode(wrapped).unwrap_or_default())
            .await
            .map_err(kms_error)?;
        decrypt(&data_key, nonce, ciphertext, label)
            .ok_or_else(|| failed("the document is damaged"))
    }
}

/// Returns the nonce and the ciphertext.
fn encrypt(key: &[u8], text: &Secret, label: &str) -> Option<(String, String)> {
    let nonce = random();
    let mut bytes = text.expose().as_bytes().to_vec();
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
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).ok()?);
    let mut bytes = BASE64_STANDARD.decode(ciphertext).ok()?;
    let nonce = Nonce::try_assume_unique_for_key(&hex::decode(nonce).ok()?).ok()?;
    String::from_utf8(
        key.open_in_place(nonce, Aad::from(label), &mut bytes)
            .ok()?
            .to_vec(),
    )
    .ok()
    .map(Secret::new)
}

/// Derives the key from a passphrase. The cost is capped, so that a damaged document can't exhaust
/// memory or time.
fn derive_key(passphrase: &Secret, salt: &[u8], cost: Cost) -> Result<[u8; 32], Error> {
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
        let sealed = PrivateDocument::seal(secret("the key"), "a", Some(&secret("right"))).unwrap();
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
