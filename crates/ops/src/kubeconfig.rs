//! Exporting a cluster's context into the operator's kubeconfig.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use windlass_pki::Credential;
use windlass_pki::kubeconfig::{Endpoint, Exported, User};
use windlass_spec::Lockfile;

use crate::api_client::{self, api_url, control_plane};
use crate::keystore::{key_inventory, keyring};
use crate::manifest::stored::{applied_lockfile, not_applied};
use crate::session::Session;

/// What an export does about the context's credentials.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Credentials {
    /// The context keeps whatever credentials it has.
    Untouched,
    /// The context gets a user entry that the operator made.
    User(String),
    /// The context gets a new admin certificate with this lifetime.
    Admin(SignedDuration),
    /// The context gets a new admin certificate, unless the operator chose a user or the present
    /// admin certificate is still good.
    AdminIfNeeded(SignedDuration),
    /// kubectl asks Windlass for a short-lived admin certificate whenever it needs one.
    Plugin,
}

/// Fails if [`export`] would refuse to write the context. It writes nothing, so that a command can
/// fail before it changes the cluster.
pub async fn check_export(session: &Session, credentials: &Credentials) -> Result<()> {
    let mut ca = key_inventory(session).await?.all_ca_certificates();
    if let Some(lock) = session.stored_lockfile().await?
        && lock.platform.is_managed()
    {
        let control_plane = session.backend(lock.platform)?.control_plane(&lock).await?;
        ca = control_plane.map(|control_plane| control_plane.ca);
    }
    let user = match credentials {
        Credentials::User(user) => Some(user.as_str()),
        _ => None,
    };
    let makes_admin = !matches!(credentials, Credentials::Untouched | Credentials::User(_));
    Ok(session
        .kubeconfigs
        .check(&session.name, ca.as_deref(), user, makes_admin)?)
}

/// Issues an admin client certificate that is valid for `lifetime`.
pub(crate) async fn admin(session: &Session, lifetime: SignedDuration) -> Result<Credential> {
    api_client::admin(&keyring(session).await?, lifetime)
}

/// Writes the cluster's address, its CA certificates and the chosen credentials into the operator's
/// kubeconfig.
pub async fn export(session: &Session, credentials: &Credentials) -> Result<Exported> {
    let lock = applied_lockfile(session).await?;
    tracing::info!("exporting the kubeconfig");
    if lock.platform.is_managed() {
        export_managed(session, &lock, credentials).await
    } else {
        export_self_hosted(session, &lock, credentials).await
    }
}

async fn export_managed(
    session: &Session,
    lock: &Lockfile,
    credentials: &Credentials,
) -> Result<Exported> {
    let control_plane = control_plane(session, lock).await?;
    if matches!(credentials, Credentials::Admin(_) | Credentials::Plugin) {
        session.ui.warn(&format!(
            "warning: Windlass can't issue credentials for a managed cluster, so kubectl will \
             get them from {}",
            control_plane.exec_plugin["command"]
        ));
    }
    let user = match credentials {
        Credentials::User(name) => User::Named(name.clone()),
        _ => User::CloudPlugin(control_plane.exec_plugin),
    };
    let endpoint = Endpoint {
        name: session.name.clone(),
        server: control_plane.server,
        tls_name: None,
        ca_bundle: control_plane.ca,
        former_cas: String::new(),
    };
    Ok(session.kubeconfigs.export(&endpoint, &user)?)
}

async fn export_self_hosted(
    session: &Session,
    lock: &Lockfile,
    credentials: &Credentials,
) -> Result<Exported> {
    // The key inventory has the CA certificates, and can be read without decrypting any key.
    let inventory = key_inventory(session).await?;
    let Some(ca) = inventory.ca_bundle else {
        return Err(not_applied(session).await);
    };
    let user = match credentials {
        Credentials::Untouched => User::Untouched,
        Credentials::User(name) => User::Named(name.clone()),
        Credentials::Admin(lifetime) => User::Admin(admin(session, *lifetime).await?),
        Credentials::AdminIfNeeded(lifetime) => {
            User::AdminIfNeeded(admin(session, *lifetime).await?, Timestamp::now())
        }
        Credentials::Plugin => User::Plugin(vec![
            "helpers".into(),
            "kubectl-auth".into(),
            format!("--name={}", session.name),
            format!("--state={}", session.store),
            format!("--id={}", lock.id),
        ]),
    };
    let address = api_url(session, lock).await?;
    let endpoint = Endpoint {
        name: session.name.clone(),
        server: address.url,
        tls_name: address.tls_name,
        ca_bundle: ca,
        former_cas: inventory.former_cas,
    };
    Ok(session.kubeconfigs.export(&endpoint, &user)?)
}
