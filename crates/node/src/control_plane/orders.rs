//! Answering a command's orders: how etcd's members are, a withdrawal, and single tasks.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::sleep;
use windlass_plan::roll::MemberState;
use windlass_spec::Revision;
use windlass_state::Prefix;
use windlass_state::documents::{self, Duty, Orders};

use super::certificates::AGENT_ETCD;
use super::etcd_client::{EtcdClient, Listed};
use super::withdrawal;
use crate::report::{Answer, MemberReport, Stage};
use crate::services::etcd::{self, EtcdCluster};
use crate::services::{Member, Node};
use crate::status::Status;
use crate::{paths, process};

const AT_REST: Duration = Duration::from_millis(500);
const IN_A_ROLL: Duration = Duration::from_millis(50);
/// Orders that are not renewed for this long are those of a command that was killed.
const LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Obeyer<'a> {
    status: &'a Status,
    state: &'a Prefix,
    node: &'a Node,
    member: &'a Member,
    etcd: Vec<(EtcdCluster, EtcdClient)>,
    has_withdrawn: Cell<bool>,
    last_task: RefCell<Option<(Revision, Result<String, String>)>>,
}

impl<'a> Obeyer<'a> {
    pub fn new(status: &'a Status, state: &'a Prefix, node: &'a Node, member: &'a Member) -> Result<Self> {
        let client = |cluster: &EtcdCluster| Ok((*cluster, EtcdClient::new(cluster.client_port, Vec::new())?));
        let etcd = etcd::clusters(node).iter().map(client).collect::<Result<_>>()?;
        Ok(Self { status, state, node, member, etcd, has_withdrawn: Cell::default(), last_task: RefCell::default() })
    }

    pub async fn run(&self, api: &kube::Client) -> ! {
        let (orders, current) = watch::channel(None);
        tokio::select! {
            never = self.answer(orders) => never,
            never = self.withdraw_on_order(current.clone(), api) => never,
            never = self.do_tasks(current) => never,
        }
    }

    async fn answer(&self, current: watch::Sender<Option<Orders>>) -> ! {
        let read = async || self.state.read(&documents::orders()).await.ok().flatten();
        // Those that are there at the start were meant for an earlier machine.
        let (mut seen, mut heard_at) = (read().await.map(|orders| orders.id), None::<Instant>);
        loop {
            sleep(if heard_at.is_some() { IN_A_ROLL } else { AT_REST }).await;
            let has_disk = etcd::MAIN.stamp_file(self.member).exists();
            self.status.edit(|report| report.has_lost_disk = report.stage == Stage::Running && !has_disk);
            if let Some(orders) = read().await.filter(|orders| Some(&orders.id) != seen.as_ref()) {
                (seen, heard_at) = (Some(orders.id.clone()), Some(Instant::now()));
                current.send_replace(Some(orders.clone()));
                // Read first, so that the members are as they were after the withdrawal and the task.
                let (has_withdrawn, task) = (self.has_withdrawn.get(), self.last_task.borrow().clone());
                let members = join_all(self.etcd.iter().map(|(cluster, client)| self.examine(*cluster, client))).await;
                let answer = Answer { orders: orders.id, members: members.into_iter().collect(), has_withdrawn, task };
                self.status.edit(|report| report.answer = Some(answer));
                self.status.answered.notify_one();
            } else if heard_at.take_if(|at| at.elapsed() > LIFETIME).is_some() {
                current.send_replace(None);
            }
        }
    }

    async fn examine(&self, cluster: EtcdCluster, client: &EtcdClient) -> (String, MemberReport) {
        let view = client.own_view().await.ok();
        let state = match &view {
            None if !client.is_listening().await => MemberState::Down,
            _ if !cluster.stamp_file(self.member).exists() => MemberState::DiskLost,
            Some((_, true)) => MemberState::Healthy,
            _ => MemberState::Lagging,
        };
        // One that has never started has no name yet, and one that is not ours still has a vote.
        let entry = |listed: &Listed| {
            let name = listed.peer_urls.iter().find_map(|url| cluster.member_of(url));
            (name.unwrap_or(&listed.id).to_owned(), !listed.is_learner)
        };
        (
            cluster.name.into(),
            MemberReport { state, listed: view.map(|(listed, _)| listed.iter().map(entry).collect()) },
        )
    }

    async fn withdraw_on_order(&self, mut current: watch::Receiver<Option<Orders>>, api: &kube::Client) -> ! {
        let is_meant = |orders: &Option<Orders>| {
            orders.as_ref().is_some_and(|orders| orders.withdrawn.as_ref() == Some(&self.member.name))
        };
        loop {
            let _ = current.wait_for(is_meant).await;
            let turn = self.status.membership.lock().await;
            withdrawal::leave(&self.node.name, self.etcd.iter().map(|(_, client)| client), api).await;
            self.has_withdrawn.set(true);
            let _ = current.wait_for(|orders| !is_meant(orders)).await;
            self.has_withdrawn.set(false);
            drop(turn);
            withdrawal::come_back(self.status).await;
        }
    }

    async fn do_tasks(&self, mut current: watch::Receiver<Option<Orders>>) -> ! {
        loop {
            let _ = current.changed().await;
            let task = current.borrow().as_ref().and_then(|orders| orders.task.clone());
            let last = self.last_task.borrow().as_ref().map(|(id, _)| id.clone());
            if let Some(task) = task.filter(|task| task.member == self.member.name && Some(&task.id) != last.as_ref()) {
                let outcome = match &task.duty {
                    Duty::Snapshot { id } => self.snapshot(id).await,
                    Duty::Expel { member } => self.expel(member).await.map(|()| String::new()),
                };
                self.last_task.replace(Some((task.id, outcome.map_err(|error| format!("{error:#}")))));
            }
        }
    }

    async fn expel(&self, member: &str) -> Result<()> {
        for (cluster, client) in &self.etcd {
            client.expel(&cluster.peer_url(member)).await?;
        }
        Ok(())
    }

    async fn snapshot(&self, id: &str) -> Result<String> {
        let file = paths::data("snapshot.db");
        let flags = [
            format!("--endpoints={}", etcd::MAIN.local_url()),
            format!("--cacert={}", paths::certificate("etcd-ca")),
            format!("--cert={}", paths::certificate(AGENT_ETCD)),
            format!("--key={}", paths::key(AGENT_ETCD)),
        ];
        let arguments: Vec<&str> = flags.iter().map(String::as_str).chain(["snapshot", "save", &file]).collect();
        let stored = async {
            process::run(&paths::program("etcdctl"), &arguments).await?;
            self.state.put_file(&documents::snapshot_file(id), Path::new(&file)).await?;
            Ok(windlass_assets::sha256_of_file(Path::new(&file))?)
        };
        let checksum = stored.await;
        let _ = std::fs::remove_file(&file);
        checksum
    }
}
