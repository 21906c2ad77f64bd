//! Checking that the newest backup is as recent as the schedule promises.

use anyhow::Result;
use jiff::Timestamp;
use windlass_spec::Lockfile;
use windlass_state::documents::backups;
use windlass_state::documents::backups::Backup;

use crate::keystore::key_inventory;
use crate::nodes::revisions::active_revisions;
use crate::session::Session;

/// Without a schedule, a backup counts as old after a day.
const UNSCHEDULED_MAX_AGE_SECONDS: i64 = 86_400;

fn wrong_dates_warning(misdated: &[&Backup]) -> Option<String> {
    const NAMED: usize = 5;
    let mut ids = misdated
        .iter()
        .take(NAMED)
        .map(|backup| backup.id.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    if misdated.len() > NAMED {
        ids += &format!(" and {} more", misdated.len() - NAMED);
    }
    let cause = "are dated in the future or out of order, so the clock of a control plane or of this host is or was wrong";
    if misdated.is_empty() {
        return None;
    }
    Some(format!("these backups {cause}: {ids}"))
}

/// Returns the cluster's newest backup, with warnings if it is older than the schedule allows or a
/// clock was wrong.
pub(crate) async fn last_backup(
    session: &Session,
    lockfile: &Lockfile,
) -> Result<(Option<Backup>, Vec<String>)> {
    let backup_stores = super::stores::backup_stores(session).await?;
    let mut listed = backup_stores.list().await?.0;
    listed.retain(|listed| listed.backup.cluster_id == lockfile.id);
    let records: Vec<Backup> = listed.iter().map(|listed| listed.backup.clone()).collect();
    let misdated = backups::misdated(&records, &lockfile.id);
    let last = records.last().cloned();
    let stored = listed
        .iter()
        .rfind(|listed| listed.is_stored)
        .map(|listed| listed.backup.clone());
    let name = &session.name;
    let interval = i64::from(
        active_revisions(session)
            .await?
            .maintenance
            .backup_interval_seconds,
    );
    // One missed backup is tolerated.
    let max_age = if interval == 0 {
        UNSCHEDULED_MAX_AGE_SECONDS
    } else {
        2 * interval + 10
    };
    // A cluster without backups is judged by its own age, which is the age of its CA certificate.
    // The inventory, which lists the cluster's keys, has that certificate.
    let ca_bundle = key_inventory(session).await?.ca_bundle.unwrap_or_default();
    let ca = windlass_pki::CertificateInfo::from_pem(&ca_bundle)?.validity;
    let created = ca.not_after - ca.lifetime();
    let is_old = |backup: &Option<Backup>| {
        // The age of a misdated backup is unknown, and it gets a separate warning.
        if backup
            .as_ref()
            .is_some_and(|backup| misdated.contains(&backup))
        {
            return false;
        }
        let since = backup.as_ref().map_or(created, |backup| backup.when);
        Timestamp::now().duration_since(since).as_secs() > max_age
    };
    let age = |backup: &Option<Backup>| {
        backup.as_ref().map_or("there is none".into(), |backup| {
            format!("the newest is from {:.0}", backup.when)
        })
    };
    let warning = match (is_old(&last), is_old(&stored)) {
        (false, _)
            if stored.is_none() && session.self_hosted(lockfile)?.machines.hosts().is_some() =>
        {
            Some(format!(
                "the backups are only on the control planes so far; `windlass backup fetch --name {name}` copies them to the backup store"
            ))
        }
        (true, _) => Some(format!(
            "the cluster has no recent backup: {}; `windlass backup create --name {name}` takes one",
            age(&last)
        )),
        (false, true) => Some(format!(
            "the newer backups are only on the control planes, and in the backup store {}; `windlass backup fetch --name {name}` copies them there",
            age(&stored)
        )),
        (false, false) => None,
    };
    Ok((
        last,
        warning
            .into_iter()
            .chain(wrong_dates_warning(&misdated))
            .chain(backup_stores.unreadable)
            .collect(),
    ))
}
