//! Letting go of a host that can't be cleaned, and cleaning one that its cluster has let go of.

use anyhow::{Context, Result, bail, ensure};
use windlass_ops::{Session, Ui};
use windlass_spec::{Cloud, Login};
use windlass_state::{Access, Store, Term, documents};

use crate::facts::Facts;
use crate::fleet::Fleet;
use crate::script::Script;
use crate::shell::Shell;
use crate::ssh::OutOfReach;

/// From then on the host counts as gone, so that it can leave the cluster, or the cluster can be deleted.
pub async fn give_up(session: &Session, name: &str, yes: bool) -> Result<()> {
    session.manifest().await?;
    let lock = session
        .stored_lock()
        .await?
        .filter(|lock| lock.cloud == Cloud::Metal);
    let fleet = Fleet {
        state: session.state(),
        id: lock
            .with_context(|| format!("cluster {} has no hosts", session.name))?
            .id,
    };
    let records = fleet.records().await?;
    let names = || records.keys().cloned().collect::<Vec<_>>().join(", ");
    let record = records.get(name).with_context(|| {
        format!(
            "cluster {} has no host {name:?}\nhint: it has {}",
            session.name,
            names()
        )
    })?;
    match fleet.host_of(record.clone()).run(Script::default()).await {
        Err(error) if error.is::<OutOfReach>() => session
            .ui
            .warn(error.to_string().lines().next().unwrap_or_default()),
        _ => bail!(
            "{name} answers over SSH\nhint: take it out of the manifest, and `up` drains and cleans it"
        ),
    }
    session.ui.warn(&format!(
        "Once it is out of the manifest, `up` removes it from the cluster without a drain. Its files stay{}, until `windlass metal discard {}`.",
        if record.node.etcd_member.is_some() { ", with the cluster's keys and etcd's data" } else { "" },
        record.login
    ));
    if !yes {
        session
            .ui
            .warn("Nothing was changed. Add --yes to give it up.");
        return Ok(());
    }
    let mark = async |_: &_| {
        fleet
            .change(|records| {
                records
                    .get_mut(name)
                    .into_iter()
                    .for_each(|own| own.is_given_up = true)
            })
            .await
    };
    session
        .leased(Term::LONG, mark)
        .await
        .map(|()| session.ui.warn(&format!("Host {name} is given up.")))
}

pub async fn discard(login: &Login, yes: bool, access: Access, ui: &dyn Ui) -> Result<()> {
    let (shell, mut facts) = (Shell::of(login), Facts::default());
    facts.add(&shell.run(Script::plain("look")).await?);
    let marker = facts
        .marker()
        .with_context(|| format!("{login} has nothing of any cluster"))?;
    let (id, name) = marker.owner.split_once(' ').unwrap_or_default();
    let state = Store::open(marker.store, access)?.cluster(&marker.cluster.parse()?);
    let lock = documents::stored_lock(&state)
        .await
        .context("can't tell whether its cluster still has it")?;
    if let Some(lock) = lock.filter(|lock| lock.id.as_str() == id) {
        ensure!(
            Fleet { state, id: lock.id }
                .records()
                .await?
                .get(name)
                .is_none_or(|own| own.is_given_up),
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
        shell
            .run(Script::new("own", [marker.owner]).and(Script::plain("clean")))
            .await?;
        ui.warn("It is cleaned.");
    } else {
        ui.warn("Nothing was changed. Add --yes to delete its node, its pods and any etcd data.");
    }
    Ok(())
}
