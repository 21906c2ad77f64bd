//! The commands `history`, `unlock` and `state recover`.

use anyhow::Result;
use windlass_ops::lease::leased_as_it_is;
use windlass_ops::manifest::{self, HistoryEntry};
use windlass_ops::recovery;
use windlass_ops::session::Session;
use windlass_state::{Lease, LeaseTerm};

use super::store;
use crate::args::{History, Restore, State};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn history(environment: &Environment, history: History) -> Result<()> {
    let session = environment.session(history.named.cluster)?;
    if let Some(Restore::Restore { revision, .. }) = history.restore {
        let session = environment.announce(session);
        return store::revise(environment, &session, async || {
            manifest::edit_back_to(&session, revision).await
        })
        .await;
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
    // Without a lease, this is a dry run.
    let work = async |lease: Option<&Lease>| {
        let preview = recovery::preview_recovery(&session).await?;
        let table = || match preview.repairs.as_slice() {
            [] => "The state is complete and up to date. There is nothing to recover.".to_owned(),
            repairs => format!("To recover the state:\n  - {}", repairs.join("\n  - ")),
        };
        terminal.begin(format.output, consent.yes, &preview, table)?;
        match lease {
            _ if preview.repairs.is_empty() => {}
            None => terminal.say("Nothing was changed. Add --yes to recover the state."),
            Some(lease) => {
                recovery::recover(&session, &preview, lease).await?;
                terminal.say(
                    "The state is recovered. Next, `windlass up` shows what is left to do on the \
                     machines.",
                );
            }
        }
        Ok(())
    };
    if consent.yes {
        return leased_as_it_is(&session, LeaseTerm::LONG, async |lease| {
            work(Some(lease)).await
        })
        .await;
    }
    work(None).await
}
