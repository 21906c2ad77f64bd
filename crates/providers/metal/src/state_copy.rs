//! The hosts' copy of the state. Hosts can't reach the state store, so each has the files that its
//! agent needs. The original of those files is in the store, under `hosts/`, and each change is
//! passed on to every host that answers.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::try_join_all;
use windlass_plan::etcd::{Phase, Record};
use windlass_spec::{NodeConfig, Role};
use windlass_state::documents::{self, ETCD_CLUSTERS, discovery};
use windlass_state::{Cause, Follower, Key, Prefix};

use crate::fleet::{Fleet, Host, HostRecords, broadcast};
use crate::script::{self, STATE, Script};

const IMAGES: &str = "discovery/images/";
/// Files below these paths never change under their names. `copied` in `host.sh` has the same list.
const IMMUTABLE: [&str; 3] = ["configs/", "addons/", IMAGES];

/// The checksum of each file by its path. It is empty for an immutable file.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Listing(BTreeMap<String, String>);

fn is_immutable(path: &str) -> bool {
    IMMUTABLE.iter().any(|prefix| path.starts_with(prefix))
}

/// Whether a host of this role gets the file. A worker gets only `discovery/`, which holds nothing
/// secret. The files in `etcd/` are not passed on, because each control plane gets its own version
/// from [`Fleet::give_etcd_records`].
fn is_for(role: Role, path: &str) -> bool {
    path.starts_with("discovery/") || (role == Role::ControlPlane && !path.starts_with("etcd/"))
}

impl Listing {
    /// Parses the lines that `copied` in `host.sh` prints.
    pub fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        Self(
            lines
                .filter_map(|line| line.split_once("./"))
                .map(|(sum, path)| (path.into(), sum.trim().into()))
                .collect(),
        )
    }

    /// Returns the files that a host of this role should have.
    pub fn part_for(&self, role: Role) -> Self {
        Self(
            self.0
                .clone()
                .into_iter()
                .filter(|(path, _)| is_for(role, path))
                .collect(),
        )
    }
}

#[async_trait]
impl Follower for Fleet {
    async fn changed(&self, path: &str, bytes: Option<&[u8]>) -> Result<(), Cause> {
        let script = Script::default().set(&format!("{STATE}/{path}"), bytes.map(Arc::from));
        Ok(self.pass_on(path, &script).await?)
    }

    async fn added_file(&self, path: &str, source: &Path) -> Result<(), Cause> {
        let script = Script::default().put_file(&format!("{STATE}/{path}"), source)?;
        Ok(self.pass_on(path, &script).await?)
    }
}

impl Fleet {
    async fn pass_on(&self, path: &str, script: &Script) -> Result<()> {
        let hosts: Vec<Host> = self
            .hosts()
            .await?
            .into_iter()
            .filter(|host| is_for(host.record.node.role, path))
            .collect();
        broadcast(&hosts, script).await?;
        Ok(())
    }

    /// Returns the original of the hosts' copy. Each write to it is passed on to the hosts.
    pub fn copy(&self) -> Prefix {
        self.state
            .below("hosts")
            .followed_by(Arc::new(self.clone()))
    }

    /// Lists the files of the original, with their checksums.
    pub async fn listing(&self) -> Result<Listing> {
        let copy = self.copy();
        let entry = async |path: String| {
            let bytes = if is_immutable(&path) {
                None
            } else {
                copy.bytes(&path).await?
            };
            anyhow::Ok((path, bytes.map(windlass_assets::sha256).unwrap_or_default()))
        };
        Ok(Listing(
            try_join_all(copy.paths().await?.into_iter().map(entry))
                .await?
                .into_iter()
                .collect(),
        ))
    }

    /// Writes and removes files on the host until its copy matches the original.
    pub async fn bring_up_to_date(&self, host: &Host) -> Result<()> {
        let output = host.run(Script::plain("copied")).await?;
        let Listing(found) = Listing::parse(String::from_utf8_lossy(&output).lines());
        let Listing(wanted) = self.listing().await?.part_for(host.record.node.role);
        let mut paths: Vec<&String> = wanted.keys().chain(found.keys()).collect();
        paths.retain(|path| wanted.get(*path) != found.get(*path));
        // The immutable files go first, because the others refer to them.
        paths.sort_by_key(|path| (!is_immutable(path), *path));
        paths.dedup();

        let mut script = Script::default();
        for path in paths {
            let destination = format!("{STATE}/{path}");
            if !wanted.contains_key(path) {
                script = script.set(&destination, None);
            } else if path.starts_with(IMAGES) {
                self.send_image(host, path, &destination).await?;
            } else {
                let bytes = self.copy().bytes(path).await?;
                script = script.set(&destination, bytes.map(Arc::from));
            }
        }
        host.run(script).await?;
        Ok(())
    }

    async fn send_image(&self, host: &Host, path: &str, destination: &str) -> Result<()> {
        // An image may not fit in /tmp, which is often in memory.
        let download = tempfile::NamedTempFile::new_in("/var/tmp")
            .context("can't create a temporary file in /var/tmp")?;
        let archive = self
            .copy()
            .fetch_file(&Key::new(path), download.path())
            .await?;
        host.run(Script::default().put_file(destination, &archive)?)
            .await?;
        Ok(())
    }

    /// Publishes the control planes' addresses. The command does that, because no agent can write
    /// to the others' copies.
    pub async fn list_control_planes(&self) -> Result<()> {
        let pins = documents::require_active_revisions(&self.state).await?.pins;
        let mut listed = BTreeMap::new();
        for record in self.records().await?.into_values() {
            // Every current control plane is pinned to a node configuration, so a member with no
            // pin has left etcd.
            if let Some(member) = record.node.etcd_member
                && pins.contains_key(&member)
            {
                listed.insert(member, record.private_address);
            }
        }
        let key = discovery::control_planes();
        let discovery = self.copy().discovery();
        Ok(discovery
            .update(&key, |found| {
                (found.as_ref() != Some(&listed)).then(|| listed.clone())
            })
            .await?)
    }

    /// Tells a control plane, for each etcd cluster, whether it is to initialize that cluster or to
    /// join it.
    ///
    /// The first control plane for which this is called initializes the cluster. The store records
    /// the cluster as initialized before that host's agent starts, so a host that has lost its
    /// files never initializes a second, empty cluster.
    pub async fn give_etcd_records(
        &self,
        host: &Host,
        member: &str,
        config: &NodeConfig,
    ) -> Result<()> {
        let hosts = self.records().await?;
        let has_events = config.settings.components.contains_key("etcd-events");
        let clusters = if has_events {
            &ETCD_CLUSTERS[..]
        } else {
            &ETCD_CLUSTERS[..1]
        };
        for cluster in clusters {
            self.give_etcd_record(host, member, cluster, &hosts).await?;
        }
        Ok(())
    }

    /// Does that for one etcd cluster. `cluster` is its name, `main` or `events`.
    async fn give_etcd_record(
        &self,
        host: &Host,
        member: &str,
        cluster: &str,
        hosts: &HostRecords,
    ) -> Result<()> {
        let copy = self.copy();
        let key = documents::etcd(cluster);
        let claimed = Phase::Claimed {
            member: member.into(),
        };
        // The claim of a member whose host has left the cluster no longer counts.
        let can_be_claimed = |record: &Record| match &record.phase {
            Phase::Claimed { member } => hosts
                .values()
                .all(|host| host.node.etcd_member.as_ref() != Some(member)),
            phase => *phase == Phase::Unclaimed,
        };
        copy.update(&key, |found| {
            Some(Record {
                phase: claimed.clone(),
                ..found.filter(can_be_claimed)?
            })
        })
        .await?;
        let stored = copy.require(&key).await?;
        let initializes = stored.phase == claimed;
        let initialized = Record {
            phase: Phase::Initialized,
            ..stored.clone()
        };

        let path = format!("{STATE}/etcd/{cluster}.json");
        let on_host = script::found(host.run(Script::new("get", [&path])).await?)
            .and_then(|bytes| windlass_state::decode::<Record>(&path, &bytes).ok());
        // The epoch counts restores, so a record of a lower epoch is from before the last restore.
        if initializes || on_host.is_none_or(|record| record.epoch < stored.epoch) {
            let record = if initializes { &stored } else { &initialized };
            host.run(Script::default().put(&path, windlass_state::encode(record)))
                .await?;
        }
        if initializes {
            copy.update(&key, |_| Some(initialized.clone())).await?;
        }
        Ok(())
    }
}
