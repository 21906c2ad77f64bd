//! The life of a twin: an earlier one is deleted, a new one is made and changed, and that is deleted in turn.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use windlass_state::{Lease, Term};

use super::change::rehearse;
use super::recorder::Recorder;
use super::report::{Rehearsal, node_steps};
use super::script::Script;
use crate::delete::{self, Extent};
use crate::lease::leased;
use crate::manifest::stored::stored_manifest;
use crate::session::{Session, Ui};

/// Ctrl-C only sets a flag, so this is how soon a rehearsal notices it.
const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub struct Finished {
    /// This is an error if the twin could not be made, or the rehearsal was interrupted. What the change has broken
    /// is in the report.
    pub report: Result<Rehearsal>,
    pub twin: Twin,
}

/// What became of the twin.
pub enum Twin {
    Gone,
    Kept,
    /// The next rehearsal tries again.
    NotDeleted(anyhow::Error),
}

/// `twin` must have a store and a kubeconfig of its own, and no other rehearsal may be using them.
pub async fn run(twin: &Session, script: &Script, keeps_twin: bool) -> Result<Finished> {
    if stored_manifest(twin).await?.is_some() {
        twin.ui.warn("Deleting the twin of an earlier rehearsal.");
        discard(twin).await?;
    }
    twin.ui.warn(&format!(
        "Rehearsing on a twin of cluster {}, in store {}",
        twin.name, twin.store
    ));
    // This stays on, so that the first Ctrl-C never leaves a twin running.
    twin.ui.catch_interrupt(true);
    let report = rehearse_until_interrupted(twin, script).await;

    let outcome = if stored_manifest(twin).await?.is_none() {
        Twin::Gone
    } else if keeps_twin {
        Twin::Kept
    } else {
        discard(twin)
            .await
            .map_or_else(Twin::NotDeleted, |()| Twin::Gone)
    };
    Ok(Finished {
        report,
        twin: outcome,
    })
}

async fn rehearse_until_interrupted(twin: &Session, script: &Script) -> Result<Rehearsal> {
    let recorder = Rc::new(Recorder::new(twin.ui.clone()));
    let session = twin.renewed(recorder.clone());
    let work = async |lease: &Lease| {
        tokio::select! {
            report = Box::pin(rehearse(&session, script, lease)) => report,
            () = interrupted(&*session.ui) => bail!("interrupted"),
        }
    };
    let mut report = leased(&session, Term::LONG, work).await?;
    report.node_steps = node_steps(&recorder.take_finished());
    Ok(report)
}

async fn interrupted(ui: &dyn Ui) {
    let mut checks = tokio::time::interval(INTERRUPT_CHECK_INTERVAL);
    while !ui.is_interrupted() {
        checks.tick().await;
    }
}

/// The deletion has its own session, because a session remembers its cluster's keys and the next twin has others.
async fn discard(twin: &Session) -> Result<()> {
    let extent = Extent {
        backups: true,
        ..Extent::default()
    };
    delete::run(&twin.renewed(twin.ui.clone()), extent, |_| Ok(())).await?;
    Ok(())
}
