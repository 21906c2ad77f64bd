//! A cluster's history and lease.

use anyhow::Result;
use windlass_ops::{HistoryEntry, Session};

use super::store;
use crate::args::{History, Restore};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn history(environment: &Environment, history: History) -> Result<()> {
    let session = environment.session(history.named.cluster)?;
    if let Some(Restore::Restore { revision, .. }) = history.restore {
        let session = environment.announce(session);
        return store::revise(environment, &session, async || session.edit_back_to(revision).await).await;
    }
    let entries = session.history().await?;
    let describe = |HistoryEntry { revision, author, when, changes }: &HistoryEntry| {
        format!(
            "Revision {revision}, by {} at {when:.0}, with `windlass {}`\n{}",
            author.who,
            author.command,
            output::changes(changes, 2)
        )
    };
    output::print_as(history.format.output, &entries, || entries.iter().map(describe).collect())
}

pub async fn unlock(terminal: &Terminal, session: &Session, force: bool) -> Result<()> {
    terminal.say(&match session.state().unlock(force).await? {
        None => "Nobody holds the lease.".into(),
        Some((holder, true)) => format!("The lease is free. It was held by {holder}."),
        Some((holder, false)) => format!(
            "The lease is held by {holder}.\nThat command may still be running. Add --yes to end the lease even so."
        ),
    });
    Ok(())
}
