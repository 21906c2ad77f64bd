//! The control planes' copy of the keys, which the operator's command writes during the key sync.
//!
//! Machines can't ask for a passphrase, so these copies are encrypted with a KMS key or not at all.

use windlass_pki::PrivateDocument;
use windlass_spec::Revision;

use crate::{Error, Key, Prefix};

/// The associated data with which every copy is encrypted, so that no other encrypted document can
/// pass for one. Running agents expect this value, which is the key sync's former name.
pub const LABEL: &str = "handover";

pub fn keyring() -> Key<PrivateDocument> {
    Key::new("keyring.json")
}

pub fn secret(version: &Revision) -> Key<PrivateDocument> {
    Key::new(format!("secrets/{version}.json"))
}

/// The key of the receipt, which is the hash of everything that was synced. The receipt is written
/// last, so it proves that the sync finished.
pub fn receipt() -> Key<Revision> {
    Key::new("receipt.json")
}

pub async fn secret_versions(keys: &Prefix) -> Result<Vec<Revision>, Error> {
    Ok(keys
        .below("secrets")
        .list()
        .await?
        .iter()
        .filter_map(|name| name.strip_suffix(".json")?.parse().ok())
        .collect())
}
