//! What the provider asks of its privileged helper.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use windlass_pki::JoinToken;
use windlass_spec::{ClusterId, Instance, Network};

use crate::layout::Origin;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Fails if the host can't run nodes.
    Check {
        starts_nodes: bool,
        builds_image: bool,
        starts_egress: bool,
    },
    /// Writes the node image to `archive`, which then belongs to `owner`.
    BuildImage {
        archive: PathBuf,
        owner: Owner,
        proxies: Vec<(String, String)>,
    },
    Cluster(ClusterId, Operation),
}

impl Request {
    /// Names the request for the logs, without its token or its proxies' passwords.
    pub fn summary(&self) -> String {
        let operation = match self {
            Self::Check { .. } => return "check the host".into(),
            Self::BuildImage { .. } => return "build the node image".into(),
            Self::Cluster(_, operation) => operation,
        };
        match operation {
            Operation::CreateFolder(_) => "create the folder".into(),
            Operation::RemoveFolder => "remove the folder".into(),
            Operation::StartNetwork(_) => "start the network".into(),
            Operation::StartLoadBalancer { .. } => "start the load balancer".into(),
            Operation::StartEgress => "start the egress".into(),
            Operation::Stop { container } => format!("stop container {container}"),
            Operation::CreateDisk { member } => format!("create etcd disk {member}"),
            Operation::RemoveDisk { member } => format!("remove etcd disk {member}"),
            Operation::StartMachine(start) => format!("start machine {}", start.instance.name),
            Operation::Examine { .. } => "examine a snapshot".into(),
            Operation::RemoveMachine { name, .. } => format!("remove machine {name}"),
        }
    }
}

/// The user and group ids that the helper gives its files to.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub user: u32,
    pub group: u32,
}

impl Owner {
    pub fn current() -> Self {
        Self {
            user: rustix::process::geteuid().as_raw(),
            group: rustix::process::getegid().as_raw(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Operation {
    CreateFolder(FolderContents),
    /// Removes all that is left of the cluster.
    RemoveFolder,
    StartNetwork(Network),
    StartLoadBalancer {
        port: u16,
        source: StateSource,
    },
    /// Starts the egress and loads its firewall. One that is running only gets the firewall.
    StartEgress,
    /// Stops the container of the network, the load balancer or the egress.
    Stop {
        container: String,
    },
    CreateDisk {
        member: String,
    },
    RemoveDisk {
        member: String,
    },
    StartMachine(MachineStart),
    /// Restores a snapshot in a container with no network, and replies with what it holds.
    Examine {
        snapshot: PathBuf,
        /// The folder of etcd's binaries. It is on the host, unless `is_in_image` is set.
        etcd: PathBuf,
        is_in_image: bool,
    },
    /// With `seen_at`, it fails for a machine that runs at another address.
    RemoveMachine {
        name: String,
        seen_at: Option<Ipv4Addr>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct MachineStart {
    pub instance: Instance,
    pub network: Network,
    pub source: StateSource,
    /// Whether the machine starts from the plain image. If not, a running one only gets a new
    /// agent.
    #[serde(rename = "anew")]
    pub erases_root_disk: bool,
    /// The folder for a control plane's backups.
    pub backups: PathBuf,
    pub token: Option<JoinToken>,
}

/// What goes into a cluster's folder.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FolderContents {
    pub owner: Owner,
    pub origin: Origin,
    pub image_archive: PathBuf,
    pub cache: PathBuf,
    /// The folders of the cluster's binaries, relative to `cache`.
    #[serde(rename = "programs")]
    pub binary_folders: Vec<PathBuf>,
}

/// Where a container finds the cluster's state and its agent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StateSource {
    pub state: PathBuf,
    /// The checksum of the agent in the discovery prefix.
    pub agent: String,
}

impl StateSource {
    pub fn discovery(&self) -> PathBuf {
        self.state.join("discovery")
    }
}
