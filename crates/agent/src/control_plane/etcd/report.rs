//! What a member tells a command about itself, and the maintenance that a command can ask for.

use anyhow::Result;
use windlass_plan::etcd_maintenance::{Integrity, Maintenance};
use windlass_plan::roll::MemberState;
use windlass_protocol::{FailureCause, MemberReport, MemberStatus};

use super::client::{CORRUPT, ListedMember, NO_SPACE, alarms_in};
use super::member::LocalMember;
use crate::core::{BackgroundTask, KnownFailure, Status};

impl LocalMember<'_> {
    /// Checks the member now, for the answer to a command's request.
    pub async fn examine(&self) -> MemberReport {
        let view = self.client.local_view().await.ok();
        let state = match &view {
            None if !self.client.is_listening().await => MemberState::Down,
            // The stamp is a file that the agent writes on the disk before the member first starts.
            _ if !self
                .host
                .files()
                .exists(self.cluster.stamp_file(self.member)) =>
            {
                MemberState::DiskLost
            }
            Some(view) if !view.has_alarm => MemberState::Healthy,
            _ => MemberState::Lagging,
        };
        let entry = |listed: &ListedMember| (listed.name_in(self.cluster), !listed.is_learner);
        MemberReport {
            state,
            listed: view.map(|view| view.members.iter().map(entry).collect()),
        }
    }

    /// Puts the member's state into the node's report.
    pub async fn report(&self, status: &Status) {
        let name = self.cluster.name;
        let state = self.examine().await.state;
        let answer = self.client.status().await.unwrap_or_default();
        let member = MemberStatus {
            state,
            is_leader: !answer["leader"].is_null()
                && answer["leader"] == answer["header"]["member_id"],
            version: answer["version"].as_str().map(str::to_owned),
            bytes: answer["dbSize"]
                .as_str()
                .and_then(|bytes| bytes.parse().ok()),
            alarms: alarms_in(&answer)
                .into_iter()
                .map(|alarm| alarm.name)
                .collect(),
        };
        let has_corruption_alarm = member.alarms.iter().any(|alarm| alarm == CORRUPT);
        let integrity = match status.report().etcd_integrity.remove(name) {
            _ if state == MemberState::Healthy => Integrity::Sound,
            // Hashing reads the whole database, and under this alarm nothing changes it.
            Some(known @ Integrity::Alarmed { .. }) if has_corruption_alarm => known,
            _ => self.integrity().await,
        };
        let outcome = if integrity == Integrity::Unreadable {
            let message = "this member's database is corrupt, and etcd can't open it";
            Err(KnownFailure::new(FailureCause::CorruptMember, message).into())
        } else {
            Ok(())
        };
        status.record(BackgroundTask::Etcd(name), outcome);
        status.edit(|report| {
            report.etcd.insert(name.into(), member);
            report.etcd_integrity.insert(name.into(), integrity);
        });
    }

    /// Carries out a maintenance task, and returns its result. That is empty, except after a
    /// defragmentation, which returns the database's size as JSON.
    pub async fn maintain(&self, action: Maintenance) -> Result<String> {
        match action {
            Maintenance::Compact => self.client.compact().await?,
            Maintenance::Defragment => {
                return Ok(serde_json::to_string(&self.defragment_on_request().await?)?);
            }
            Maintenance::DisarmNoSpace => self.client.disarm(NO_SPACE).await?,
            Maintenance::ReplaceIfCorrupt => self.replace_if_corrupt().await?,
            Maintenance::DisarmCorrupt => self.disarm_corruption_alarm().await?,
        }
        Ok(String::new())
    }
}
