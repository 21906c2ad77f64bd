//! Runs Azure's CLI.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::time::Instant;

/// `az vm list-skus` downloads the sizes of all regions, which often takes a minute.
const CALL_TIMEOUT: Duration = Duration::from_secs(180);

/// Runs `az` with the arguments in `words`, and returns the JSON that it prints. The arguments are
/// split at spaces. The manifest's values among them have been checked, and contain no spaces.
pub(super) async fn az(subscription: &str, words: &str) -> Result<Value> {
    let mut command = tokio::process::Command::new("az");
    command.args(words.split(' ')).args([
        "--subscription",
        subscription,
        "--output",
        "json",
        "--only-show-errors",
    ]);
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let start = Instant::now();
    let output = tokio::time::timeout(CALL_TIMEOUT, running).await;
    let outcome = match &output {
        Ok(Ok(output)) if output.status.success() => "ok",
        Ok(_) => "failed",
        Err(_) => "timed out",
    };
    // Only the subcommand is logged. The CLI shows no request id.
    let action = words.split(" --").next();
    tracing::debug!(service = "az", action, outcome, duration = ?start.elapsed(), "called Azure");
    let output = output
        .with_context(|| format!("`az {words}` did not finish"))?
        .context("can't run `az`")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "`az {words}` failed: {}",
        stderr.lines().next().unwrap_or_default()
    );
    serde_json::from_slice(&output.stdout).with_context(|| format!("`az {words}` printed no JSON"))
}
