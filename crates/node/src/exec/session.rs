//! The agent's end of a session.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::sleep;
use windlass_pki::KeyExchange;
use windlass_state::Prefix;
use windlass_state::documents::exec::{self, ExecRequest};

use super::COMMAND_WRITER;
use super::channel::{Channel, Mailbox, POLL_INTERVAL};
use super::relay::{Outgoing, Relay, Side, outgoing_queue, read_stream};
use crate::cloud::Cloud;
use crate::paths;

/// Through the shell, a program that is missing gives the message and the exit code that it gives over SSH.
const START: &str = r#"exec "$@""#;

/// An agent that starts over while the request stands makes a new key, so it can't read the command and run it twice.
pub(crate) async fn serve(
    request: &ExecRequest,
    discovery: &Prefix,
    dumps: &Prefix,
    cloud: Option<&dyn Cloud>,
) -> Result<()> {
    let inbox = Mailbox {
        folder: exec::session_folder(discovery, &request.id),
        writer: COMMAND_WRITER.into(),
    };
    let writer = cloud.map_or(request.node.clone(), Cloud::dump_name);
    let outbox = Mailbox {
        folder: exec::session_folder(dumps, &request.id),
        writer,
    };
    let exchange = KeyExchange::start()?;
    let mut greeting = exchange.public_key.clone();
    if let Some(cloud) = cloud {
        greeting = String::from_utf8(
            cloud
                .sign_bundle(&request.id, greeting.into_bytes())
                .await?,
        )?;
    }
    outbox
        .folder
        .overwrite(&exec::greeting(&outbox.writer), &greeting)
        .await?;

    let mut channel = Channel::new(exchange.finish(&request.public_key)?, outbox, inbox, false);
    let command = loop {
        match channel.receive().await? {
            Some(message) => break message.command,
            None => sleep(POLL_INTERVAL).await,
        }
    };
    // The arguments may hold secrets.
    eprintln!(
        "windlass exec {} runs {:?}",
        request.id,
        command.first().context("the command is empty")?
    );
    let mut process = Process::start(&command)?;
    let stdin = process
        .0
        .stdin
        .take()
        .context("the process has no standard input")?;
    let stdout = process
        .0
        .stdout
        .take()
        .context("the process has no standard output")?;
    let stderr = process
        .0
        .stderr
        .take()
        .context("the process has no standard error")?;

    let (queue, outgoing) = outgoing_queue();
    let collect_output = async {
        tokio::try_join!(
            read_stream(stdout, 0, &queue),
            read_stream(stderr, 1, &queue)
        )?;
        let status = process.0.wait().await?;
        let code = status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1);
        let _ = queue.send(Outgoing::Exit(code as u8)).await;
        std::future::pending().await
    };
    let relay = Relay {
        channel,
        side: Side::Agent,
        outgoing,
    };
    tokio::select! { result = relay.run(vec![Box::new(stdin)]) => result.map(drop), result = collect_output => result }
}

/// A process that is killed, with its children, if its session ends before it does.
struct Process(Child);

impl Process {
    fn start(command: &[String]) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", START, "windlass exec"])
            .args(command)
            .current_dir("/")
            .process_group(0);
        shell.env("PATH", paths::search_path()).env("HOME", "/root");
        shell
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Ok(Self(shell.spawn().context("can't start the command")?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A process that has been waited for has no id, since another may have it by now.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
