//! Starts this binary as root, as the privileged helper, and exchanges a request with it.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;

use anyhow::{Result, anyhow, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::Instant;
use windlass_hint::hinted;
use windlass_protocol::Contents;

use crate::reply::Reply;
use crate::request::Request;

const NEEDS_ROOT: &str = "local nodes need root";
const HINT: &str =
    "run Windlass as a user who may use sudo, from a terminal if sudo asks for a password";

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Starts `windlass local ARGUMENTS` as root.
pub(crate) fn spawn(arguments: &[&str], configure: impl FnOnce(&mut Command)) -> Result<Child> {
    let binary = std::env::current_exe()?;
    let mut command = if is_root() {
        Command::new(binary)
    } else {
        let mut sudo = Command::new("sudo");
        // With nobody there to type a password, sudo must fail rather than wait for one.
        if !std::io::stdin().is_terminal() && !std::io::stderr().is_terminal() {
            sudo.arg("--non-interactive");
        }
        sudo.args([
            "--prompt",
            "[sudo] password for %p, to run local nodes: ",
            "--",
        ])
        .arg(binary);
        sudo
    };
    configure(command.arg("local").args(arguments));
    command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound if !is_root() => hinted(
            format!("{NEEDS_ROOT}, and sudo is not installed"),
            "install sudo, or run Windlass as root",
        )
        .into(),
        _ => anyhow!(error).context("can't start the privileged helper"),
    })
}

/// Has the privileged helper carry out a request.
pub(crate) async fn send(request: &Request) -> Result<()> {
    exchange(request, |_| ()).await?;
    Ok(())
}

/// As [`send`], but passes on the helper's progress. It returns a snapshot's contents if the
/// request was to examine one, and otherwise `None`.
pub(crate) async fn exchange(
    request: &Request,
    on_progress: impl Fn(&str),
) -> Result<Option<Contents>> {
    let start = Instant::now();
    let result = run_helper(request, on_progress).await;
    tracing::debug!(
        service = "sudo",
        action = %request.summary(),
        outcome = if result.is_ok() { "ok" } else { "failed" },
        duration = ?start.elapsed(),
        "privileged request"
    );
    result
}

async fn run_helper(request: &Request, on_progress: impl Fn(&str)) -> Result<Option<Contents>> {
    let mut child = spawn(&["step"], |command| {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
    })?;
    let (Some(mut stdin), Some(stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        bail!("the privileged helper has no standard streams");
    };
    // The request is not on the command line, because every user can read that. The pipe stays
    // open to show that this process is alive. If the write fails, the exit status says why.
    let line = format!("{}\n", serde_json::to_string(request)?);
    let _ = stdin.write_all(line.as_bytes()).await;

    let mut has_started = false;
    let mut examined = None;
    let mut failure = None;
    let read_replies = async {
        let mut lines = BufReader::new(stdout).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            match Reply::parse(&line) {
                Some(Reply::Started) => has_started = true,
                Some(Reply::Progress(text)) => on_progress(&text),
                Some(Reply::Examined(contents)) => examined = Some(contents),
                Some(Reply::Failed(reported)) => failure = Some(reported),
                None => {}
            }
        }
    };
    let mut errors = String::new();
    let (_, _, status) = tokio::join!(
        read_replies,
        stderr.read_to_string(&mut errors),
        child.wait()
    );
    let status = status?;
    if let Some(failure) = failure {
        return Err(failure.into_error());
    }
    if status.success() {
        return Ok(examined);
    }
    let errors = errors.trim();
    if !has_started && !is_root() {
        bail!(hinted(
            format!("{NEEDS_ROOT}, and sudo refused: {errors}"),
            HINT
        ));
    }
    if errors.is_empty() {
        bail!("the privileged helper failed ({status})");
    }
    bail!("{errors}")
}
