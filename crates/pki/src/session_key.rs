//! A key that two parties agree on in public, for messages that pass through a store which others
//! can read.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::rand::SystemRandom;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::{Error, random};

/// One party's half of an X25519 exchange. It is used once and never stored.
pub struct KeyExchange {
    private_key: EphemeralPrivateKey,
    /// The public key to send to the other party, in hexadecimal.
    pub public_key: String,
}

impl KeyExchange {
    pub fn start() -> Result<Self, Error> {
        let private_key = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new())
            .map_err(|_| Error::Session)?;
        let public_key = hex::encode(
            private_key
                .compute_public_key()
                .map_err(|_| Error::Session)?,
        );
        Ok(Self {
            private_key,
            public_key,
        })
    }

    pub fn finish(self, peer_public_key: &str) -> Result<SessionKey, Error> {
        let peer = UnparsedPublicKey::new(
            &X25519,
            hex::decode(peer_public_key).map_err(|_| Error::Session)?,
        );
        agree_ephemeral(self.private_key, peer, Error::Session, |secret| {
            let material = Salt::new(HKDF_SHA256, b"windlass session").extract(secret);
            let key = material
                .expand(&[], &AES_256_GCM)
                .map_err(|_| Error::Session)?;
            Ok(SessionKey(LessSafeKey::new(UnboundKey::from(key))))
        })
    }
}

pub struct SessionKey(LessSafeKey);

impl SessionKey {
    /// Returns the nonce and the ciphertext in Base64. Decrypting them needs the same `label`.
    pub fn encrypt(&self, label: &str, mut message: Vec<u8>) -> Result<String, Error> {
        let nonce = random::<NONCE_LEN>();
        self.0
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(label),
                &mut message,
            )
            .map_err(|_| Error::Session)?;
        Ok(BASE64_STANDARD.encode([&nonce[..], &message].concat()))
    }

    pub fn decrypt(&self, label: &str, encrypted: &str) -> Result<Vec<u8>, Error> {
        let mut bytes = BASE64_STANDARD
            .decode(encrypted)
            .map_err(|_| Error::Session)?;
        let (nonce, ciphertext) = bytes
            .split_first_chunk_mut::<NONCE_LEN>()
            .ok_or(Error::Session)?;
        let message = self.0.open_in_place(
            Nonce::assume_unique_for_key(*nonce),
            Aad::from(label),
            ciphertext,
        );
        Ok(message.map_err(|_| Error::Session)?.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_other_party_opens_a_message_and_only_under_its_label() {
        let [first, second, third] = [(); 3].map(|()| KeyExchange::start().unwrap());
        let first_public_key = first.public_key.clone();
        let encrypted = first
            .finish(&second.public_key)
            .unwrap()
            .encrypt("1", b"text".to_vec())
            .unwrap();
        let key = second.finish(&first_public_key).unwrap();

        assert_eq!(key.decrypt("1", &encrypted).unwrap(), b"text");
        assert!(key.decrypt("2", &encrypted).is_err());
        assert!(key.decrypt("1", "").is_err());
        assert!(
            third
                .finish(&first_public_key)
                .unwrap()
                .decrypt("1", &encrypted)
                .is_err()
        );
    }
}
