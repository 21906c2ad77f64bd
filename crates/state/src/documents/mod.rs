//! Every document of a cluster's state, and its key.

pub mod audit;
pub mod backups;
pub mod checkpoint;
pub mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::Ipv4Addr;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_pki::{DroppedKeys, Guarded, JoinToken, Rotated};
use windlass_plan::etcd;
pub use windlass_plan::revisions::{ActiveRevisions, AgentBuild, HeldAddons};
use windlass_plan::roll::Mark;
use windlass_spec::{ClusterId, Lockfile, NodeConfig, Revision, Role, Secret, SecretName};

use crate::{Error, Key, Prefix, StoredManifest};

pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const LOCK: &str = "lock.json";
pub(crate) const INVENTORY: &str = "inventory.json";
pub(crate) const APPLIED: &str = "applied.json";
pub(crate) const LEASE: &str = "lease.json";

pub fn manifest() -> Key<StoredManifest> {
    Key::new(MANIFEST)
}

pub fn lock() -> Key<Lockfile> {
    Key::new(LOCK)
}

/// A second copy of the lock, without which nothing could prove which resources are the cluster's.
pub fn lock_copy() -> Key<Lockfile> {
    Key::new("history/lock.json")
}

/// The lock, which is absent only if the cluster was never applied.
pub async fn stored_lock(state: &Prefix) -> Result<Option<Lockfile>, Error> {
    if let Some(lock) = state.read(&lock()).await? {
        return Ok(Some(lock));
    }
    // Only an apply writes these, and only after the lock. A deletion removes them before it.
    let applied = [
        "publication.json",
        "proposal.json",
        "terraform.json",
        "hosts.json",
        APPLIED,
    ];
    let entries = state.list().await?;
    let mut was_applied = entries
        .iter()
        .any(|entry| applied.contains(&entry.as_str()));
    for (folder, name) in [
        ("discovery/", "trust.json"),
        ("private/", "tofu.json"),
        ("history/", LOCK),
    ] {
        if !was_applied && entries.iter().any(|entry| entry == folder) {
            was_applied = state.bytes(&format!("{folder}{name}")).await?.is_some();
        }
    }
    // An apply that runs meanwhile may have written the lock since the first read.
    match was_applied {
        true => state
            .read(&lock())
            .await?
            .map(Some)
            .ok_or_else(|| Error::LockMissing(state.place(&lock()))),
        false => Ok(None),
    }
}

/// The manifest's documents as they were applied last.
pub fn applied() -> Key<Vec<Value>> {
    Key::new(APPLIED)
}

/// Where each private document is. It holds nothing private itself, so a preview needs no key.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Inventory {
    pub keyring: Option<Item>,
    /// The certificates of the keyring's cluster authority, the one that signs first.
    pub authority: Option<String>,
    /// Those that rotations have dropped.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub former_authorities: String,
    /// The fingerprints of the service-account keys that rotations have dropped.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub former_service_account_keys: BTreeSet<Revision>,
    /// It changes together with the keyring.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation: Option<Rotation>,
    /// Each secret's versions, oldest first. A node keeps the one that its config names.
    pub secrets: BTreeMap<SecretName, Vec<Item>>,
    /// Copies that are no longer used, and may not be removed yet.
    pub retired: Vec<Item>,
    /// Copies that are being written. They are listed first, so that a killed command leaves none that nothing names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<Item>,
    /// The stamp of the last checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stamp: Option<checkpoint::Stamp>,
    /// A deletion has begun to remove the state, so its documents are missing on purpose.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_being_erased: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    pub of: Rotated,
    /// The stage that the keyring is in, and the nodes may not have reached.
    pub stage: RotationStage,
    /// By the API's clock. Pods from before have what this stage replaces.
    pub reached_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RotationStage {
    TrustBoth,
    Switch,
    DropOld,
}

impl std::fmt::Display for RotationStage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Inventory {
    /// Every certificate that the cluster's authority has had.
    pub fn all_authorities(&self) -> Option<String> {
        self.authority
            .as_ref()
            .map(|present| format!("{present}{}", self.former_authorities))
    }

    pub fn dropped_keys(&self) -> DroppedKeys {
        DroppedKeys {
            ca_certificates: self.former_authorities.clone(),
            service_account_keys: self.former_service_account_keys.clone(),
        }
    }

    pub fn set_dropped_keys(&mut self, dropped: DroppedKeys) {
        self.former_authorities = dropped.ca_certificates;
        self.former_service_account_keys = dropped.service_account_keys;
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.keyring.iter().chain(self.secrets.values().flatten())
    }

    pub fn current_secrets(&self) -> BTreeMap<SecretName, Revision> {
        self.secrets
            .iter()
            .filter_map(|(name, versions)| Some((*name, versions.last()?.version.clone())))
            .collect()
    }
}

/// A private document that never changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    /// Random, and the same in every copy.
    pub version: Revision,
    /// Random for each copy, so that clusters of one name can share a store of keys.
    pub copy: Revision,
    /// Absent if it is with the rest of the state.
    pub store: Option<String>,
    pub has_passphrase: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kms_key: Option<String>,
}

pub fn inventory() -> Key<Inventory> {
    Key::new(INVENTORY)
}

pub fn private(item: &Item) -> Key<Guarded> {
    Key::new(format!("private/{}.json", item.copy))
}

/// `cluster` is `main` or `events`.
pub fn etcd(cluster: &str) -> Key<etcd::Record> {
    Key::new(format!("etcd/{cluster}.json"))
}

pub const ETCD_CLUSTERS: [&str; 2] = ["main", "events"];

/// The control planes' own copies, which the operator's command puts on the machines' side of things. They are plain,
/// unless a key service guards them.
pub mod handover {
    use super::*;

    /// The label of every guarded copy.
    pub const LABEL: &str = "handover";

    pub fn keyring() -> Key<Guarded> {
        Key::new("keyring.json")
    }

    pub fn secret(version: &Revision) -> Key<Guarded> {
        Key::new(format!("secrets/{version}.json"))
    }

    /// Written last: the revision of all that was handed over.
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
}

pub fn node_config(revision: &Revision) -> Key<NodeConfig> {
    Key::new(format!("configs/{revision}.json"))
}

/// The same document with every field, also those that only a newer Windlass knows.
pub fn node_config_as_published(revision: &Revision) -> Key<Value> {
    Key::new(node_config(revision).into_path())
}

pub fn addons(revision: &Revision) -> Key<Vec<Value>> {
    Key::new(format!("addons/{revision}.json"))
}

pub fn publication() -> Key<ActiveRevisions> {
    Key::new("publication.json")
}

/// What Terraform publishes. Its files may be older than a roll, so this never moves a pin.
pub fn proposal() -> Key<ActiveRevisions> {
    Key::new("proposal.json")
}

/// The publication that is in effect.
pub async fn published(state: &Prefix) -> Result<Option<ActiveRevisions>, Error> {
    let keys = (publication(), proposal());
    let (stored, proposed) = futures::try_join!(state.read(&keys.0), state.read(&keys.1))?;
    let Some(mut proposed) = proposed else {
        return Ok(stored);
    };
    proposed.proposal = Some(Revision::of(&proposed));
    Ok(Some(match stored {
        Some(stored) if stored.proposal == proposed.proposal => stored,
        stored => {
            proposed
                .pins
                .extend(stored.into_iter().flat_map(|stored| stored.pins));
            proposed
        }
    }))
}

pub async fn require_published(state: &Prefix) -> Result<ActiveRevisions, Error> {
    published(state)
        .await?
        .ok_or_else(|| Error::Missing(state.place(&publication())))
}

/// The addresses of the Terraform files that were written so far.
pub fn terraform<T>() -> Key<T> {
    Key::new("terraform.json")
}

/// `writer` is a node's name, after what its cloud puts in front.
pub fn report<T>(writer: &str) -> Key<T> {
    Key::new(format!("{writer}.json"))
}

pub async fn report_writers(reports: &Prefix) -> Result<Vec<String>, Error> {
    reports.names_ending(".json").await
}

/// An instance's right to be a node of this cluster.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRecord {
    pub group: String,
    pub role: Role,
    #[serde(rename = "standing")]
    pub join_state: JoinState,
    /// Set before a drain cordons the node, so that the cordon can be undone even if the command is killed.
    pub cordoned: bool,
    /// The config that the join service gave it, from which its Node gets its labels and taints.
    pub granted: Option<Revision>,
    /// Whether that has happened. A node must not be able to undo a taint that the operator adds later.
    pub registered: bool,
    /// A control plane's etcd member, which must be known until it has left.
    #[serde(default)]
    pub member: Option<String>,
    /// Rises with each machine of this name.
    #[serde(default)]
    pub generation: u32,
    #[serde(default)]
    pub mark: Option<Mark>,
    /// A surge node exists only while its group rolls.
    #[serde(default, rename = "isSpare")]
    pub is_surge: bool,
    /// The one address that a host's certificates may have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub address: Option<Ipv4Addr>,
}

impl NodeRecord {
    pub fn new(group: &str, role: Role, join_state: JoinState) -> Self {
        Self {
            group: group.into(),
            role,
            join_state,
            cordoned: false,
            granted: None,
            registered: false,
            member: None,
            generation: 0,
            mark: None,
            is_surge: false,
            address: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    tag = "name",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
pub enum JoinState {
    /// Nobody may join under this name. Control planes stay so, because they certify themselves.
    Closed,
    Invited {
        token: JoinToken,
        until: Timestamp,
    },
    /// The token is spent. Only the holder of these public keys, by credential, gets certificates.
    Joined {
        keys: BTreeMap<String, String>,
        proof: Secret,
    },
}

/// `instance` must be a DNS name.
pub fn admission(instance: &str) -> Key<NodeRecord> {
    Key::new(format!("private/admissions/{instance}.json"))
}

pub async fn admitted(state: &Prefix) -> Result<Vec<String>, Error> {
    state
        .below("private/admissions")
        .names_ending(".json")
        .await
}

pub async fn admissions(state: &Prefix) -> Result<BTreeMap<String, NodeRecord>, Error> {
    let read = async |name: String| {
        Ok::<_, Error>(state.read(&admission(&name)).await?.map(|own| (name, own)))
    };
    let all: Vec<_> = stream::iter(admitted(state).await?)
        .map(read)
        .buffered(32)
        .try_collect()
        .await?;
    Ok(all.into_iter().flatten().collect())
}

/// What a `--force` has set out to replace, so that the same command goes on with it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ForcedRoll {
    pub since: Timestamp,
    /// By instance.
    pub generations: BTreeMap<String, u32>,
}

pub fn forced_roll() -> Key<ForcedRoll> {
    Key::new("forced-roll.json")
}

/// A restore that has begun and not ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restore {
    pub backup: String,
    /// The epoch that starts from it.
    pub epoch: u32,
}

pub fn restore() -> Key<Restore> {
    Key::new("restore.json")
}

/// The keys under [`Prefix::discovery`]. Nothing here is secret from a worker.
pub mod discovery {
    use super::*;

    #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(rename_all = "camelCase")]
    pub struct Trust {
        pub cluster_id: ClusterId,
        /// The cluster authority's certificates, in PEM, the one that signs first.
        pub bundle: String,
    }

    pub fn trust() -> Key<Trust> {
        Key::new("trust.json")
    }

    /// Each control plane's address, by etcd member. Every control plane writes its own.
    pub fn control_planes() -> Key<BTreeMap<String, Ipv4Addr>> {
        Key::new("control-planes.json")
    }

    pub fn agent(sha256: &str) -> Key<File> {
        Key::new(format!("agents/{sha256}"))
    }

    #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(rename_all = "camelCase")]
    pub struct Image {
        /// Rises with each load, so that the newest image of a name wins on every node.
        pub sequence: u64,
        pub sha256: String,
        pub names: Vec<String>,
    }

    /// The images that every node loads, oldest first.
    pub fn images() -> Key<Vec<Image>> {
        Key::new("images.json")
    }

    /// A Service's port, to which every node sends requests during a rehearsal.
    #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
    #[serde(rename_all = "camelCase")]
    pub struct Probe {
        pub name: String,
        pub address: std::net::SocketAddr,
        /// Otherwise a connection is enough.
        pub is_http: bool,
    }

    pub fn probes() -> Key<Vec<Probe>> {
        Key::new("probes.json")
    }

    pub fn image(sha256: &str) -> Key<File> {
        Key::new(format!("images/{sha256}.tar"))
    }
}
