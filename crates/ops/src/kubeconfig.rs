//! Exporting a kubeconfig.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use windlass_pki::Credential;
use windlass_pki::kubeconfig::{Endpoint, Exported, User};

use windlass_state::documents::Inventory;

use crate::preview::Preview;
use crate::provider::ControlPlane;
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
    pub async fn check_export(
        &self,
        credentials: &Credentials,
        preview: Option<&Preview>,
    ) -> Result<()> {
        let mut authority = self.inventory().await?.all_authorities();
        if let Some(lock) = self
            .stored_lock()
            .await?
            .filter(|lock| lock.cloud.is_managed())
        {
            // After an interrupted apply, a new provider would have OpenTofu repeat the search that the preview has made.
            let control_plane = match preview {
                Some(preview) => preview.work.provider.control_plane(&lock).await?,
                None => self.provider(lock.cloud)?.control_plane(&lock).await?,
            };
            authority = control_plane.map(|control_plane| control_plane.authority);
        }
        let user = if let Credentials::User(user) = credentials {
            Some(user.as_str())
        } else {
            None
        };
        let makes_admin = !matches!(credentials, Credentials::Untouched | Credentials::User(_));
        Ok(self
            .kubeconfigs
            .check(&self.name, authority.as_deref(), user, makes_admin)?)
    }

    pub async fn admin(&self, lifetime: SignedDuration) -> Result<Credential> {
        admin(&self.keyring().await?, lifetime)
    }

    pub async fn export(&self, credentials: &Credentials) -> Result<Exported> {
        let lock = self.applied_lock().await?;
        if lock.cloud.is_managed() {
            let ControlPlane {
                server,
                authority,
                plugin,
                ..
            } = self.control_plane(&lock).await?;
            if matches!(credentials, Credentials::Admin(_) | Credentials::Plugin) {
                self.ui.warn(&format!(
                    "warning: Windlass has no keys of this cluster, so {} gives the credentials",
                    plugin["command"]
                ));
            }
            let user = if let Credentials::User(name) = credentials {
                User::Named(name.clone())
            } else {
                User::OfCloud(plugin)
            };
            let endpoint = Endpoint {
                name: self.name.clone(),
                server,
                tls_name: None,
                authority,
                former: String::new(),
            };
            return Ok(self.kubeconfigs.export(&endpoint, &user)?);
        }
        let Inventory {
            authority: Some(authority),
            former_authorities: former,
            ..
        } = self.inventory().await?
        else {
            return Err(self.not_applied().await);
        };
        let user = match credentials {
            Credentials::Untouched => User::Untouched,
            Credentials::User(name) => User::Named(name.clone()),
            Credentials::Admin(lifetime) => User::Admin(self.admin(*lifetime).await?),
            Credentials::AdminIfNeeded(lifetime) => {
                User::AdminIfNeeded(self.admin(*lifetime).await?, Timestamp::now())
            }
            Credentials::Plugin => {
                let flags = [
                    format!("--name={}", self.name),
                    format!("--state={}", self.store),
                    format!("--id={}", lock.id),
                ];
                User::Plugin([&["helpers".into(), "kubectl-auth".into()], &flags[..]].concat())
            }
        };
        let (server, tls_name) = self.api_url(&lock).await?;
        Ok(self.kubeconfigs.export(
            &Endpoint {
                name: self.name.clone(),
                server,
                tls_name,
                authority,
                former,
            },
            &user,
        )?)
    }
}
