//! Starting this control plane's etcd member, as [`next_start`] decides.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use windlass_plan::etcd::{Disk, Phase, Record, Stamp, Start, next_start};
use windlass_spec::ClusterId;
use windlass_state::{Prefix, documents};

use super::etcd_client::{EtcdClient, Listed};
use crate::agent::start;
use crate::files::{self, File};
use crate::services::etcd::{ENVIRONMENT, data_folder, member_of, peer_url};
use crate::services::{Member, Service};
use crate::status::Status;
use crate::{health, systemd};

/// Returns once the member is a healthy voter, and the state says that the cluster is initialised.
pub(crate) async fn run(status: &Status, state: &Prefix, cluster_id: &ClusterId, member: &Member) -> Result<()> {
    let pins = state.require(&documents::publication()).await?.pins;
    let client = EtcdClient::new(pins.keys().filter(|name| **name != member.name).cloned().collect())?;
    let disk = inspect(member)?;
    let (decision, record) = status.until(async || decide(state, cluster_id, member, pins.len(), &disk).await).await;
    let stamp = Stamp {
        cluster_id: cluster_id.to_string(),
        member: member.name.clone(),
        epoch: record.epoch,
        has_served: false,
    };
    let alone = [member.name.clone()];
    let write_environment =
        |cluster_state, members: &[String]| write_environment(&stamp, cluster_state, members, pins.len() == 1);
    match decision {
        Start::Resume => write_environment("existing", &alone)?,
        Start::Initialize => {
            prepare_blank(member, &stamp).await?;
            write_environment("new", &alone)?;
        }
        Start::Join => {
            prepare_blank(member, &stamp).await?;
            let members =
                status.until(async || become_learner(&client, member).await.context("the etcd disk is blank")).await;
            write_environment("existing", &members)?;
        }
        Start::Refuse(reason) | Start::Wait(reason) => bail!("{reason}"),
        Start::Claim => bail!("the initialisation of etcd is not claimed"),
    }
    start(status, &[Service::Etcd]).await?;
    let http = health::client()?;
    status.until(async || client.promote_self().await.and(health::probe(&http, Service::Etcd).await)).await;

    // From now on, a restart by systemd on an emptied disk fails, rather than start an empty cluster.
    write_environment("existing", &alone)?;
    files::keep(stamp_path(member), &windlass_state::encode(&Stamp { has_served: true, ..stamp.clone() }))?;
    let done = |record: Option<Record>| {
        record
            .filter(|record| record.phase != Phase::Initialized)
            .map(|record| Record { phase: Phase::Initialized, ..record })
    };
    Ok(state.update(&documents::etcd(), done).await?)
}

/// Fails while the member must wait, as it must while the store can't be read.
async fn decide(
    state: &Prefix,
    id: &ClusterId,
    member: &Member,
    members: usize,
    disk: &Disk,
) -> Result<(Start, Record)> {
    loop {
        let stored = state.read_versioned(&documents::etcd()).await?;
        let decision =
            next_start(id.as_str(), &member.name, members, stored.as_ref().map(|stored| &stored.value), disk);
        match (decision, stored) {
            (Start::Wait(reason), _) => bail!("{reason}"),
            (Start::Claim, Some(stored)) => {
                let claimed = Record { phase: Phase::Claimed { member: member.name.clone() }, ..stored.value };
                state.write(&documents::etcd(), &claimed, Some(&stored.version)).await?;
            }
            (decision, stored) => return Ok((decision, stored.context("the state has no record of etcd")?.value)),
        }
    }
}

fn stamp_path(member: &Member) -> PathBuf {
    member.disk.join("stamp.json")
}

fn inspect(member: &Member) -> Result<Disk> {
    let log = data_folder(member).join("member/wal");
    let unreadable = |path: &Path| format!("can't read the etcd disk at {}", path.display());
    fs::read_dir(&member.disk).with_context(|| unreadable(&member.disk))?;
    match fs::read_dir(&log) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Disk::Blank),
        Err(error) => Err(error).with_context(|| unreadable(&log)),
        Ok(_) if stamp_path(member).exists() => Ok(Disk::Data(Some(files::read_document(stamp_path(member))?))),
        Ok(_) => Ok(Disk::Data(None)),
    }
}

/// Files without a write-ahead log can't start a member, but a person may still get data out of them, so they are kept.
async fn prepare_blank(member: &Member, stamp: &Stamp) -> Result<()> {
    systemd::systemctl("stop", &[Service::Etcd.name()]).await?;
    let data = data_folder(member);
    if data.exists() {
        let aside = member.disk.join(format!("set-aside-{}", jiff::Timestamp::now().as_millisecond()));
        fs::rename(&data, aside).with_context(|| format!("can't set {} aside", data.display()))?;
    }
    files::keep(stamp_path(member), &windlass_state::encode(stamp))
}

/// Takes the place of any earlier member of this name, whose votes a blank disk has forgotten. Returns all members' names.
async fn become_learner(client: &EtcdClient, member: &Member) -> Result<Vec<String>> {
    let url = peer_url(&member.name);
    let mut members = client.members().await?;
    match members.iter().find(|listed| listed.peer_urls.contains(&url)) {
        Some(Listed { is_learner: true, name, .. }) if name.is_empty() => {}
        earlier => {
            if let Some(earlier) = earlier {
                client.remove(&earlier.id).await?;
            }
            members = client.add_learner(&url).await?;
        }
    }
    let urls = members.iter().flat_map(|listed| &listed.peer_urls);
    urls.map(|url| member_of(url).map(str::to_owned).with_context(|| format!("{url} is not a member of ours")))
        .collect()
}

fn write_environment(stamp: &Stamp, cluster_state: &str, members: &[String], is_only: bool) -> Result<()> {
    let members: Vec<String> = members.iter().map(|member| format!("{member}={}", peer_url(member))).collect();
    let mut text = format!(
        "ETCD_INITIAL_CLUSTER={}\nETCD_INITIAL_CLUSTER_STATE={cluster_state}\nETCD_INITIAL_CLUSTER_TOKEN={}-{}\n",
        members.join(","),
        stamp.cluster_id,
        stamp.epoch,
    );
    if is_only {
        // It has nobody to wait for, and would still sit out an election time-out of up to a second.
        text += "ETCD_HEARTBEAT_INTERVAL=50\nETCD_ELECTION_TIMEOUT=250\n";
    }
    File::new(ENVIRONMENT, text).write().map(drop)
}
