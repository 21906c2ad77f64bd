//! The state's second record of itself, which the control planes keep.
//!
//! A store can be put back in time, as when a bucket is restored. So each changing command leaves a
//! checkpoint with the control planes, and the next one compares the two before it changes anything.

mod checks;
mod save;

pub(crate) use self::checks::{
    handed_keyring, has_unknown_manifest, lost_documents, require_current_keys,
    require_current_state, require_handed_keys_replaceable, require_whole_state,
    returned_checkpoint,
};
pub(crate) use self::save::{finish_with_checkpoint, raise_serial, save_checkpoint};
