//! Carrying streams over a [`Channel`] in bounded memory. The command and the agent each run one
//! [`Relay`].

use std::cell::{Cell, OnceCell};
use std::io::{self, ErrorKind};

use anyhow::{Result, ensure};
use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::channel::{Channel, Chunk, Message, POLL_INTERVAL};

const CHUNK_SIZE: usize = 64 << 10;
const MESSAGE_SIZE: u64 = 1 << 20;
/// A sender pauses when this much has not been delivered yet, as when the output goes to a pager.
const WINDOW: u64 = 4 * MESSAGE_SIZE;
/// The exit code of a process that Ctrl-C has interrupted.
const INTERRUPTED: u8 = 130;

/// What one end has to send, in order.
pub(super) enum Outgoing {
    Chunk(Chunk),
    Exit(u8),
}

pub(super) fn outgoing_queue() -> (mpsc::Sender<Outgoing>, mpsc::Receiver<Outgoing>) {
    mpsc::channel(MESSAGE_SIZE as usize / CHUNK_SIZE)
}

/// Queues all that `source` gives, and then the end of the stream. After an error the stream has no
/// end, so that the other side never takes a part for the whole.
pub(super) async fn read_stream(
    mut source: impl AsyncRead + Unpin,
    stream: u32,
    queue: &mpsc::Sender<Outgoing>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_SIZE];
    loop {
        let length = match source.read(&mut buffer).await {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                sleep(POLL_INTERVAL).await;
                continue;
            }
            // `nohup` gives a command a standard input that can't be read.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::BADF) => 0,
            length => length?,
        };
        let chunk = Chunk {
            stream,
            bytes: buffer[..length].to_vec(),
        };
        if queue.send(Outgoing::Chunk(chunk)).await.is_err() || length == 0 {
            return Ok(());
        }
    }
}

pub(super) type Sink = Box<dyn AsyncWrite + Unpin>;

pub(super) enum Side<'a> {
    /// The agent's session is over once it has sent an exit code.
    Agent,
    /// The command's session is over once it has received an exit code.
    Command {
        is_interrupted: &'a dyn Fn() -> bool,
    },
}

pub(super) struct Relay<'a> {
    pub channel: Channel,
    pub side: Side<'a>,
    pub outgoing: mpsc::Receiver<Outgoing>,
}

/// How many received bytes have been passed on to the sinks, and the first error in writing them.
#[derive(Default)]
struct Delivery {
    bytes: Cell<u64>,
    error: OnceCell<io::Error>,
}

impl Relay<'_> {
    /// Writes each incoming stream to the sink of its number, and returns the exit code.
    pub async fn run(self, sinks: Vec<Sink>) -> Result<u8> {
        let delivery = Delivery::default();
        let (incoming, chunks) = mpsc::unbounded_channel();
        let is_agent = matches!(self.side, Side::Agent);
        let exchange = self.exchange(incoming, &delivery);
        let deliver = deliver(chunks, sinks, &delivery);
        if is_agent {
            // Input that the process has not read by its end is dropped.
            tokio::select! { code = exchange => code, never = async { deliver.await; std::future::pending().await } => never }
        } else {
            let (code, ()) = tokio::join!(exchange, deliver);
            // A reader that has seen enough, such as `head`, closes its pipe.
            match delivery
                .error
                .into_inner()
                .filter(|error| error.kind() != ErrorKind::BrokenPipe)
            {
                Some(error) => {
                    Err(anyhow::Error::new(error).context("can't write the command's output"))
                }
                None => code,
            }
        }
    }

    /// Sends and receives messages until the session is over, and returns the exit code.
    async fn exchange(
        mut self,
        incoming: mpsc::UnboundedSender<Chunk>,
        delivery: &Delivery,
    ) -> Result<u8> {
        let mut bytes_received = 0;
        let mut bytes_sent = 0;
        let mut delivered_by_peer = 0;
        let mut reported_delivery = 0;
        let mut exit_code = None;
        let mut has_sent_exit = false;
        loop {
            let received = self.channel.receive().await?;
            let mut is_idle = received.is_none();
            if let Some(message) = received {
                delivered_by_peer = message.bytes_delivered;
                for chunk in message.chunks {
                    bytes_received += chunk.bytes.len() as u64;
                    let _ = incoming.send(chunk);
                }
                ensure!(
                    bytes_received - delivery.bytes.get() <= 2 * WINDOW,
                    "the other end has sent more data than the session's window allows"
                );
                match (message.exit_code, &self.side) {
                    (Some(code), Side::Command { .. }) => return Ok(u8::try_from(code)?),
                    (Some(_), Side::Agent) => exit_code = Some(INTERRUPTED),
                    (None, _) => {}
                }
            }
            if let Side::Command { is_interrupted } = self.side
                && (is_interrupted() || delivery.error.get().is_some())
            {
                exit_code = Some(INTERRUPTED);
            }

            if self.channel.flush().await {
                if let (Side::Agent, true, Some(code)) = (&self.side, has_sent_exit, exit_code) {
                    return Ok(code);
                }
                let mut message = Message {
                    bytes_delivered: delivery.bytes.get(),
                    ..Message::default()
                };
                let limit =
                    (bytes_sent + MESSAGE_SIZE).min(delivered_by_peer.saturating_add(WINDOW));
                while exit_code.is_none() && bytes_sent < limit {
                    match self.outgoing.try_recv() {
                        Ok(Outgoing::Chunk(chunk)) => {
                            bytes_sent += chunk.bytes.len() as u64;
                            message.chunks.push(chunk);
                        }
                        Ok(Outgoing::Exit(code)) => exit_code = Some(code),
                        Err(_) => break,
                    }
                }
                message.exit_code = exit_code.filter(|_| !has_sent_exit).map(u32::from);
                let has_content = !message.chunks.is_empty() || message.exit_code.is_some();
                let opens_window = message.bytes_delivered - reported_delivery >= MESSAGE_SIZE;
                if has_content || opens_window || self.channel.needs_heartbeat() {
                    reported_delivery = message.bytes_delivered;
                    has_sent_exit = exit_code.is_some();
                    is_idle = false;
                    self.channel.send(message).await?;
                }
            }
            if is_idle {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}

async fn deliver(
    mut chunks: mpsc::UnboundedReceiver<Chunk>,
    sinks: Vec<Sink>,
    delivery: &Delivery,
) {
    let mut sinks: Vec<Option<Sink>> = sinks.into_iter().map(Some).collect();
    while let Some(Chunk { stream, bytes }) = chunks.recv().await {
        if let Some(slot) = sinks.get_mut(stream as usize)
            && let Some(sink) = slot
        {
            let written = sink.write_all(&bytes).await.and(sink.flush().await);
            if written.is_err() || bytes.is_empty() {
                *slot = None;
            }
            if let Err(error) = written {
                let _ = delivery.error.set(error);
            }
        }
        delivery
            .bytes
            .set(delivery.bytes.get() + bytes.len() as u64);
    }
}
