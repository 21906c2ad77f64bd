//! Sending a host its agent and its other binaries, unless it has them.

use std::path::PathBuf;

use anyhow::Result;
use futures::future::try_join_all;
use windlass_assets::{Cache, Progress, Silent};
use windlass_protocol::paths;
use windlass_provider::ProviderUi;
use windlass_spec::{Asset, Download};

use crate::fleet::Host;
use crate::script::{AGENTS, Script};

/// The folder on a host that has an asset's binaries.
pub(crate) fn folder(asset: &Asset) -> String {
    Cache::new(paths::CACHE.into(), true)
        .folder(asset)
        .display()
        .to_string()
}

/// Returns the checksum of the agent binary that the host should run: the download that the
/// manifest names, or else the default agent, which is usually this binary.
pub(crate) fn agent_checksum(host: &Host, cache: &Cache) -> Result<String> {
    match &host.record.agent {
        Some(pinned) => Ok(pinned.sha256.clone()),
        None => Ok(cache.agent_checksum()?),
    }
}

/// Returns the path of an agent binary on this machine. `pinned` is the download that the manifest
/// names, if it names one.
pub(crate) async fn fetch_agent(
    cache: &Cache,
    pinned: Option<&Download>,
    progress: &dyn Progress,
) -> Result<PathBuf> {
    match pinned {
        Some(pinned) => Ok(cache.fetch_agent(pinned, progress).await?),
        None => Ok(cache.agent_file()?),
    }
}

struct Upload {
    source: PathBuf,
    /// Its path on the host.
    destination: String,
    sha256: String,
}

/// Uploads the host's agent and the binaries of these assets, except those that the host already
/// has intact. Nothing is started. Without a `ui`, no progress is shown.
pub(crate) async fn stage<'a>(
    host: &Host,
    cache: &Cache,
    assets: impl IntoIterator<Item = &'a Asset>,
    ui: Option<&dyn ProviderUi>,
) -> Result<()> {
    let progress: &dyn Progress = match ui {
        Some(ui) => ui,
        None => &Silent,
    };
    let is_staged = |path: &str| host.connection.state().staged.contains(path);
    let checksum = agent_checksum(host, cache)?;
    let agent = format!("{AGENTS}/{checksum}");
    let assets: Vec<&Asset> = assets
        .into_iter()
        .filter(|asset| asset.is_downloaded() && !is_staged(&folder(asset)))
        .collect();
    let mut to_stage: Vec<String> = assets.iter().map(|asset| folder(asset)).collect();
    let mut uploads = Vec::new();
    if !is_staged(&agent) {
        uploads.push(Upload {
            source: fetch_agent(cache, host.record.agent.as_ref(), progress).await?,
            destination: agent.clone(),
            sha256: checksum,
        });
        to_stage.push(agent.clone());
    }
    let sources = try_join_all(assets.iter().map(|asset| cache.fetch(asset, progress))).await?;
    for (asset, source) in assets.iter().zip(sources) {
        for (name, sha256) in cache.files(asset)? {
            uploads.push(Upload {
                source: source.join(&name),
                destination: format!("{}/{name}", folder(asset)),
                sha256,
            });
        }
    }

    let sums = host.run(Script::new("sums", &to_stage)).await?;
    let sums = String::from_utf8_lossy(&sums);
    uploads.retain(|upload| {
        let expected = format!("{}  {}", upload.sha256, upload.destination);
        !sums.lines().any(|line| line == expected)
    });
    if !uploads.is_empty() {
        if let Some(ui) = ui {
            ui.doing(&format!("uploading binaries to {}", host.name()));
        }
        let mut script = Script::default();
        for upload in &uploads {
            script = script.copy(&upload.source, &upload.destination)?;
        }
        if to_stage.contains(&agent) {
            script = script.then("chmod 755", [&agent]);
        }
        // `label` gives the binaries the SELinux label without which systemd would not run them.
        host.run(script.then("label", &to_stage)).await?;
    }
    host.connection.state().staged.extend(to_stage);
    Ok(())
}
