//! `state recover`, which repairs a state that is older than its cluster or has lost a document.
//!
//! Its sources are the control planes' checkpoint, the recovery bundle, and the machines' reports.
//!
//! A *checkpoint* is the copy of the state that a command leaves with the control planes. The
//! *recovery bundle* is the copy of the manifest, lockfile and keys that is stored beside the
//! backups. A *report* is the status that the Windlass agent on each node writes, which can be read
//! without the Kubernetes API.

mod documents;
mod keys;
mod nodes;

use anyhow::Result;
use serde::Serialize;
use windlass_spec::ClusterName;
use windlass_state::documents::key_sync;
use windlass_state::{Lease, LeaseTerm};

use self::documents::DocumentRepair;
use self::nodes::NodeRepair;
use crate::backup::save_recovery_bundle;
use crate::checkpoint::raise_serial;
use crate::keys::sync_keys;
use crate::lease::leased_as_it_is;
use crate::recovery::documents::{plan_document_repair, repair_documents};
use crate::recovery::keys::{describe_key_repair, repair_keys};
use crate::recovery::nodes::{plan_node_repair, repair_nodes};
use crate::session::Session;

/// What `state recover` would do.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RecoveryPreview {
    pub cluster: ClusterName,
    /// One sentence for each repair. The list is empty if the state is complete and current.
    pub repairs: Vec<String>,
    #[serde(skip)]
    documents: DocumentRepair,
    #[serde(skip)]
    nodes: NodeRepair,
}

pub async fn preview_recovery(session: &Session) -> Result<RecoveryPreview> {
    let documents = plan_document_repair(session).await?;
    let mut repairs = documents.describe();
    let mut nodes = NodeRepair::default();
    if !documents.lockfile.platform.is_managed() {
        repairs.extend(describe_key_repair(session, &documents).await?);
        // The state does not know every host until its documents are restored, so `recover` plans
        // the nodes' repair again after that.
        nodes = plan_node_repair(session, &documents.lockfile).await?;
        repairs.extend(nodes.describe());
    }
    Ok(RecoveryPreview {
        cluster: session.name.clone(),
        repairs,
        documents,
        nodes,
    })
}

/// Previews a recovery, shows it and carries it out, all under one lease. `on_recovered` is called
/// only if there was something to repair.
pub async fn run(
    session: &Session,
    show: impl FnOnce(&RecoveryPreview) -> Result<()>,
    on_recovered: impl FnOnce(),
) -> Result<()> {
    let work = async |lease: &Lease| {
        let preview = preview_recovery(session).await?;
        show(&preview)?;
        if !preview.repairs.is_empty() {
            Box::pin(recover(session, &preview, lease)).await?;
            on_recovered();
        }
        Ok(())
    };
    // The usual checks would refuse the very state that needs the repair.
    leased_as_it_is(session, LeaseTerm::LONG, work).await
}

/// Carries out a previewed recovery. It touches no service on any machine, and is safe to repeat.
async fn recover(session: &Session, preview: &RecoveryPreview, lease: &Lease) -> Result<()> {
    let lockfile = &preview.documents.lockfile;
    if lockfile.platform.is_managed() {
        return repair_documents(session, &preview.documents, lease).await;
    }
    let storage = session.node_storage(lockfile)?;
    let key_copies = crate::recovery::keys::key_copies(session, &preview.documents).await?;
    // The receipt is the proof that the last sync of the keys finished. Without it, the control
    // planes' copy of the keys counts as outdated, so that copy is rewritten even if this command
    // is interrupted. Otherwise SSH hosts would be sent the older copy from the state.
    let has_machines = storage.keys.read(&key_sync::keyring()).await?.is_some();
    if has_machines {
        lease.confirm().await?;
        storage.keys.remove(&key_sync::receipt()).await?;
    }
    repair_documents(session, &preview.documents, lease).await?;
    repair_keys(session, &key_copies, lease).await?;
    let nodes = if preview.documents.is_empty() {
        &preview.nodes
    } else {
        &plan_node_repair(session, lockfile).await?
    };
    repair_nodes(session, nodes, lockfile, lease).await?;
    raise_serial(session, preview.documents.highest_serial).await?;
    if has_machines {
        sync_keys(
            session,
            &storage,
            &crate::manifest::stored::self_hosted_lockfile(session).await?,
        )
        .await?;
    }
    save_recovery_bundle(session).await?;
    Ok(session
        .state()
        .remove(&windlass_state::documents::checkpoint::returned())
        .await?)
}
