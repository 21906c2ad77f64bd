//! Elects the control plane that runs Helm, with a Lease. The election never compares two machines'
//! clocks, so clock skew can't produce two leaders.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::PostParams;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use windlass_k8s::{call, call_if_found};

const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// A leader that could not renew for this long kills its Helm process, well before another may
/// start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const LEASE_DURATION: Duration = Duration::from_secs(15);

pub(super) struct Leadership {
    api: Api<Lease>,
    /// This control plane's identity in the Lease.
    holder: String,
    /// The Lease's `resourceVersion` at the last read.
    seen_version: Option<String>,
    /// When this control plane first saw the Lease at `seen_version`.
    seen_at: Instant,
}

impl Leadership {
    pub fn new(client: &kube::Client, holder: String) -> Self {
        Self {
            api: Api::namespaced(client.clone(), super::NAMESPACE),
            holder,
            seen_version: None,
            seen_at: Instant::now(),
        }
    }

    /// Takes or renews the Lease, and returns false if another control plane holds it.
    pub async fn claim(&mut self) -> Result<bool> {
        let found = call_if_found(self.api.get(super::NAME)).await?;
        let version = found
            .as_ref()
            .and_then(|lease| lease.metadata.resource_version.clone());
        if version != self.seen_version {
            self.seen_version = version.clone();
            self.seen_at = Instant::now();
        }
        let holder = found
            .as_ref()
            .and_then(|lease| lease.spec.as_ref()?.holder_identity.as_ref());
        if holder.is_some_and(|holder| *holder != self.holder)
            && self.seen_at.elapsed() < LEASE_DURATION
        {
            return Ok(false);
        }
        let spec = json!({ "holderIdentity": self.holder, "leaseDurationSeconds": LEASE_DURATION.as_secs(), "renewTime": format!("{:.6}", jiff::Timestamp::now()) });
        let lease = serde_json::from_value(
            json!({ "metadata": { "name": super::NAME, "resourceVersion": version }, "spec": spec }),
        )?;
        match found {
            Some(_) => {
                call(
                    self.api
                        .replace(super::NAME, &PostParams::default(), &lease),
                )
                .await?
            }
            None => call(self.api.create(&PostParams::default(), &lease)).await?,
        };
        Ok(true)
    }

    pub async fn hold_until_lost(&mut self) {
        loop {
            let renew = async {
                loop {
                    sleep(RENEW_INTERVAL).await;
                    if let Ok(is_ours) = self.claim().await {
                        break is_ours;
                    }
                }
            };
            if timeout(RENEW_DEADLINE, renew).await != Ok(true) {
                return;
            }
        }
    }
}
