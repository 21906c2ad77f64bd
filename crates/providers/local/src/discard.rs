//! Deleting a local cluster whose state is lost.

use anyhow::{Result, ensure};
use windlass_provider::ProviderUi;
use windlass_spec::ClusterId;
use windlass_state::{Access, Store, documents};

use crate::layout::{FolderRecord, Layout, read_record};
use crate::request::{Operation, Request};
use crate::sudo;

/// Deletes the cluster's machines and data. Without `yes`, it only says what those are.
pub async fn discard(id: &ClusterId, yes: bool, access: Access, ui: &dyn ProviderUi) -> Result<()> {
    let layout = Layout::new(id);
    ensure!(
        layout.home.exists(),
        "there is no {}",
        layout.home.display()
    );
    if let Some(record) = read_record::<FolderRecord>(&layout.folder_record())? {
        let state = Store::open(&record.origin.store, access)?.cluster(&record.origin.name);
        let lock = documents::stored_lock(&state).await?;
        ensure!(
            lock.is_none_or(|lock| lock.id != *id),
            "this cluster still has its state, at {state}\nhint: use `windlass delete cluster`"
        );
    }
    if !yes {
        ui.warn(&format!(
            "Would stop its machines and delete {}, etcd's data included, also if its state was only moved. \
             Add --yes to do so.",
            layout.home.display()
        ));
        return Ok(());
    }
    sudo::send(&Request::Cluster(id.clone(), Operation::RemoveFolder)).await
}
