//! A cluster's keys, and the three stages by which each is rotated: trust both, switch, drop the old.

use std::collections::BTreeSet;
use std::mem;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use serde::{Deserialize, Serialize};
use windlass_spec::{Revision, Secret};

use crate::{Authority, Error, PrivateKey, random};

const AUTHORITIES: [&str; 3] = ["kubernetes-ca", "etcd-ca", "front-proxy-ca"];

/// The authorities are separate, because each of etcd and the aggregated APIs trusts every client of its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Keyring {
    pub cluster: Authority,
    pub etcd: Authority,
    pub front_proxy: Authority,
    /// RSA, which every verifier of OIDC tokens accepts.
    pub service_account: PrivateKey,
    /// Encrypts Secrets in etcd: 32 bytes, in Base64.
    encryption: Secret,
    #[serde(default = "first_name")]
    encryption_name: String,
    /// During a rotation, those that are trusted and do not sign.
    #[serde(default)]
    other_authorities: Option<[Authority; 3]>,
    #[serde(default)]
    other_service_account: Option<PrivateKey>,
    /// The keys that API servers only decrypt with.
    #[serde(default)]
    readers: Vec<EncryptionKey>,
    /// The keys that only backups need.
    #[serde(default)]
    retired: Vec<EncryptionKey>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncryptionKey {
    pub name: String,
    pub secret: Secret,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rotated {
    Ca,
    ServiceAccountKey,
    EncryptionKey,
}

impl std::fmt::Display for Rotated {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl EncryptionKey {
    /// Names are not unique between clusters.
    pub fn fingerprint(&self) -> Revision {
        Revision::of(&("encryption key", &self.secret))
    }
}

fn first_name() -> String {
    "windlass-1".into()
}

fn new_secret() -> Secret {
    Secret::new(BASE64_STANDARD.encode(random::<32>()))
}

fn new_service_account() -> Result<PrivateKey, Error> {
    Ok(PrivateKey::from_pem(
        KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048)?.serialize_pem(),
    ))
}

fn new_authorities(suffix: &str, now: Timestamp) -> Result<[Authority; 3], Error> {
    let [a, b, c] = AUTHORITIES.map(|name| Authority::generate(&format!("{name}{suffix}"), now));
    Ok([a?, b?, c?])
}

impl Keyring {
    pub fn generate(now: Timestamp) -> Result<Self, Error> {
        let [cluster, etcd, front_proxy] = new_authorities("", now)?;
        Ok(Self {
            cluster,
            etcd,
            front_proxy,
            service_account: new_service_account()?,
            encryption: new_secret(),
            encryption_name: first_name(),
            other_authorities: None,
            other_service_account: None,
            readers: Vec::new(),
            retired: Vec::new(),
        })
    }

    /// The certificates to trust for the cluster, etcd and the front proxy, each with the one that signs first.
    pub fn bundles(&self) -> [String; 3] {
        let other = |index: usize| {
            self.other_authorities
                .as_ref()
                .map_or("", |others| &others[index].certificate)
        };
        let own = [&self.cluster, &self.etcd, &self.front_proxy];
        std::array::from_fn(|index| format!("{}{}", own[index].certificate, other(index)))
    }

    pub fn bundle(&self) -> String {
        let [cluster, ..] = self.bundles();
        cluster
    }

    /// The public keys whose tokens are accepted, in PEM.
    pub fn token_verifiers(&self) -> Result<String, Error> {
        [&self.service_account]
            .into_iter()
            .chain(&self.other_service_account)
            .map(PrivateKey::public)
            .collect()
    }

    /// The first encrypts.
    pub fn encryption_keys(&self) -> Vec<EncryptionKey> {
        let first = EncryptionKey {
            name: self.encryption_name.clone(),
            secret: self.encryption.clone(),
        };
        [first].into_iter().chain(self.readers.clone()).collect()
    }

    /// Those that it has ever had.
    pub(crate) fn all_encryption_keys(&self) -> Vec<EncryptionKey> {
        [self.encryption_keys(), self.retired.clone()].concat()
    }

    pub fn find_encryption_key(&self, fingerprint: &Revision) -> Option<EncryptionKey> {
        self.all_encryption_keys()
            .into_iter()
            .find(|key| key.fingerprint() == *fingerprint)
    }

    /// Adds the encryption keys that only `other` has. API servers decrypt with them, since etcd may hold their data.
    pub fn keep_encryption_keys_of(&mut self, other: &Self) {
        let known = self.all_encryption_keys();
        other
            .all_encryption_keys()
            .into_iter()
            .filter(|key| !known.contains(key))
            .for_each(|key| self.read_with(key));
    }

    pub(crate) fn ca_certificates(&self) -> Vec<&str> {
        let other = self.other_authorities.as_ref().map(|[cluster, ..]| cluster);
        [&self.cluster]
            .into_iter()
            .chain(other)
            .map(|ca| ca.certificate.as_str())
            .collect()
    }

    pub(crate) fn service_account_fingerprints(&self) -> BTreeSet<Revision> {
        let keys = [&self.service_account]
            .into_iter()
            .chain(&self.other_service_account);
        keys.map(|key| Revision::of(&("service-account key", key)))
            .collect()
    }

    /// The signing key of which it has two, because a rotation is under way.
    pub fn rotating(&self) -> Option<Rotated> {
        let ca = self.other_authorities.as_ref().map(|_| Rotated::Ca);
        ca.or(self
            .other_service_account
            .as_ref()
            .map(|_| Rotated::ServiceAccountKey))
    }

    /// Has API servers decrypt with this key too, until the next rotation.
    pub fn read_with(&mut self, key: EncryptionKey) {
        if !self.encryption_keys().contains(&key) {
            self.readers.push(key);
        }
    }

    pub fn trust_next(&mut self, what: Rotated, now: Timestamp) -> Result<(), Error> {
        let suffix = Revision::from_random(random());
        match what {
            Rotated::Ca => {
                self.other_authorities = Some(new_authorities(&format!("-{suffix}"), now)?)
            }
            Rotated::ServiceAccountKey => self.other_service_account = Some(new_service_account()?),
            Rotated::EncryptionKey => self.readers.insert(
                0,
                EncryptionKey {
                    name: format!("windlass-{suffix}"),
                    secret: new_secret(),
                },
            ),
        }
        Ok(())
    }

    pub fn switch(&mut self, what: Rotated) {
        match (
            what,
            &mut self.other_authorities,
            &mut self.other_service_account,
            self.readers.first_mut(),
        ) {
            (Rotated::Ca, Some(others), ..) => {
                let own = [&mut self.cluster, &mut self.etcd, &mut self.front_proxy];
                own.into_iter()
                    .zip(others)
                    .for_each(|(own, other)| mem::swap(own, other));
            }
            (Rotated::ServiceAccountKey, _, Some(other), _) => {
                mem::swap(&mut self.service_account, other)
            }
            (Rotated::EncryptionKey, .., Some(other)) => {
                mem::swap(&mut self.encryption, &mut other.secret);
                mem::swap(&mut self.encryption_name, &mut other.name);
            }
            _ => {}
        }
    }

    pub fn drop_old(&mut self, what: Rotated) {
        match what {
            Rotated::Ca => self.other_authorities = None,
            Rotated::ServiceAccountKey => self.other_service_account = None,
            Rotated::EncryptionKey => self.retired.append(&mut self.readers),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stage_accepts_what_the_stages_beside_it_make() {
        for what in [
            Rotated::Ca,
            Rotated::ServiceAccountKey,
            Rotated::EncryptionKey,
        ] {
            let mut keyring = Keyring::generate(Timestamp::now()).unwrap();
            let mut stages = vec![keyring.clone()];
            keyring.trust_next(what, Timestamp::now()).unwrap();
            stages.push(keyring.clone());
            keyring.switch(what);
            stages.push(keyring.clone());
            keyring.drop_old(what);
            stages.push(keyring.clone());

            let accepts = |one: &Keyring, other: &Keyring| {
                let signers = [&other.cluster, &other.etcd, &other.front_proxy];
                one.bundles()
                    .iter()
                    .zip(signers)
                    .all(|(bundle, signer)| bundle.contains(&signer.certificate))
                    && one
                        .token_verifiers()
                        .unwrap()
                        .contains(&other.service_account.public().unwrap())
                    && one.encryption_keys().contains(&other.encryption_keys()[0])
            };
            assert!(
                stages
                    .array_windows()
                    .all(|[a, b]| accepts(a, b) && accepts(b, a)),
                "{what}"
            );
            assert!(!accepts(&keyring, &stages[0]), "{what}");
            assert!(
                keyring
                    .find_encryption_key(&stages[0].encryption_keys()[0].fingerprint())
                    .is_some()
            );
        }
    }
}
