//! `rehearse`: gathers what is to be tried, and gives the twin a place of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use windlass_ops::{Extent, Script, Selection, Session, Ui, Workloads};
use windlass_spec::{Kind, Manifest, Shape};
use windlass_state::{Lease, Term};

use super::{FINDING, export};
use crate::args::Rehearse;
use crate::environment::Environment;
use crate::{input, output};

pub async fn run(environment: &Environment, flags: Rehearse) -> Result<ExitCode> {
    let (from, changed) = (
        input::manifests(&flags.from)?,
        input::manifests(&flags.files.files)?,
    );
    let named = from.cluster_name()?.or(changed.cluster_name()?);
    let original = environment.session(flags.named.cluster.clone().or(named))?;
    let (terminal, script) = (
        &*environment.terminal,
        script(&original, from, changed, &flags).await?,
    );

    let (twin, folder) = environment.twin_of(&original)?;
    let turn = fs::create_dir_all(&folder)
        .and_then(|()| File::open(&folder))
        .with_context(|| format!("can't make {}", folder.display()))?;
    turn.try_lock().map_err(|_| {
        anyhow!(
            "cluster {} is being rehearsed already\nhint: wait for that command",
            original.name
        )
    })?;
    if twin.stored_manifest().await?.is_some() {
        terminal.say("Deleting the twin of an earlier rehearsal.");
        discard(&twin).await?;
    }
    // A new session, since one remembers its cluster's keys.
    let (twin, _) = environment.twin_of(&original)?;
    terminal.say(&format!(
        "Rehearsing on a twin of cluster {}, in store {}",
        original.name, twin.store
    ));
    terminal.catch_interrupt(true);
    let rehearse = async |lease: &Lease| {
        let interrupted = async {
            while !terminal.is_interrupted() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! { report = twin.rehearse(&script, lease) => report, () = interrupted => bail!("interrupted") }
    };
    let outcome = twin.leased(Term::LONG, rehearse).await;

    let exists = twin.stored_manifest().await?.is_some();
    let cleaned = if flags.keep && exists {
        keep(environment, &twin).await
    } else if exists {
        discard(&twin).await
    } else {
        Ok(())
    };
    match cleaned {
        Ok(()) if flags.keep && exists => {}
        Ok(()) => drop(fs::remove_dir_all(&folder)),
        Err(error) => terminal.say(&format!(
            "warning: the twin stays until the next rehearsal\n{}",
            output::describe(&error)
        )),
    }
    terminal.settle();
    let report = outcome?;
    output::print_as(flags.format.output, &report, || output::rehearsal(&report))?;
    Ok(ExitCode::from(if report.passed { 0 } else { FINDING }))
}

async fn script(
    original: &Session,
    from: Manifest,
    changed: Manifest,
    flags: &Rehearse,
) -> Result<Script> {
    let mut workloads = flags
        .workloads
        .as_deref()
        .map(read_workloads)
        .transpose()?
        .unwrap_or_default();
    let (running, stored) = if flags.from.is_empty() {
        (
            original.as_it_runs().await?,
            original.stored_manifest().await?,
        )
    } else {
        (None, None)
    };
    if running.is_some() {
        workloads
            .images
            .splice(..0, original.loaded_images().await?);
    }
    let before = match running {
        Some(running) => running,
        None if !flags.from.is_empty() => from,
        None if changed.of_kind(Kind::Cluster).next().is_some() => changed.clone(),
        None => original.manifest().await?,
    };
    let mut after = stored.unwrap_or(before.clone()).overlaid_with(&changed);
    let version = match &flags.kubernetes_version {
        Some(target) => Some(target.version(&after)?),
        None => {
            original
                .pending_version(&after, flags.from.is_empty())
                .await?
        }
    };
    after = Shape {
        kubernetes_version: version,
        ..Shape::default()
    }
    .apply(&after)?;
    let options = flags.roll.options(Selection::default(), &flags.drain);
    Ok(Script {
        before,
        after,
        runs_hooks: flags.run_hooks,
        workloads,
        ignored: flags.preflight.ignore_findings.clone(),
        options,
    })
}

fn read_workloads(folder: &Path) -> Result<Workloads> {
    let mut workloads = Workloads::default();
    for path in input::paths_in(folder)? {
        if [".tar", ".tar.gz", ".tgz"]
            .iter()
            .any(|end| path.to_string_lossy().ends_with(end))
        {
            workloads.images.push(path);
        } else if input::is_manifest(&path) {
            let (name, text) = input::text(input::read(&path)?)?;
            workloads.add(&name, &text)?;
        }
    }
    if workloads.is_empty() {
        bail!("{} holds no Kubernetes object", folder.display())
    } else {
        Ok(workloads)
    }
}

async fn discard(twin: &Session) -> Result<()> {
    let extent = Extent {
        backups: true,
        ..Extent::default()
    };
    twin.leased(Term::LONG, async |lease| {
        twin.delete(&twin.preview_deletion(extent).await?, extent, lease)
            .await
    })
    .await
    .map(drop)
}

async fn keep(environment: &Environment, twin: &Session) -> Result<()> {
    let flags = format!("--name {} --state {}", twin.name, twin.store);
    environment.terminal.say(&format!(
        "The twin is kept. `windlass delete cluster {flags} --yes` deletes it."
    ));
    export::export(
        &environment.terminal,
        twin,
        &windlass_ops::Credentials::Admin(export::LOCAL_ADMIN),
    )
    .await
}
