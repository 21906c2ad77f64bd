//! `windlass exec` on a cloud node. The command and the agent exchange encrypted messages through
//! the state store, so the node needs no open port and no public address, and the Kubernetes API
//! may be down.

mod channel;
mod client;
mod documents;
mod relay;
mod server;

pub use client::{ExecClient, ExecStreams};
pub use documents::{ExecRequest, greeters, greeting, message, session_folder};
pub use server::{ExecProcess, serve_exec};

/// The name under which the command writes its messages.
const COMMAND_WRITER: &str = "command";
