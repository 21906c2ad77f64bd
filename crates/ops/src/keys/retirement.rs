//! Replacing the keyring, and removing the copies of private documents that are no longer in use.

use anyhow::Result;
use windlass_pki::Keyring;
use windlass_state::Lease;
use windlass_state::documents::Inventory;

use crate::backup::keep_kit;
use crate::keystore::{change_inventory, remove_item, switch_keyring};
use crate::session::Session;

/// Makes `keyring` the cluster's, in one write with whatever else `change` does to the inventory.
pub(crate) async fn replace_keyring(
    session: &Session,
    keyring: &Keyring,
    lease: &Lease,
    change: impl Fn(&mut Inventory),
) -> Result<()> {
    let mut dropped = crate::keystore::inventory(session).await?.dropped_keys();
    dropped.record(&crate::keystore::keyring(session).await?, keyring);
    switch_keyring(session, keyring, lease, |inventory| {
        inventory.set_dropped_keys(dropped.clone());
        change(inventory);
    })
    .await?;
    remove_retired(session).await
}

pub(crate) async fn remove_retired(session: &Session) -> Result<()> {
    let mut inventory = crate::keystore::inventory(session).await?;
    if !inventory.pending.is_empty() {
        change_inventory(session, |inventory| {
            inventory.retired.append(&mut inventory.pending)
        })
        .await?;
        inventory = crate::keystore::inventory(session).await?;
    }
    let retired = inventory.retired;
    // The backups must name the new copies before the old ones go.
    if !retired.is_empty() {
        keep_kit(session).await?;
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
