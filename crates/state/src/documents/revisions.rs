//! The node configs and addon lists, which are stored under their hashes, and the *active
//! revisions*, which say which of them the machines should use. A revision here is such a hash.
//! Each control plane is *pinned* to one revision, which only a rolling update changes.

use serde_json::Value;
use windlass_plan::revisions::ActiveRevisions;
use windlass_spec::{NodeConfig, Revision};

use crate::{Error, Key, Prefix};

pub fn node_config(revision: &Revision) -> Key<NodeConfig> {
    Key::new(format!("configs/{revision}.json"))
}

/// The same document as [`node_config`], untyped, so that fields which only a newer Windlass knows
/// are kept.
pub fn node_config_as_published(revision: &Revision) -> Key<Value> {
    Key::new(node_config(revision).into_path())
}

pub fn addons(revision: &Revision) -> Key<Vec<Value>> {
    Key::new(format!("addons/{revision}.json"))
}

/// The active revisions as a command stored them. Use [`read_active_revisions`] to include
/// Terraform's.
pub fn active_revisions() -> Key<ActiveRevisions> {
    Key::new("publication.json")
}

/// The proposal: the active revisions that Terraform writes when the operator applies Windlass's
/// Terraform files. Those files may be older than a rolling update, so a proposal never changes the
/// revision that a control plane is pinned to.
pub fn proposal() -> Key<ActiveRevisions> {
    Key::new("proposal.json")
}

/// Returns the active revisions that are in effect: the stored ones, unless Terraform has written a
/// new proposal since.
pub async fn read_active_revisions(state: &Prefix) -> Result<Option<ActiveRevisions>, Error> {
    let stored_key = active_revisions();
    let proposal_key = proposal();
    let (stored, proposed) =
        futures::try_join!(state.read(&stored_key), state.read(&proposal_key))?;
    let Some(mut proposed) = proposed else {
        return Ok(stored);
    };
    // The stored document has this hash once a command has taken the proposal into it.
    proposed.proposal = Some(Revision::of(&proposed));
    Ok(Some(match stored {
        Some(stored) if stored.proposal == proposed.proposal => stored,
        stored => {
            proposed
                .pins
                .extend(stored.into_iter().flat_map(|stored| stored.pins));
            proposed
        }
    }))
}

pub async fn require_active_revisions(state: &Prefix) -> Result<ActiveRevisions, Error> {
    read_active_revisions(state)
        .await?
        .ok_or_else(|| Error::Missing(state.place(&active_revisions())))
}
