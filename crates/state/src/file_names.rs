//! The names of the files in a cluster's state that the store itself must recognise, such as to
//! erase them last, or to keep them out of its cache.

pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const LOCKFILE: &str = "lock.json";
pub(crate) const INVENTORY: &str = "inventory.json";
pub(crate) const APPLIED: &str = "applied.json";
pub(crate) const LEASE: &str = "lease.json";
