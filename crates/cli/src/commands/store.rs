//! The commands that store a manifest and touch no machine.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use windlass_ops::{Edit, Session, Storing};
use windlass_spec::{Document, Kind, Manifest};

use crate::args;
use crate::environment::{Environment, read_manifests};
use crate::output;

pub async fn files(environment: &Environment, files: &[PathBuf], storing: Storing) -> Result<()> {
    let given = read_manifests(files)?;
    let session = environment.announce(environment.session(given.cluster_name()?)?);
    let mut edit = session.edit().await?;
    store(environment, &session, &mut edit, &given, storing).await
}

async fn store(
    environment: &Environment,
    session: &Session,
    edit: &mut Edit,
    given: &Manifest,
    storing: Storing,
) -> Result<()> {
    let lease = session.store.lease(&session.name).await?;
    session.overlay(edit, given, storing)?;
    session.store(edit, &lease).await?;
    for document in given.documents() {
        environment.terminal.say(&format!("stored {} {}", document.kind(), document.name()));
    }
    environment.terminal.say(&format!("Apply it with `windlass update cluster --name {} --yes`.", session.name));
    Ok(())
}

pub async fn edit(environment: &Environment, command: args::Edit) -> Result<()> {
    let (cluster, group) = match command {
        args::Edit::Cluster(named) => (named.cluster, None),
        args::Edit::Instancegroup { group } => (None, Some(group)),
    };
    let session = environment.announce(environment.session(cluster)?);
    let (kind, name) = group.map_or((Kind::Cluster, session.name.to_string()), |group| (Kind::InstanceGroup, group));
    let is_it = |document: &Document| document.kind() == kind && document.name() == name;
    session.manifest().await?;
    // No lease is held while the editor is open. The write fails if the manifest has changed meanwhile.
    let mut edit = session.edit().await?;
    let before = edit.manifest.filter(is_it);
    ensure!(!before.documents().is_empty(), "cluster {} has no {kind} {name}", session.name);

    let file = tempfile::Builder::new().prefix("windlass-edit-").suffix(".yaml").tempfile()?.into_temp_path();
    std::fs::write(&file, before.to_yaml()?)?;
    run_editor(&file)?;
    let stored = async {
        let after = read_manifests(&[file.to_path_buf()])?;
        ensure!(
            matches!(after.documents(), [only] if is_it(only)),
            "the file must hold {kind} {name}, and nothing else"
        );
        if after.values() == before.values() {
            environment.terminal.say("Nothing was changed.");
            return Ok(());
        }
        store(environment, &session, &mut edit, &after, Storing::Existing).await
    };
    if let Err(error) = stored.await {
        environment.terminal.say(&output::describe(&error));
        let kept = file.keep()?;
        bail!(
            "nothing was stored\nhint: your edit is in {0}; correct it, and run `windlass replace --name {1} -f {0}`",
            kept.display(),
            session.name
        );
    }
    Ok(())
}

fn run_editor(file: &Path) -> Result<()> {
    let named =
        ["KUBE_EDITOR", "EDITOR"].iter().find_map(|name| std::env::var(name).ok().filter(|editor| !editor.is_empty()));
    let editor = named.unwrap_or("vi".into());
    // Through the shell, because the variable may hold arguments.
    let status = std::process::Command::new("sh").args(["-c", &format!("{editor} \"$0\"")]).arg(file).status();
    ensure!(status.context("can't start the editor")?.success(), "the editor {editor:?} failed, so nothing was stored");
    Ok(())
}
