//! The cloud disks of PersistentVolumes, which outlive their cluster unless a flag says otherwise.

use anyhow::Result;
use async_trait::async_trait;
use windlass_plan::Plan;
use windlass_spec::Lockfile;

/// The cloud disk of a PersistentVolume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Volume {
    /// The disk's id in its cloud.
    pub id: String,
    /// The PersistentVolumeClaim that it was made for, as `namespace/name`.
    pub claim: Option<String>,
    /// Whether it provably belongs to this cluster. If not, it is only ever listed.
    pub is_proven: bool,
}

#[async_trait(?Send)]
pub trait PersistentDisks {
    /// Lists the disks, which [`Infrastructure::observe`](crate::Infrastructure::observe) must
    /// leave out. It needs only the lock file, because it is also called after the state is gone.
    async fn list_disks(&self, lock: &Lockfile) -> Result<Vec<Volume>>;

    /// Deletes one of those, once the cluster's machines are gone. It is safe to repeat.
    async fn delete_disk(&self, lock: &Lockfile, volume: &Volume) -> Result<()>;
}

/// For a cloud that deletes some disks together with their cluster.
#[async_trait(?Send)]
pub trait DiskLossCheck {
    /// Fails if the deletion of the cluster would delete the disk of a PersistentVolume.
    async fn check_disks_can_stay(&self, lock: &Lockfile) -> Result<()>;
}

/// For a cloud where the proof that a resource is the cluster's would be deleted with the cluster.
#[async_trait(?Send)]
pub trait OwnershipRecorder {
    /// Tags the plan's resources and the proven `volumes` with the cluster's id. It runs before the
    /// first step of a deletion, so that one which is interrupted can still be finished.
    async fn record_ownership(
        &self,
        lock: &Lockfile,
        plan: &Plan,
        volumes: &[Volume],
    ) -> Result<()>;
}
