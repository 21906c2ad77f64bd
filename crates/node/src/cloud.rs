//! What an agent needs of the cloud that its machine is in.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::Value;
use windlass_spec::Revision;

/// Where a control plane serves the API to the outside, and where a balancer asks whether it is in service.
pub const PUBLIC_PORT: u16 = 443;
pub const HEALTH_PORT: u16 = 3990;

/// A machine of the cluster that has proved who it is.
pub struct Vouched {
    pub group: String,
    /// Otherwise it only has the group's settings, and needs a command's admission.
    pub is_in_group: bool,
    /// Tells it from an earlier machine of its name, where the cloud makes machines anew under their names.
    pub life: String,
}

pub struct Attached {
    pub device: PathBuf,
    /// By the cloud's record.
    pub was_formatted: bool,
}

#[async_trait]
pub trait Cloud: Send + Sync {
    fn machine(&self) -> &str;

    fn account(&self) -> &str;

    /// The one name under which this machine may write a report. It ends in the machine's.
    fn report_name(&self) -> &str;

    /// The name under which it uploads its part of a dump. It ends in the machine's, after a colon.
    fn dump_name(&self) -> String {
        self.report_name().into()
    }

    /// Adds proof that this machine wrote the report, where the store's permissions can't tell one machine from another.
    async fn sign_report(&self, report: Value) -> Result<Value> {
        Ok(report)
    }

    /// The same for its part of a dump, which must stay a readable gzip stream.
    async fn sign_bundle(&self, _dump: &Revision, bundle: Vec<u8>) -> Result<Vec<u8>> {
        Ok(bundle)
    }

    /// What shows a control plane that this machine has sent `message`.
    async fn prove(&self, message: &str) -> Result<Value>;

    /// The inner error says why the proof is refused.
    async fn verify(
        &self,
        machine: &str,
        message: &str,
        proof: &Value,
    ) -> Result<Result<Vouched, String>>;

    /// Absent unless it is a running machine of the cluster.
    async fn address_of(&self, machine: &str) -> Result<Option<Ipv4Addr>>;

    /// So that a plan learns every machine's revision from one listing.
    async fn note_revision(&self, machine: &str, revision: &Revision) -> Result<()>;

    /// The machines that have not ended.
    async fn machines(&self) -> Result<HashSet<String>>;

    /// The inner error says what it waits for. Safe to repeat.
    async fn attach(&self, member: &str, etcd: &str) -> Result<Result<Attached, String>>;

    async fn note_formatted(&self, member: &str, etcd: &str) -> Result<()>;

    /// Puts the control planes' addresses into the API's record, if that is theirs to keep.
    async fn keep_record(&self) -> Result<()>;

    /// A user and a password, which last a few minutes at least.
    async fn registry_login(&self, registry: &str) -> Result<(String, String)>;

    /// Where the issuer's documents go, if anywhere.
    async fn issuer_store(&self) -> Result<Option<String>>;
}
