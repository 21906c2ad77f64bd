//! The state of one run of the agent.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use windlass_protocol::requests::Requests;
use windlass_protocol::{Assignment, Boot, CloudMachine};
use windlass_spec::{Architecture, NodeConfig};
use windlass_state::documents::AgentBuild;
use windlass_state::{Access, Prefix, Store};

use super::status::Status;
use crate::host::{Files, Host, UnitAction};
use crate::services::Service;

/// The agent's binary for each architecture.
pub(crate) type AgentBuilds = BTreeMap<Architecture, AgentBuild>;

pub(crate) struct Agent {
    pub host: Rc<dyn Host>,
    /// The boot document, in which the provider says who this machine is and where its stores are.
    pub boot: Boot,
    /// The part of the cluster's state that every node may read.
    pub discovery: Prefix,
    /// Where this node writes its report.
    pub reports: Prefix,
    pub access: Access,
    pub cloud: Option<Arc<dyn CloudMachine>>,
    pub status: Status,
    /// The config that a command has given an SSH host. It is set before the boot begins, and stays
    /// empty on every other kind of machine.
    pub assignment: OnceCell<Assignment>,
    /// This is set once the node has its config.
    pub config: OnceCell<NodeConfig>,
    /// The requests that the join service has relayed last. While this is absent, the store must be
    /// read instead.
    pub relayed_requests: watch::Sender<Option<Requests>>,
    /// The checksum of this agent's binary, once it is known.
    pub running_build: watch::Sender<Option<String>>,
    /// The binaries that this agent should update itself to. It is empty while no update is
    /// allowed.
    pub wanted_builds: watch::Sender<AgentBuilds>,
}

impl Agent {
    pub fn new(
        host: Rc<dyn Host>,
        mut boot: Boot,
        cloud: Option<Arc<dyn CloudMachine>>,
        access: Access,
    ) -> Result<Self> {
        if let Some(cloud) = &cloud {
            boot.name = cloud.machine().into();
        }
        Ok(Self {
            discovery: open_store(host.files(), &boot.discovery, &access)?,
            reports: open_store(host.files(), &boot.reports, &access)?,
            host,
            boot,
            access,
            cloud,
            status: Status::default(),
            assignment: OnceCell::new(),
            config: OnceCell::new(),
            relayed_requests: watch::Sender::default(),
            running_build: watch::Sender::default(),
            wanted_builds: watch::Sender::default(),
        })
    }

    pub fn files(&self) -> &Files {
        self.host.files()
    }

    /// Opens a bucket's URL, or a directory of the node.
    pub fn open_store(&self, location: &str) -> Result<Prefix> {
        open_store(self.files(), location, &self.access)
    }

    /// Starts services and has them checked from now on. systemd restarts one that fails, and the
    /// report shows it.
    pub async fn start(&self, services: &[Service]) -> Result<()> {
        for service in services {
            self.status.add_started(*service);
        }
        self.host
            .services()
            .control(UnitAction::Start, services)
            .await
    }
}

fn open_store(files: &Files, location: &str, access: &Access) -> Result<Prefix> {
    // An agent may be older than the command that wrote last.
    let access = Access {
        allow_newer: true,
        ..access.clone()
    };
    let store = if Path::new(location).is_absolute() {
        Store::open(&files.locate(location).to_string_lossy(), access)?
    } else {
        Store::open(location, access)?
    };
    Ok(store.root())
}

/// Hashes a file on another thread, because this one must go on reporting.
pub(crate) async fn checksum(file: &Path) -> Result<String> {
    let file = file.to_owned();
    Ok(tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&file)).await??)
}
