//! The commands that only replace machines.

use anyhow::{Result, ensure};
use windlass_ops::{RollOptions, Selection, Session};
use windlass_state::{Lease, Term};

use crate::args::{DeletedInstance, Output, RollingUpdate};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn rolling_update(environment: &Environment, command: RollingUpdate) -> Result<()> {
    let RollingUpdate::Cluster {
        named,
        consent,
        format,
        force,
        cloud,
        instance_group,
        instance_group_roles,
        drain,
        roll,
    } = command;
    let roles: Vec<_> = instance_group_roles.iter().filter_map(|role| role.0).collect();
    ensure!(
        roles.is_empty() == instance_group_roles.is_empty(),
        "no group has such a role\nhint: use control-plane or node"
    );
    let options = roll.options(Selection::Stale { groups: instance_group, roles, force }, &drain, cloud.cloudonly);
    let session = environment.announce(environment.session(named.cluster)?);
    run(&environment.terminal, &session, &options, format.output, consent.yes).await
}

pub async fn delete_instance(environment: &Environment, flags: DeletedInstance, yes: bool) -> Result<()> {
    let selection = Selection::Instance { name: flags.instance, surge: flags.surge };
    let options = flags.roll.options(selection, &flags.drain, flags.cloud.cloudonly);
    let session = environment.announce(environment.named_session(None)?);
    run(&environment.terminal, &session, &options, flags.format.output, yes).await
}

async fn run(terminal: &Terminal, session: &Session, options: &RollOptions, form: Output, yes: bool) -> Result<()> {
    let show = async || {
        let preview = session.preview_roll(options).await?;
        let table = || output::roll(&preview) + if preview.has_changes { "" } else { "No node needs replacing.\n" };
        terminal.begin(form, yes, &preview, table).map(|()| preview)
    };
    if yes {
        session.manifest().await?;
        return session
            .leased(Term::LONG, async |lease: &Lease| session.roll(&show().await?, options, lease).await)
            .await;
    }
    if show().await?.has_changes {
        terminal.say("No machine was touched. Add --yes to roll.");
    }
    Ok(())
}
