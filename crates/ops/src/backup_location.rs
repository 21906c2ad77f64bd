//! Finding a cluster's folder in a backup store, and the recovery bundles there.
//!
//! It is apart from `backup`, because the last copy of a lost manifest may be in a recovery bundle,
//! and backups need the manifest.

use anyhow::Result;
use windlass_spec::Lockfile;
use windlass_state::Prefix;
use windlass_state::documents::backups::{self, RecoveryBundle};

use crate::session::Session;

/// Without a `location`, the backups are in the state store.
pub(crate) fn backups_in(session: &Session, location: Option<&String>) -> Result<Prefix> {
    Ok(location
        .map_or(Ok(session.store.clone()), |location| {
            session.store.open_other(location)
        })?
        .backups_of(&session.name))
}

/// The cluster's kits that can be read now. One that can't is checked when it is about to be overwritten.
pub(crate) async fn kits_of(session: &Session, lock: &Lockfile) -> Result<Vec<RecoveryBundle>> {
    let mut kits = Vec::new();
    for location in [None].into_iter().chain(
        lock.backup_store
            .iter()
            .chain(&session.backup_store)
            .map(Some),
    ) {
        kits.extend(
            backups_in(session, location)?
                .read(&backups::kit(&lock.id))
                .await
                .ok()
                .flatten(),
        );
    }
    Ok(kits)
}
