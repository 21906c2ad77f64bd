//! The duties that a control plane has only in a cloud.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_state::{Access, Prefix, Store, documents};

use crate::api::call;
use crate::cloud::{Cloud, HEALTH_PORT, PUBLIC_PORT};
use crate::join::View;
use crate::services::API_PORT;
use crate::status::Status;

const EVERY: Duration = Duration::from_secs(30);
const ROUNDS_TO_A_SWEEP: u32 = 20;
/// Two health checks, five seconds apart, and a margin.
pub(super) const BALANCER_NOTICES: Duration = Duration::from_secs(12);
const ISSUER_DOCUMENTS: [&str; 2] = [".well-known/openid-configuration", "openid/v1/jwks"];

/// Leads the outside's ports to the API server. Clients keep their addresses, and a withdrawal closes only the health port.
pub(crate) async fn open_ports(is_in_service: bool) -> Result<()> {
    crate::nat::redirect(
        if is_in_service {
            &[PUBLIC_PORT, HEALTH_PORT]
        } else {
            &[PUBLIC_PORT]
        },
        API_PORT,
    )
    .await
}

pub(crate) struct Duties<'a> {
    pub status: &'a Status,
    pub cloud: &'a dyn Cloud,
    pub access: &'a Access,
    pub state: &'a Prefix,
    pub reports: &'a Prefix,
    pub api: &'a kube::Client,
}

impl Duties<'_> {
    pub async fn run(&self, mut view: Receiver<View>) -> ! {
        let (mut round, mut has_published) = (0, false);
        loop {
            let _ = view.wait_for(|view| view.routes.is_some()).await;
            self.status
                .duty("DNS record", self.cloud.keep_record().await);
            // Once is enough, since new keys come with a new start of the agent.
            if !has_published {
                let outcome = self.publish_issuer().await;
                has_published = outcome.is_ok();
                self.status.duty("issuer", outcome);
            }
            if round == 0 {
                self.status.duty("ended machines", self.sweep().await);
            }
            round = (round + 1) % ROUNDS_TO_A_SWEEP;
            sleep(EVERY).await;
        }
    }

    async fn publish_issuer(&self) -> Result<()> {
        let Some(location) = self.cloud.issuer_store().await? else {
            return Ok(());
        };
        let store = Store::open(&location, self.access.clone())?;
        for path in ISSUER_DOCUMENTS {
            let document: Value = call(
                self.api
                    .request(http::Request::get(format!("/{path}")).body(Vec::new())?),
            )
            .await?;
            store
                .put_mirrored(path, document.to_string().as_bytes())
                .await?;
        }
        Ok(())
    }

    /// The cloud ends machines without a word. One that has a mark is its roll's to forget.
    async fn sweep(&self) -> Result<()> {
        // These first, so that a machine that starts meanwhile is not taken for one that has ended.
        let (admitted, writers) = (
            documents::admitted(self.state).await?,
            documents::report_writers(self.reports).await?,
        );
        let machines = self.cloud.machines().await?;
        for key in admitted
            .iter()
            .filter(|name| !machines.contains(*name))
            .map(|name| documents::admission(name))
        {
            if self
                .state
                .read(&key)
                .await?
                .is_some_and(|own| own.mark.is_none())
            {
                self.state.remove(&key).await?;
            }
        }
        for writer in writers.iter().filter(|writer| {
            !writer
                .rsplit(':')
                .next()
                .is_some_and(|name| machines.contains(name))
        }) {
            self.reports
                .remove(&documents::report::<()>(writer))
                .await?;
        }
        Ok(())
    }
}
