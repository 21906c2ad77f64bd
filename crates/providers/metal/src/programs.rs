//! Sending a host its agent and its programs, unless it has them.

use std::path::PathBuf;

use anyhow::Result;
use futures::future::try_join_all;
use windlass_assets::{Cache, Progress, Silent};
use windlass_node::paths;
use windlass_ops::Ui;
use windlass_spec::{Asset, Download};

use crate::fleet::Host;
use crate::script::{AGENTS, Script};
use crate::shell::locked;

/// Where an asset's programs are on a host.
pub(crate) fn folder(asset: &Asset) -> String {
    Cache::new(paths::CACHE.into(), true)
        .folder(asset)
        .display()
        .to_string()
}

pub(crate) fn agent_checksum(host: &Host, cache: &Cache) -> Result<String> {
    Ok(host
        .record
        .agent
        .as_ref()
        .map_or_else(|| cache.agent_checksum(), |agent| Ok(agent.sha256.clone()))?)
}

pub(crate) async fn fetch_agent(
    cache: &Cache,
    agent: Option<&Download>,
    ui: &dyn Progress,
) -> Result<PathBuf> {
    match agent {
        Some(agent) => Ok(cache.fetch_agent(agent, ui).await?),
        None => Ok(cache.agent_file()?),
    }
}

/// A file here, its path on the host, and its checksum.
struct Item(PathBuf, String, String);

pub(crate) async fn stage<'a>(
    host: &Host,
    cache: &Cache,
    assets: impl Iterator<Item = &'a Asset>,
    ui: Option<&dyn Ui>,
) -> Result<()> {
    let progress: &dyn Progress = match ui {
        Some(ui) => ui,
        None => &Silent,
    };
    let (checksum, is_due) = (agent_checksum(host, cache)?, |place: &String| {
        !locked(&host.shell.known).staged.contains(place)
    });
    let assets: Vec<&Asset> = assets
        .filter(|asset| asset.is_downloaded() && is_due(&folder(asset)))
        .collect();
    let (agent, mut items) = (format!("{AGENTS}/{checksum}"), Vec::new());
    let mut places: Vec<String> = assets.iter().map(|asset| folder(asset)).collect();
    if is_due(&agent) {
        items.push(Item(
            fetch_agent(cache, host.record.agent.as_ref(), progress).await?,
            agent.clone(),
            checksum,
        ));
        places.push(agent.clone());
    }
    for (asset, source) in assets
        .iter()
        .zip(try_join_all(assets.iter().map(|asset| cache.fetch(asset, progress))).await?)
    {
        items.extend(
            cache.files(asset)?.into_iter().map(|(name, sum)| {
                Item(source.join(&name), format!("{}/{name}", folder(asset)), sum)
            }),
        );
    }

    let sums = String::from_utf8_lossy(&host.run(Script::new("sums", &places)).await?).into_owned();
    items.retain(|Item(_, path, sum)| !sums.lines().any(|line| line == format!("{sum}  {path}")));
    if !items.is_empty() {
        if let Some(ui) = ui {
            ui.doing(&format!("sending {} its programs", host.name()));
        }
        let mut script = Script::default();
        for Item(source, path, _) in &items {
            script = script.copy(source, path)?;
        }
        if places.contains(&agent) {
            script = script.then("chmod 755", [&agent]);
        }
        host.run(script.then("label", &places)).await?;
    }
    locked(&host.shell.known).staged.extend(places);
    Ok(())
}
