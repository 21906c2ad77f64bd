//! The inventory, which names the copy of each private document that is in use.

use anyhow::{Result, ensure};
use windlass_state::documents;
use windlass_state::documents::{Inventory, Item};

use crate::session::Session;

pub(crate) async fn inventory(session: &Session) -> Result<Inventory> {
    Ok(session
        .state()
        .read(&documents::inventory())
        .await?
        .unwrap_or_default())
}

/// A copy that `change` puts to use must still be pending. Otherwise another command has begun to remove it.
pub(crate) async fn change_inventory(
    session: &Session,
    change: impl Fn(&mut Inventory),
) -> Result<()> {
    let mut is_overtaken = false;
    let changed = |stored: Option<Inventory>| {
        let before = stored.unwrap_or_default();
        let mut inventory = before.clone();
        change(&mut inventory);
        let in_use: Vec<Item> = inventory.items().cloned().collect();
        is_overtaken = in_use.iter().any(|new| {
            !before
                .items()
                .chain(&before.pending)
                .any(|item| item == new)
        });
        inventory.pending.retain(|item| !in_use.contains(item));
        (!is_overtaken).then_some(inventory)
    };
    session
        .state()
        .update(&documents::inventory(), changed)
        .await?;
    ensure!(
        !is_overtaken,
        "another command has changed the cluster's keys meanwhile\nhint: run the command again"
    );
    Ok(())
}
