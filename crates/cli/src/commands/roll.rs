//! The commands that go through the nodes one by one.

use anyhow::{Result, ensure};
use windlass_ops::{Credentials, Restarting, RollOptions, Selection, Session};
use windlass_pki::Rotated;
use windlass_state::{Lease, Term};

use crate::args::{DeletedInstance, Output, Restart, RollingUpdate, Rotatable, Rotate};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn rolling_update(environment: &Environment, command: RollingUpdate) -> Result<()> {
    let RollingUpdate::Cluster {
        named,
        consent,
        format,
        force,
        instance_group,
        instance_group_roles,
        drain,
        roll,
    } = command;
    let roles: Vec<_> = instance_group_roles
        .iter()
        .filter_map(|role| role.0)
        .collect();
    ensure!(
        roles.is_empty() == instance_group_roles.is_empty(),
        "no group has such a role\nhint: use bastion, control-plane or node"
    );
    let options = roll.options(
        Selection::Stale {
            groups: instance_group,
            roles,
            force,
        },
        &drain,
    );
    let session = environment.announce(environment.session(named.cluster)?);
    run(
        &environment.terminal,
        &session,
        &options,
        format.output,
        consent.yes,
    )
    .await
}

pub async fn delete_instance(
    environment: &Environment,
    flags: DeletedInstance,
    yes: bool,
) -> Result<()> {
    let selection = Selection::Instance {
        name: flags.instance,
        surge: flags.surge,
    };
    let options = flags.roll.options(selection, &flags.drain);
    let session = environment.announce(environment.named_session(None)?);
    run(
        &environment.terminal,
        &session,
        &options,
        flags.format.output,
        yes,
    )
    .await
}

pub async fn restart(environment: &Environment, flags: Restart) -> Result<()> {
    let selection = Selection::Restart(Restarting::service(&flags.service, flags.instance_group));
    let (validation_timeout, is_cloud_only) =
        (flags.pace.validation_timeout, flags.cloud.cloudonly);
    let options = RollOptions {
        selection,
        validation_timeout,
        is_cloud_only,
        ..RollOptions::default()
    };
    let session = environment.announce(environment.session(flags.named.cluster)?);
    run(
        &environment.terminal,
        &session,
        &options,
        flags.format.output,
        flags.consent.yes,
    )
    .await
}

pub async fn rotate(environment: &Environment, flags: Rotate) -> Result<()> {
    let (session, terminal) = (
        environment.announce(environment.session(flags.named.cluster)?),
        &environment.terminal,
    );
    let what = match flags.key {
        Rotatable::Ca => Rotated::Ca,
        Rotatable::ServiceAccountKey => Rotated::ServiceAccountKey,
        Rotatable::EncryptionKey => Rotated::EncryptionKey,
    };
    let show = async || {
        let preview = session.preview_rotation(what).await?;
        terminal.begin(flags.format.output, flags.consent.yes, &preview, || {
            output::rotation(&preview)
        })
    };
    if !flags.consent.yes {
        return show()
            .await
            .map(|()| terminal.say("Nothing was changed. Add --yes to rotate."));
    }
    let (drain_timeout, validation_timeout) = (flags.drain_timeout, flags.pace.validation_timeout);
    let options = RollOptions {
        drain_timeout,
        validation_timeout,
        ..RollOptions::default()
    };
    let credentials = flags
        .export
        .create_kube_config
        .then_some(Credentials::AdminIfNeeded(super::export::LOCAL_ADMIN));
    let rotate = async |lease: &Lease| {
        show().await?;
        if let Some(credentials) = credentials.as_ref().filter(|_| what == Rotated::Ca) {
            session.check_export(credentials, None).await?;
        }
        session
            .rotate(what, &options, credentials.as_ref(), lease)
            .await
    };
    session.manifest().await?;
    session.leased(Term::LONG, rotate).await?;
    super::export::forget_plugin_credential(&session).await?;
    terminal.say(&format!(
        "The {what} of cluster {} is rotated.",
        session.name
    ));
    Ok(())
}

async fn run(
    terminal: &Terminal,
    session: &Session,
    options: &RollOptions,
    form: Output,
    yes: bool,
) -> Result<()> {
    let show = async || {
        let preview = session.preview_roll(options).await?;
        let table = || {
            output::roll(&preview)
                + if preview.has_changes {
                    ""
                } else {
                    "No node needs a turn.\n"
                }
        };
        terminal.begin(form, yes, &preview, table).map(|()| preview)
    };
    if yes {
        session.manifest().await?;
        return session
            .leased(Term::LONG, async |lease: &Lease| {
                session.roll(&show().await?, options, lease).await
            })
            .await;
    }
    if show().await?.has_changes {
        terminal.say("No machine was touched. Add --yes to do this.");
    }
    Ok(())
}
