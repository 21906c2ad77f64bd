//! The checkpoint, which is a copy of the state that the control planes hold.
//!
//! A state store can be rolled back, as when a bucket is restored from a backup. So each command
//! that changes the cluster leaves a checkpoint with the control planes, and the next command
//! compares the state with it before it changes anything. The comparison uses the *stamp*, which is
//! a rising serial number and a hash of the contents.

mod checks;
mod save;

pub(crate) use self::checks::{
    has_unknown_manifest, lost_documents, require_current_keys, require_current_state,
    require_synced_keys_replaceable, require_whole_state, returned_checkpoint, synced_keyring,
};
pub(crate) use self::save::{finish_with_checkpoint, raise_serial, save_checkpoint};
