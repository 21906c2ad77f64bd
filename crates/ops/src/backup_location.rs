//! Finding a cluster's directory in a backup store, and the recovery bundles there. A recovery
//! bundle is a copy of the cluster's manifest, lockfile and keys, which is stored beside its
//! backups.
//!
//! This is separate from `backup` to avoid an import cycle. `backup` needs `manifest`, and
//! `manifest` needs this module, because the last copy of a lost manifest may be in a recovery
//! bundle.

use anyhow::Result;
use windlass_spec::Lockfile;
use windlass_state::Prefix;
use windlass_state::documents::backups::{self, RecoveryBundle};

use crate::session::Session;

/// Returns the cluster's directory in the backup store at `location`, or else in the state store.
pub(crate) fn backups_in(session: &Session, location: Option<&String>) -> Result<Prefix> {
    let store = match location {
        Some(location) => session.store.open_other(location)?,
        None => session.store.clone(),
    };
    Ok(store.backups_of(&session.name))
}

/// Returns the copies of the cluster's recovery bundle that can be read now. An unreadable copy is
/// checked when it is about to be overwritten.
pub(crate) async fn bundles_of(
    session: &Session,
    lockfile: &Lockfile,
) -> Result<Vec<RecoveryBundle>> {
    let mut bundles = Vec::new();
    for location in [None].into_iter().chain(
        lockfile
            .backup_store
            .iter()
            .chain(&session.backup_store)
            .map(Some),
    ) {
        let store = backups_in(session, location)?;
        if let Ok(Some(bundle)) = store.read(&backups::bundle(&lockfile.id)).await {
            bundles.push(bundle);
        }
    }
    Ok(bundles)
}
