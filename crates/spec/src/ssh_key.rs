//! OpenSSH public keys.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

use crate::names::InvalidValue;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SshKey {
    /// The key as it is written in a `.pub` file.
    line: String,
    /// The decoded Base64 part of that line.
    bytes: Vec<u8>,
}

impl SshKey {
    /// The key's MD5 fingerprint, which kOps shows as its id.
    pub fn fingerprint(&self) -> String {
        Md5::digest(&self.bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<Vec<_>>()
            .join(":")
    }
}

impl FromStr for SshKey {
    type Err = InvalidValue;

    /// Parses one line of a `.pub` file. An error never quotes the text, which may be a private
    /// key.
    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let line = text.trim();
        let mut words = line.split_whitespace();
        let algorithm = words.next().unwrap_or_default();
        let bytes = words
            .next()
            .and_then(|data| BASE64_STANDARD.decode(data).ok());
        // The data starts with the algorithm's name again, after its length.
        let is_key = |bytes: &Vec<u8>| {
            bytes
                .get(4..)
                .is_some_and(|rest| rest.starts_with(algorithm.as_bytes()))
        };
        match bytes.filter(is_key) {
            Some(bytes) if !line.contains('\n') => Ok(Self {
                line: line.into(),
                bytes,
            }),
            _ if text.contains("PRIVATE KEY") => Err(InvalidValue(
                "this is a private key; give its .pub file".into(),
            )),
            _ => Err(InvalidValue(
                "this is not one OpenSSH public key, such as \"ssh-ed25519 AAAA...\"".into(),
            )),
        }
    }
}

impl fmt::Display for SshKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.line)
    }
}
