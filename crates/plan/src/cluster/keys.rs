//! How the keys, and the control planes' copy of them, appear in a plan. No key is ever part of
//! one.
//!
//! A key sync is the step that copies the cluster's keys and secrets to where the control planes
//! read them.

use serde_json::{Value, json};
use windlass_spec::{Lockfile, Revision};

use crate::revisions::ActiveRevisions;

/// What a key sync copies to the control planes, by version.
#[derive(Debug, Clone, Default)]
pub struct SyncedKeys {
    /// The version of the keyring and of each secret, with the KMS key that encrypts it.
    pub versions: Vec<(Revision, Option<String>)>,
    /// How many restores etcd has been through. After a restore raises this number, the next sync
    /// also brings the backup to the control planes.
    pub etcd_epoch: u32,
    /// Whether the sync also copies the cluster's state, for machines that can't reach the state
    /// store.
    pub includes_state: bool,
}

impl SyncedKeys {
    /// Returns the receipt of a sync: a hash that changes whenever there is something new to copy.
    /// Each sync stores its receipt for the next plan to compare with, so the way it is computed
    /// must not change.
    pub fn receipt(&self, lockfile: &Lockfile, active: Option<&ActiveRevisions>) -> Revision {
        let state = self.includes_state.then_some((lockfile, active));
        Revision::of(&(&self.versions, self.etcd_epoch, state))
    }
}

/// The properties of the resource `keys`: where the keyring is stored, and what encrypts it.
pub fn key_properties(store: Option<&str>, kms_key: Option<&str>, has_passphrase: bool) -> Value {
    let encryption = kms_key.or(has_passphrase.then_some("passphrase"));
    json!({ "keyStore": store, "keyEncryption": encryption })
}
