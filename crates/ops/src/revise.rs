//! Storing a new revision of the manifest, which touches no machine.
//!
//! Each function that stores one takes the cluster's lease before it reads the stored manifest, so
//! the later of two racing commands sees the other's change. It returns the edit that it stored.

use anyhow::{Result, ensure};
use windlass_hint::hinted;
use windlass_spec::{Kind, Manifest};
use windlass_state::{Lease, LeaseTerm};

use crate::lease::leased;
use crate::manifest::edit::{self, Edit, Storing};
use crate::session::Session;

/// Stores the manifest that `make_edit` returns, unless it is the same as the stored one.
pub async fn run(session: &Session, make_edit: impl AsyncFnOnce() -> Result<Edit>) -> Result<Edit> {
    let store = async |lease: &Lease| {
        let edit = make_edit().await?;
        edit::store(session, &edit, lease).await?;
        Ok(edit)
    };
    leased(session, LeaseTerm::BRIEF, store).await
}

/// Adds the `given` documents to the stored manifest, in place of any with the same kind and name.
pub async fn put_documents(session: &Session, given: &Manifest, storing: Storing) -> Result<Edit> {
    let overlaid = async || {
        let mut edit = if storing == Storing::New {
            edit::edit(session).await?
        } else {
            edit::edit_or_repair(session).await?
        };
        edit::overlay(session, &mut edit, given, storing)?;
        Ok(edit)
    };
    run(session, overlaid).await
}

/// Stores an earlier revision again, as the newest one.
pub async fn back_to(session: &Session, revision: u32) -> Result<Edit> {
    run(session, async || {
        edit::edit_back_to(session, revision).await
    })
    .await
}

/// Reads one document of the stored manifest. It takes no lease.
pub async fn read_document(session: &Session, kind: Kind, name: &str) -> Result<Manifest> {
    document_in(session, &edit::edit_existing(session).await?, kind, name)
}

/// Replaces one document of the stored manifest with what `change` makes of it.
pub async fn change_document(
    session: &Session,
    kind: Kind,
    name: &str,
    change: impl FnOnce(&Manifest) -> Result<Manifest>,
) -> Result<Edit> {
    let replace = async || {
        let mut edit = edit::edit_existing(session).await?;
        let changed = change(&document_in(session, &edit, kind, name)?)?;
        ensure!(
            changed.documents().len() == 1 && changed.find(kind, name).is_some(),
            "the edited text must contain exactly one document, {kind} {name}"
        );
        edit::overlay(session, &mut edit, &changed, Storing::Existing)?;
        Ok(edit)
    };
    run(session, replace).await
}

/// Replaces one document with `after`, and fails if it is no longer `before`. This lets an operator
/// edit the document for as long as they like with no lease held.
pub async fn replace_document(
    session: &Session,
    kind: Kind,
    name: &str,
    before: &Manifest,
    after: &Manifest,
) -> Result<Edit> {
    let unless_changed = |now: &Manifest| {
        ensure!(
            now.values() == before.values(),
            hinted(
                format!("somebody changed {kind} {name} while you edited it"),
                "`windlass history` shows their change; copy it into your edit, or storing \
                 your edit will undo it"
            )
        );
        Ok(after.clone())
    };
    change_document(session, kind, name, unless_changed).await
}

fn document_in(session: &Session, edit: &Edit, kind: Kind, name: &str) -> Result<Manifest> {
    let document = edit
        .manifest
        .filter(|document| document.kind() == kind && document.name() == name);
    ensure!(
        !document.documents().is_empty(),
        "cluster {} has no {kind} {name}",
        session.name
    );
    Ok(document)
}
