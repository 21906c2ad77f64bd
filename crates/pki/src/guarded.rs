//! Private documents as they are stored: plain, or encrypted with a passphrase.

use argon2::{Algorithm, Argon2, Params, Version};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use windlass_spec::Secret;

use crate::{Error, random};

/// RFC 9106's choice for machines that can't spare 2 GiB.
const COST: Cost = Cost { memory_kib: 64 << 10, passes: 3, lanes: 4 };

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
        let Some(passphrase) = passphrase else { return Ok(Self::None { text }) };
        let (salt, nonce, mut bytes) = (random::<16>(), random(), text.expose().as_bytes().to_vec());
        let sealed = key(passphrase, &salt, COST)?.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(label),
            &mut bytes,
        );
        sealed.map_err(|_| Error::KeyDerivation)?;
        Ok(Self::Passphrase {
            argon2id: COST,
            salt: hex::encode(salt),
            nonce: hex::encode(nonce),
            ciphertext: BASE64_STANDARD.encode(bytes),
        })
    }

    pub fn open(&self, label: &str, passphrase: Option<&Secret>) -> Result<Secret, Error> {
        match (self, passphrase) {
            (Self::None { text }, None) => Ok(text.clone()),
            (Self::Passphrase { argon2id, salt, nonce, ciphertext }, Some(passphrase)) => {
                let key = key(passphrase, &hex::decode(salt).map_err(|_| Error::KeyDerivation)?, *argon2id)?;
                let open = || {
                    let (nonce, mut bytes) = (
                        Nonce::try_assume_unique_for_key(&hex::decode(nonce).ok()?).ok()?,
                        BASE64_STANDARD.decode(ciphertext).ok()?,
                    );
                    String::from_utf8(key.open_in_place(nonce, Aad::from(label), &mut bytes).ok()?.to_vec()).ok()
                };
                open().map(Secret::new).ok_or(Error::WrongPassphrase)
            }
            // Whoever can write the store, and lacks the passphrase, must not be able to put plain keys in.
            _ => Err(Error::WrongPassphrase),
        }
    }
}

fn key(passphrase: &Secret, salt: &[u8], cost: Cost) -> Result<LessSafeKey, Error> {
    let params = Params::new(cost.memory_kib, cost.passes, cost.lanes, None)
        .ok()
        .filter(|_| cost.memory_kib <= 4 << 20 && cost.passes <= 64);
    let mut key = [0; 32];
    let argon2 = Argon2::new(Algorithm::Argon2id, Version::V0x13, params.ok_or(Error::KeyDerivation)?);
    argon2.hash_password_into(passphrase.expose().as_bytes(), salt, &mut key).map_err(|_| Error::KeyDerivation)?;
    Ok(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).map_err(|_| Error::KeyDerivation)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_passphrase_and_the_label_open_it() {
        let secret = |text: &str| Secret::new(text.into());
        let sealed = Guarded::seal(secret("the key"), "a", Some(&secret("right"))).unwrap();
        assert!(!serde_json::to_string(&sealed).unwrap().contains("the key"));
        assert_eq!(sealed.open("a", Some(&secret("right"))).unwrap(), secret("the key"));
        for (label, passphrase) in [("a", Some(secret("wrong"))), ("b", Some(secret("right"))), ("a", None)] {
            assert!(matches!(sealed.open(label, passphrase.as_ref()), Err(Error::WrongPassphrase)));
        }
    }
}
