//! Says which Windlass this agent is, and on a cloud moves it to the published one without touching any service.
//!
//! The control planes go first, one by one. A control plane names the published agent to workers only once it runs
//! that itself, so a binary that does not work stops there. Elsewhere the command replaces the agent.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_assets::{Cache, Silent};
use windlass_spec::Architecture;
use windlass_state::Prefix;
use windlass_state::documents::{AgentBuild, discovery};

use super::Agent;
use crate::control_plane::agent_turns;
use crate::control_plane::checkpoint::CheckpointKeeper;
use crate::join::View;
use crate::report::{AgentReport, Stage};
use crate::{host, paths, process};

/// Hashing the binary would slow a boot down, so it waits for the boot's end, or for this long.
const HASH_DELAY: Duration = Duration::from_secs(10);
const RETRY_EVERY: Duration = Duration::from_secs(15);
const TURN_CHECK_EVERY: Duration = Duration::from_secs(2);

/// The agent for each architecture.
pub(super) type Builds = BTreeMap<Architecture, AgentBuild>;

pub(super) fn first_report() -> AgentReport {
    AgentReport {
        version: env!("CARGO_PKG_VERSION").into(),
        architecture: host::architecture(),
        sha256: None,
    }
}

/// Returns once another agent is installed, which systemd then starts.
pub(super) async fn follow(agent: &Agent) -> Result<()> {
    let start = Instant::now();
    while agent.status.report().stage != Stage::Running && start.elapsed() < HASH_DELAY {
        sleep(Duration::from_millis(200)).await;
    }
    // The file under the agent's name may be another by now.
    let running = checksum(Path::new("/proc/self/exe")).await?;
    agent.status.announce(|report| {
        report.agent = Some(AgentReport {
            sha256: Some(running.clone()),
            ..first_report()
        })
    });
    agent.running_build.send_replace(Some(running.clone()));

    let mut wanted = agent.wanted_agents.subscribe();
    let other_build = |wanted: &Builds| {
        wanted
            .get(&host::architecture())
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
        let Err(error) = install(&agent.discovery, &build, Path::new(paths::AGENT)).await else {
            return Ok(());
        };
        // The node works as before, so this is no failure that should stop a roll.
        eprintln!("can't update the agent: {error:#}");
        sleep(RETRY_EVERY).await;
    }
}

/// On a cloud's control plane: asks for the published agent when it is this member's turn, and says when that runs.
pub(super) async fn take_turns(
    agent: &Agent,
    checkpoints: &CheckpointKeeper<'_>,
    member: &str,
    views: &Receiver<View>,
) -> ! {
    let mut noted = Builds::new();
    loop {
        sleep(TURN_CHECK_EVERY).await;
        let view = views.borrow().clone();
        let running = agent.running_build.borrow().clone();
        let Some((build, running)) = view.agents.get(&host::architecture()).zip(running) else {
            continue;
        };
        let mut wanted = Builds::new();
        if build.sha256 != running {
            // A restored bucket names the agent of its own time.
            let is_turn = agent_turns::is_turn_of(checkpoints.state, &view, member)
                .await
                .unwrap_or(false);
            if is_turn && checkpoints.require_current_state().await.is_ok() {
                wanted = view.agents;
            }
        } else if noted != view.agents
            && agent.status.report().stage == Stage::Running
            && agent_turns::note_running(checkpoints.state, &view, member)
                .await
                .is_ok()
        {
            noted = view.agents;
        }
        agent.wanted_agents.send_replace(wanted);
    }
}

async fn checksum(file: &Path) -> Result<String> {
    let file = file.to_owned();
    Ok(tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&file)).await??)
}

/// The binary at `target` is replaced in one step, and only by one that is intact and runs on this machine.
async fn install(discovery: &Prefix, build: &AgentBuild, target: &Path) -> Result<()> {
    let staged = target.with_added_extension("new");
    match &build.url {
        Some(url) => {
            Cache::new(paths::CACHE.into(), false)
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
        "the published agent has another checksum than {}",
        build.sha256
    );
    std::fs::set_permissions(&staged, std::fs::Permissions::from_mode(0o755))?;
    std::fs::File::open(&staged)?.sync_all()?;
    process::run(&staged.to_string_lossy(), &["version"])
        .await
        .context("the published agent does not run here")?;
    std::fs::rename(&staged, target).with_context(|| format!("can't replace {}", target.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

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
            install(&discovery, &AgentBuild { sha256, url: None }, &target)
                .await
                .map_err(|error| error.to_string())
        };
        let sum = |path: &str| windlass_assets::sha256_of_file(Path::new(path)).unwrap();

        assert!(
            publish("0".repeat(64), "/usr/bin/true")
                .await
                .unwrap_err()
                .contains("another checksum")
        );
        assert!(
            publish(sum("/etc/passwd"), "/etc/passwd")
                .await
                .unwrap_err()
                .contains("does not run here")
        );
        assert_eq!(std::fs::read(&target).unwrap(), b"old");
        publish(sum("/usr/bin/true"), "/usr/bin/true")
            .await
            .unwrap();
        assert_eq!(sum(target.to_str().unwrap()), sum("/usr/bin/true"));
    }
}
