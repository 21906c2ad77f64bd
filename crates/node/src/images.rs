//! Images that reach containerd without a registry.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;
use windlass_addons::image_name;
use windlass_spec::Architecture;
use windlass_state::Prefix;
use windlass_state::documents::discovery::{self, Image};

use crate::services::{Node, containerd};
use crate::status::Status;
use crate::{files, paths, process};

/// The assets that become images, with their entry points. `catatonit -P` sleeps and reaps, as `pause` does.
const BUILT_IN: [(&str, &[&str]); 2] =
    [("catatonit", &["/pause", "-P"]), ("coredns", &["/coredns"])];

pub(crate) fn pause_image() -> String {
    image_name("catatonit")
}

/// Whether a node can do without this asset, because the agent has a program that takes its place.
pub(crate) fn is_optional(asset: &str, architecture: Architecture) -> bool {
    asset == "catatonit" && architecture == Architecture::Arm64
}

/// The agent's pause program, if it must take the place of the asset's `program`.
fn substitute(
    asset: &str,
    program: &Path,
    architecture: Architecture,
) -> std::io::Result<Option<NamedTempFile>> {
    if !is_optional(asset, architecture) || program.exists() {
        return Ok(None);
    }
    let file = NamedTempFile::new()?;
    std::fs::write(file.path(), windlass_assets::arm64_pause_program())?;
    Ok(Some(file))
}

/// `ctr images ARGUMENTS`.
fn command(node: &Node, arguments: &[&str]) -> tokio::process::Command {
    let ctr = containerd::ctr(node);
    let mut command = process::command(&ctr[0], &[]);
    command.args(&ctr[1..]).arg("images").args(arguments);
    command
}

async fn ctr(node: &Node, arguments: &[&str]) -> Result<String> {
    process::finish(
        "ctr",
        command(node, arguments).spawn().context("can't run ctr")?,
    )
    .await
}

/// `ctr` is the command line up to these words.
pub(crate) async fn run_ctr(ctr: &[String], words: &[&str]) -> Result<String> {
    let (program, flags) = ctr.split_first().context("containerd was never started")?;
    process::run(
        program,
        &flags
            .iter()
            .map(String::as_str)
            .chain(words.iter().copied())
            .collect::<Vec<_>>(),
    )
    .await
}

/// The names of all tasks, containers or images.
pub(crate) async fn listed(ctr: &[String], kind: &str) -> Result<Vec<String>> {
    Ok(
        run_ctr(ctr, &["--connect-timeout=3s", kind, "list", "--quiet"])
            .await?
            .lines()
            .map(str::to_owned)
            .collect(),
    )
}

/// A containerd that is not running has none.
pub(crate) async fn end_containers(node: &Node) {
    let ctr = containerd::ctr(node);
    for task in listed(&ctr, "tasks").await.unwrap_or_default() {
        let _ = run_ctr(&ctr, &["tasks", "kill", "--signal=KILL", &task]).await;
    }
}

/// No registry has these images, so kubelet must never collect them.
async fn pin(node: &Node, name: &str) -> Result<()> {
    ctr(node, &["label", name, "io.cri-containerd.pinned=pinned"])
        .await
        .map(drop)
}

pub(crate) async fn load_built_in(node: &Node) -> Result<()> {
    let load = async |(asset, entrypoint): (&'static str, &'static [&'static str])| {
        let name = image_name(asset);
        let (reader, writer) = std::io::pipe()?;
        let import = command(node, &["import", "-"]).stdin(reader).spawn();
        let (image, program) = (name.clone(), PathBuf::from(paths::program(asset)));
        let written = tokio::task::spawn_blocking(move || {
            let out = BufWriter::with_capacity(1 << 16, writer);
            let substitute = substitute(asset, &program, crate::architecture())?;
            let program = substitute
                .as_ref()
                .map_or(program.as_path(), NamedTempFile::path);
            windlass_assets::write_image(&image, program, entrypoint, crate::architecture(), out)
        });
        let imported = process::finish("ctr", import.context("can't run ctr")?).await;
        match written.await? {
            // ctr stops reading at the archive's end mark, and has its own message if it stopped earlier.
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => imported,
        }
        .with_context(|| format!("can't load {name}"))?;
        pin(node, &name).await
    };
    let has_program = |asset: &str| {
        node.config.assets.contains_key(asset) || is_optional(asset, crate::architecture())
    };
    futures::future::try_join_all(
        BUILT_IN
            .into_iter()
            .filter(|(asset, _)| has_program(asset))
            .map(load),
    )
    .await
    .map(drop)
}

/// Loads those of the operator's images that are new to this node. One that fails does not hold up the others.
pub(crate) async fn load_listed(
    node: &Node,
    status: &Status,
    discovery: &Prefix,
    images: &[Image],
) {
    let record = paths::data("images.json");
    let mut loaded: BTreeSet<u64> = files::read_document(&record).unwrap_or_default();
    let mut failures = BTreeMap::new();
    for image in images {
        if loaded.contains(&image.sequence) {
            continue;
        }
        let load = async {
            let spare = NamedTempFile::new_in("/var/tmp")?;
            let archive = discovery
                .fetch_file(&discovery::image(&image.sha256), spare.path())
                .await?;
            ctr(node, &["import", &archive.to_string_lossy()]).await?;
            futures::future::try_join_all(image.names.iter().map(|name| pin(node, name))).await?;
            // Later ones are loaded again, since this one may have taken their names.
            loaded.retain(|other| *other < image.sequence);
            loaded.insert(image.sequence);
            files::keep(&record, &windlass_state::encode(&loaded))
        };
        if let Err(error) = load.await {
            failures.insert(
                image.sequence,
                format!("can't load {}: {error:#}", image.names.join(", ")),
            );
        }
    }
    loaded.retain(|sequence| images.iter().any(|image| image.sequence == *sequence));
    let report = status.report();
    if (&report.images, &report.image_failures) != (&loaded, &failures) {
        status.announce(|report| (report.images, report.image_failures) = (loaded, failures));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arm64_machine_without_catatonit_gets_the_agents_pause_program() {
        let missing = Path::new("/nonexistent/catatonit");
        let file = substitute("catatonit", missing, Architecture::Arm64)
            .unwrap()
            .unwrap();
        assert_eq!(
            std::fs::read(file.path()).unwrap(),
            windlass_assets::arm64_pause_program()
        );

        assert!(
            substitute("catatonit", file.path(), Architecture::Arm64)
                .unwrap()
                .is_none()
        );
        assert!(
            substitute("catatonit", missing, Architecture::Amd64)
                .unwrap()
                .is_none()
        );
        assert!(
            substitute("coredns", missing, Architecture::Arm64)
                .unwrap()
                .is_none()
        );
    }
}
