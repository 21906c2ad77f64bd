//! Removing documents from the manifest, and with an instance group also its machines.

use anyhow::{Result, bail};
use windlass_hint::hinted;
use windlass_plan::Change;
use windlass_spec::{Kind, Manifest};
use windlass_state::{Lease, LeaseTerm};

use super::execute::apply;
use super::planning::{add_forecast, preview};
use super::preview::Preview;
use crate::lease::leased;
use crate::manifest::edit::{check, edit_existing, store};
use crate::rollout::DrainOptions;
use crate::session::Session;

/// What a removal changes.
#[derive(Clone, Copy)]
pub enum Removal<'a> {
    /// Only the stored manifest changes, because no group is removed or the cluster was never
    /// applied.
    Manifest(&'a [Change]),
    /// Instance groups are removed, and this plan deletes their machines.
    Machines(&'a Preview),
}

/// Shows and checks what [`remove_documents`] would do. It takes no lease, and writes nothing.
pub async fn dry_run_removal(
    session: &Session,
    choose: impl FnOnce(&Manifest) -> Result<Manifest>,
    show: impl FnOnce(Removal<'_>) -> Result<()>,
) -> Result<()> {
    remove(session, choose, DrainOptions::default(), show, None).await
}

/// Removes documents from the stored manifest, and deletes the machines of any instance groups
/// among them. `choose` gets the stored manifest, and returns documents with the kinds and names of
/// those to remove.
pub async fn remove_documents(
    session: &Session,
    choose: impl FnOnce(&Manifest) -> Result<Manifest>,
    drain: DrainOptions,
    show: impl FnOnce(Removal<'_>) -> Result<()>,
) -> Result<()> {
    leased(session, LeaseTerm::LONG, async |lease| {
        remove(session, choose, drain, show, Some(lease)).await
    })
    .await
}

/// Without a `lease`, this is a dry run.
async fn remove(
    session: &Session,
    choose: impl FnOnce(&Manifest) -> Result<Manifest>,
    drain: DrainOptions,
    show: impl FnOnce(Removal<'_>) -> Result<()>,
    lease: Option<&Lease>,
) -> Result<()> {
    let mut edit = edit_existing(session).await?;
    let removed = choose(&edit.manifest)?;
    if let Some(missing) = removed.without(&edit.manifest).documents().first() {
        bail!(hinted(
            format!(
                "cluster {} has no {} {}",
                session.name,
                missing.kind(),
                missing.name()
            ),
            "if its deletion was interrupted, `windlass update cluster --yes` finishes it"
        ));
    }
    edit.manifest = edit.manifest.without(&removed);
    let groups: Vec<String> = removed
        .of_kind(Kind::InstanceGroup)
        .map(|group| group.name())
        .collect();
    if groups.is_empty() || session.stored_lockfile().await?.is_none() {
        show(Removal::Manifest(&edit.changes()))?;
        return match lease {
            Some(lease) => store(session, &edit, lease).await,
            None => check(session, &edit).await,
        };
    }

    let mut preview = preview(session, &edit).await?;
    preview.narrow_to_removal_of(&groups)?;
    add_forecast(session, &mut preview).await?;
    show(Removal::Machines(&preview))?;
    match lease {
        Some(lease) => apply(session, &preview, &edit, drain, lease).await,
        None => Ok(()),
    }
}
