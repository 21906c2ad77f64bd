//! Keeps a copy of the state's checkpoint on a cloud's control plane, where restoring the bucket can't reach it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use windlass_spec::ClusterId;
use windlass_state::Prefix;
use windlass_state::documents;
use windlass_state::documents::checkpoint::{self, Checkpoint};

use crate::core::{BackgroundTask, Status};
use crate::host::Files;

const CHECK_EVERY: Duration = Duration::from_secs(5);

pub(super) struct CheckpointKeeper<'a> {
    pub cluster_id: &'a ClusterId,
    pub state: &'a Prefix,
    /// Where commands put the keys and the checkpoint.
    pub keys: &'a Prefix,
    pub files: &'a Files,
    /// This machine's copy.
    pub file: PathBuf,
}

impl CheckpointKeeper<'_> {
    /// A control plane must not boot from an older state: its keys may not read what etcd holds, and its Kubernetes
    /// may be older than the data. A new machine has no copy, and goes by what the others have put back.
    pub async fn require_current_state(&self) -> Result<()> {
        self.synchronise().await?;
        let stamp = self.keys.read(&checkpoint::stamp()).await?;
        let returned = self.state.read(&checkpoint::returned()).await?;
        ensure!(
            !returned.is_some_and(|returned| returned.is_ahead_of(stamp.as_ref())),
            older_state()
        );
        Ok(())
    }

    pub async fn run(&self, status: &Status) -> ! {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            status.record(BackgroundTask::Checkpoint, self.synchronise().await);
        }
    }

    /// Takes a newer checkpoint from the store, or gives the store this machine's if that is the newer one.
    async fn synchronise(&self) -> Result<()> {
        let stamp = self.keys.read(&checkpoint::stamp()).await?;
        let kept = self.files.read_document::<Checkpoint>(&self.file).ok();
        match kept {
            Some(kept) if kept.is_ahead_of(stamp.as_ref()) => {
                // The keys of a cluster that was unregistered must not come back.
                let is_ours = self
                    .state
                    .read(&documents::lock())
                    .await?
                    .is_some_and(|lock| lock.id == *self.cluster_id);
                let inventory = self.state.read(&documents::inventory()).await?;
                if is_ours && inventory.is_some_and(|inventory| !inventory.is_being_erased) {
                    let newest = |found: Option<Checkpoint>| {
                        let is_newer = found.is_none_or(|found| serial(&kept) > serial(&found));
                        is_newer.then(|| kept.clone())
                    };
                    self.state.update(&checkpoint::returned(), newest).await?;
                }
                anyhow::bail!(older_state())
            }
            kept if kept.as_ref().and_then(Checkpoint::stamp) != stamp.as_ref() => {
                let newer = self.keys.require(&checkpoint::key()).await?;
                // A command writes the checkpoint before its stamp. One that is taken early would look like a rollback.
                if newer.stamp() == stamp.as_ref() {
                    self.files.write_document(&self.file, &newer)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn serial(checkpoint: &Checkpoint) -> Option<u64> {
    checkpoint.stamp().map(|stamp| stamp.serial)
}

fn older_state() -> &'static str {
    "the state is older than the cluster; `windlass state recover --yes` recovers the newer state"
}

#[cfg(test)]
mod tests {
    use windlass_spec::{Architecture, Lockfile, Revision, Shape};
    use windlass_state::documents::Inventory;
    use windlass_state::documents::checkpoint::Stamp;

    use super::*;
    use crate::host::Host;
    use crate::host::linux::Linux;

    #[tokio::test]
    async fn a_control_plane_puts_its_checkpoint_back_into_a_restored_bucket_and_none_boots_until_it_is_recovered()
     {
        let folder = tempfile::tempdir().unwrap();
        let state = Prefix::in_folder(folder.path().join("state"));
        let keys = state.below("private/handover");
        let cluster_id = ClusterId::from_random([1; 8]);
        let (cluster, _) = Shape::default()
            .generate(&"dev".parse().unwrap(), "local")
            .unwrap()
            .resolve(None)
            .unwrap();
        let lock = Lockfile::new(
            &cluster,
            cluster_id.clone(),
            Architecture::Amd64,
            Vec::new(),
            (String::new(), 1),
        );
        state.create_once(&documents::lock(), &lock).await.unwrap();
        state
            .create_once(&documents::inventory(), &Inventory::default())
            .await
            .unwrap();
        let hand_over = async |serial| {
            let stamp = Stamp {
                serial,
                digest: Revision::of(&serial),
                documents: Vec::new(),
            };
            let checkpoint = Checkpoint {
                cluster_id: cluster_id.clone(),
                inventory: Inventory {
                    stamp: Some(stamp.clone()),
                    ..Inventory::default()
                },
                epoch: 1,
                documents: [].into(),
                published: Vec::new(),
            };
            keys.overwrite(&checkpoint::key(), &checkpoint)
                .await
                .unwrap();
            keys.overwrite(&checkpoint::stamp(), &stamp).await.unwrap();
        };
        let keeper = |machine: &str| CheckpointKeeper {
            cluster_id: &cluster_id,
            state: &state,
            keys: &keys,
            files: Linux.files(),
            file: folder.path().join(machine),
        };

        hand_over(5).await;
        keeper("running").require_current_state().await.unwrap();
        hand_over(3).await;
        assert_eq!(
            keeper("running")
                .synchronise()
                .await
                .unwrap_err()
                .to_string(),
            older_state()
        );
        assert_eq!(
            serial(&state.require(&checkpoint::returned()).await.unwrap()),
            Some(5)
        );
        assert_eq!(
            keeper("new")
                .require_current_state()
                .await
                .unwrap_err()
                .to_string(),
            older_state()
        );

        hand_over(6).await;
        for machine in ["running", "new"] {
            keeper(machine).require_current_state().await.unwrap();
        }
    }
}
