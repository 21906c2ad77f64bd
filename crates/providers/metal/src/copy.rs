//! The hosts' copy of the state. Its original is in the store, and each change is passed on to every host that answers.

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

use crate::fleet::{Fleet, Host, broadcast};
use crate::script::{self, STATE, Script};

const IMAGES: &str = "discovery/images/";
/// As `host.sh` has them.
const NEVER_CHANGE: [&str; 3] = ["configs/", "addons/", IMAGES];

/// Each file's checksum, which is empty if its name says enough.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Listing(BTreeMap<String, String>);

/// A worker gets nothing secret. Each control plane has a record of etcd of its own.
fn is_for(role: Role, path: &str) -> bool {
    path.starts_with("discovery/") || (role == Role::ControlPlane && !path.starts_with("etcd/"))
}

impl Listing {
    /// From the lines of `copied`.
    pub fn parse<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        Self(
            lines
                .filter_map(|line| line.split_once("./"))
                .map(|(sum, path)| (path.into(), sum.trim().into()))
                .collect(),
        )
    }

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
        broadcast(&hosts, script).await.map(drop)
    }

    pub fn copy(&self) -> Prefix {
        self.state
            .below("hosts")
            .followed_by(Arc::new(self.clone()))
    }

    pub async fn listing(&self) -> Result<Listing> {
        let copy = self.copy();
        let entry = async |path: String| {
            let bytes = if NEVER_CHANGE.iter().any(|start| path.starts_with(start)) {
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

    pub async fn bring_up_to_date(&self, host: &Host) -> Result<()> {
        let found = Listing::parse(
            String::from_utf8_lossy(&host.run(Script::plain("copied")).await?).lines(),
        );
        let (wanted, mut script) = (
            self.listing().await?.part_for(host.record.node.role),
            Script::default(),
        );
        // What never changes goes first, since the rest refers to it.
        let mut paths: Vec<&String> = wanted
            .0
            .keys()
            .chain(found.0.keys())
            .filter(|path| wanted.0.get(*path) != found.0.get(*path))
            .collect();
        paths.sort_by_key(|path| {
            (
                !NEVER_CHANGE.iter().any(|start| path.starts_with(start)),
                *path,
            )
        });
        paths.dedup();
        for path in paths {
            if path.starts_with(IMAGES) && wanted.0.contains_key(path) {
                // Not in /tmp, which is often in memory.
                let spare = tempfile::NamedTempFile::new_in("/var/tmp")
                    .context("can't make a file in /var/tmp")?;
                let archive = self
                    .copy()
                    .fetch_file(&Key::new(path), spare.path())
                    .await?;
                host.run(Script::default().put_file(&format!("{STATE}/{path}"), &archive)?)
                    .await?;
                continue;
            }
            let bytes = if wanted.0.contains_key(path) {
                self.copy().bytes(path).await?
            } else {
                None
            };
            script = script.set(&format!("{STATE}/{path}"), bytes.map(Arc::from));
        }
        host.run(script).await.map(drop)
    }

    /// No agent can write to the others' copies, so the command lists their addresses. A member that has left has no pin.
    pub async fn list_control_planes(&self) -> Result<()> {
        let (pins, records) = (
            documents::require_published(&self.state).await?.pins,
            self.records().await?,
        );
        let members = records
            .into_values()
            .filter_map(|own| Some((own.node.etcd_member?, own.private_address)));
        let listed: BTreeMap<_, _> = members
            .filter(|(member, _)| pins.contains_key(member))
            .collect();
        let key = discovery::control_planes();
        Ok(self
            .copy()
            .discovery()
            .update(&key, |found| {
                (found.as_ref() != Some(&listed)).then(|| listed.clone())
            })
            .await?)
    }

    /// The first control plane to come here founds an etcd cluster, and the others are told that it exists. The store
    /// says so too before the founder starts, so a host that has lost its files never founds a second.
    pub async fn give_etcd_records(
        &self,
        host: &Host,
        member: &str,
        config: &NodeConfig,
    ) -> Result<()> {
        let (copy, records) = (self.copy(), self.records().await?);
        let claimed = Phase::Claimed {
            member: member.into(),
        };
        for cluster in &ETCD_CLUSTERS
            [..1 + usize::from(config.settings.components.contains_key("etcd-events"))]
        {
            let (key, path) = (
                documents::etcd(cluster),
                format!("{STATE}/etcd/{cluster}.json"),
            );
            let is_open = |record: &Record| match &record.phase {
                Phase::Claimed { member } => !records
                    .values()
                    .any(|own| own.node.etcd_member.as_ref() == Some(member)),
                phase => *phase == Phase::Unclaimed,
            };
            copy.update(&key, |found| {
                Some(Record {
                    phase: claimed.clone(),
                    ..found.filter(is_open)?
                })
            })
            .await?;
            let stored = copy.require(&key).await?;
            let (is_founder, done) = (
                stored.phase == claimed,
                Record {
                    phase: Phase::Initialized,
                    ..stored.clone()
                },
            );
            let own = script::found(host.run(Script::new("get", [&path])).await?);
            let own = own.and_then(|bytes| windlass_state::decode::<Record>(&path, &bytes).ok());
            if is_founder || own.is_none_or(|own| own.epoch < stored.epoch) {
                host.run(Script::default().put(
                    &path,
                    windlass_state::encode(if is_founder { &stored } else { &done }),
                ))
                .await?;
            }
            if is_founder {
                copy.update(&key, |_| Some(done.clone())).await?;
            }
        }
        Ok(())
    }
}
