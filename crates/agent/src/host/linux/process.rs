//! Running the node's own programs.

use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::Instant;

/// This is longer than systemd takes to kill a service that ignores its stop signal.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Runs a program and returns its output.
pub(crate) async fn run(program: &str, arguments: &[&str]) -> Result<String> {
    run_with_input(program, arguments, "").await
}

pub(crate) async fn run_with_input(
    program: &str,
    arguments: &[&str],
    input: &str,
) -> Result<String> {
    let mut child = command(program, arguments)
        .stdin(Stdio::piped())
        .spawn()
        .context(format!("can't run {program}"))?;
    let mut stdin = child.stdin.take().context("no pipe to the program")?;
    // If the program ends early, its own message says more than the broken pipe.
    let feed = async move { drop(stdin.write_all(input.as_bytes()).await) };
    let ((), output) = tokio::join!(feed, finish(program, child));
    output
}

pub(crate) fn command(program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command
}

pub(crate) async fn finish(program: &str, child: tokio::process::Child) -> Result<String> {
    let start = Instant::now();
    let waited = tokio::time::timeout(TIMEOUT, child.wait_with_output()).await;
    let succeeded = matches!(&waited, Ok(Ok(output)) if output.status.success());
    // The arguments and the output may hold secrets, so they are not logged.
    tracing::debug!(program, succeeded, duration = ?start.elapsed(), "ran a program");
    let Output {
        status,
        stdout,
        stderr,
    } = waited.with_context(|| format!("{program} does not finish"))??;
    if !status.success() {
        bail!(
            "{program} failed ({status}): {}",
            String::from_utf8_lossy(&stderr).trim()
        );
    }
    Ok(String::from_utf8_lossy(&stdout).into_owned())
}
