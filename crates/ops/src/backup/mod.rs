//! Finding, taking, storing and checking backups of etcd.
//!
//! Backups are in the *backup store*, which is the state store unless `backupStore` names another.
//! Control planes that can't reach it put their backups in an *outbox*, from which the next command
//! copies them.

mod audit_logs;
mod create;
mod deletion;
mod freshness;
mod recovery_bundle;
mod stores;
mod transfer;
mod verify;

pub use self::audit_logs::read_audit_logs;
pub(crate) use self::audit_logs::{rescue_audit_log, store_audit_logs};
pub(crate) use self::create::{backup_on, fetch_backups, take_backup};
pub(crate) use self::deletion::{erase_backups, other_clusters_with_name, retire_recovery_bundle};
pub(crate) use self::freshness::last_backup;
pub(crate) use self::recovery_bundle::{
    encryption_config_for, keyring_in_bundle, keys_for, open_from_bundle, require_bundle,
    require_bundle_replaceable, save_recovery_bundle,
};
pub(crate) use self::stores::hold_for_restore;
pub use self::stores::{ListedBackup, backups, find_backup};
pub(crate) use self::transfer::{copy_backup, fetch_backup, store_backups, stranded_backups};
pub use self::verify::{Verified, verify_backup};
