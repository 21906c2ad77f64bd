//! The checkpoint, which is the control planes' copy of the state. With it, a state that was rolled
//! back or has lost a document is noticed and repaired.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_spec::{ClusterId, Revision};

use super::Inventory;
use crate::{Key, file_names};

/// The path of the document that lists the SSH hosts of a cluster on `metal`.
pub const HOSTS: &str = "hosts.json";
/// The path of OpenTofu's state, for the platforms on which Windlass runs OpenTofu itself.
pub const OPENTOFU: &str = "private/tofu.json";

/// The documents that commands change and that can't be rebuilt by looking at the cluster. A
/// checkpoint also has the inventory and the keys. The inventory is the document that lists the
/// keyring and the secrets.
pub const DOCUMENTS: [&str; 8] = [
    file_names::MANIFEST,
    file_names::LOCKFILE,
    file_names::APPLIED,
    "publication.json",
    "proposal.json",
    "terraform.json",
    HOSTS,
    OPENTOFU,
];

/// Identifies one version of the state. The inventory, the recovery bundle and the control planes
/// each have a stamp, so they can be compared.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stamp {
    /// The serial rises with each checkpoint that differs from the one before.
    pub serial: u64,
    /// The hash of the checkpoint's contents.
    pub digest: Revision,
    /// The paths among [`DOCUMENTS`] that the state had.
    pub documents: Vec<String>,
}

impl Stamp {
    /// Whether a state with the stamp `other` is older than this one, or has diverged from it.
    pub fn is_ahead_of(&self, other: Option<&Self>) -> bool {
        other.is_none_or(|other| {
            self.serial > other.serial
                || (self.serial == other.serial && self.digest != other.digest)
        })
    }
}

/// A copy of the state. Its keys are encrypted just as they are in the state, and those in a
/// separate key store are only named.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    pub cluster_id: ClusterId,
    /// The inventory also carries the checkpoint's stamp.
    pub inventory: Inventory,
    /// The epoch of etcd, which each restore raises.
    pub epoch: u32,
    /// The data of [`DOCUMENTS`] and of the inventory's items, by path.
    pub documents: BTreeMap<String, Value>,
    /// The path and the data of recent node configs and addon lists, newest first.
    pub published: Vec<(String, Value)>,
}

impl Checkpoint {
    pub fn stamp(&self) -> Option<&Stamp> {
        self.inventory.stamp.as_ref()
    }

    pub fn is_ahead_of(&self, other: Option<&Stamp>) -> bool {
        self.stamp().is_some_and(|stamp| stamp.is_ahead_of(other))
    }
}

/// The key of the checkpoint, which is stored beside the control planes' copy of the keys.
pub fn key() -> Key<Checkpoint> {
    Key::new("checkpoint.json")
}

/// The key of the checkpoint's stamp. The stamp is stored beside the checkpoint and written after
/// it, so that a plan need not read the whole checkpoint.
pub fn stamp() -> Key<Stamp> {
    Key::new("stamp.json")
}

/// Where control planes return their checkpoint to the state.
///
/// On a cloud, restoring the bucket also rolls back the stored checkpoint. The control planes
/// notice that, and write the one from their own disks here, in a directory that their role may
/// write.
pub fn returned() -> Key<Checkpoint> {
    Key::new("etcd/returned-checkpoint.json")
}

/// The key of any document, to be read as untyped JSON.
pub fn document(path: &str) -> Key<Value> {
    Key::new(path)
}

/// Whether a recovery may write this path. A checkpoint comes from a machine, which must not be
/// able to make Windlass write anywhere else.
pub fn is_recoverable(path: &str) -> bool {
    let is_named_by_revision = |folder: &&str| {
        let name = path
            .strip_prefix(*folder)
            .and_then(|name| name.strip_suffix(".json"));
        name.is_some_and(|name| name.parse::<Revision>().is_ok())
    };
    DOCUMENTS.contains(&path)
        || ["configs/", "addons/", "private/"]
            .iter()
            .any(is_named_by_revision)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_ahead_of_an_earlier_one_and_of_a_fork() {
        let stamp = |serial, contents: &str| Stamp {
            serial,
            digest: Revision::of(&contents),
            documents: Vec::new(),
        };
        let second = stamp(2, "b");
        assert!(second.is_ahead_of(None) && second.is_ahead_of(Some(&stamp(1, "a"))));
        assert!(second.is_ahead_of(Some(&stamp(2, "fork"))));
        assert!(!second.is_ahead_of(Some(&second)) && !second.is_ahead_of(Some(&stamp(3, "c"))));
    }

    #[test]
    fn a_checkpoint_can_name_no_path_outside_the_state() {
        assert!(is_recoverable("lock.json") && is_recoverable("configs/0123456789abcdef.json"));
        for path in [
            "../other/lock.json",
            "configs/../../x.json",
            "/etc/passwd",
            "lease.json",
        ] {
            assert!(!is_recoverable(path), "{path}");
        }
    }
}
