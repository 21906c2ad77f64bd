//! Keys, and what a certificate says.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use rcgen::KeyPair;
use serde::{Deserialize, Serialize};
use windlass_spec::Secret;
use x509_parser::extensions::GeneralName;

use crate::Error;

/// A private key, as PKCS #8 in PEM.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrivateKey(Secret);

impl PrivateKey {
    /// An ECDSA P-256 key.
    pub fn generate() -> Result<Self, Error> {
        Ok(Self::from_pem(KeyPair::generate()?.serialize_pem()))
    }

    pub fn from_pem(pem: String) -> Self {
        Self(Secret::new(pem))
    }

    pub fn expose(&self) -> &str {
        self.0.expose()
    }

    /// The public key, in PEM.
    pub fn public(&self) -> Result<String, Error> {
        Ok(self.pair()?.public_key_pem())
    }

    pub(crate) fn pair(&self) -> Result<KeyPair, Error> {
        Ok(KeyPair::from_pem(self.expose())?)
    }
}

/// A certificate with its key.
#[derive(Debug, Clone)]
pub struct Credential {
    pub certificate: String,
    pub key: PrivateKey,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Facts {
    pub common_name: String,
    pub addresses: Vec<IpAddr>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The subject's public key, as a DER `SubjectPublicKeyInfo`.
    public_key: Vec<u8>,
}

impl Facts {
    pub fn from_pem(pem: &str) -> Result<Self, Error> {
        Self::from_der(&pem_contents(pem).ok_or(Error::NotCertificate)?)
    }

    pub fn from_der(der: &[u8]) -> Result<Self, Error> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).map_err(|_| Error::NotCertificate)?;
        let time =
            |time: x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp()).map_err(|_| Error::Lifetime);
        let names = certificate.subject_alternative_name().ok().flatten();
        let address = |name: &GeneralName| match name {
            GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(*bytes).ok().map(IpAddr::from),
            _ => None,
        };
        let common_name = certificate.subject().iter_common_name().find_map(|name| name.as_str().ok());
        Ok(Self {
            common_name: common_name.unwrap_or_default().to_owned(),
            addresses: names.iter().flat_map(|names| &names.value.general_names).filter_map(address).collect(),
            not_before: time(certificate.validity().not_before)?,
            not_after: time(certificate.validity().not_after)?,
            public_key: certificate.public_key().raw.to_vec(),
        })
    }

    pub fn lifetime(&self) -> SignedDuration {
        self.not_after.duration_since(self.not_before)
    }

    /// Whether two thirds of its life are over.
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.not_after.duration_since(now) < self.lifetime() / 3
    }

    pub fn is_for(&self, public_key_pem: &str) -> bool {
        pem_contents(public_key_pem).is_some_and(|der| der == self.public_key)
    }
}

fn pem_contents(pem: &str) -> Option<Vec<u8>> {
    x509_parser::pem::parse_x509_pem(pem.as_bytes()).ok().map(|(_, pem)| pem.contents)
}
