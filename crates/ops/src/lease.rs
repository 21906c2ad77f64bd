//! Running an operation as the only writer of a cluster.

use anyhow::{Result, anyhow};
use windlass_state::{Lease, LeaseTerm};

use crate::checkpoint::finish_with_checkpoint;
use crate::checkpoint::{require_current_state, require_whole_state};
use crate::session::Session;

/// Does `work` under the cluster's lease, which is its write lock in the state store.
///
/// Unless the term is brief, as for storing a document, this first checks that the state is
/// complete and not older than the cluster. Afterwards it leaves a checkpoint with the control
/// planes: a numbered copy of the state's essential documents, by which a later command notices
/// that the store was put back to an older version.
pub async fn leased<T>(
    session: &Session,
    term: LeaseTerm,
    work: impl AsyncFnOnce(&Lease) -> Result<T>,
) -> Result<T> {
    let guarded = async |lease: &Lease| {
        if term.is_brief {
            return work(lease).await;
        }
        require_current_state(session).await?;
        require_whole_state(session).await?;
        let result = work(lease).await;
        // A command that failed before it changed any machine has nothing to record, so it leaves
        // no checkpoint.
        if lease.check().await.is_ok()
            && (result.is_ok() || session.has_changed_machines.get())
            && let Err(error) = finish_with_checkpoint(session).await
        {
            session.ui.warn(&format!(
                "warning: can't update the control planes' checkpoint of the state: {error:#}"
            ));
        }
        result
    };
    leased_as_it_is(session, term, guarded).await
}

/// This is [`leased`] without its checks, for the commands that repair or discard a state which may
/// be older than its cluster.
pub(crate) async fn leased_as_it_is<T>(
    session: &Session,
    term: LeaseTerm,
    work: impl AsyncFnOnce(&Lease) -> Result<T>,
) -> Result<T> {
    let lease = session
        .store
        .lease(&session.name, &session.author, term)
        .await?;

    let mut result = work(&lease).await;
    // If the lease was lost, another command may have undone the last steps, so this one can't
    // report success.
    if result.is_ok()
        && !term.is_brief
        && matches!(lease.confirm().await, Err(windlass_state::Error::LeaseLost))
    {
        result = Err(windlass_state::Error::LeaseLost.into());
    }
    if let Err(error) = lease.release().await {
        session.ui.warn(&format!(
            "warning: can't release the cluster's lease, which will expire by itself: {:#}",
            anyhow!(error)
        ));
    }
    result
}
