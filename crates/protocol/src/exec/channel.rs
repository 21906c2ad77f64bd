//! Numbered, encrypted messages in both directions, each stored as a document of its own. They
//! carry one session of `windlass exec` between its two ends: the `windlass` command and a node's
//! agent.

use std::time::Duration;

use anyhow::{Result, bail};
use prost::Message as _;
use tokio::time::Instant;
use windlass_pki::SessionKey;
use windlass_state::Prefix;

use super::documents;

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(200);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// After this long without a message, the other end has been killed or can't reach the store.
pub(super) const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// Cloud Storage delays the deletion of an object that was written in the last second, so the
/// newest messages stay.
const DELETION_LAG: u64 = 8;

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Message {
    /// How many messages the sender has read.
    #[prost(uint64, tag = "1")]
    pub messages_read: u64,
    /// How many bytes of streams the sender has passed on to their destination.
    #[prost(uint64, tag = "2")]
    pub bytes_delivered: u64,
    /// The command line to run on the node. Only the first message from `windlass exec` has it.
    #[prost(string, repeated, tag = "3")]
    pub command: Vec<String>,
    #[prost(message, repeated, tag = "4")]
    pub chunks: Vec<Chunk>,
    /// From the agent, this is the last message. From the command, it asks the agent to kill the
    /// process.
    #[prost(uint32, optional, tag = "5")]
    pub exit_code: Option<u32>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Chunk {
    /// The streams are numbered from 0 in each direction.
    #[prost(uint32, tag = "1")]
    pub stream: u32,
    /// An empty chunk marks the end of the stream.
    #[prost(bytes = "vec", tag = "2")]
    pub bytes: Vec<u8>,
}

/// Where one end writes its messages.
pub(super) struct Mailbox {
    pub folder: Prefix,
    /// The name that ends the path of each message: the agent's name in the store, or `command`.
    pub writer: String,
}

pub(super) struct Channel {
    key: SessionKey,
    outbox: Mailbox,
    inbox: Mailbox,
    /// Whether this end deletes the messages of both directions once they are read. Only the
    /// `windlass` command does, because a node may not delete documents.
    deletes_read_messages: bool,
    sent: u64,
    received: u64,
    /// How many of our messages the other end has read.
    acknowledged: u64,
    /// A message that the store has refused, and that is sent again before any other.
    unsent: Option<String>,
    sent_at: Instant,
    heard_at: Instant,
    /// A store that fails is tried again until the session times out, and this then says why.
    store_error: Option<windlass_state::Error>,
}

impl Channel {
    pub fn new(
        key: SessionKey,
        outbox: Mailbox,
        inbox: Mailbox,
        deletes_read_messages: bool,
    ) -> Self {
        Self {
            key,
            outbox,
            inbox,
            deletes_read_messages,
            sent: 0,
            received: 0,
            acknowledged: 0,
            unsent: None,
            sent_at: Instant::now(),
            heard_at: Instant::now(),
            store_error: None,
        }
    }

    pub fn needs_heartbeat(&self) -> bool {
        self.sent_at.elapsed() > HEARTBEAT_INTERVAL
    }

    /// Encrypts a message and tries once to store it. [`Self::flush`] must have returned true for
    /// the previous message.
    pub async fn send(&mut self, mut message: Message) -> Result<()> {
        message.messages_read = self.received;
        // The label keeps a message from being replayed at another place, or in the other
        // direction.
        let label = documents::message(self.sent, &self.outbox.writer).into_path();
        self.unsent = Some(self.key.encrypt(&label, message.encode_to_vec())?);
        self.flush().await;
        Ok(())
    }

    /// Stores the unsent message, if there is one. Returns whether the last message is in the
    /// store.
    pub async fn flush(&mut self) -> bool {
        let Some(encrypted) = &self.unsent else {
            return true;
        };
        // Skip the write if the other end has already read this message. An earlier write then
        // arrived although its answer was lost, and a GCE worker may not overwrite an object.
        if self.acknowledged <= self.sent
            && let Err(error) = self
                .outbox
                .folder
                .overwrite(
                    &documents::message(self.sent, &self.outbox.writer),
                    encrypted,
                )
                .await
        {
            self.store_error = Some(error);
            return false;
        }
        self.unsent = None;
        self.sent += 1;
        self.sent_at = Instant::now();
        true
    }

    /// Returns the next message if it is there, and fails once the other end has been silent for
    /// too long.
    pub async fn receive(&mut self) -> Result<Option<Message>> {
        let document = documents::message(self.received, &self.inbox.writer);
        let found = self
            .inbox
            .folder
            .read(&document)
            .await
            .unwrap_or_else(|error| {
                self.store_error = Some(error);
                None
            });
        let Some(encrypted) = found else {
            if self.heard_at.elapsed() < SILENCE_TIMEOUT {
                return Ok(None);
            }
            match self.store_error.take() {
                Some(error) => return Err(error.into()),
                None => bail!(
                    "the other end has sent nothing for {} seconds",
                    SILENCE_TIMEOUT.as_secs()
                ),
            }
        };
        let message = Message::decode(
            self.key
                .decrypt(&document.into_path(), &encrypted)?
                .as_slice(),
        )?;
        let acknowledged = message.messages_read.min(self.sent + 1);
        if self.deletes_read_messages {
            // A message that can't be deleted now is deleted with the session's folders.
            if let Some(number) = self.received.checked_sub(DELETION_LAG) {
                let _ = self
                    .inbox
                    .folder
                    .remove(&documents::message(number, &self.inbox.writer))
                    .await;
            }
            for number in self.acknowledged.saturating_sub(DELETION_LAG)
                ..acknowledged.saturating_sub(DELETION_LAG)
            {
                let _ = self
                    .outbox
                    .folder
                    .remove(&documents::message(number, &self.outbox.writer))
                    .await;
            }
        }
        self.acknowledged = acknowledged;
        self.received += 1;
        self.heard_at = Instant::now();
        Ok(Some(message))
    }
}
