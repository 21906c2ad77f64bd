//! `windlass metal give-up`, which writes off a host that can't be reached, and `windlass metal
//! discard`, which cleans a host that its cluster no longer uses.

use anyhow::{Context, Result, bail, ensure};
use windlass_hint::{ContextWithHint, hinted};
use windlass_provider::{ProviderContext, ProviderUi};
use windlass_spec::{Lockfile, Login, Platform};
use windlass_state::{Access, Lease, Store, documents};

use crate::connection::Connection;
use crate::fleet::Fleet;
use crate::observe::gather_facts;
use crate::script::Script;

/// Fails unless the cluster has this host and can't reach it. It tells the operator what giving the
/// host up would mean, and returns the lockfile for [`give_up`].
pub async fn check_can_give_up<'a>(
    context: &ProviderContext,
    lockfile: Option<&'a Lockfile>,
    name: &str,
) -> Result<&'a Lockfile> {
    let cluster = &context.name;
    let lockfile = lockfile
        .filter(|lockfile| lockfile.platform == Platform::Metal)
        .with_context(|| format!("cluster {cluster} does not run on SSH hosts"))?;
    let fleet = Fleet::new(context.state(), lockfile);
    let records = fleet.records().await?;
    let record = records.get(name).context_with_hint(|| {
        let names: Vec<&str> = records.keys().map(String::as_str).collect();
        hinted(
            format!("cluster {cluster} has no host {name:?}"),
            format!("its hosts are {}", names.join(", ")),
        )
    })?;
    let Some(unreachable) = fleet.host_of(record.clone()).why_unreachable().await else {
        bail!(hinted(
            format!("host {name} answers over SSH, so there is no need to give it up"),
            "remove it from the manifest and apply that, which drains and cleans it"
        ));
    };
    context.ui.warn(&format!("{unreachable:#}"));
    let secrets = if record.node.etcd_member.is_some() {
        ", including the cluster's keys and etcd's data,"
    } else {
        ""
    };
    context.ui.warn(&format!(
        "Once you remove {name} from the manifest, `windlass up` removes it from the cluster \
         without a drain. Its files{secrets} stay on the host until you run `windlass metal \
         discard {}`.",
        record.login
    ));
    Ok(lockfile)
}

/// Counts the host as gone from now on, so that it can leave the cluster, or the cluster can be
/// deleted. The `Lease` argument makes sure that the caller is the cluster's only writer.
pub async fn give_up(
    context: &ProviderContext,
    lockfile: &Lockfile,
    name: &str,
    _lease: &Lease,
) -> Result<()> {
    Fleet::new(context.state(), lockfile)
        .change(|records| {
            if let Some(record) = records.get_mut(name) {
                record.is_given_up = true;
            }
        })
        .await
}

/// Cleans a host that was given up, or whose cluster's state is lost. Without `yes`, it only says
/// which cluster the host was in. The host's marker file names that cluster and its state store,
/// and the call fails if the cluster still uses the host.
pub async fn discard(login: &Login, yes: bool, access: Access, ui: &dyn ProviderUi) -> Result<()> {
    let connection = Connection::to(login);
    let facts = gather_facts(&connection).await?;
    let marker = facts
        .marker()
        .with_context(|| format!("{login} does not belong to any Windlass cluster"))?;
    let name = marker.host_name();
    let state = Store::open(marker.store, access)?.cluster(&marker.cluster.parse()?);
    let lockfile = documents::stored_lockfile(&state)
        .await
        .context("can't read the cluster's state to check that it no longer uses the host")?;
    if let Some(lockfile) = lockfile.filter(|lockfile| lockfile.id.as_str() == marker.cluster_id())
    {
        let records = Fleet::new(state, &lockfile).records().await?;
        ensure!(
            records.get(name).is_none_or(|record| record.is_given_up),
            hinted(
                format!(
                    "{login} is host {name} of cluster {}, whose state is in {}",
                    marker.cluster, marker.store
                ),
                "remove the host from that cluster's manifest and apply it, which drains and \
                 cleans the host"
            )
        );
    }
    ui.warn(&format!(
        "{login} was host {name} of cluster {}. As seen from this machine, no cluster in {} uses \
         it any more.",
        marker.cluster, marker.store
    ));
    if yes {
        connection
            .run(Script::plain("clean").only_for(marker.owner))
            .await?;
        ui.warn("The host has been cleaned.");
    } else {
        ui.warn("Nothing was changed. Add --yes to delete its node, its pods and any etcd data.");
    }
    Ok(())
}
