//! Backups, and the lifetime of certificates.

use crate::cluster::Upkeep;
use crate::diagnostic::{Code, Diagnostics};
use crate::fields::parse_duration;
use crate::manifest::Field;

const SETTINGS: [&str; 3] = [
    "backups.backupStore",
    "manager.backupInterval",
    "manager.backupRetentionDays",
];
/// Half of an authority's life.
const LONGEST: u64 = 5 * 365 * 86_400;

/// With the store of the backups.
pub(super) fn resolve(spec: &Field, found: &mut Diagnostics) -> (Upkeep, Option<String>) {
    let clusters = spec.get("etcdClusters").items();
    let is_main = |cluster: &&Field| cluster.get("name").text().as_deref() == Some("main");
    for field in clusters
        .iter()
        .filter(|cluster| !is_main(cluster))
        .flat_map(|cluster| SETTINGS.map(|path| cluster.get(path)))
        .filter(Field::is_set)
    {
        field.report(
            found,
            Code::NoEffect,
            format!(
                "{} has no effect: only main is backed up, since Events expire within the hour",
                field.path
            ),
        );
    }
    let main = clusters
        .iter()
        .find(is_main)
        .cloned()
        .unwrap_or(spec.get("etcdClusters"));
    let ([store, interval, retention], default) =
        (SETTINGS.map(|path| main.get(path)), Upkeep::default());

    let mut seconds = |field: &Field, least: u64, may_be_zero: bool| {
        let seconds = parse_duration(&field.text()?)?;
        let is_off = may_be_zero && seconds.is_zero();
        if !is_off && !(least..=LONGEST).contains(&seconds.as_secs()) {
            field.invalid(found, format!("it must be from {least}s to five years"));
        }
        u32::try_from(seconds.as_secs()).ok()
    };
    let upkeep = Upkeep {
        backup_interval_seconds: seconds(&interval, 5, true)
            .unwrap_or(default.backup_interval_seconds),
        certificate_lifetime_seconds: seconds(&spec.get("certificateLifetime"), 60, false),
        backup_retention_days: retention.count().unwrap_or(default.backup_retention_days),
    };
    if upkeep.backup_retention_days == 0 {
        retention
            .invalid(found, "no backup would be kept")
            .hint("use 1 or more");
    }
    let location = store
        .word()
        .and(store.parse_with(found, super::keys::parse_store));
    if location
        .as_ref()
        .is_some_and(|location| location.starts_with("vault://"))
    {
        store
            .invalid(found, "Vault holds no files")
            .hint("use a bucket, or a folder");
    }
    (upkeep, location)
}
