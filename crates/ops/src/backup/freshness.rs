//! Whether the newest backup is as recent as the schedule promises.

use anyhow::Result;
use jiff::Timestamp;
use windlass_spec::Lockfile;
use windlass_state::documents::backups;
use windlass_state::documents::backups::Backup;

use crate::keystore::inventory;
use crate::nodes::revisions::active_revisions;
use crate::session::Session;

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
    (!misdated.is_empty()).then(|| format!("these backups {cause}: {ids}"))
}

/// The cluster's newest, with warnings if that is older than its schedule allows, or if a clock was wrong.
pub(crate) async fn last_backup(
    session: &Session,
    lock: &Lockfile,
) -> Result<(Option<Backup>, Vec<String>)> {
    let shelves = super::stores::shelves(session).await?;
    let mut listed = shelves.list().await?.0;
    listed.retain(|listed| listed.backup.cluster_id == lock.id);
    let records: Vec<Backup> = listed.iter().map(|listed| listed.backup.clone()).collect();
    let misdated = backups::misdated(&records, &lock.id);
    let last = records.last().cloned();
    let stored = listed
        .iter()
        .rfind(|listed| listed.is_stored)
        .map(|listed| listed.backup.clone());
    let name = &session.name;
    let interval = i64::from(
        active_revisions(session)
            .await?
            .upkeep
            .backup_interval_seconds,
    );
    let authority =
        windlass_pki::Facts::from_pem(&inventory(session).await?.authority.unwrap_or_default())?
            .validity;
    let is_old = |backup: &Option<Backup>| {
        // Its age is not known, and it has a warning of its own.
        if backup
            .as_ref()
            .is_some_and(|backup| misdated.contains(&backup))
        {
            return false;
        }
        let since = backup
            .as_ref()
            .map_or(authority.not_after - authority.lifetime(), |backup| {
                backup.when
            });
        // Without a schedule, a day is as long as one should go.
        Timestamp::now().duration_since(since).as_secs()
            > if interval == 0 {
                86_400
            } else {
                2 * interval + 10
            }
    };
    let age = |backup: &Option<Backup>| {
        backup.as_ref().map_or("there is none".into(), |own| {
            format!("the newest is from {:.0}", own.when)
        })
    };
    let warning = match (is_old(&last), is_old(&stored)) {
        (false, _) if stored.is_none() && session.self_hosted(lock)?.machines.hosts().is_some() => {
            Some(format!(
                "no backup has left the control planes yet; `windlass backup fetch --name {name}` stores them"
            ))
        }
        (true, _) => Some(format!(
            "the backups are old: {}; `windlass backup create --name {name}` takes one",
            age(&last)
        )),
        (false, true) => Some(format!(
            "the newer backups are only with the machines, and in the store {}; `windlass backup fetch --name {name}` stores them",
            age(&stored)
        )),
        (false, false) => None,
    };
    Ok((
        last,
        warning
            .into_iter()
            .chain(wrong_dates_warning(&misdated))
            .chain(shelves.gaps)
            .collect(),
    ))
}
