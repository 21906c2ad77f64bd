//! What the provider asks of its privileged half.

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
    MakeFolder(Stock),
    /// Removes all that is left of the cluster.
    RemoveFolder,
    StartNetwork(Network),
    StartBalancer {
        port: u16,
        source: Source,
    },
    /// Also loads the firewall, into an egress that is running too.
    StartEgress,
    /// Of the network, the balancer or the egress.
    Stop {
        container: String,
    },
    MakeDisk {
        member: String,
    },
    RemoveDisk {
        member: String,
    },
    /// With `anew`, on a blank root disk.
    StartMachine {
        instance: Instance,
        network: Network,
        source: Source,
        anew: bool,
        /// The folder for a control plane's backups.
        backups: PathBuf,
        token: Option<JoinToken>,
    },
    /// Runs `windlass node examine` in a container with no network, and tells its last line.
    Examine {
        snapshot: PathBuf,
        etcd: PathBuf,
        is_in_image: bool,
    },
    /// With `seen_at`, not one that runs at another address.
    RemoveMachine {
        name: String,
        seen_at: Option<std::net::Ipv4Addr>,
    },
}

/// What goes into a cluster's folder.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Stock {
    pub owner: Owner,
    pub origin: Origin,
    pub image_archive: PathBuf,
    pub cache: PathBuf,
    /// Folders of programs, below `cache`.
    pub programs: Vec<PathBuf>,
}

/// Where a container finds the cluster's state and its agent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Source {
    pub state: PathBuf,
    pub agent: String,
}

impl Source {
    pub fn discovery(&self) -> PathBuf {
        self.state.join("discovery")
    }
}
