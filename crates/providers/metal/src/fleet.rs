//! The hosts that a cluster has taken, as its state lists them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use windlass_spec::{ClusterId, Download, Instance, Login, Role};
use windlass_state::{Key, Prefix};

use crate::script::Script;
use crate::shell::{NotOurs, Shell};
use crate::ssh::OutOfReach;

/// Stored before the host gets its marker, and removed after that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Enrolled {
    #[serde(flatten)]
    pub login: Login,
    pub private_address: Ipv4Addr,
    pub node: Instance,
    /// Absent if it runs this program.
    pub agent: Option<Download>,
    /// It counts as gone, and is not cleaned.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_given_up: bool,
}

pub(crate) type Records = BTreeMap<String, Enrolled>;

fn key() -> Key<Records> {
    Key::new("hosts.json")
}

#[derive(Clone)]
pub(crate) struct Fleet {
    pub state: Prefix,
    pub id: ClusterId,
}

#[derive(Clone)]
pub(crate) struct Host {
    pub record: Enrolled,
    pub shell: Arc<Shell>,
    /// The first line of its marker.
    pub owner: String,
}

impl Host {
    /// Runs nothing on a host that is no longer ours, such as one that has taken another's address.
    pub async fn run(&self, script: Script) -> Result<Vec<u8>> {
        let outcome = self
            .shell
            .run(Script::new("own", [&self.owner]).and(script))
            .await;
        outcome.map_err(|error| {
            if error.is::<OutOfReach>() {
                error
            } else {
                error.context(format!("on {}", self.name()))
            }
        })
    }

    pub fn name(&self) -> &str {
        &self.record.node.name
    }

    pub fn is_control_plane(&self) -> bool {
        self.record.node.role == Role::ControlPlane
    }
}

impl Fleet {
    pub async fn records(&self) -> Result<Records> {
        Ok(self.state.read(&key()).await?.unwrap_or_default())
    }

    pub async fn change(&self, change: impl Fn(&mut Records)) -> Result<()> {
        let changed = |before: Option<Records>| {
            let mut after = before.clone().unwrap_or_default();
            change(&mut after);
            Some(after).filter(|after| Some(after) != before.as_ref())
        };
        Ok(self.state.update(&key(), changed).await?)
    }

    pub fn owner(&self, name: &str) -> String {
        format!("{} {name}", self.id)
    }

    pub fn host_of(&self, record: Enrolled) -> Host {
        Host {
            shell: Shell::of(&record.login),
            owner: self.owner(&record.node.name),
            record,
        }
    }

    /// Control planes first, and none that is given up.
    pub async fn hosts(&self) -> Result<Vec<Host>> {
        let mut records: Vec<Enrolled> = self
            .records()
            .await?
            .into_values()
            .filter(|own| !own.is_given_up)
            .collect();
        records.sort_by_key(|own| (own.node.role, own.node.group.clone(), own.node.name.len()));
        Ok(records
            .into_iter()
            .map(|record| self.host_of(record))
            .collect())
    }

    pub async fn control_planes(&self) -> Result<Vec<Host>> {
        Ok(self
            .hosts()
            .await?
            .into_iter()
            .filter(Host::is_control_plane)
            .collect())
    }

    pub async fn host(&self, name: &str) -> Result<Host> {
        self.hosts()
            .await?
            .into_iter()
            .find(|host| host.name() == name)
            .with_context(|| format!("host {name} is not enrolled"))
    }
}

/// Whether the error only says that the host is not there for us.
pub(crate) fn is_absence(error: &anyhow::Error) -> bool {
    error.is::<OutOfReach>() || error.is::<NotOurs>()
}

/// Runs a script on each host, and returns the names of those that missed it. The next plan brings them up to date, so
/// one broken host stops nothing. It fails if it has failed wherever it ran.
pub(crate) async fn broadcast(hosts: &[Host], script: &Script) -> Result<Vec<String>> {
    let outcomes = join_all(hosts.iter().map(|host| host.run(script.clone()))).await;
    let missed: Vec<String> = hosts
        .iter()
        .zip(&outcomes)
        .filter(|(_, own)| own.is_err())
        .map(|(host, _)| host.name().into())
        .collect();
    match outcomes
        .into_iter()
        .filter_map(Result::err)
        .find(|error| !is_absence(error))
    {
        Some(error) if missed.len() == hosts.len() => Err(error),
        _ => Ok(missed),
    }
}
