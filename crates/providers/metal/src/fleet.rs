//! The hosts that a cluster has enrolled, as its state lists them. An enrolled host has a marker
//! file that names the cluster, and no script runs on a host whose marker is missing or different.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use windlass_plan::{ResourceId, ResourceKind};
use windlass_spec::{ClusterId, Download, Instance, Lockfile, Login, Role};
use windlass_state::{Key, Prefix};

use crate::connection::{Connection, NotOurs};
use crate::script::Script;
use crate::ssh::Unreachable;

/// The kinds of resource that only a cluster on hosts has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MetalKind {
    /// A host's marker and its copy of the state. Its properties are a [`HostRecord`].
    Host,
}

impl MetalKind {
    /// Converts a plan's kind. It returns `None` for any other kind, such as an instance.
    pub fn of(kind: ResourceKind) -> Option<Self> {
        [Self::Host].into_iter().find(|metal| metal.kind() == kind)
    }

    pub fn kind(self) -> ResourceKind {
        match self {
            Self::Host => ResourceKind::Provider("host"),
        }
    }
}

pub(crate) fn host_id(node: &Instance) -> ResourceId {
    ResourceId::new(MetalKind::Host.kind(), &node.name)
}

/// Returns the id of the node's etcd disk. A worker has none.
pub(crate) fn disk_id(node: &Instance) -> Option<ResourceId> {
    node.etcd_member.as_ref().map(ResourceId::etcd_disk)
}

/// A host in the state. The record is stored before the host gets its marker, and removed after the
/// marker is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HostRecord {
    #[serde(flatten)]
    pub login: Login,
    pub private_address: Ipv4Addr,
    /// The name, group and role of the node that runs on the host.
    pub node: Instance,
    /// The agent binary that the manifest names for the host's architecture. Without one, the host
    /// runs this binary.
    pub agent: Option<Download>,
    /// Whether the operator has run `windlass metal give-up`. Such a host counts as gone, and is
    /// not cleaned.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_given_up: bool,
}

/// The records by the hosts' names.
pub(crate) type HostRecords = BTreeMap<String, HostRecord>;

fn key() -> Key<HostRecords> {
    Key::new("hosts.json")
}

/// An enrolled host, with this process's SSH connection to it.
#[derive(Clone)]
pub(crate) struct Host {
    pub record: HostRecord,
    pub connection: Arc<Connection>,
    /// The first line that its marker must have.
    pub owner: String,
}

impl Host {
    /// Runs a script on the host, and returns its output. If the host lacks this cluster's marker,
    /// as when another machine has taken its address, nothing runs and the error is [`NotOurs`].
    pub async fn run(&self, script: Script) -> Result<Vec<u8>> {
        match self.connection.run(script.only_for(&self.owner)).await {
            // An `Unreachable` names the host itself.
            Err(error) if !error.is::<Unreachable>() => {
                Err(error.context(format!("a command failed on host {}", self.name())))
            }
            result => result,
        }
    }

    /// Runs a script that removes something. It succeeds on a host that lacks this cluster's
    /// marker, since such a host has nothing of ours to remove.
    pub async fn clean_up(&self, script: Script) -> Result<()> {
        match self.run(script).await {
            Err(error) if !error.is::<NotOurs>() => Err(error),
            _ => Ok(()),
        }
    }

    /// Returns why SSH can't reach the host. It returns `None` if the host answers, even without
    /// this cluster's marker.
    pub async fn why_unreachable(&self) -> Option<anyhow::Error> {
        let error = self.run(Script::default()).await.err();
        error.filter(|error| error.is::<Unreachable>())
    }

    pub fn name(&self) -> &str {
        &self.record.node.name
    }

    pub fn is_control_plane(&self) -> bool {
        self.record.node.role == Role::ControlPlane
    }
}

/// All hosts of one cluster.
#[derive(Clone)]
pub(crate) struct Fleet {
    pub state: Prefix,
    pub id: ClusterId,
}

impl Fleet {
    pub fn new(state: Prefix, lockfile: &Lockfile) -> Self {
        Self {
            state,
            id: lockfile.id.clone(),
        }
    }

    /// Reads the records of all hosts. Unlike [`Fleet::hosts`], it includes those that are given
    /// up.
    pub async fn records(&self) -> Result<HostRecords> {
        Ok(self.state.read(&key()).await?.unwrap_or_default())
    }

    /// Applies `change` to the stored records, and writes them back if they differ.
    pub async fn change(&self, change: impl Fn(&mut HostRecords)) -> Result<()> {
        let changed = |before: Option<HostRecords>| {
            let mut after = before.clone().unwrap_or_default();
            change(&mut after);
            if before.as_ref() == Some(&after) {
                None
            } else {
                Some(after)
            }
        };
        Ok(self.state.update(&key(), changed).await?)
    }

    /// The first line of the marker of this cluster's host of that name.
    pub fn owner(&self, name: &str) -> String {
        format!("{} {name}", self.id)
    }

    pub fn host_of(&self, record: HostRecord) -> Host {
        Host {
            connection: Connection::to(&record.login),
            owner: self.owner(&record.node.name),
            record,
        }
    }

    /// Returns the hosts that are not given up, with the control planes first.
    pub async fn hosts(&self) -> Result<Vec<Host>> {
        let mut records: Vec<HostRecord> = self.records().await?.into_values().collect();
        records.retain(|record| !record.is_given_up);
        // The names are in order already. Their length makes `nodes-10` follow `nodes-9`.
        records.sort_by_key(|record| {
            let node = &record.node;
            (node.role, node.group.clone(), node.name.len())
        });
        Ok(records
            .into_iter()
            .map(|record| self.host_of(record))
            .collect())
    }

    pub async fn control_planes(&self) -> Result<Vec<Host>> {
        let mut hosts = self.hosts().await?;
        hosts.retain(Host::is_control_plane);
        Ok(hosts)
    }

    /// As [`Fleet::find_host`], but fails if there is no such host.
    pub async fn host(&self, name: &str) -> Result<Host> {
        self.find_host(name)
            .await?
            .with_context(|| format!("host {name} is not enrolled in the cluster"))
    }

    /// Returns the host of this name, unless it is unknown or given up.
    pub async fn find_host(&self, name: &str) -> Result<Option<Host>> {
        let hosts = self.hosts().await?;
        Ok(hosts.into_iter().find(|host| host.name() == name))
    }

    pub async fn find_host_of_member(&self, member: &str) -> Result<Option<Host>> {
        let hosts = self.hosts().await?;
        Ok(hosts
            .into_iter()
            .find(|host| host.record.node.etcd_member.as_deref() == Some(member)))
    }
}

/// Whether the error only says that the host is unreachable, or is no longer ours.
pub(crate) fn is_absence(error: &anyhow::Error) -> bool {
    error.is::<Unreachable>() || error.is::<NotOurs>()
}

/// Runs a script on each host, and returns the names of the hosts where it did not succeed. The
/// next plan brings those up to date, so one broken host stops nothing. The call fails only if the
/// script succeeded nowhere, and at least one host of ours was reached.
pub(crate) async fn broadcast(hosts: &[Host], script: &Script) -> Result<Vec<String>> {
    let results = join_all(hosts.iter().map(|host| host.run(script.clone()))).await;
    let mut missed = Vec::new();
    let mut first_failure = None;
    for (host, result) in hosts.iter().zip(results) {
        let Err(error) = result else { continue };
        missed.push(host.name().to_owned());
        if first_failure.is_none() && !is_absence(&error) {
            first_failure = Some(error);
        }
    }
    match first_failure {
        Some(error) if missed.len() == hosts.len() => Err(error),
        _ => Ok(missed),
    }
}
