//! Having a control plane take a backup.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use windlass_plan::roll::MemberState;
use windlass_protocol::Task;
use windlass_spec::Instance;
use windlass_state::Lease;
use windlass_state::documents::backups::Reason;

use super::stores::{ListedBackup, backups, find_backup};
use super::transfer::{fetch_backup, store_backups};
use crate::backup_location::backups_in;
use crate::nodes::agent_requests::AgentClient;
use crate::session::Session;

/// A restore must go on without its backup of the present, and a member that has no quorum may never answer.
const BEFORE_RESTORE_STALL_LIMIT: Duration = Duration::from_secs(120);

/// From a healthy member or, without one, from any that runs. Returns its id.
pub async fn take_backup(session: &Session, reason: Reason, lease: &Lease) -> Result<String> {
    let lock = crate::manifest::stored::lock(session).await?;
    let mut agent_client = AgentClient::new(session, &lock, lease)?;
    if reason == Reason::BeforeRestore {
        agent_client = agent_client.with_stall_timeout(BEFORE_RESTORE_STALL_LIMIT);
    }
    session.ui.doing("taking a backup");
    let answers = agent_client.query().await?;
    let first_in = |state| {
        let mut instances = answers.machines.iter().map(|machine| &machine.instance);
        instances.find(|instance| answers.main_member_state(&instance.name) == Some(state))
    };
    let source = first_in(MemberState::Healthy).or(first_in(MemberState::Lagging));
    let source = source.with_context(|| {
        format!(
            "no etcd member runs\nhint: `windlass status --name {}` says why",
            session.name
        )
    })?;
    backup_on(session, &agent_client, source, reason).await
}

pub(crate) async fn backup_on(
    session: &Session,
    agent_client: &AgentClient<'_>,
    source: &Instance,
    reason: Reason,
) -> Result<String> {
    let id = agent_client
        .run_task(source, Task::Backup { reason })
        .await?;
    store_backups(session).await?;
    fetch_backup(session, &find_backup(session, &id).await?)
        .await
        .map(|_| id)
}

/// Stores the backups that are only with the machines, or a new one if the cluster has none. Returns their ids.
pub async fn fetch_backups(session: &Session, lease: &Lease) -> Result<Vec<String>> {
    let (lock, before) = (
        crate::manifest::stored::lock(session).await?,
        backups(session).await?,
    );
    ensure!(
        backups_in(session, lock.backup_store.as_ref())?.takes_files(),
        "Vault holds no files\nhint: set a backupStore, and apply it"
    );
    if !before.iter().any(|own| own.backup.cluster_id == lock.id) {
        return take_backup(session, Reason::Manual, lease)
            .await
            .map(|id| vec![id]);
    }
    store_backups(session).await?;
    let is_new = |own: &ListedBackup| {
        own.is_stored
            && !before
                .iter()
                .any(|old| old.is_stored && old.backup.id == own.backup.id)
    };
    Ok(backups(session)
        .await?
        .into_iter()
        .filter(is_new)
        .map(|own| own.backup.id)
        .collect())
}
