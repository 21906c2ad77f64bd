//! Finding, taking, storing and checking backups of etcd.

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
pub(crate) use self::create::backup_on;
pub use self::create::{fetch_backups, take_backup};
pub(crate) use self::deletion::{erase_backups, leave_kit, namesakes};
pub(crate) use self::freshness::last_backup;
pub(crate) use self::recovery_bundle::{
    encryption_config_for, keep_kit, keyring_of, keys_for, open_kept, require_kit,
    require_kit_replaceable,
};
pub(crate) use self::stores::hold_for_restore;
pub use self::stores::{ListedBackup, backups, find_backup};
pub(crate) use self::transfer::{copy_backup, fetch_backup, store_backups, stranded_backups};
pub use self::verify::{Verified, verify_backup};
