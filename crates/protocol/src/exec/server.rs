//! The agent's end of a session of `windlass exec`. It answers a request with a greeting, which
//! holds its public key, and then runs the command that arrives encrypted.

use anyhow::{Context, Result};
use futures::future::LocalBoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use windlass_pki::KeyExchange;
use windlass_state::Prefix;

use super::COMMAND_WRITER;
use super::channel::{Channel, Mailbox, POLL_INTERVAL};
use super::documents::{self, ExecRequest};
use super::relay::{Outgoing, Relay, Side, outgoing_queue, read_stream};
use crate::cloud::CloudMachine;

/// A command that the node has started.
pub struct ExecProcess {
    pub stdin: Box<dyn AsyncWrite + Unpin>,
    pub stdout: Box<dyn AsyncRead + Unpin>,
    pub stderr: Box<dyn AsyncRead + Unpin>,
    /// Dropping this before it is ready kills the process and its children.
    pub exit_code: LocalBoxFuture<'static, std::io::Result<u8>>,
}

/// Receives the session's command, has `start` run it, and relays its streams until it ends.
///
/// An agent that restarts while the request is still there generates a new key, so it can't read
/// the command and run it twice.
pub async fn serve_exec(
    request: &ExecRequest,
    discovery: &Prefix,
    dumps: &Prefix,
    cloud: Option<&dyn CloudMachine>,
    start: impl FnOnce(&[String]) -> Result<ExecProcess>,
) -> Result<()> {
    let inbox = Mailbox {
        folder: documents::session_folder(discovery, &request.id),
        writer: COMMAND_WRITER.into(),
    };
    let writer = cloud.map_or(request.node.clone(), CloudMachine::dump_name);
    let outbox = Mailbox {
        folder: documents::session_folder(dumps, &request.id),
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
        .overwrite(&documents::greeting(&outbox.writer), &greeting)
        .await?;

    // `false`: a node may not delete documents, so the other end deletes the read messages.
    let mut channel = Channel::new(exchange.finish(&request.public_key)?, outbox, inbox, false);
    let command = loop {
        match channel.receive().await? {
            Some(message) => break message.command,
            None => sleep(POLL_INTERVAL).await,
        }
    };
    // The arguments may hold secrets, so only the binary's name is logged.
    let binary = command.first().context("the command is empty")?;
    tracing::info!("windlass exec {} runs {binary:?}", request.id);
    let ExecProcess {
        stdin,
        stdout,
        stderr,
        exit_code,
    } = start(&command)?;

    let (queue, outgoing) = outgoing_queue();
    let collect_output = async {
        tokio::try_join!(
            read_stream(stdout, 0, &queue),
            read_stream(stderr, 1, &queue)
        )?;
        let _ = queue.send(Outgoing::Exit(exit_code.await?)).await;
        std::future::pending().await
    };
    let relay = Relay {
        channel,
        side: Side::Agent,
        outgoing,
    };
    tokio::select! {
        result = relay.run(vec![stdin]) => result.map(drop),
        result = collect_output => result,
    }
}
