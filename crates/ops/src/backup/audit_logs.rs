//! The control planes' audit logs: reading the stored ones, and storing those that are still only
//! on the machines.
//!
//! A log is stored in pieces, called *segments*, under the name of its control plane's etcd member.
//! The *outbox* is where control planes that can't reach the backup store leave their files for the
//! next command to collect.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use windlass_hint::hinted;
use windlass_protocol::{Report, paths, read_audit_segment, store_audit_log};
use windlass_spec::{Instance, Lockfile};
use windlass_state::documents::{audit, backups};

use crate::api_client::api;
use crate::backup_location::backups_in;
use crate::session::Session;

/// This is long enough for one log file of 100 MiB.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// Passes the stored lines to `write`, one control plane after the other and oldest first. `member`
/// limits the output to the control plane with that etcd member. If the cluster does not exist, the
/// logs of deleted clusters with its name are read instead.
pub async fn read_audit_logs(
    session: &Session,
    member: Option<&str>,
    write: impl Fn(&[u8]) -> Result<()>,
) -> Result<()> {
    let backup_stores = super::stores::backup_stores(session).await?;
    backup_stores.warn_about_unreadable(session);
    let current_id = session.stored_lockfile().await?.map(|lockfile| lockfile.id);
    let mut folders = BTreeMap::new();
    for store in backup_stores.all() {
        let clusters = match &current_id {
            Some(cluster) => vec![cluster.clone()],
            None => backups::clusters_with_bundle(store).await?,
        };
        for cluster in clusters {
            let folder = audit::folder(store, &cluster);
            for segment in audit::list(&folder).await? {
                folders.entry(segment).or_insert(folder.clone());
            }
        }
    }
    let mut segments = audit::current(folders.keys().cloned().collect());
    let mut members: Vec<String> = segments
        .iter()
        .map(|segment| segment.member.clone())
        .collect();
    members.dedup();
    segments.retain(|segment| member.is_none_or(|member| segment.member == member));
    if members.is_empty() {
        bail!(
            "no audit log of cluster {} is stored in {}",
            session.name,
            session.store
        );
    } else if segments.is_empty() {
        bail!(hinted(
            format!(
                "no audit log of etcd member {} is stored",
                member.unwrap_or_default()
            ),
            format!("there are logs of {}", members.join(", "))
        ));
    }
    for segment in segments {
        let folder = &folders[&segment];
        let lines = match read_audit_segment(folder, &segment).await {
            Ok(lines) => lines,
            // A running control plane may have replaced its last segment with a longer one since
            // the listing.
            Err(error) => {
                let listed = audit::list(folder).await?;
                let is_longer = |other: &&audit::Segment| {
                    other.member == segment.member
                        && other.start == segment.start
                        && other.length > segment.length
                };
                read_audit_segment(folder, listed.iter().rfind(is_longer).ok_or(error)?).await?
            }
        };
        write(&lines)?;
    }
    Ok(())
}

/// Saves the audit log of a control plane that is about to be replaced, if its agent is from
/// Windlass 0.1.0. Such an agent does not store its log, and on a cloud that agent stays until its
/// machine is replaced. So the rolling update downloads the log while the API server still runs.
///
/// A failed download does not stop the update, which may be what repairs this node's kubelet.
pub(crate) async fn rescue_audit_log(
    session: &Session,
    lockfile: &Lockfile,
    instance: &Instance,
) -> Result<()> {
    let backend = session.self_hosted(lockfile)?;
    // An SSH host keeps its files, and its next agent stores them.
    let Some(member) = instance
        .etcd_member
        .as_ref()
        .filter(|_| backend.machines.hosts().is_none())
    else {
        return Ok(());
    };
    let machines = backend.machines.list(lockfile).await?;
    let machine = machines
        .iter()
        .find(|machine| machine.instance.name == instance.name);
    if !machine
        .and_then(|machine| machine.report.as_ref())
        .is_some_and(Report::predates_etcd_maintenance)
    {
        return Ok(());
    }
    std::fs::create_dir_all(session.cache.root())?;
    let folder = tempfile::Builder::new()
        .prefix("audit-")
        .tempdir_in(session.cache.root())?;
    match download_audit_log(&api(session, lockfile).await?, &instance.name, folder.path()).await {
        Ok(path) => {
            store_audit_log(
                &path,
                audit::folder(&session.node_storage(lockfile)?.backups, &lockfile.id),
                member,
            )
            .await?
        }
        Err(error) => session.ui.warn(&format!(
"warning: the audit log of {} can't be fetched, and will be lost with its machine: {error:#}",
            instance.name
        )),
    }
    Ok(())
}

/// Copies the log segments to the backup store, for control planes that can't reach it themselves.
pub(crate) async fn store_audit_logs(session: &Session) -> Result<()> {
    let Some(lockfile) = session.stored_lockfile().await? else {
        return Ok(());
    };
    let backup_store = audit::folder(
        &backups_in(session, lockfile.backup_store.as_ref())?,
        &lockfile.id,
    );
    let outbox = audit::folder(&session.node_storage(&lockfile)?.outbox, &lockfile.id);
    if !backup_store.takes_files() || backup_store.to_string() == outbox.to_string() {
        return Ok(());
    }
    let waiting = audit::list(&outbox).await?;
    if waiting.is_empty() {
        return Ok(());
    }
    let mut stored = audit::list(&backup_store).await?;
    let file = tempfile::NamedTempFile::new()?.into_temp_path();
    for segment in audit::current([waiting, stored.clone()].concat()) {
        if stored.contains(&segment) {
            continue;
        }
        session
            .ui
            .doing(&format!("storing the audit log of {}", segment.member));
        match outbox.get_file(&segment.file(), &file).await {
            // The control plane has just replaced this segment with a longer one, which the next
            // command stores.
            Err(windlass_state::Error::Missing(_)) => continue,
            fetched => fetched?,
        }
        backup_store.put_file(&segment.file(), &file).await?;
        stored.push(segment);
    }
    audit::prune(&backup_store, stored).await?;
    Ok(())
}

/// Copies the log and its rotated files into `folder` from the node's kubelet, which serves
/// `/var/log`. Returns the log's path.
async fn download_audit_log(client: &kube::Client, node: &str, folder: &Path) -> Result<PathBuf> {
    let get = async |name: &str| {
        let request = http::Request::get(format!("/api/v1/nodes/{node}/proxy/logs/{name}"))
            .body(Vec::new())?;
        let text = tokio::time::timeout(DOWNLOAD_TIMEOUT, client.request_text(request)).await;
        anyhow::Ok(text.with_context(|| format!("the kubelet of node {node} does not answer"))??)
    };
    let log_name = paths::AUDIT_LOG.trim_start_matches("/var/log/");
    // The listing is a page with one link for each file.
    let listing = get("").await?;
    let is_of_log =
        |name: &&str| name.starts_with(log_name.trim_end_matches(".log")) && !name.contains('/');
    for name in listing.split('"').filter(is_of_log) {
        std::fs::write(folder.join(name), get(name).await?)?;
    }
    Ok(folder.join(log_name))
}
