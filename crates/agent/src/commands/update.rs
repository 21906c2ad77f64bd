//! Reports the agent's version and, in a cloud, updates the agent without restarting any service.
//! The new binary is the published one, which a command has uploaded and named in the state.
//!
//! The control planes update first, one by one. A control plane announces the published agent to
//! workers only once it runs that itself, so a broken binary gets no further. Outside a cloud, the
//! command replaces the agent.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::sleep;
use windlass_assets::{Cache, Silent};
use windlass_protocol::{AgentReport, Stage, architecture};
use windlass_retry::{Pace, Poller};
use windlass_state::Prefix;
use windlass_state::documents::{AgentBuild, discovery};

use crate::core::{Agent, AgentBuilds, checksum};
use crate::host::Host;
use crate::paths;

/// Hashing the binary would slow a boot down, so it waits for the boot's end, or for this long.
const HASH_DELAY: Duration = Duration::from_secs(10);
/// Each attempt downloads the whole binary, so they are further apart than those of a `Backoff`.
const RETRY_INTERVAL: Duration = Duration::from_secs(15);

pub(crate) fn first_report() -> AgentReport {
    AgentReport {
        version: env!("CARGO_PKG_VERSION").into(),
        architecture: architecture(),
        sha256: None,
    }
}

/// Returns once another agent is installed, which systemd then starts.
pub(crate) async fn follow(agent: &Agent) -> Result<()> {
    let mut poller = Poller::new(HASH_DELAY, Pace::Local);
    while agent.status.stage() != Stage::Running && poller.wait("the node is booting").await {}
    let running = agent.host.binaries().agent_checksum().await?;
    agent.status.announce(|report| {
        report.agent = Some(AgentReport {
            sha256: Some(running.clone()),
            ..first_report()
        })
    });
    agent.running_build.send_replace(Some(running.clone()));

    let mut wanted = agent.wanted_builds.subscribe();
    let other_build = |wanted: &AgentBuilds| {
        wanted
            .get(&architecture())
            .filter(|build| build.sha256 != running)
            .cloned()
    };
    loop {
        let Some(build) = other_build(
            &*wanted
                .wait_for(|wanted| other_build(wanted).is_some())
                .await?,
        ) else {
            continue;
        };
        let Err(error) = install(&*agent.host, &agent.discovery, &build, paths::AGENT).await else {
            return Ok(());
        };
        // The node works as before, so this is no failure that should stop a roll.
        tracing::warn!("can't update the agent: {error:#}");
        sleep(RETRY_INTERVAL).await;
    }
}

/// Downloads `build` and puts it at `target`. The binary there is replaced in one step, and only by
/// one that is intact and runs on this machine.
async fn install(
    host: &dyn Host,
    discovery: &Prefix,
    build: &AgentBuild,
    target: &str,
) -> Result<()> {
    let target = host.files().locate(target);
    let staged = target.with_added_extension("new");
    match &build.url {
        Some(url) => {
            Cache::new(host.files().locate(paths::CACHE), false)
                .download(url, &build.sha256, &staged, &Silent)
                .await?
        }
        None => {
            discovery
                .get_file(&discovery::agent(&build.sha256), &staged)
                .await?
        }
    }
    ensure!(
        checksum(&staged).await? == build.sha256,
        "the downloaded agent does not match its checksum {}",
        build.sha256
    );
    std::fs::set_permissions(&staged, std::fs::Permissions::from_mode(0o755))?;
    std::fs::File::open(&staged)?.sync_all()?;
    host.binaries()
        .run(&staged.to_string_lossy(), &["version"])
        .await
        .context("the downloaded agent does not run on this machine")?;
    std::fs::rename(&staged, &target).with_context(|| format!("can't replace {}", target.display()))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::host::linux::Linux;

    #[tokio::test]
    async fn only_an_agent_that_is_intact_and_runs_takes_the_place_of_this_one() {
        let folder = tempfile::tempdir().unwrap();
        let discovery = Prefix::in_folder(folder.path().join("discovery"));
        let target = folder.path().join("windlass");
        std::fs::write(&target, "old").unwrap();
        let publish = async |sha256: String, source: &str| {
            discovery
                .put_file(&discovery::agent(&sha256), Path::new(source))
                .await
                .unwrap();
            install(
                &Linux,
                &discovery,
                &AgentBuild { sha256, url: None },
                target.to_str().unwrap(),
            )
            .await
            .map_err(|error| error.to_string())
        };
        let sum = |path: &str| windlass_assets::sha256_of_file(Path::new(path)).unwrap();

        assert!(
            publish("0".repeat(64), "/usr/bin/true")
                .await
                .unwrap_err()
                .contains("does not match its checksum")
        );
        assert!(
            publish(sum("/etc/passwd"), "/etc/passwd")
                .await
                .unwrap_err()
                .contains("does not run on this machine")
        );
        assert_eq!(std::fs::read(&target).unwrap(), b"old");
        publish(sum("/usr/bin/true"), "/usr/bin/true")
            .await
            .unwrap();
        assert_eq!(sum(target.to_str().unwrap()), sum("/usr/bin/true"));
    }
}
