//! Starting one of this control plane's etcd members, as [`next_start`] decides.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use windlass_plan::etcd::{Disk, Phase, Record, Stamp, Start, next_start};
use windlass_spec::ClusterId;
use windlass_state::Prefix;
use windlass_state::documents::{self, backups};

use super::defragmentation::Defragmenter;
use super::etcd_client::{EtcdClient, LOCAL, Listed};
use crate::agent::start;
use crate::files::{self, File};
use crate::report::Stage;
use crate::services::etcd::EtcdCluster;
use crate::services::{Member, Node};
use crate::status::Status;
use crate::{health, paths, snapshot, systemd};

/// Of API servers and controllers that are gone. Services would send to the first, and the others would hold up their successors.
const STALE_LEASES: [&str; 4] = [
    "/registry/masterleases/",
    "/registry/leases/kube-system/apiserver-",
    "/registry/leases/kube-system/kube-controller-manager",
    "/registry/leases/kube-system/kube-scheduler",
];

/// An only member has nobody to wait for, and would still sit out an election time-out of up to a second.
const LONE_TIMING: [(&str, u32); 2] = [
    ("ETCD_HEARTBEAT_INTERVAL", 50),
    ("ETCD_ELECTION_TIMEOUT", 250),
];

pub(crate) struct Starter<'a> {
    pub state: &'a Prefix,
    pub backups: &'a Prefix,
    pub cluster_id: &'a ClusterId,
    pub node: &'a Node,
    pub member: &'a Member,
    pub cluster: EtcdCluster,
}

async fn in_turn<T>(status: &Status, change: impl Future<Output = T>) -> T {
    let _turn = status.membership.lock().await;
    change.await
}

/// Stops the member, and leaves its disk blank. A person may still get data out of the files, so they are kept.
pub(super) async fn set_files_aside(cluster: EtcdCluster, member: &Member) -> Result<()> {
    systemd::systemctl("stop", &[cluster.service.name()]).await?;
    let data = cluster.data_folder(member);
    if data.exists() {
        let aside = data.with_file_name(format!(
            "set-aside-{}",
            jiff::Timestamp::now().as_millisecond()
        ));
        fs::rename(&data, aside).with_context(|| format!("can't set {} aside", data.display()))?;
    }
    Ok(())
}

impl Starter<'_> {
    /// Returns once the member is a healthy voter, and the state says that the cluster is initialised.
    pub async fn run(self, status: &Status) -> Result<()> {
        let Self {
            state,
            member,
            cluster,
            ..
        } = self;
        let pins = documents::require_published(state).await?.pins;
        let client = EtcdClient::new(
            cluster.client_port,
            pins.keys()
                .filter(|name| **name != member.name)
                .cloned()
                .collect(),
        )?;
        let disk = self.inspect()?;
        let (decision, record) = status
            .until(async || self.decide(pins.len(), &disk).await)
            .await;
        let stamp = Stamp {
            cluster_id: self.cluster_id.to_string(),
            member: member.name.clone(),
            epoch: record.epoch,
            has_served: false,
        };
        let alone = [member.name.clone()];
        let given = self.node.component(cluster.service).environment;
        let is_timed_alone = pins.len() == 1
            && !LONE_TIMING
                .iter()
                .any(|(name, _)| given.contains_key(*name));
        status.edit(|report| report.is_timed_alone |= is_timed_alone);
        let write_environment = |cluster_state, members: &[String]| {
            self.write_environment(&stamp, cluster_state, members, is_timed_alone)
        };
        match &decision {
            Start::Resume => {
                // A host outlives the timing that its member started with.
                if write_environment("existing", &alone)? && self.node.config.is_in_place {
                    systemd::systemctl("try-restart", &[cluster.service.name()]).await?;
                }
            }
            Start::Initialize => {
                self.prepare_blank(&stamp).await?;
                if let Some(id) = &record.backup {
                    self.restore(id, &stamp)
                        .await
                        .with_context(|| format!("can't restore backup {id}"))?;
                }
                write_environment("new", &alone)?;
            }
            Start::Join => {
                self.prepare_blank(&stamp).await?;
                let members = status
                    .until(async || {
                        in_turn(status, self.become_learner(&client))
                            .await
                            .context("the etcd disk is blank")
                    })
                    .await;
                write_environment("existing", &members)?;
            }
            Start::Refuse(reason) | Start::Wait(reason) => bail!("{reason}"),
            Start::Claim => bail!("the initialisation of etcd is not claimed"),
        }
        start(status, &[cluster.service]).await?;
        if decision == Start::Initialize && record.backup.is_some() {
            status
                .until(async || {
                    client
                        .read_through(LOCAL)
                        .await
                        .context("the restored etcd is starting")
                })
                .await;
            // Tried again by itself, since each new attempt of the whole start would set another copy of the files aside.
            status
                .stage(Stage::Etcd, async || {
                    self.prepare_restored_data(&client).await
                })
                .await;
        }
        let http = health::client()?;
        status
            .until(async || {
                in_turn(status, client.promote_self())
                    .await
                    .and(health::probe(&http, cluster.service).await)
            })
            .await;

        // From now on, a restart by systemd on an emptied disk fails, rather than start an empty cluster.
        write_environment("existing", &alone)?;
        files::keep(
            self.stamp_path(),
            &windlass_state::encode(&Stamp {
                has_served: true,
                ..stamp.clone()
            }),
        )?;
        let done = |record: Option<Record>| {
            record
                .filter(|record| record.phase != Phase::Initialized)
                .map(|record| Record {
                    phase: Phase::Initialized,
                    ..record
                })
        };
        Ok(state.update(&documents::etcd(cluster.name), done).await?)
    }

    async fn restore(&self, id: &str, stamp: &Stamp) -> Result<()> {
        std::fs::create_dir_all(paths::DATA)?;
        let (backup, spare) = (
            self.backups.require(&backups::record(id)).await?,
            tempfile::NamedTempFile::new_in(paths::DATA)?,
        );
        let file = self
            .backups
            .fetch_file(&backups::file(id), spare.path())
            .await?;
        // Off this thread, which must go on reporting.
        let path = file.clone();
        let found =
            tokio::task::spawn_blocking(move || windlass_assets::sha256_of_file(&path)).await??;
        ensure!(found == backup.sha256, "its checksum is wrong");
        let (name, url) = (&self.member.name, self.cluster.peer_url(&self.member.name));
        let flags = [
            format!("--name={name}"),
            format!(
                "--data-dir={}",
                self.cluster.data_folder(self.member).display()
            ),
            format!("--initial-cluster={name}={url}"),
            format!("--initial-advertise-peer-urls={url}"),
            format!("--initial-cluster-token={}", self.token(stamp)),
        ];
        snapshot::restore(
            Path::new(&paths::program("etcd")),
            &file,
            stamp.epoch,
            &flags,
        )
        .await
    }

    async fn prepare_restored_data(&self, client: &EtcdClient) -> Result<()> {
        for prefix in STALE_LEASES {
            client.delete_all(prefix).await?;
        }
        Defragmenter {
            cluster: self.cluster,
            member: self.member,
            client,
        }
        .after_restore()
        .await
    }

    /// Members of different epochs must never take each other for peers.
    fn token(&self, stamp: &Stamp) -> String {
        format!("{}-{}-{}", stamp.cluster_id, self.cluster.name, stamp.epoch)
    }

    /// Fails while the member must wait, as it must while the store can't be read.
    async fn decide(&self, members: usize, disk: &Disk) -> Result<(Start, Record)> {
        let (key, name) = (documents::etcd(self.cluster.name), &self.member.name);
        loop {
            let stored = self.state.read_versioned(&key).await?;
            match (
                next_start(
                    self.cluster_id.as_str(),
                    name,
                    members,
                    stored.as_ref().map(|stored| &stored.value),
                    disk,
                ),
                stored,
            ) {
                (Start::Wait(reason), _) => bail!("{reason}"),
                (Start::Claim, Some(stored)) => {
                    let claimed = Record {
                        phase: Phase::Claimed {
                            member: name.clone(),
                        },
                        ..stored.value
                    };
                    self.state
                        .write(&key, &claimed, Some(&stored.version))
                        .await?;
                }
                (decision, stored) => {
                    return Ok((
                        decision,
                        stored.context("the state has no record of etcd")?.value,
                    ));
                }
            }
        }
    }

    fn stamp_path(&self) -> PathBuf {
        self.cluster.stamp_file(self.member)
    }

    fn inspect(&self) -> Result<Disk> {
        let log = self.cluster.data_folder(self.member).join("member/wal");
        let unreadable = |path: &Path| format!("can't read the etcd disk at {}", path.display());
        fs::read_dir(&self.member.disk).with_context(|| unreadable(&self.member.disk))?;
        match fs::read_dir(&log) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Disk::Blank),
            Err(error) => Err(error).with_context(|| unreadable(&log)),
            Ok(_) if self.stamp_path().exists() => {
                Ok(Disk::Data(Some(files::read_document(self.stamp_path())?)))
            }
            Ok(_) => Ok(Disk::Data(None)),
        }
    }

    async fn prepare_blank(&self, stamp: &Stamp) -> Result<()> {
        set_files_aside(self.cluster, self.member).await?;
        files::keep(self.stamp_path(), &windlass_state::encode(stamp))
    }

    /// Takes the place of any earlier member of this name, whose votes a blank disk has forgotten. Returns all members' names.
    async fn become_learner(&self, client: &EtcdClient) -> Result<Vec<String>> {
        let url = self.cluster.peer_url(&self.member.name);
        let mut members = client.members().await?;
        match members
            .iter()
            .find(|listed| listed.peer_urls.contains(&url))
        {
            Some(Listed {
                is_learner: true,
                name,
                ..
            }) if name.is_empty() => {}
            earlier => {
                if let Some(earlier) = earlier {
                    client.remove(&earlier.id).await?;
                }
                members = client.add_learner(&url).await?;
            }
        }
        let urls = members.iter().flat_map(|listed| &listed.peer_urls);
        urls.map(|url| {
            self.cluster
                .member_of(url)
                .map(str::to_owned)
                .with_context(|| format!("{url} is not a member of ours"))
        })
        .collect()
    }

    fn write_environment(
        &self,
        stamp: &Stamp,
        cluster_state: &str,
        members: &[String],
        is_timed_alone: bool,
    ) -> Result<bool> {
        let members: Vec<String> = members
            .iter()
            .map(|member| format!("{member}={}", self.cluster.peer_url(member)))
            .collect();
        let mut text = format!(
            "ETCD_INITIAL_CLUSTER={}\nETCD_INITIAL_CLUSTER_STATE={cluster_state}\nETCD_INITIAL_CLUSTER_TOKEN={}\n",
            members.join(","),
            self.token(stamp),
        );
        if is_timed_alone {
            text.extend(LONE_TIMING.map(|(name, milliseconds)| format!("{name}={milliseconds}\n")));
        }
        File::new(self.cluster.environment_file(), text).write()
    }
}
