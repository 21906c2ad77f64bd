//! Runs OpenTofu as a child process that never outlives this one.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::Instant;

use crate::diagnostic::{Diagnostic, Failed};

/// This script kills the process group, which includes the providers, when its standard input
/// closes. That input is a pipe from this process, so it closes however this process ends.
const KILL_WITH_PARENT: &str =
    r#"exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-"#;
/// After an interrupt, OpenTofu has this long to stop the providers and to store its state.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

/// Returns a command to which the caller adds the binary and its arguments.
pub(crate) fn command() -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", KILL_WITH_PARENT, "sh"])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Runs the command, and passes each line of JSON that it prints to `on_message`. The inner error
/// holds OpenTofu's own errors, and the outer error says why it could not run or was stopped. Once
/// `stop` is ready, OpenTofu is interrupted and the run fails with that cause. `action` is the
/// subcommand, for the log.
pub(crate) async fn run(
    action: &str,
    command: Command,
    on_message: impl FnMut(Value),
    stop: impl Future<Output = anyhow::Error>,
) -> Result<Result<(), Failed>> {
    let start = Instant::now();
    let result = supervise(command, on_message, stop).await;
    let outcome = match &result {
        Ok(Ok(())) => "ok",
        Ok(Err(_)) => "failed",
        Err(_) => "stopped",
    };
    // A plan and a state hold secrets, so none of the output is logged.
    tracing::debug!(service = "OpenTofu", action, outcome, duration = ?start.elapsed(), "ran a command");
    result
}

async fn supervise(
    mut command: Command,
    mut on_message: impl FnMut(Value),
    stop: impl Future<Output = anyhow::Error>,
) -> Result<Result<(), Failed>> {
    let mut child = command
        .spawn()
        .context("can't run sh, which starts OpenTofu")?;
    // `Child::wait` would close the input, and the script would then kill OpenTofu.
    let _stdin = child
        .stdin
        .take()
        .context("can't connect to OpenTofu's standard streams")?;
    let stdout = child
        .stdout
        .take()
        .context("can't connect to OpenTofu's standard streams")?;
    let mut stderr = child
        .stderr
        .take()
        .context("can't connect to OpenTofu's standard streams")?;
    let process = child
        .id()
        .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        .context("can't get OpenTofu's process id")?;
    let mut diagnostics = Vec::new();
    let mut stderr_bytes = Vec::new();
    let read_messages = async {
        let mut lines = BufReader::new(stdout).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            let Ok(message) = serde_json::from_slice::<Value>(&line) else {
                continue;
            };
            diagnostics.extend(Diagnostic::from_message(&message));
            on_message(message);
        }
    };
    let status = {
        let mut exit = std::pin::pin!(async {
            let (_, _, status) = tokio::join!(
                read_messages,
                stderr.read_to_end(&mut stderr_bytes),
                child.wait()
            );
            status
        });
        tokio::select! {
            status = &mut exit => status.context("can't wait for OpenTofu")?,
            cause = stop => {
                // If the signal fails or the wait times out, OpenTofu is killed when its input is
                // dropped.
                let _ = kill_process(process, Signal::INT);
                let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, exit).await;
                return Err(cause);
            }
        }
    };
    if status.success() {
        return Ok(Ok(()));
    }
    if diagnostics.is_empty() {
        let text = format!(
            "{status}. {}",
            String::from_utf8_lossy(&stderr_bytes).trim()
        );
        diagnostics.push(Diagnostic::new(text, None));
    }
    Ok(Err(Failed(diagnostics)))
}
