//! Exporting a kubeconfig.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use windlass_pki::Credential;
use windlass_pki::kubeconfig::{Endpoint, Exported, User};

use windlass_state::documents::Inventory;

use crate::session::{Session, admin};

/// What an export does about credentials.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Credentials {
    Untouched,
    /// An entry that the operator made.
    User(String),
    Admin(SignedDuration),
    /// An admin, unless the operator chose a user or the admin that is there is still good.
    AdminIfNeeded(SignedDuration),
    /// kubectl asks Windlass for a short-lived admin whenever it needs one.
    Plugin,
}

impl Session {
    /// Fails if the export would, so that a command can fail before it changes anything.
    pub async fn check_export(&self, credentials: &Credentials) -> Result<()> {
        let authority = self.inventory().await?.all_authorities();
        let user = if let Credentials::User(user) = credentials { Some(user.as_str()) } else { None };
        let makes_admin = !matches!(credentials, Credentials::Untouched | Credentials::User(_));
        Ok(self.kubeconfigs.check(&self.name, authority.as_deref(), user, makes_admin)?)
    }

    pub async fn admin(&self, lifetime: SignedDuration) -> Result<Credential> {
        admin(&self.keyring().await?, lifetime)
    }

    pub async fn export(&self, credentials: &Credentials) -> Result<Exported> {
        let lock = self.lock().await?;
        let Inventory { authority: Some(authority), former_authorities: former, .. } = self.inventory().await? else {
            return Err(self.not_applied().await);
        };
        let user = match credentials {
            Credentials::Untouched => User::Untouched,
            Credentials::User(name) => User::Named(name.clone()),
            Credentials::Admin(lifetime) => User::Admin(self.admin(*lifetime).await?),
            Credentials::AdminIfNeeded(lifetime) => User::AdminIfNeeded(self.admin(*lifetime).await?, Timestamp::now()),
            Credentials::Plugin => {
                let flags =
                    [format!("--name={}", self.name), format!("--state={}", self.store), format!("--id={}", lock.id)];
                User::Plugin([&["helpers".into(), "kubectl-auth".into()], &flags[..]].concat())
            }
        };
        let (server, tls_name) = self.api_url(&lock).await?;
        Ok(self
            .kubeconfigs
            .export(&Endpoint { name: self.name.clone(), server, tls_name, authority, former }, &user)?)
    }
}
