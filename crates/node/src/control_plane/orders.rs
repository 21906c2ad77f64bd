//! Telling how etcd's members are, and carrying out a command's orders: a withdrawal, and single tasks.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures::future::{join_all, select_all};
use tokio::sync::watch;
use tokio::time::sleep;
use windlass_plan::etcd_maintenance::{Integrity, Maintenance};
use windlass_plan::roll::MemberState;
use windlass_spec::Revision;
use windlass_state::Prefix;
use windlass_state::documents::{self, Duty, Orders, audit};

use super::audit_log::AuditLog;
use super::backup_timer::BackupTimer;
use super::backups::Keeper;
use super::corruption::IntegrityCheck;
use super::defragmentation::Defragmenter;
use super::etcd_client::{CORRUPT, EtcdClient, Listed, NO_SPACE, alarms_in};
use super::withdrawal;
use crate::paths;
use crate::report::{Answer, MemberReport, MemberStatus, Stage};
use crate::services::etcd::{self, EtcdCluster};
use crate::services::{Member, Node, Service};
use crate::status::Status;

const AT_REST: Duration = Duration::from_millis(500);
const IN_A_ROLL: Duration = Duration::from_millis(50);
const WATCH_EVERY: Duration = Duration::from_secs(2);
const SCHEDULE_EVERY: Duration = Duration::from_secs(5);
/// How late a control plane may learn of a backup that another has taken.
const LOOK_FOR_BACKUPS_EVERY: Duration = Duration::from_secs(60);
/// Orders that are not renewed for this long are those of a command that was killed.
const LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Obeyer<'a> {
    status: &'a Status,
    state: &'a Prefix,
    node: &'a Node,
    member: &'a Member,
    keeper: Keeper<'a>,
    backup_timer: BackupTimer,
    pub audit_log: AuditLog,
    etcd: Vec<(EtcdCluster, EtcdClient)>,
    has_withdrawn: Cell<bool>,
    last_task: RefCell<Option<(Revision, Result<String, String>)>>,
}

impl<'a> Obeyer<'a> {
    pub fn new(status: &'a Status, keeper: Keeper<'a>, member: &'a Member) -> Result<Self> {
        let Keeper { state, node, .. } = keeper;
        let client = |cluster: &EtcdCluster| {
            Ok((*cluster, EtcdClient::new(cluster.client_port, Vec::new())?))
        };
        let etcd = etcd::clusters(node)
            .iter()
            .map(client)
            .collect::<Result<_>>()?;
        let api_server = node.component(Service::ApiServer);
        let audit_log = AuditLog::new(
            api_server
                .flag("audit-log-path")
                .unwrap_or(paths::AUDIT_LOG),
            paths::data("audit-cursor.json").into(),
            audit::folder(keeper.backups, keeper.cluster_id),
            &member.name,
        );
        Ok(Self {
            status,
            state,
            node,
            member,
            keeper,
            backup_timer: BackupTimer::load(
                member.disk.join(etcd::MAIN.name).join("backup-timer.json"),
            ),
            audit_log,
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
            never = self.do_tasks(current.clone()) => never,
            never = self.watch_members() => never,
            never = self.keep_backup_schedule() => never,
            never = self.keep_defragmenting(current) => never,
            never = self.audit_log.keep_copying(self.status) => never,
        }
    }

    async fn answer(&self, current: watch::Sender<Option<Orders>>) -> ! {
        let read = async || self.state.read(&documents::orders()).await.ok().flatten();
        // Those that are there at the start were meant for an earlier machine.
        let mut seen = loop {
            match self.state.read(&documents::orders()).await {
                Ok(orders) => break orders.map(|orders| orders.id),
                Err(windlass_state::Error::Damaged { .. }) => break None,
                // Taking a failed read for "no orders" would have the next read obey the old ones.
                Err(_) => sleep(self.state.pace(AT_REST)).await,
            }
        };
        let mut heard_at = None::<Instant>;
        loop {
            sleep(self.state.pace(if heard_at.is_some() {
                IN_A_ROLL
            } else {
                AT_REST
            }))
            .await;
            let has_disk = etcd::MAIN.stamp_file(self.member).exists();
            self.status
                .edit(|report| report.has_lost_disk = report.stage == Stage::Running && !has_disk);
            if let Some(orders) = read()
                .await
                .filter(|orders| Some(&orders.id) != seen.as_ref())
            {
                (seen, heard_at) = (Some(orders.id.clone()), Some(Instant::now()));
                current.send_replace(Some(orders.clone()));
                // A roll with --cloudonly terminates the machine without a withdrawal.
                self.audit_log.copy_soon();
                // Read first, so that the members are as they were after the withdrawal and the task.
                let (has_withdrawn, task) =
                    (self.has_withdrawn.get(), self.last_task.borrow().clone());
                let members = join_all(
                    self.etcd
                        .iter()
                        .map(|(cluster, client)| self.examine(*cluster, client)),
                )
                .await;
                let is_backup = orders
                    .task
                    .as_ref()
                    .is_some_and(|task| matches!(task.duty, Duty::Backup { .. }));
                let task_progress = if is_backup { self.keeper.progress() } else { 0 };
                let answer = Answer {
                    orders: orders.id,
                    members: members.into_iter().collect(),
                    has_withdrawn,
                    task,
                    task_progress,
                };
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
        let entry = |listed: &Listed| (listed.name_in(cluster), !listed.is_learner);
        (
            cluster.name.into(),
            MemberReport {
                state,
                listed: view.map(|(listed, _)| listed.iter().map(entry).collect()),
            },
        )
    }

    async fn withdraw_on_order(
        &self,
        mut current: watch::Receiver<Option<Orders>>,
        api: &kube::Client,
    ) -> ! {
        let is_meant = |orders: &Option<Orders>| {
            orders
                .as_ref()
                .is_some_and(|orders| orders.withdrawn.as_ref() == Some(&self.member.name))
        };
        loop {
            let _ = current.wait_for(is_meant).await;
            let turn = self.status.membership.lock().await;
            withdrawal::leave(self.node, self.etcd.iter().map(|(_, client)| client), api).await;
            // The API server has stopped, so this gets its last lines before the machine may be terminated.
            if let Err(error) = self.audit_log.copy().await {
                eprintln!("{error:#}");
            }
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
            let task = current
                .borrow()
                .as_ref()
                .and_then(|orders| orders.task.clone());
            let last = self.last_task.borrow().as_ref().map(|(id, _)| id.clone());
            if let Some(task) = task
                .filter(|task| task.member == self.member.name && Some(&task.id) != last.as_ref())
            {
                let outcome = match &task.duty {
                    Duty::Backup { reason } => self.keeper.take(*reason, &self.backup_timer).await,
                    Duty::Expel { member } => self.expel(member).await.map(|()| String::new()),
                    Duty::MaintainEtcd { cluster, action } => self.maintain(cluster, *action).await,
                };
                self.last_task.replace(Some((
                    task.id,
                    outcome.map_err(|error| format!("{error:#}")),
                )));
            }
        }
    }

    async fn expel(&self, member: &str) -> Result<()> {
        for (cluster, client) in &self.etcd {
            client.expel(&cluster.peer_url(member)).await?;
        }
        Ok(())
    }

    async fn maintain(&self, cluster_name: &str, action: Maintenance) -> Result<String> {
        let cluster = etcd::clusters(self.node)
            .iter()
            .find(|cluster| cluster.name == cluster_name);
        let cluster =
            *cluster.with_context(|| format!("it has no member of etcd {cluster_name}"))?;
        let member = self.member;
        let peers = documents::require_published(self.state)
            .await?
            .pins
            .into_keys();
        let client = &EtcdClient::new(
            cluster.client_port,
            peers.filter(|name| *name != member.name).collect(),
        )?;
        match action {
            Maintenance::Compact => client.compact().await?,
            Maintenance::Defragment => {
                return Ok(serde_json::to_string(
                    &Defragmenter {
                        cluster,
                        member,
                        client,
                    }
                    .on_order()
                    .await?,
                )?);
            }
            Maintenance::DisarmNoSpace => client.disarm(NO_SPACE).await?,
            Maintenance::ReplaceIfCorrupt => {
                IntegrityCheck {
                    cluster,
                    member,
                    client,
                }
                .replace_if_corrupt()
                .await?
            }
            Maintenance::DisarmCorrupt => {
                IntegrityCheck {
                    cluster,
                    member,
                    client,
                }
                .disarm()
                .await?
            }
        }
        Ok(String::new())
    }

    async fn keep_defragmenting(&self, current: watch::Receiver<Option<Orders>>) -> ! {
        let is_busy = || current.borrow().is_some() || self.status.report().stage != Stage::Running;
        let defragmenters: Vec<Defragmenter> = (self.etcd.iter())
            .map(|(cluster, client)| Defragmenter {
                cluster: *cluster,
                member: self.member,
                client,
            })
            .collect();
        select_all(
            defragmenters
                .iter()
                .map(|defragmenter| Box::pin(defragmenter.keep_to_schedule(is_busy))),
        )
        .await
        .0
    }

    /// Only the control plane that leads etcd takes scheduled backups.
    async fn keep_backup_schedule(&self) -> ! {
        let mut looked_at: Option<Instant> = None;
        loop {
            sleep(SCHEDULE_EVERY).await;
            if looked_at.is_none_or(|at| at.elapsed() >= LOOK_FOR_BACKUPS_EVERY) {
                looked_at = Some(Instant::now());
                // The leader reports a store that fails, once a backup is due.
                let _ = self.keeper.look_for_new_backups(&self.backup_timer).await;
            }
            let report = self.status.report();
            let may_take = |main: &MemberStatus| {
                main.is_leader && !main.alarms.iter().any(|alarm| alarm == CORRUPT)
            };
            let takes = report.stage == Stage::Running
                && report.etcd.get(etcd::MAIN.name).is_some_and(may_take);
            let outcome = if takes {
                self.keeper.keep_to_schedule(&self.backup_timer).await
            } else {
                Ok(())
            };
            self.status.duty("backups", outcome);
        }
    }

    /// Keeps the members' state in the report.
    async fn watch_members(&self) -> ! {
        loop {
            for (cluster, client) in &self.etcd {
                self.report_member(*cluster, client).await;
            }
            sleep(WATCH_EVERY).await;
        }
    }

    async fn report_member(&self, cluster: EtcdCluster, client: &EtcdClient) {
        let (name, MemberReport { state, .. }) = self.examine(cluster, client).await;
        let status = client.status().await.unwrap_or_default();
        let member = MemberStatus {
            state,
            is_leader: !status["leader"].is_null()
                && status["leader"] == status["header"]["member_id"],
            version: status["version"].as_str().map(str::to_owned),
            bytes: status["dbSize"]
                .as_str()
                .and_then(|bytes| bytes.parse().ok()),
            alarms: alarms_in(&status)
                .into_iter()
                .map(|alarm| alarm.name)
                .collect(),
        };
        let integrity = match self.status.report().etcd_integrity.remove(&name) {
            _ if state == MemberState::Healthy => Integrity::Sound,
            // Hashing reads the whole database, and under this alarm nothing changes it.
            Some(Integrity::Alarmed { hash, is_named })
                if member.alarms.iter().any(|alarm| alarm == CORRUPT) =>
            {
                Integrity::Alarmed { hash, is_named }
            }
            _ => {
                IntegrityCheck {
                    cluster,
                    member: self.member,
                    client,
                }
                .of_this_member()
                .await
            }
        };
        let damage = anyhow!("the member's database is corrupt, and etcd can't open it");
        self.status.duty(
            &format!("etcd {name}"),
            if integrity == Integrity::Unreadable {
                Err(damage)
            } else {
                Ok(())
            },
        );
        self.status.edit(|report| {
            report.etcd.insert(name.clone(), member);
            report.etcd_integrity.insert(name, integrity);
        });
    }
}
