//! What an agent needs of the cloud that its machine is in.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::Result;
use async_trait::async_trait;
use serde_json::Value;
use windlass_spec::Revision;

/// A machine of the cluster that has proved who it is.
pub struct VerifiedMachine {
    pub group: String,
    /// If not, the machine only has the group's settings, and needs a node record from a command.
    pub is_in_group: bool,
    /// Tells it from an earlier machine of its name, where the cloud makes machines anew under their names.
    pub life: String,
}

pub struct AttachedDisk {
    pub device: PathBuf,
    /// The cloud's tags say that the disk has had a file system.
    pub was_formatted: bool,
}

#[async_trait]
pub trait CloudMachine: Send + Sync {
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

    /// Adds the same proof to the machine's part of a dump, which must stay a readable gzip stream.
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
    ) -> Result<Result<VerifiedMachine, String>>;

    /// Returns nothing unless `machine` is a running machine of the cluster.
    async fn address_of(&self, machine: &str) -> Result<Option<Ipv4Addr>>;

    /// Tags the machine with its config, so that a plan learns every revision from one listing.
    async fn tag_revision(&self, machine: &str, revision: &Revision) -> Result<()>;

    /// The names of the machines that are not terminated.
    async fn machines(&self) -> Result<HashSet<String>>;

    /// Attaches a member's disk, and is safe to repeat. The inner error says what it waits for.
    async fn attach(&self, member: &str, etcd: &str) -> Result<Result<AttachedDisk, String>>;

    async fn tag_formatted(&self, member: &str, etcd: &str) -> Result<()>;

    /// Puts the control planes' addresses into the API's record, if that is theirs to keep.
    async fn update_dns_record(&self) -> Result<()>;

    /// A user and a password, which last a few minutes at least.
    async fn registry_login(&self, registry: &str) -> Result<(String, String)>;

    /// Where the issuer's documents go, if anywhere.
    async fn issuer_store(&self) -> Result<Option<String>>;
}
