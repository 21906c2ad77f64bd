//! systemd and its journal.

use std::collections::HashMap;

use anyhow::Result;
use async_trait::async_trait;

use super::process::run;
use crate::host::{ServiceManager, UnitAction, UnitPhase, UnitState};

pub(super) async fn systemctl(verb: &str, arguments: &[&str]) -> Result<()> {
    run("systemctl", &[&[verb], arguments].concat()).await?;
    Ok(())
}

/// Has logind read its drop-ins again. A machine where it does not run has nothing to reload.
pub(super) async fn reload_logind() {
    let _ = systemctl("kill", &["--signal=HUP", "systemd-logind.service"]).await;
}

pub(super) struct Systemd;

#[async_trait(?Send)]
impl ServiceManager for Systemd {
    async fn control_units(&self, action: UnitAction, units: &[&str]) -> Result<()> {
        let words: &[&str] = match action {
            UnitAction::Start => &["start"],
            UnitAction::StartInBackground => &["start", "--no-block"],
            UnitAction::Stop => &["stop"],
            UnitAction::RestartIfRunning => &["try-restart"],
            UnitAction::RestartInBackground => &["restart", "--no-block"],
            UnitAction::Disable => &["disable", "--now"],
        };
        run("systemctl", &[words, units].concat()).await?;
        Ok(())
    }

    async fn reload_units(&self) -> Result<()> {
        systemctl("daemon-reload", &[]).await
    }

    async fn reload_shutdown_settings(&self) {
        reload_logind().await;
    }

    async fn is_active(&self, unit: &str) -> bool {
        systemctl("is-active", &[unit]).await.is_ok()
    }

    async fn states(&self, units: &[&str]) -> Result<Vec<UnitState>> {
        if units.is_empty() {
            return Ok(Vec::new());
        }
        let arguments = [&["show", "--property=SubState,NRestarts,Result"], units].concat();
        let output = run("systemctl", &arguments).await?;
        Ok(output.split("\n\n").map(parse_state).collect())
    }

    async fn log(&self, unit: &str, lines: u32) -> Result<String> {
        let lines = format!("--lines={lines}");
        run(
            "journalctl",
            &["--unit", unit, &lines, "--output=cat", "--quiet"],
        )
        .await
    }
}

fn parse_state(block: &str) -> UnitState {
    let properties: HashMap<&str, &str> = block
        .lines()
        .filter_map(|line| line.split_once('='))
        .collect();
    let phase = match properties.get("SubState").copied().unwrap_or("unknown") {
        "running" => UnitPhase::Running,
        "start-pre" | "start" | "start-post" => UnitPhase::Starting,
        "dead" => UnitPhase::Stopped,
        "failed" => UnitPhase::Failed,
        // Newer versions of systemd also have `auto-restart-queued`.
        state if state.starts_with("auto-restart") => UnitPhase::Restarting,
        state => UnitPhase::Other(state.into()),
    };
    UnitState {
        phase,
        restarts: properties
            .get("NRestarts")
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
        has_last_run_failed: properties
            .get("Result")
            .is_some_and(|result| *result != "success"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemds_words_become_a_state() {
        let expected = UnitState {
            phase: UnitPhase::Restarting,
            restarts: 4,
            has_last_run_failed: true,
        };
        assert_eq!(
            parse_state("Result=exit-code\nNRestarts=4\nSubState=auto-restart-queued"),
            expected
        );
        assert_eq!(parse_state("SubState=start-pre").phase, UnitPhase::Starting);
        assert_eq!(parse_state("SubState=dead").phase, UnitPhase::Stopped);
        assert_eq!(parse_state("").phase, UnitPhase::Other("unknown".into()));
    }
}
