//! How a cloud's running machines move to a new agent.
//!
//! The command uploads the binary to the discovery prefix, the part of the state that nodes may
//! read. It then publishes the binary: it names it in the active revisions, the document that says
//! what machines should run. The control planes update one after another, and announce the binary
//! to the workers in their [`View`](crate::join::View).

use std::collections::BTreeMap;

use windlass_spec::Revision;
use windlass_state::Key;

/// The key of the document that tells each control plane when the previous one has updated.
///
/// It maps each etcd member to the hash of the published agents with which its control plane has
/// finished a boot. It is below `etcd/` because the control planes' role may write there.
pub fn updated_agents_key() -> Key<BTreeMap<String, Revision>> {
    Key::new("etcd/agents.json")
}
