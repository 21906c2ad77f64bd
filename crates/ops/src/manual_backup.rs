//! `windlass backup create` and `windlass backup fetch`.
//!
//! They are not in `backup`, because the checks that come with the lease use that module.

use anyhow::Result;
use windlass_state::documents::backups::Reason;
use windlass_state::{Lease, LeaseTerm};

use crate::backup::{ListedBackup, fetch_backups, find_backup, take_backup};
use crate::lease::leased;
use crate::manifest::stored;
use crate::session::Session;

/// Takes a backup of etcd under the cluster's lease, and stores it.
pub async fn create(session: &Session) -> Result<ListedBackup> {
    // No lease is taken for a cluster that does not exist.
    stored::manifest(session).await?;
    let take = async |lease: &Lease| Box::pin(take_backup(session, Reason::Manual, lease)).await;
    let id = leased(session, LeaseTerm::LONG, take).await?;
    find_backup(session, &id).await
}

/// Under the cluster's lease, stores the backups that are still only on the control planes, or
/// takes one if the cluster has none. Returns the IDs of the newly stored backups.
pub async fn fetch(session: &Session) -> Result<Vec<String>> {
    // No lease is taken for a cluster that does not exist.
    stored::manifest(session).await?;
    let fetch = async |lease: &Lease| Box::pin(fetch_backups(session, lease)).await;
    leased(session, LeaseTerm::LONG, fetch).await
}
