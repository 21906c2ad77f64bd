//! `windlass export kubeconfig`, and the credential plugin that kubectl calls.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_ops::kubeconfig::{self, Credentials};
use windlass_ops::session::Session;
use windlass_pki::kubeconfig::{Exported, Kubeconfigs};
use windlass_spec::{ClusterId, ClusterName};

use crate::args::CredentialFlags;
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

/// The default lifetime of an exported admin certificate, on every platform. It is chosen for local
/// clusters, whose keys are on the same host, so that a short-lived credential would protect
/// nothing.
pub const LOCAL_ADMIN: SignedDuration = SignedDuration::from_hours(365 * 24);
/// The lifetime of an admin certificate that the credential plugin gives to kubectl.
const PLUGIN_ADMIN: SignedDuration = SignedDuration::from_hours(1);
/// kubectl is told that a credential expires this much sooner than it does, in case the clocks
/// differ.
const PLUGIN_MARGIN: SignedDuration = SignedDuration::from_mins(5);

pub fn credentials(flags: &CredentialFlags, admin_by_default: bool) -> Credentials {
    match (&flags.user, flags.admin) {
        (Some(user), _) => Credentials::User(user.clone()),
        (None, Some(lifetime)) => Credentials::Admin(lifetime.unwrap_or(LOCAL_ADMIN)),
        (None, None) if admin_by_default => Credentials::AdminIfNeeded(LOCAL_ADMIN),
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
    Ok(())
}

/// Returns the file in which the credential plugin caches its credential for this cluster.
fn plugin_credential(session: &Session, id: &ClusterId) -> PathBuf {
    session.cache.root().join(format!("credentials/{id}.json"))
}

/// Deletes the credential plugin's cached credential, which a rotation of the CA makes invalid.
pub async fn forget_plugin_credential(session: &Session) -> Result<()> {
    if let Some(lock) = session.stored_lockfile().await? {
        let _ = std::fs::remove_file(plugin_credential(session, &lock.id));
    }
    Ok(())
}

/// Prints an `ExecCredential`. It is cached, because kubectl asks at every start, and the store may
/// be far away.
pub async fn kubectl_auth(session: &Session, id: &ClusterId) -> Result<()> {
    let path = plugin_credential(session, id);
    let is_good = |cached: &Value| {
        let end = cached["status"]["expirationTimestamp"]
            .as_str()
            .and_then(|end| end.parse::<Timestamp>().ok());
        end.is_some_and(|end| Timestamp::now() < end)
    };
    if let Some(cached) = std::fs::read(&path)
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .filter(is_good)
    {
        return output::print(&Value::to_string(&cached));
    }
    let admin = kubeconfig::admin(session, PLUGIN_ADMIN).await?;
    let is_same = session
        .stored_lockfile()
        .await?
        .is_some_and(|lock| lock.id == *id);
    ensure!(
        is_same,
        hinted(
            format!(
                "cluster {} was deleted and recreated after this context was exported",
                session.name
            ),
            "run `windlass export kubeconfig --auth-plugin`"
        )
    );
    let end = format!("{:.0}", Timestamp::now() + PLUGIN_ADMIN - PLUGIN_MARGIN);
    let status = json!({ "expirationTimestamp": end, "clientCertificateData": admin.certificate, "clientKeyData": admin.key.expose() });
    let text = json!({ "apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status })
        .to_string();
    // The credential works even if it can't be cached.
    let _ = windlass_state::write_atomically(&path, text.as_bytes());
    output::print(&text)
}
