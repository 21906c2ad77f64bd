//! Reading a stored manifest that may be missing or damaged. A lost manifest must never be mistaken
//! for a cluster that does not exist yet.
//!
//! A revision, here, is one numbered version of the manifest in its history.

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use windlass_hint::hinted;
use windlass_state::{Author, Error, StoredManifest, Versioned, documents};

use crate::backup_location::bundles_of;
use crate::session::Session;

/// Reads the stored manifest. It returns `None` only if there is no such cluster, and fails if the
/// manifest is lost.
pub(crate) async fn read_manifest(session: &Session) -> Result<Option<Versioned<StoredManifest>>> {
    match read_manifest_or_loss(session).await? {
        Ok(stored) => Ok(stored),
        Err(loss) => Err(anyhow!(hinted(
            format!("{loss}, so nothing was changed"),
            how_to_restore(session).await?
        ))),
    }
}

/// Reads the stored manifest. The inner error says how the manifest is lost, and the outer error
/// that the store could not be read.
pub(crate) async fn read_manifest_or_loss(
    session: &Session,
) -> Result<Result<Option<Versioned<StoredManifest>>, String>> {
    let state = session.state();
    let place = state.place(&documents::manifest());
    match state.read_versioned(&documents::manifest()).await {
        Err(Error::Damaged { line, column, .. }) => Ok(Err(format!(
            "{place} is damaged at line {line}, column {column}"
        ))),
        Ok(None) if state.holds_cluster().await? => {
            Ok(Err(format!("{place} is missing from the cluster's state")))
        }
        stored => Ok(Ok(stored?)),
    }
}

async fn how_to_restore(session: &Session) -> Result<String> {
    Ok(match known_revisions(session).await?.last() {
        Some(last) => format!(
            "`windlass history restore {} --name {}` restores its newest revision from the \
             history",
            last.revision, session.name
        ),
        None => "the history has no revision of it; store your own copy of the manifest with \
                 `windlass replace -f FILE`"
            .into(),
    })
}

/// Every revision that can be read, oldest first. It warns of those that can't.
pub(crate) async fn known_revisions(session: &Session) -> Result<Vec<StoredManifest>> {
    let state = session.state();
    let history = state.history().await?;
    let manifest_place = state.place(&documents::manifest());
    for error in history.damaged {
        if !matches!(&error, Error::Damaged { place, .. } if *place == manifest_place) {
            session.ui.warn(&format!(
                "warning: {:#}, and is left out",
                anyhow::Error::from(error)
            ));
        }
    }
    let mut revisions = history.revisions;
    if read_manifest_or_loss(session).await?.is_ok() {
        return Ok(revisions);
    }
    // In a state of the older format 1, the history lacks the newest revision. If that revision was
    // applied, it is in the recovery bundle, the copy of the manifest beside the backups.
    let Ok(Some(lockfile)) = state.read(&documents::lockfile()).await else {
        return Ok(revisions);
    };
    if let Some(bundle) = bundles_of(session, &lockfile).await?.pop()
        && !revisions
            .iter()
            .any(|stored| stored.documents == bundle.manifest)
    {
        revisions.push(StoredManifest {
            revision: state.last_revision_number().await? + 1,
            author: Author {
                who: "the copy beside the backups".into(),
                command: "update cluster".into(),
            },
            when: Timestamp::now(),
            documents: bundle.manifest,
        });
    }
    Ok(revisions)
}
