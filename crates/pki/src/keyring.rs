//! The keys that a cluster keeps for its whole life.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use serde::{Deserialize, Serialize};
use windlass_spec::Secret;

use crate::{Authority, Error, PrivateKey, random};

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
    pub encryption: Secret,
}

impl Keyring {
    pub fn generate(now: Timestamp) -> Result<Self, Error> {
        let service_account = KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048)?;
        Ok(Self {
            cluster: Authority::generate("kubernetes-ca", now)?,
            etcd: Authority::generate("etcd-ca", now)?,
            front_proxy: Authority::generate("front-proxy-ca", now)?,
            service_account: PrivateKey::from_pem(service_account.serialize_pem()),
            encryption: Secret::new(BASE64_STANDARD.encode(random::<32>())),
        })
    }
}
