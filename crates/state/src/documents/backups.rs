//! The documents under [`Store::backups_of`](crate::Store::backups_of), which outlive their cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_pki::Guarded;
use windlass_plan::retention::{self, Entry, Position};
use windlass_spec::{ClusterId, KubernetesVersion, Lockfile, Network, Revision};

use super::Inventory;
use crate::{Error, Key, Prefix};

/// A snapshot of etcd's cluster `main`. This record is written once the file is whole, and removed before it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    /// It starts with the time.
    pub id: String,
    /// By the clock of the control plane that took it, which may have been wrong.
    pub when: Timestamp,
    /// What its order and its age go by. Windlass 0.1.0 recorded none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    pub reason: Reason,
    pub sha256: String,
    pub bytes: u64,
    pub cluster_id: ClusterId,
    pub epoch: u32,
    /// Of the newest API server that may have written to it.
    pub kubernetes_version: KubernetesVersion,
    pub etcd_version: Option<KubernetesVersion>,
    pub network: Network,
    /// The fingerprints of the keys that its Secrets may be under.
    pub encryption_keys: Vec<Revision>,
    /// The versions of the secret `encryptionconfig` that were in use.
    pub encryption_configs: Vec<Revision>,
    /// When a restore last began from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_at: Option<Timestamp>,
    /// The cluster's [`running_seconds`] then. Its retention starts again from there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_after: Option<u64>,
}

impl Backup {
    fn entry(&self) -> Entry {
        Entry {
            epoch: self.epoch,
            date: self.when.as_second(),
            position: self.position,
            is_scheduled: self.reason == Reason::Scheduled,
            restored_date: self.restored_at.map(Timestamp::as_second),
            restored_after: self.restored_after,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Scheduled,
    Manual,
    BeforeRoll,
    BeforeRotation,
    BeforeRewrite,
    BeforeRestore,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What is needed to read a cluster's backups, and to make it again, once its state is gone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecoveryBundle {
    pub manifest: Vec<Value>,
    pub lock: Lockfile,
    pub inventory: Inventory,
    /// The items that were with the state, by their `copy`, as encrypted as they were there. The others stay in their stores.
    pub private: BTreeMap<Revision, Guarded>,
    /// The state's `hosts.json`. The checkpoint has it too, but is on the hosts that only this document leads to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hosts: Option<Value>,
    /// The earlier values of `backupStore`.
    pub former_stores: BTreeSet<String>,
    /// Until then it may be a cluster of the same name in another state store, and its keys in use.
    pub is_deleted: bool,
}

pub fn record(id: &str) -> Key<Backup> {
    Key::new(format!("{id}.json"))
}

pub fn file(id: &str) -> Key<File> {
    Key::new(format!("{id}.db"))
}

pub fn kit(cluster: &ClusterId) -> Key<RecoveryBundle> {
    Key::new(format!("kits/{cluster}.json"))
}

pub async fn ids(backups: &Prefix) -> Result<Vec<String>, Error> {
    backups.names_ending(".json").await
}

pub async fn kits(backups: &Prefix) -> Result<Vec<ClusterId>, Error> {
    Ok(backups
        .below("kits")
        .names_ending(".json")
        .await?
        .iter()
        .filter_map(|name| name.parse().ok())
        .collect())
}

/// Oldest first. The second part has the errors of the records that are damaged, which must not hide the others.
pub async fn all(backups: &Prefix) -> Result<(Vec<Backup>, Vec<Error>), Error> {
    let (mut found, mut damaged) = (Vec::new(), Vec::new());
    for ids in ids(backups).await?.chunks(16) {
        for read in
            futures::future::join_all(ids.iter().map(async |id| backups.read(&record(id)).await))
                .await
        {
            match read {
                Err(error @ Error::Damaged { .. }) => damaged.push(error),
                read => found.extend(read?),
            }
        }
    }
    sort(&mut found);
    Ok((found, damaged))
}

/// One cluster's backups, and beside each what the retention needs of it.
fn of_cluster<'a>(backups: &'a [Backup], cluster: &ClusterId) -> (Vec<&'a Backup>, Vec<Entry>) {
    backups
        .iter()
        .filter(|backup| backup.cluster_id == *cluster)
        .map(|backup| (backup, backup.entry()))
        .unzip()
}

/// Puts them oldest first. Clusters of one name have no order but their dates, so each one's backups stay together.
pub fn sort(backups: &mut Vec<Backup>) {
    let mut clusters: Vec<Vec<Backup>> = Vec::new();
    for backup in backups.iter() {
        if !clusters
            .iter()
            .any(|sorted| sorted[0].cluster_id == backup.cluster_id)
        {
            let (records, entries) = of_cluster(backups, &backup.cluster_id);
            let order = retention::order(&entries, Timestamp::now().as_second());
            clusters.push(
                order
                    .into_iter()
                    .map(|index| records[index].clone())
                    .collect(),
            );
        }
    }
    clusters.sort_by_cached_key(|sorted| {
        let misdated = misdated(sorted, &sorted[0].cluster_id);
        sorted
            .iter()
            .rfind(|backup| !misdated.contains(backup))
            .map(|backup| backup.when)
    });
    *backups = clusters.concat();
}

/// Those of one cluster whose date is in the future, or contradicts their order. `sorted` is oldest first.
pub fn misdated<'a>(sorted: &'a [Backup], cluster: &ClusterId) -> Vec<&'a Backup> {
    let (records, entries) = of_cluster(sorted, cluster);
    retention::misdated(&entries, Timestamp::now().as_second())
        .into_iter()
        .map(|index| records[index])
        .collect()
}

/// How long the cluster had run at its last backup.
pub fn running_seconds(backups: &[Backup], cluster: &ClusterId) -> u64 {
    retention::running_seconds(&of_cluster(backups, cluster).1)
}

pub fn next_position(
    backups: &[Backup],
    cluster: &ClusterId,
    revision: u64,
    seconds_since_last: u64,
) -> Position {
    retention::next_position(
        &of_cluster(backups, cluster).1,
        revision,
        seconds_since_last,
    )
}

pub async fn newest(backups: &Prefix, cluster: &ClusterId) -> Result<Option<Backup>, Error> {
    Ok(all(backups)
        .await?
        .0
        .into_iter()
        .rfind(|backup| backup.cluster_id == *cluster))
}

pub async fn put(
    backups: &Prefix,
    backup: &Backup,
    snapshot: &std::path::Path,
) -> Result<(), Error> {
    backups.put_file(&file(&backup.id), snapshot).await?;
    let recorded = backups.create_once(&record(&backup.id), backup).await;
    // Retention goes by the records, so it would never remove a file that has none.
    if recorded.is_err() && matches!(backups.read(&record(&backup.id)).await, Ok(None)) {
        let _ = backups.remove(&file(&backup.id)).await;
    }
    recorded
}

pub async fn remove(backups: &Prefix, id: &str) -> Result<(), Error> {
    backups.remove(&record(id)).await?;
    backups.remove(&file(id)).await
}

/// Those of one cluster that have passed their retention. An earlier cluster of the same name keeps its own.
pub fn expired<'a>(backups: &'a [Backup], cluster: &ClusterId, days: u32) -> Vec<&'a Backup> {
    let (records, entries) = of_cluster(backups, cluster);
    retention::expired(&entries, days)
        .into_iter()
        .map(|index| records[index])
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_backup_that_is_being_restored_nor_another_clusters_expires() {
        let day = |day: i64| Timestamp::from_second(day * 86_400).unwrap();
        let [own, other] = [1, 2].map(|byte| ClusterId::from_random([byte; 8]));
        let manifest = windlass_spec::Shape::default()
            .generate(&"dev".parse().unwrap(), "local")
            .unwrap();
        let (cluster, _) = manifest.resolve(None).unwrap();
        let backup = |(when, cluster_id, restored): (i64, &ClusterId, Option<i64>)| Backup {
            id: when.to_string(),
            when: day(when),
            position: Some(Position {
                revision: 1,
                running_seconds: when as u64 * 86_400,
                follows_date: None,
            }),
            reason: Reason::Manual,
            sha256: String::new(),
            bytes: 0,
            cluster_id: cluster_id.clone(),
            epoch: 1,
            kubernetes_version: cluster.kubernetes_version.clone(),
            etcd_version: None,
            network: cluster.network.clone(),
            encryption_keys: Vec::new(),
            encryption_configs: Vec::new(),
            restored_at: restored.map(day),
            restored_after: restored.map(|day| day as u64 * 86_400),
        };
        let all = [
            (1, &other, None),
            (2, &own, Some(200)),
            (3, &own, Some(3)),
            (4, &own, None),
            (199, &own, None),
            (200, &own, None),
        ]
        .map(backup);
        assert!(
            expired(&all, &own, 90)
                .iter()
                .map(|backup| &backup.id)
                .eq(["3", "4"])
        );
    }
}
