//! Giving up a host that can't be cleaned, and cleaning one that its cluster no longer has.

use anyhow::{Context, Result, bail, ensure};
use windlass_provider::{ProviderContext, ProviderUi};
use windlass_spec::{Lockfile, Login, Platform};
use windlass_state::{Access, Store, documents};

use crate::connection::Connection;
use crate::fleet::Fleet;
use crate::observe::gather_facts;
use crate::script::Script;

/// Fails unless the cluster has this host and can't reach it. It tells the operator what giving the
/// host up would mean, and returns the lock file for [`give_up`].
pub async fn check_can_give_up<'a>(
    context: &ProviderContext,
    lock: Option<&'a Lockfile>,
    name: &str,
) -> Result<&'a Lockfile> {
    let cluster = &context.name;
    let lock = lock
        .filter(|lock| lock.platform == Platform::Metal)
        .with_context(|| format!("cluster {cluster} has no hosts"))?;
    let fleet = Fleet::new(context.state(), lock);
    let records = fleet.records().await?;
    let record = records.get(name).with_context(|| {
        let names: Vec<&str> = records.keys().map(String::as_str).collect();
        format!(
            "cluster {cluster} has no host {name:?}\nhint: it has {}",
            names.join(", ")
        )
    })?;
    let Some(unreachable) = fleet.host_of(record.clone()).why_unreachable().await else {
        bail!(
            "{name} answers over SSH\nhint: take it out of the manifest, and `up` drains and cleans it"
        );
    };
    context.ui.warn(&unreachable.without_hint());
    let secrets = if record.node.etcd_member.is_some() {
        ", with the cluster's keys and etcd's data"
    } else {
        ""
    };
    context.ui.warn(&format!(
        "Once it is out of the manifest, `up` removes it from the cluster without a drain. Its files stay{secrets}, until `windlass metal discard {}`.",
        record.login
    ));
    Ok(lock)
}

/// Counts the host as gone from now on, so that it can leave the cluster, or the cluster can be
/// deleted. The caller must hold the cluster's lease.
pub async fn give_up(context: &ProviderContext, lock: &Lockfile, name: &str) -> Result<()> {
    Fleet::new(context.state(), lock)
        .change(|records| {
            if let Some(record) = records.get_mut(name) {
                record.is_given_up = true;
            }
        })
        .await
}

/// Cleans a host that was given up, or whose cluster's state is lost. Without `yes`, it only says
/// which cluster the host was in.
pub async fn discard(login: &Login, yes: bool, access: Access, ui: &dyn ProviderUi) -> Result<()> {
    let connection = Connection::to(login);
    let facts = gather_facts(&connection).await?;
    let marker = facts
        .marker()
        .with_context(|| format!("{login} has nothing of any cluster"))?;
    let name = marker.host_name();
    let state = Store::open(marker.store, access)?.cluster(&marker.cluster.parse()?);
    let lock = documents::stored_lock(&state)
        .await
        .context("can't tell whether its cluster still has it")?;
    if let Some(lock) = lock.filter(|lock| lock.id.as_str() == marker.cluster_id()) {
        let records = Fleet::new(state, &lock).records().await?;
        ensure!(
            records.get(name).is_none_or(|record| record.is_given_up),
            "{login} is host {name} of cluster {}, in {}\nhint: take it out of that manifest, and `up` drains and cleans it",
            marker.cluster,
            marker.store
        );
    }
    ui.warn(&format!(
        "{login} was host {name} of cluster {}. Seen from here, {} has no state that lists it.",
        marker.cluster, marker.store
    ));
    if yes {
        connection
            .run(Script::plain("clean").only_for(marker.owner))
            .await?;
        ui.warn("It is cleaned.");
    } else {
        ui.warn("Nothing was changed. Add --yes to delete its node, its pods and any etcd data.");
    }
    Ok(())
}
