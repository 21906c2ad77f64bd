//! `windlass export kubeconfig`, which writes a cluster's context into the operator's kubeconfig.

use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use windlass_ops::kubeconfig::{self, Credentials};
use windlass_ops::session::Session;
use windlass_pki::kubeconfig::{Exported, Kubeconfigs};
use windlass_spec::ClusterName;

use crate::args::CredentialFlags;
use crate::environment::Environment;
use crate::terminal::Terminal;

pub fn credentials(flags: &CredentialFlags, admin_by_default: bool) -> Credentials {
    match (&flags.user, flags.admin) {
        (Some(user), _) => Credentials::User(user.clone()),
        (None, Some(lifetime)) => Credentials::Admin(lifetime),
        (None, None) if admin_by_default => Credentials::AdminIfNeeded,
        (None, None) => Credentials::Untouched,
    }
}

/// With `all`, exports every cluster that has been applied. Otherwise it exports the one that
/// `given` or the environment names.
pub async fn run(
    environment: &Environment,
    given: Option<ClusterName>,
    all: bool,
    credentials: &Credentials,
    file: Option<PathBuf>,
) -> Result<()> {
    let names = if all {
        environment
            .store()?
            .cluster_names()
            .await?
            .into_iter()
            .map(Some)
            .collect()
    } else {
        vec![given]
    };
    for name in names {
        let mut session = environment.announce(environment.session(name)?);
        if let Some(file) = &file {
            session.kubeconfigs = Kubeconfigs::new(file.clone(), Vec::new());
        }
        if !all || session.stored_lockfile().await?.is_some() {
            export(&environment.terminal, &session, credentials).await?;
        }
    }
    Ok(())
}

pub async fn export(
    terminal: &Terminal,
    session: &Session,
    credentials: &Credentials,
) -> Result<()> {
    let exported = kubeconfig::export(session, credentials).await?;
    say_exported(terminal, session, &exported)
}

pub fn say_exported(terminal: &Terminal, session: &Session, exported: &Exported) -> Result<()> {
    let name = &session.name;
    let file = session.kubeconfigs.file_for(name)?.display();
    terminal.say(&match exported.user {
        Some(_) if exported.is_current => {
            format!("Context {name} was written to {file}, and is the current context.")
        }
        Some(_) => format!(
            "Context {name} was written to {file}. Switch to it with `kubectl config use-context \
             {name}`."
        ),
        None => {
            format!(
                "Context {name} was written to {file} without credentials. Add them with \
                 `windlass export kubeconfig --admin`, or with --user or --auth-plugin."
            )
        }
    });
    if let Some(notice) = kubeconfig::expiry_notice(name, exported, Timestamp::now()) {
        terminal.say(&notice);
    }
    Ok(())
}
