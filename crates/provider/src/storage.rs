//! Where the machines of a self-hosted cluster find its state and keys.
//!
//! A [`Prefix`] is a directory in a store.

use windlass_plan::{ResourceId, ResourceKind};
use windlass_spec::{ClusterName, Lockfile};
use windlass_state::{Prefix, Store};

use crate::context::ProviderContext;

pub trait Storage {
    fn node_storage(&self, lockfile: &Lockfile) -> NodeStorage;
}

/// The locations that the machines read from and write to.
pub struct NodeStorage {
    /// The machines' copy of the state, if they can't reach the state store. What they write is
    /// then only in this copy.
    pub copy: Option<Prefix>,
    /// The control planes' copy of the keys and secrets.
    pub keys: Prefix,
    /// Where the control planes write their backups. This is the backup store itself if they can
    /// reach it.
    pub backups: Prefix,
    /// Where the command collects the backups of control planes that can't reach the backup store,
    /// or could not earlier.
    pub outbox: Prefix,
    /// Where every node may put a diagnostic dump.
    pub dumps: Prefix,
    pub holder: StorageHolder,
}

/// The resource that holds the machines' copy of the state and the keys. A plan creates that
/// resource before it copies the keys into it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StorageHolder {
    /// The state store itself holds the keys, so the plan has nothing to create.
    StateStore,
    Resource(ResourceId),
    /// Every resource of this kind has a copy.
    EveryResourceOf(ResourceKind),
}

impl NodeStorage {
    /// Returns whether `resource` holds this storage.
    pub fn is_in(&self, resource: &ResourceId) -> bool {
        match &self.holder {
            StorageHolder::StateStore => false,
            StorageHolder::Resource(holder) => holder == resource,
            StorageHolder::EveryResourceOf(kind) => *kind == resource.kind,
        }
    }
}

/// The storage of a cloud whose machines can reach the state store.
pub struct StateStoreStorage {
    store: Store,
    name: ClusterName,
}

impl StateStoreStorage {
    pub fn new(context: &ProviderContext) -> Self {
        Self {
            store: context.store.clone(),
            name: context.name.clone(),
        }
    }
}

impl Storage for StateStoreStorage {
    fn node_storage(&self, lockfile: &Lockfile) -> NodeStorage {
        node_storage_in_store(&self.store, &self.name, lockfile)
    }
}

/// Returns the locations that machines use if they can reach the state store.
pub fn node_storage_in_store(
    store: &Store,
    name: &ClusterName,
    lockfile: &Lockfile,
) -> NodeStorage {
    let state = store.cluster(name);
    let backup_store = lockfile
        .backup_store
        .as_ref()
        .and_then(|location| store.open_other(location).ok());
    let backups = backup_store.as_ref().unwrap_or(store).backups_of(name);
    NodeStorage {
        copy: None,
        keys: state.below("private/handover"),
        outbox: backups.clone(),
        backups,
        dumps: state.below("dumps"),
        holder: StorageHolder::StateStore,
    }
}
