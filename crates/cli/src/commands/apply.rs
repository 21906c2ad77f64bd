//! The commands that print a plan, and carry it out with `--yes`.

use std::time::Instant;

use anyhow::{Result, bail};
use jiff::SignedDuration;
use windlass_ops::{Credentials, Edit, Patience, Session, Storing};
use windlass_spec::Manifest;
use windlass_state::Lease;

use crate::args::{ApplyFlags, CreateCluster, CredentialFlags, Up};
use crate::environment::{Environment, read_manifests};
use crate::output;
use crate::terminal::Terminal;

/// A local cluster's keys are in the same user's home folder, so a short life would protect nothing.
const LOCAL_ADMIN: SignedDuration = SignedDuration::from_hours(365 * 24);

pub fn credentials(flags: &CredentialFlags, admin_by_default: bool) -> Credentials {
    match (&flags.user, flags.admin) {
        (Some(user), _) => Credentials::User(user.clone()),
        (None, Some(lifetime)) => Credentials::Admin(lifetime.unwrap_or(LOCAL_ADMIN)),
        (None, None) if admin_by_default => Credentials::AdminIfNeeded(LOCAL_ADMIN),
        (None, None) => Credentials::Untouched,
    }
}

/// A preview takes no lease and writes nothing.
async fn lease_if(yes: bool, session: &Session) -> Result<Option<Lease>> {
    Ok(if yes { Some(session.store.lease(&session.name).await?) } else { None })
}

pub async fn up(environment: &Environment, up: Up) -> Result<()> {
    let (start, terminal, shape) = (Instant::now(), &environment.terminal, up.shape.shape());
    let given = read_manifests(&up.files)?;
    let is_quick_start = up.files.is_empty() && environment.name.is_none();
    let session =
        if is_quick_start { environment.quick_start()? } else { environment.session(given.cluster_name()?)? };
    let session = environment.announce(session);
    if let Some(variable) = environment.store_variable().filter(|_| is_quick_start) {
        terminal.say(&format!("Other commands follow {variable}: give them --name local --state {}", session.store));
    }
    let lease = lease_if(up.apply.yes, &session).await?;

    let mut edit = session.edit().await?;
    if !up.files.is_empty() {
        warn_of_kept_groups(terminal, &edit.manifest, &given);
        session.overlay(&mut edit, &given, Storing::Either)?;
    }
    let is_new = edit.manifest.documents().is_empty();
    edit.manifest = if is_new { shape.generate(&session.name, "local")? } else { shape.apply(&edit.manifest)? };
    if !plan_and_apply(terminal, &session, &edit, &up.apply, lease.as_ref(), true).await? {
        return Ok(());
    }
    drop(lease);

    let validation = session.validate(Patience { limit: up.wait, fail_fast: true }).await?;
    if !validation.valid {
        let (name, failures) = (&session.name, output::failures(&validation.failures));
        bail!(
            "cluster {name} is not ready\n{failures}\
             hint: `windlass exec --name {name} NODE -- journalctl -u SERVICE` shows more; `up` goes on where it stopped"
        );
    }
    terminal.say(&format!("Cluster {} is ready, after {:.1}s.", session.name, start.elapsed().as_secs_f32()));
    terminal.say(&format!("Try: {} --context {} get nodes", kubectl(&session), session.name));
    Ok(())
}

/// Dropping a group from a file deletes nothing, since the file may hold only part of the cluster.
fn warn_of_kept_groups(terminal: &Terminal, stored: &Manifest, given: &Manifest) {
    if given.of_kind(windlass_spec::Kind::Cluster).next().is_some() {
        for kept in stored.filter(|document| given.find(document.kind(), &document.name()).is_none()).documents() {
            terminal.say(&format!(
                "warning: {} {} is not in the given files, and stays as it is stored",
                kept.kind(),
                kept.name()
            ));
        }
    }
}

/// `kubectl`, or the cache's if the host has none.
fn kubectl(session: &Session) -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let cached = session.cache.root().join("bin/kubectl");
    let is_installed = std::env::split_paths(&path).any(|folder| folder.join("kubectl").is_file());
    if is_installed || !cached.exists() { "kubectl".into() } else { cached.display().to_string() }
}

pub async fn create_cluster(environment: &Environment, command: CreateCluster) -> Result<()> {
    let CreateCluster::Cluster { named, cloud, shape, apply } = command;
    let session = environment.announce(environment.named_session(named.cluster)?);
    let lease = session.store.lease(&session.name).await?;
    let mut edit = session.edit().await?;
    session.overlay(&mut edit, &shape.shape().generate(&session.name, &cloud)?, Storing::New)?;
    session.store(&edit, &lease).await?;
    if !plan_and_apply(&environment.terminal, &session, &edit, &apply, apply.yes.then_some(&lease), true).await? {
        environment
            .terminal
            .say(&format!("The manifest is stored: apply it with `windlass up --name {} --yes`.", session.name));
    }
    Ok(())
}

pub async fn update(terminal: &Terminal, session: &Session, flags: &ApplyFlags) -> Result<()> {
    let lease = lease_if(flags.yes, session).await?;
    session.manifest().await?;
    plan_and_apply(terminal, session, &session.edit().await?, flags, lease.as_ref(), false).await.map(drop)
}

/// Prints the plan. With a lease it applies it, exports the kubeconfig, and returns true.
async fn plan_and_apply(
    terminal: &Terminal,
    session: &Session,
    edit: &Edit,
    flags: &ApplyFlags,
    lease: Option<&Lease>,
    admin_by_default: bool,
) -> Result<bool> {
    let preview = session.preview(&edit.manifest).await?;
    output::print(&output::plan(&preview.plan))?;
    let Some(lease) = lease else {
        if !preview.plan.steps.is_empty() {
            terminal.say("No machine was touched. Add --yes to carry out this plan.");
        }
        return Ok(false);
    };
    let credentials = credentials(&flags.credentials, admin_by_default);
    session.check_export(&credentials).await?;
    session.apply(&preview, edit, flags.drain_timeout, lease).await?;
    // Before any wait, so that kubectl can look into a cluster that does not come up.
    export(terminal, session, &credentials).await.map(|()| true)
}

pub async fn export(terminal: &Terminal, session: &Session, credentials: &Credentials) -> Result<()> {
    let exported = session.export(credentials).await?;
    let (name, file) = (&session.name, session.kubeconfigs.file_for(&session.name)?.display());
    terminal.say(&match exported.user {
        Some(_) if exported.is_current => format!("Context {name} is in {file}, and is the current one."),
        Some(_) => format!("Context {name} is in {file}. Another is current."),
        None => format!("Context {name} is in {file}, without credentials. --admin or --user adds them."),
    });
    Ok(())
}

pub async fn delete(terminal: &Terminal, session: &Session, yes: bool) -> Result<()> {
    let lease = lease_if(yes, session).await?;
    let plan = session.preview_deletion().await?;
    output::print(&output::plan(&plan))?;
    match lease {
        Some(lease) => {
            session.delete(&plan, &lease).await.map(|()| terminal.say(&format!("Cluster {} is deleted.", session.name)))
        }
        None => {
            terminal.say("Nothing was deleted. Add --yes to delete all of this, etcd's data included.");
            Ok(())
        }
    }
}
