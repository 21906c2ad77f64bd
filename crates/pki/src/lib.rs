//! Authorities, certificates and kubeconfigs.

mod authority;
mod certificate;
mod keyring;
pub mod kubeconfig;
mod token;

pub use authority::{Authority, Profile, Usage, node_lifetime};
pub use certificate::{Credential, Facts, PrivateKey};
pub use keyring::Keyring;
pub use token::{JoinToken, random};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't make or read a key or certificate")]
    Crypto(#[from] rcgen::Error),
    #[error("not a PEM certificate")]
    NotCertificate,
    #[error("the certificate would end after the year 9999")]
    Lifetime,
}
