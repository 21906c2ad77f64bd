//! The documents through which `windlass exec` talks to the agent of a cloud node.
//!
//! A session has one folder below the discovery prefix, which the command writes and nodes may
//! read, and one below the prefix for dumps, which nodes may write.

use serde::{Deserialize, Serialize};
use windlass_spec::Revision;
use windlass_state::{Error, Key, Prefix};

/// Asks one node's agent to start a session. Every node can read this, so the command line is not
/// in it, but in the first encrypted message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecRequest {
    pub id: Revision,
    pub node: String,
    /// The command's half of the key exchange.
    pub public_key: String,
    /// After this, a later command considers the session abandoned, and removes its documents.
    pub until: jiff::Timestamp,
}

pub fn session_folder(prefix: &Prefix, id: &Revision) -> Prefix {
    prefix.below("exec").below(id.as_str())
}

/// The agent's first document. It has the agent's half of the key exchange on its first line,
/// followed by its cloud's proof of the machine, if it needs one.
pub fn greeting(writer: &str) -> Key<String> {
    Key::new(format!("greetings/{writer}.json"))
}

/// Lists the names under which agents have written a greeting.
pub async fn greeters(folder: &Prefix) -> Result<Vec<String>, Error> {
    folder.below("greetings").names_ending(".json").await
}

/// The key of one message. It ends with the writer's name, because an AWS worker may write only to
/// such paths.
pub fn message(number: u64, writer: &str) -> Key<String> {
    Key::new(format!("{number}/{writer}.json"))
}
