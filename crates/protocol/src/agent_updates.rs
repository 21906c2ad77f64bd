//! How a cloud's running machines move to a new agent.
//!
//! The command uploads the binary to the discovery prefix, and names it in the active revisions.
//! The control planes then update one after another, and name it to the workers in their
//! [`View`](crate::join::View).

use std::collections::BTreeMap;

use windlass_spec::Revision;
use windlass_state::Key;

/// Holds, by etcd member, the hash of the published agents with which its control plane has
/// finished a boot. It is in a folder of the state that the control planes' role may write.
pub fn updated_agents_key() -> Key<BTreeMap<String, Revision>> {
    Key::new("etcd/agents.json")
}
