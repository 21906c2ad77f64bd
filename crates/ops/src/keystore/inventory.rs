//! The inventory, which is the state's list of the stored copies of the cluster's keyring and
//! secrets.
//!
//! Each copy is an `Item`. A copy is *pending* while it is being written, then in use, and finally
//! *retired* until it is deleted.

use anyhow::{Result, ensure};
use windlass_hint::hinted;
use windlass_state::documents;
use windlass_state::documents::{Inventory, Item};

use crate::session::Session;

/// Reads the inventory, or returns an empty one if none is stored yet.
pub(crate) async fn key_inventory(session: &Session) -> Result<Inventory> {
    Ok(session
        .state()
        .read(&documents::inventory())
        .await?
        .unwrap_or_default())
}

/// Applies `change` to the stored inventory.
///
/// A copy that `change` puts to use must still be pending. If it is not, another command has begun
/// to delete it, and this fails.
pub(crate) async fn change_inventory(
    session: &Session,
    change: impl Fn(&mut Inventory),
) -> Result<()> {
    let mut has_conflict = false;
    let changed = |stored: Option<Inventory>| {
        let before = stored.unwrap_or_default();
        let mut inventory = before.clone();
        change(&mut inventory);
        let in_use: Vec<Item> = inventory.items().cloned().collect();
        has_conflict = in_use.iter().any(|new| {
            !before
                .items()
                .chain(&before.pending)
                .any(|item| item == new)
        });
        inventory.pending.retain(|item| !in_use.contains(item));
        if has_conflict { None } else { Some(inventory) }
    };
    session
        .state()
        .update(&documents::inventory(), changed)
        .await?;
    ensure!(
        !has_conflict,
        hinted(
            "another command changed the cluster's keys while this one was running",
            "run the command again"
        )
    );
    Ok(())
}
