//! One run of OpenTofu, which never outlives this process.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

use crate::record::word;

/// The input is a pipe that closes with this process, however that ends. The providers are in the group too.
const WATCHED: &str =
    r#"exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-"#;
/// For OpenTofu to have the providers give up, and to store its state.
const GRACE: Duration = Duration::from_secs(20);

/// One of its errors.
pub(crate) struct Complaint {
    pub text: String,
    pub address: Option<String>,
}

pub(crate) struct Failed(pub Vec<Complaint>);

impl From<Failed> for anyhow::Error {
    fn from(Failed(complaints): Failed) -> Self {
        let one = |own: &Complaint| {
            own.address.iter().fold(own.text.clone(), |text, address| {
                format!("{address}: {text}")
            })
        };
        anyhow::anyhow!(
            "OpenTofu has failed:\n{}",
            complaints.iter().map(one).collect::<Vec<_>>().join("\n")
        )
    }
}

/// A command to which the program and its words are still to be added.
pub(crate) fn command() -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", WATCHED, "sh"])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Passes each line of JSON to `hear`. Once `stop` is ready, it is interrupted, and fails with that cause.
pub(crate) async fn run(
    mut command: Command,
    mut hear: impl FnMut(Value),
    stop: impl Future<Output = anyhow::Error>,
) -> Result<Result<(), Failed>> {
    let mut child = command.spawn().context("can't run sh")?;
    let ((_held, output), mut errors) = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .zip(child.stderr.take())
        .context("OpenTofu has no pipes")?;
    let process = child
        .id()
        .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        .context("OpenTofu has no id")?;
    let (mut complaints, mut said) = (Vec::new(), Vec::new());
    let listen = async {
        let mut lines = BufReader::new(output).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            let Ok(message) = serde_json::from_slice::<Value>(&line) else {
                continue;
            };
            let own = &message["diagnostic"];
            if own["severity"] == "error" {
                complaints.push(Complaint {
                    text: [&own["summary"], &own["detail"]]
                        .map(word)
                        .join(". ")
                        .trim_end_matches(". ")
                        .split_whitespace()
                        .collect::<Vec<_>>()
                        .join(" "),
                    address: own["address"].as_str().map(str::to_owned),
                });
            }
            hear(message);
        }
    };
    let status = {
        let mut ended = std::pin::pin!(async {
            tokio::join!(listen, errors.read_to_end(&mut said), child.wait()).2
        });
        tokio::select! {
            status = &mut ended => status.context("can't wait for OpenTofu")?,
            cause = stop => {
                let _ = (kill_process(process, Signal::INT), tokio::time::timeout(GRACE, ended).await);
                return Err(cause);
            }
        }
    };
    if complaints.is_empty() {
        complaints.push(Complaint {
            text: format!("{status}. {}", String::from_utf8_lossy(&said).trim()),
            address: None,
        });
    }
    Ok(if status.success() {
        Ok(())
    } else {
        Err(Failed(complaints))
    })
}
