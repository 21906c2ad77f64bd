//! Defragments an etcd member's database, which returns its free space: on request, on a schedule,
//! and after a restore.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;
use windlass_plan::etcd_maintenance::{DatabaseSize, may_block_a_member};
use windlass_retry::{Pace, Poller};

use super::client::{LOCAL, NO_SPACE};
use super::member::LocalMember;
use crate::core::health;
use crate::services::etcd::host_name;

/// The member that was defragmented before this one may still be catching up.
const QUORUM_TIMEOUT: Duration = Duration::from_secs(30);
/// Beside the copy of the database, etcd's log must be able to grow by two files.
const WAL_HEADROOM_BYTES: u64 = 128 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// The least time between two scheduled attempts on one member.
const SCHEDULED_PAUSE: Duration = Duration::from_secs(3600);
/// The lock is in etcd itself, so that only one member is blocked at a time.
const LOCK_KEY: &str = "/windlass/defragmentation";

impl LocalMember<'_> {
    pub async fn defragment_on_request(&self) -> Result<DatabaseSize> {
        self.client.wait_for_compactions().await?;
        let mut poller = Poller::new(QUORUM_TIMEOUT, Pace::Local);
        // Wait until the others can keep the quorum, unless NOSPACE is raised. The cluster then
        // refuses writes already, and defragmenting is the only way out.
        while !self.client.has_alarm(NO_SPACE).await?
            && let Err(error) = self.require_quorum_without_this_member().await
        {
            if !poller.wait(&error).await {
                return Err(error);
            }
        }
        self.defragment().await
    }

    /// Compacts and defragments a restored member that is over its quota or has the alarm NOSPACE,
    /// and clears that alarm. A snapshot has the file's free space and the cluster's alarms in it.
    /// With NOSPACE, the restored member would never become healthy.
    pub async fn defragment_after_restore(&self) -> Result<()> {
        if !self.client.has_alarm(NO_SPACE).await? && !self.size().await?.is_over_quota() {
            return Ok(());
        }
        self.client.compact().await?;
        let size = self.defragment().await?;
        ensure!(
            !size.is_over_quota(),
            "the backup holds {} bytes, which is over etcd's quota; raise ETCD_QUOTA_BACKEND_BYTES in spec.etcdClusters[].manager.env",
            size.bytes
        );
        self.client.disarm(NO_SPACE).await
    }

    /// Defragments the member whenever that is worthwhile and safe. `is_cluster_busy` says whether
    /// a command, such as a roll, is counting on this member. The API server compacts every five
    /// minutes, so nothing is compacted here.
    pub async fn keep_defragmenting(&self, is_cluster_busy: impl Fn() -> bool) -> ! {
        loop {
            sleep(CHECK_INTERVAL).await;
            // A member that is not healthy is reported as such, and is left alone.
            if is_cluster_busy() || !self.is_defragmentation_due().await.unwrap_or(false) {
                continue;
            }
            let Ok(Some(lease)) = self.client.try_lock(LOCK_KEY).await else {
                continue;
            };
            let may_begin =
                self.require_quorum_without_this_member().await.is_ok() && !is_cluster_busy();
            if may_begin {
                match self.defragment().await {
                    Ok(size) => tracing::info!(
                        "defragmented etcd {} to {} bytes",
                        self.cluster.name,
                        size.bytes
                    ),
                    Err(error) => {
                        tracing::warn!("can't defragment etcd {}: {error:#}", self.cluster.name)
                    }
                }
            }
            // If this fails, the lock expires by itself.
            let _ = self.client.unlock(&lease).await;
            if may_begin {
                sleep(SCHEDULED_PAUSE).await;
            }
        }
    }

    async fn is_defragmentation_due(&self) -> Result<bool> {
        let view = self.client.local_view().await?;
        let is_joining = view.members.iter().any(|listed| listed.is_learner);
        Ok(!view.has_alarm
            && !is_joining
            && self
                .size()
                .await?
                .is_worth_defragmenting(view.members.len()))
    }

    async fn require_quorum_without_this_member(&self) -> Result<()> {
        let voters = self.client.voters(self.cluster).await?;
        let mut healthy = 0;
        for name in voters.iter().filter(|name| **name != self.member.name) {
            healthy += usize::from(self.client.read_through(&host_name(name)).await.is_ok());
        }
        ensure!(
            may_block_a_member(voters.len(), healthy),
            "etcd {} would lose its quorum while member {} is defragmented (other members that \
             are healthy: {healthy} of {})",
            self.cluster.name,
            self.member.name,
            voters.len().saturating_sub(1)
        );
        Ok(())
    }

    async fn defragment(&self) -> Result<DatabaseSize> {
        let needed = self.size().await?.bytes_in_use + WAL_HEADROOM_BYTES;
        let folder = self.cluster.data_folder(self.member);
        let available = self.host.disks().space(&folder)?.available_bytes;
        ensure!(
            available >= needed,
            "defragmenting needs {needed} bytes free in {}, but only {available} are available",
            folder.display()
        );
        // A leader that is being defragmented holds up the whole cluster. Even so, a failed
        // transfer is no reason to leave the database full.
        if let Err(error) = self.client.transfer_leadership().await {
            tracing::warn!("can't transfer etcd's leadership: {error:#}");
        }
        self.client.defragment().await?;
        self.size().await
    }

    async fn size(&self) -> Result<DatabaseSize> {
        let status = self.client.status_of(LOCAL).await?;
        let number = |field: &str| {
            status[field]
                .as_str()
                .and_then(|text| text.parse().ok())
                .unwrap_or(0)
        };
        Ok(DatabaseSize {
            bytes: number("dbSize"),
            bytes_in_use: number("dbSizeInUse"),
            quota: self.quota().await?,
        })
    }

    /// Returns the database's size limit, or `None` if it has none. This reads etcd's metrics,
    /// which have the quota that is in force wherever it was set.
    async fn quota(&self) -> Result<Option<u64>> {
        let url = self.cluster.metrics_url();
        let metrics = health::client(self.host)?
            .get(&url, health::PROBE_TIMEOUT)
            .await?;
        ensure!(
            metrics.status.is_success(),
            "GET {url} failed with HTTP {}",
            metrics.status
        );
        let value = metrics
            .body
            .lines()
            .find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "));
        let quota: f64 = value
            .context("etcd's metrics do not include etcd_server_quota_backend_bytes")?
            .trim()
            .parse()?;
        Ok(if quota > 0.0 {
            Some(quota as u64)
        } else {
            None
        })
    }
}
