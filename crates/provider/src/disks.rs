//! The cloud disks of PersistentVolumes. They outlive their cluster unless it is deleted with
//! `--delete-volumes`.

use anyhow::Result;
use async_trait::async_trait;
use windlass_plan::Plan;
use windlass_spec::Lockfile;

/// The cloud disk of a PersistentVolume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Volume {
    /// The disk's id in its cloud.
    pub id: String,
    /// The PersistentVolumeClaim that the disk was created for, as `namespace/name`.
    pub claim: Option<String>,
    /// Whether the disk provably belongs to this cluster. If not, it is listed and never deleted.
    pub is_proven: bool,
}

#[async_trait(?Send)]
pub trait PersistentDisks {
    /// Lists the disks, which [`Infrastructure::observe`](crate::Infrastructure::observe) must
    /// leave out. This needs only the lockfile, because it is also called after the cluster's state
    /// has been deleted.
    async fn list_disks(&self, lockfile: &Lockfile) -> Result<Vec<Volume>>;

    /// Deletes a listed disk, after the cluster's machines have been terminated. This is safe to
    /// repeat.
    async fn delete_disk(&self, lockfile: &Lockfile, volume: &Volume) -> Result<()>;
}

/// A cloud implements this if it deletes some disks together with their cluster.
#[async_trait(?Send)]
pub trait DiskLossCheck {
    /// Fails if the deletion of the cluster would delete the disk of a PersistentVolume.
    async fn check_disks_can_stay(&self, lockfile: &Lockfile) -> Result<()>;
}

/// A cloud implements this if the proof that a resource belongs to the cluster is lost during the
/// cluster's deletion, for instance with its instances.
#[async_trait(?Send)]
pub trait OwnershipRecorder {
    /// Tags the plan's resources and the proven `volumes` with the cluster's id. It runs before the
    /// first step of a deletion, so that one which is interrupted can still be finished.
    async fn record_ownership(
        &self,
        lockfile: &Lockfile,
        plan: &Plan,
        volumes: &[Volume],
    ) -> Result<()>;
}
