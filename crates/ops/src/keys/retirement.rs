//! Replacing the keyring, and removing the copies of private documents that are no longer in use.
//!
//! The *private documents* are the keyring and the secrets. The *inventory* is the state's list of
//! the stored copies of the cluster's keyring and secrets. Each copy is an `Item`. A copy is
//! *pending* while it is being written, and *retired* once it is out of use and has yet to be
//! deleted.

use anyhow::Result;
use windlass_pki::Keyring;
use windlass_state::Lease;
use windlass_state::documents::Inventory;

use crate::backup::save_recovery_bundle;
use crate::keystore::{change_inventory, remove_item, switch_keyring};
use crate::session::Session;

/// Replaces the cluster's keyring. `change` is applied to the inventory in the same write.
pub(crate) async fn replace_keyring(
    session: &Session,
    keyring: &Keyring,
    lease: &Lease,
    change: impl Fn(&mut Inventory),
) -> Result<()> {
    // The keys that are dropped on purpose are recorded, so that an older copy which still has them
    // is not taken for a newer one.
    let mut dropped = crate::keystore::key_inventory(session)
        .await?
        .dropped_keys();
    dropped.record(&crate::keystore::keyring(session).await?, keyring);
    switch_keyring(session, keyring, lease, |inventory| {
        inventory.set_dropped_keys(dropped.clone());
        change(inventory);
    })
    .await?;
    remove_retired(session).await
}

/// Deletes the retired copies, and the pending ones that an interrupted command left behind.
pub(crate) async fn remove_retired(session: &Session) -> Result<()> {
    let mut inventory = crate::keystore::key_inventory(session).await?;
    if !inventory.pending.is_empty() {
        change_inventory(session, |inventory| {
            inventory.retired.append(&mut inventory.pending)
        })
        .await?;
        inventory = crate::keystore::key_inventory(session).await?;
    }
    let retired = inventory.retired;
    // The recovery bundle must name the new copies before the old ones are deleted.
    if !retired.is_empty() {
        save_recovery_bundle(session).await?;
    }
    for item in retired {
        remove_item(session, &item).await?;
        change_inventory(session, |inventory| {
            inventory.retired.retain(|other| *other != item)
        })
        .await?;
    }
    Ok(())
}
