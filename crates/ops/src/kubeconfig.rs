//! Exporting a kubeconfig.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use windlass_pki::kubeconfig::{Endpoint, Exported, User};
use windlass_state::documents;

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
}

impl Session {
    /// Fails if the export would, so that a command can fail before it changes anything.
    pub async fn check_export(&self, credentials: &Credentials) -> Result<()> {
        let authority = self.state().read(&documents::keyring()).await?.map(|keyring| keyring.cluster.certificate);
        let user = if let Credentials::User(user) = credentials { Some(user.as_str()) } else { None };
        let makes_admin = matches!(credentials, Credentials::Admin(_) | Credentials::AdminIfNeeded(_));
        Ok(self.kubeconfigs.check(&self.name, authority.as_deref(), user, makes_admin)?)
    }

    pub async fn export(&self, credentials: &Credentials) -> Result<Exported> {
        let (lock, keyring) = (self.lock().await?, self.keyring().await?);
        let user = match credentials {
            Credentials::Untouched => User::Untouched,
            Credentials::User(name) => User::Named(name.clone()),
            Credentials::Admin(lifetime) => User::Admin(admin(&keyring, *lifetime)?),
            Credentials::AdminIfNeeded(lifetime) => User::AdminIfNeeded(admin(&keyring, *lifetime)?, Timestamp::now()),
        };
        let endpoint =
            Endpoint { name: self.name.clone(), server: lock.api_url(), authority: keyring.cluster.certificate };
        Ok(self.kubeconfigs.export(&endpoint, &user)?)
    }
}
