//! The commands `history`, `unlock` and `state recover`.

use anyhow::Result;
use windlass_ops::manifest::{self, HistoryEntry};
use windlass_ops::recovery::{self, RecoveryPreview};
use windlass_ops::revise;
use windlass_ops::session::Session;

use super::store;
use crate::args::{History, Restore, State};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn history(environment: &Environment, history: History) -> Result<()> {
    let session = environment.session(history.named.cluster)?;
    if let Some(Restore::Restore { revision, .. }) = history.restore {
        let session = environment.announce(session);
        let edit = revise::back_to(&session, revision).await?;
        store::say_stored(environment, &session, &edit);
        return Ok(());
    }
    let entries = manifest::history(&session).await?;
    let describe = |HistoryEntry {
                        revision,
                        author,
                        when,
                        changes,
                    }: &HistoryEntry| {
        format!(
            "Revision {revision}, by {} at {when:.0}, with `windlass {}`\n{}",
            author.who,
            author.command,
            output::changes(changes, 2)
        )
    };
    output::print_as(history.format.output, &entries, || {
        entries.iter().map(describe).collect()
    })
}

/// Shows who holds the cluster's lease (its write lock), and releases it if the holder is gone or
/// `force` is set.
pub async fn unlock(terminal: &Terminal, session: &Session, force: bool) -> Result<()> {
    // The boolean says whether the lease was released.
    terminal.say(&match session.state().unlock(force).await? {
        None => "Nobody holds the lease.".into(),
        Some((holder, true)) => format!("The lease is free. It was held by {holder}."),
        Some((holder, false)) => format!(
            "The lease is held by {holder}.\nThat command may still be running. Add --yes to \
             release the lease anyway."
        ),
    });
    Ok(())
}

pub async fn recover(environment: &Environment, command: State) -> Result<()> {
    let State::Recover {
        named,
        backup_store,
        consent,
        format,
    } = command;
    let terminal = &environment.terminal;
    let mut session = environment.announce(environment.session(named.cluster)?);
    session.backup_store = backup_store;
    let show = |preview: &RecoveryPreview| {
        let table = || match preview.repairs.as_slice() {
            [] => "The state is complete and up to date. There is nothing to recover.".to_owned(),
            repairs => format!("To recover the state:\n  - {}", repairs.join("\n  - ")),
        };
        terminal.begin(format.output, consent.yes, preview, table)
    };
    if consent.yes {
        let say_recovered = || {
            terminal.say(
                "The state is recovered. Next, `windlass up` shows what is left to do on the \
                 machines.",
            )
        };
        return recovery::run(&session, show, say_recovered).await;
    }
    let preview = recovery::preview_recovery(&session).await?;
    show(&preview)?;
    if !preview.repairs.is_empty() {
        terminal.say("Nothing was changed. Add --yes to recover the state.");
    }
    Ok(())
}
