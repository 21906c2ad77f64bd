//! Runs binaries on the node, with a time limit.

use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::Instant;

/// This is longer than systemd takes to kill a service that ignores its stop signal.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Runs a binary and returns its output.
pub(crate) async fn run(binary: &str, arguments: &[&str]) -> Result<String> {
    run_with_input(binary, arguments, "").await
}

pub(crate) async fn run_with_input(
    binary: &str,
    arguments: &[&str],
    input: &str,
) -> Result<String> {
    let mut child = command(binary, arguments)
        .stdin(Stdio::piped())
        .spawn()
        .context(format!("can't run {binary}"))?;
    let mut stdin = child
        .stdin
        .take()
        .context("the process has no standard input")?;
    // If the process exits early, its own message says more than the broken pipe.
    let feed = async move {
        let _ = stdin.write_all(input.as_bytes()).await;
    };
    let ((), output) = tokio::join!(feed, finish(binary, child));
    output
}

pub(crate) fn command(binary: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(binary);
    command
        .args(arguments)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command
}

pub(crate) async fn finish(binary: &str, child: tokio::process::Child) -> Result<String> {
    let start = Instant::now();
    let waited = tokio::time::timeout(TIMEOUT, child.wait_with_output()).await;
    let succeeded = matches!(&waited, Ok(Ok(output)) if output.status.success());
    // The arguments and the output may hold secrets, so they are not logged.
    tracing::debug!(binary, succeeded, duration = ?start.elapsed(), "ran a binary");
    let Output {
        status,
        stdout,
        stderr,
    } = waited.with_context(|| format!("{binary} did not finish within {TIMEOUT:?}"))??;
    if !status.success() {
        bail!(
            "{binary} failed ({status}): {}",
            String::from_utf8_lossy(&stderr).trim()
        );
    }
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}
