//! How the keys, and the control planes' copy of them, appear in a plan. No key is ever part of
//! one.

use serde_json::{Value, json};
use windlass_spec::{Lockfile, Revision};

use crate::revisions::ActiveRevisions;

/// What a key sync copies to the control planes, by version.
#[derive(Debug, Clone, Default)]
pub struct SyncedKeys {
    /// The version of the keyring and of each secret, with the KMS key that encrypts it.
    pub versions: Vec<(Revision, Option<String>)>,
    /// A restore begins a new epoch, and the sync then brings the backup to the control planes.
    pub etcd_epoch: u32,
    /// Machines that can't reach the store are also sent a copy of the state.
    pub includes_state: bool,
}

impl SyncedKeys {
    /// A hash that changes whenever there is something new to copy. It is stored, so its form must
    /// not change.
    pub fn receipt(&self, lock: &Lockfile, active: Option<&ActiveRevisions>) -> Revision {
        let state = self.includes_state.then_some((lock, active));
        Revision::of(&(&self.versions, self.etcd_epoch, state))
    }
}

/// The properties of the resource `keys`: where the keyring is stored, and what encrypts it.
pub fn key_properties(store: Option<&str>, kms_key: Option<&str>, has_passphrase: bool) -> Value {
    let encryption = kms_key.or(has_passphrase.then_some("passphrase"));
    json!({ "keyStore": store, "keyEncryption": encryption })
}
