//! The messages of the join service, by which a worker gets its certificates and config, and then
//! hears of changes.
//!
//! Requests and answers are JSON over TLS. [`Operation`] lists them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use windlass_spec::{Architecture, ClusterId, Revision, Secret};
use windlass_state::documents::AgentBuild;
use windlass_state::documents::discovery::{Image, Probe};

use crate::published::PublishedConfig;
use crate::requests::Requests;

pub const PORT: u16 = 3988;
/// The name in the service's certificate. A node's certificate can't have it, because node names
/// end in a number or have no dot.
pub const SERVER_NAME: &str = "join.windlass.internal";
/// The service holds a [`ViewRequest`] open for this long if nothing changes.
pub const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(25);

/// What a client can ask. The first two need a [`Proof`], the next three the node's kubelet
/// certificate, and the last two the certificate of a control plane's agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// Takes a [`JoinRequest`], and gives a [`Grant`].
    Join,
    /// Takes a [`JoinRequest`] that is signed with the node's key, and gives [`Certificates`].
    Rejoin,
    /// Gives new [`Certificates`].
    Renew,
    /// Creates the caller's Node. A host that is updated in place sends the revision that it runs.
    Register,
    /// Takes a [`ViewRequest`], and gives a [`ViewResponse`].
    View,
    /// Takes the ids of the backups that the caller has, and gives the records of the others.
    ListBackups,
    /// Takes a [`BackupPartRequest`], and gives that part in Base64.
    ReadBackup,
}

impl Operation {
    pub fn path(self) -> &'static str {
        match self {
            Self::Join => "/v1/join",
            Self::Rejoin => "/v1/rejoin",
            Self::Renew => "/v1/renew",
            Self::Register => "/v1/register",
            Self::View => "/v1/view",
            Self::ListBackups => "/v1/backups",
            Self::ReadBackup => "/v1/backup",
        }
    }
}

/// The service understood the request and said no, so asking another control plane would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackupPartRequest {
    pub id: String,
    pub offset: u64,
}

/// What a new node claims. Its proof covers all of it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claim {
    pub cluster_id: ClusterId,
    pub name: String,
    /// The public key of each credential, in PEM.
    pub keys: BTreeMap<String, String>,
}

impl Claim {
    pub fn message(&self) -> String {
        serde_json::json!(["windlass join", self.cluster_id, self.name, self.keys]).to_string()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Proof {
    /// The claim's message is signed with the join token that was created for the node's name.
    Token { signature: String },
    /// The claim's message is signed with the kubelet key in the node's record.
    Key { signature: String },
    /// The machine's cloud has given evidence that the machine sent the claim's message.
    Cloud { evidence: serde_json::Value },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JoinRequest {
    pub claim: Claim,
    pub proof: Proof,
}

/// Each credential's certificate, in PEM.
pub type Certificates = BTreeMap<String, String>;

/// What a worker receives when it joins.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub certificates: Certificates,
    pub config: PublishedConfig,
    /// See [`VerifiedMachine::life`](crate::VerifiedMachine::life). It is empty outside a cloud.
    #[serde(default)]
    pub life: String,
    /// The registry logins from the secret `dockerconfig`.
    pub registry_logins: Option<Secret>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ViewRequest {
    /// The revision of the caller's view. The service answers once the view differs from it, or
    /// after [`LONG_POLL_TIMEOUT`].
    pub known: Option<Revision>,
}

/// What every node must know of the rest of the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct View {
    pub control_planes: BTreeMap<String, Ipv4Addr>,
    /// The route to each node. This is absent while the API is down, which is not the same as no
    /// nodes.
    pub routes: Option<BTreeMap<String, Route>>,
    pub images: Vec<Image>,
    #[serde(default)]
    pub probes: Vec<Probe>,
    #[serde(default)]
    pub requests: Requests,
    /// The lifetime is in seconds, and is absent unless the manifest sets it.
    pub certificate_lifetime: Option<u32>,
    /// The epoch of etcd, which each restore raises.
    pub epoch: Option<u32>,
    /// The published agents. A control plane leaves them out of its answers until it runs its own.
    #[serde(default)]
    pub agents: BTreeMap<Architecture, AgentBuild>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ViewResponse {
    pub revision: Revision,
    pub view: View,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub pods: Ipv4Net,
    /// This is absent until the node's kubelet has reported it.
    pub address: Option<Ipv4Addr>,
    /// Whether kubelet has created the Node by itself. Such a Node lacks some of its group's
    /// labels.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_made_by_kubelet: bool,
    /// This is true until the node's kubelet has reported its capacity.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_capacity: bool,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Proof;

    /// Workers join through control planes of other releases while Windlass is upgraded.
    #[test]
    fn each_kind_of_proof_keeps_its_name_on_the_wire() {
        for sent in [
            json!({ "type": "token", "signature": "a" }),
            json!({ "type": "key", "signature": "a" }),
            json!({ "type": "cloud", "evidence": "a" }),
        ] {
            let proof: Proof = serde_json::from_value(sent.clone()).unwrap();
            assert_eq!(json!(proof), sent);
        }
    }
}
