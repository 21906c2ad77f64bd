//! Reading and writing the document that puts NodeConfigs and addon lists into effect.
//!
//! That document is `ActiveRevisions`. It names each config and list by its *revision*, the hash of
//! its contents. To *publish* is to write the document.

use std::collections::HashSet;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use windlass_plan::revisions::ActiveRevisions;
use windlass_state::{Lease, documents};

use super::configs::Configs;
use crate::manifest::stored::not_applied;
use crate::session::Session;

pub(crate) async fn active_revisions(session: &Session) -> Result<ActiveRevisions> {
    match documents::read_active_revisions(&session.state()).await? {
        Some(active) => Ok(active),
        None => Err(not_applied(session).await),
    }
}

/// Stores the configs that `next` names and `before` does not. They have no effect until `next` is
/// published.
pub(crate) async fn store_configs(
    session: &Session,
    next: &ActiveRevisions,
    before: Option<&ActiveRevisions>,
    configs: &Configs,
) -> Result<()> {
    let state = session.state();
    let stored: HashSet<_> = before
        .into_iter()
        .flat_map(ActiveRevisions::revisions)
        .collect();
    let new: HashSet<_> = next
        .revisions()
        .filter(|revision| !stored.contains(revision))
        .collect();
    let store = async |revision| {
        let config = configs.get(revision).await?;
        state
            .create_once(&documents::node_config(revision), &*config)
            .await?;
        anyhow::Ok(())
    };
    try_join_all(new.into_iter().map(store)).await?;
    Ok(())
}

/// Puts `next` into effect. The configs are stored first, so that a killed command never leaves a
/// revision active that can't be read.
pub(crate) async fn publish(
    session: &Session,
    next: &ActiveRevisions,
    configs: &Configs,
    lease: &Lease,
) -> Result<()> {
    let state = session.state();
    let key = documents::active_revisions();
    let stored = state.read_versioned(&key).await?;
    store_configs(
        session,
        next,
        stored.as_ref().map(|stored| &stored.value),
        configs,
    )
    .await?;
    lease.confirm().await?;
    let version = stored.as_ref().map(|stored| &stored.version);
    state
        .write(&key, next, version)
        .await
        .context("can't write the active revisions to the state store")?;
    Ok(())
}
