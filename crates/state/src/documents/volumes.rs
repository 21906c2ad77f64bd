//! The documents under [`Store::volumes_of`](crate::Store::volumes_of): the lockfile of each
//! deleted cluster whose PersistentVolumes still have disks in a cloud.

use windlass_spec::{ClusterId, Lockfile};

use crate::{Error, Key, Prefix};

pub fn lockfile(cluster: &ClusterId) -> Key<Lockfile> {
    Key::new(format!("{cluster}.json"))
}

pub async fn lockfiles(records: &Prefix) -> Result<Vec<Lockfile>, Error> {
    let mut locks = Vec::new();
    for cluster in records
        .names_ending(".json")
        .await?
        .iter()
        .filter_map(|name| name.parse().ok())
    {
        locks.extend(records.read(&lockfile(&cluster)).await?);
    }
    Ok(locks)
}
