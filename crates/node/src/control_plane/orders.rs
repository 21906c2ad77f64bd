//! Telling how etcd's members are, and carrying out a command's orders: a withdrawal, and single tasks.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::sleep;
use windlass_plan::roll::MemberState;
use windlass_spec::Revision;
use windlass_state::Prefix;
use windlass_state::documents::{self, Duty, Orders};

use jiff::Timestamp;
use serde_json::Value;
use windlass_pki::Facts;

use super::backups::Keeper;
use super::etcd_client::{EtcdClient, Listed};
use super::withdrawal;
use crate::paths;
use crate::report::{Answer, MemberReport, MemberStatus, Stage};
use crate::services::etcd::{self, EtcdCluster};
use crate::services::{Member, Node};
use crate::status::Status;

const AT_REST: Duration = Duration::from_millis(500);
const IN_A_ROLL: Duration = Duration::from_millis(50);
const WATCH_EVERY: Duration = Duration::from_secs(2);
const SCHEDULE_EVERY: Duration = Duration::from_secs(5);
/// Orders that are not renewed for this long are those of a command that was killed.
const LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Obeyer<'a> {
    status: &'a Status,
    state: &'a Prefix,
    node: &'a Node,
    member: &'a Member,
    keeper: Keeper<'a>,
    etcd: Vec<(EtcdCluster, EtcdClient)>,
    has_withdrawn: Cell<bool>,
    last_task: RefCell<Option<(Revision, Result<String, String>)>>,
}

impl<'a> Obeyer<'a> {
    pub fn new(status: &'a Status, keeper: Keeper<'a>, member: &'a Member) -> Result<Self> {
        let Keeper { state, node, .. } = keeper;
        let client = |cluster: &EtcdCluster| Ok((*cluster, EtcdClient::new(cluster.client_port, Vec::new())?));
        let etcd = etcd::clusters(node).iter().map(client).collect::<Result<_>>()?;
        Ok(Self {
            status,
            state,
            node,
            member,
            keeper,
            etcd,
            has_withdrawn: Cell::default(),
            last_task: RefCell::default(),
        })
    }

    pub async fn run(&self, api: &kube::Client) -> ! {
        let (orders, current) = watch::channel(None);
        tokio::select! {
            never = self.answer(orders) => never,
            never = self.withdraw_on_order(current.clone(), api) => never,
            never = self.do_tasks(current) => never,
            never = self.watch_members() => never,
        }
    }

    async fn answer(&self, current: watch::Sender<Option<Orders>>) -> ! {
        let read = async || self.state.read(&documents::orders()).await.ok().flatten();
        // Those that are there at the start were meant for an earlier machine.
        let (mut seen, mut heard_at) = (read().await.map(|orders| orders.id), None::<Instant>);
        loop {
            sleep(self.state.pace(if heard_at.is_some() { IN_A_ROLL } else { AT_REST })).await;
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
            withdrawal::leave(self.node, self.etcd.iter().map(|(_, client)| client), api).await;
            self.has_withdrawn.set(true);
            let _ = current.wait_for(|orders| !is_meant(orders)).await;
            self.has_withdrawn.set(false);
            drop(turn);
            withdrawal::come_back(self.status, self.node).await;
        }
    }

    async fn do_tasks(&self, mut current: watch::Receiver<Option<Orders>>) -> ! {
        loop {
            let _ = current.changed().await;
            let task = current.borrow().as_ref().and_then(|orders| orders.task.clone());
            let last = self.last_task.borrow().as_ref().map(|(id, _)| id.clone());
            if let Some(task) = task.filter(|task| task.member == self.member.name && Some(&task.id) != last.as_ref()) {
                let outcome = match &task.duty {
                    Duty::Backup { reason } => self.keeper.take(*reason).await,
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

    /// Keeps the members' state in the report, and has the leader keep to the schedule of backups.
    async fn watch_members(&self) -> ! {
        let since =
            Facts::from_pem(&crate::files::read(paths::certificate("ca")).unwrap_or_default()).map(|ca| ca.validity);
        let since = since.map_or(Timestamp::now(), |ca| ca.not_after - ca.lifetime());
        let schedule = async {
            loop {
                sleep(SCHEDULE_EVERY).await;
                let report = self.status.report();
                let leads =
                    report.stage == Stage::Running && report.etcd.get(etcd::MAIN.name).is_some_and(|own| own.is_leader);
                self.status.duty("backups", if leads { self.keeper.keep_to_schedule(since).await } else { Ok(()) });
            }
        };
        let watch = async {
            loop {
                for (cluster, client) in &self.etcd {
                    let ((name, MemberReport { state, .. }), status) =
                        (self.examine(*cluster, client).await, client.status().await.unwrap_or_default());
                    let alarm = |text: &Value| Some(text.as_str()?.split_once("alarm:")?.1.trim().to_owned());
                    let member = MemberStatus {
                        state,
                        is_leader: !status["leader"].is_null() && status["leader"] == status["header"]["member_id"],
                        version: status["version"].as_str().map(str::to_owned),
                        bytes: status["dbSize"].as_str().and_then(|bytes| bytes.parse().ok()),
                        alarms: status["errors"].as_array().into_iter().flatten().filter_map(alarm).collect(),
                    };
                    self.status.edit(|report| drop(report.etcd.insert(name, member)));
                }
                sleep(WATCH_EVERY).await;
            }
        };
        tokio::select! { never = schedule => never, never = watch => never }
    }
}
