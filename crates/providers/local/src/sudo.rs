//! Running this program as root.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, bail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::request::Request;

const NEEDS_ROOT: &str = "local nodes need root";
const HINT: &str =
    "hint: run Windlass as a user who may use sudo, from a terminal if sudo asks for a password";

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Starts `windlass local ARGUMENTS` as root.
pub(crate) fn spawn(arguments: &[&str], configure: impl FnOnce(&mut Command)) -> Result<Child> {
    let program = std::env::current_exe()?;
    let mut command = Command::new(if is_root() {
        program.as_os_str()
    } else {
        "sudo".as_ref()
    });
    if !is_root() {
        // With nobody there to type a password, fail rather than wait for one.
        let is_attended = std::io::stdin().is_terminal() || std::io::stderr().is_terminal();
        command.args((!is_attended).then_some("--non-interactive"));
        command
            .args([
                "--prompt",
                "[sudo] password for %p, to run local nodes: ",
                "--",
            ])
            .arg(program);
    }
    configure(command.arg("local").args(arguments));
    command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound if !is_root() => {
            anyhow!("{NEEDS_ROOT}, and sudo is not installed\nhint: install sudo, or run Windlass as root")
        }
        _ => anyhow!(error).context("can't start the privileged step"),
    })
}

/// Has a request carried out. `progress` gets each line that tells how it goes.
pub(crate) async fn send(request: &Request, progress: impl Fn(&str)) -> Result<()> {
    let piped = |command: &mut Command| {
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
    };
    let mut child = spawn(&["step"], piped)?;
    let pipes = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .zip(child.stderr.take());
    let ((mut input, output), mut errors) = pipes.context("no pipes to the privileged step")?;
    // Not on the command line, which every user can read. The pipe stays open to show that this process is alive.
    let _ = input
        .write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes())
        .await;

    let (mut lines, mut message, mut has_started) =
        (BufReader::new(output).lines(), String::new(), false);
    let follow = async {
        while let Ok(Some(line)) = lines.next_line().await {
            if std::mem::replace(&mut has_started, true) {
                progress(&line);
            }
        }
    };
    let (_, _, status) = tokio::join!(follow, errors.read_to_string(&mut message), child.wait());
    match status? {
        status if status.success() => Ok(()),
        _ if !has_started && !is_root() => {
            bail!("{NEEDS_ROOT}, and sudo refused: {}\n{HINT}", message.trim())
        }
        status if message.trim().is_empty() => bail!("the privileged step ended with {status}"),
        _ => bail!("{}", message.trim()),
    }
}
