//! Finding out whether this control plane's etcd member is corrupt, and replacing it on request.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use windlass_plan::etcd_maintenance::{Integrity, Repair, all_hold_the_same_data, plan_repair};

use super::client::{CORRUPT, LOCAL, alarms_in};
use super::member::LocalMember;
use crate::host::{UnitAction, UnitPhase};
use crate::services::AGENT_SERVICE;
use crate::services::etcd::host_name;

/// What etcd 3.4 to 3.6 say when they exit because of their database, their snapshots or their
/// write-ahead log. An exit over an inconsistency with its peers is no sign, because the peer may
/// be the corrupt one.
const SIGNS_OF_DAMAGE: [&str; 12] = [
    "failed to open database",
    "go.etcd.io/bbolt",
    "of the backend is missing",
    "failed to recover v3 backend from snapshot",
    "does not match with snapshot",
    "failed to unmarshal",
    "Was the raft log corrupted",
    "failed to read WAL",
    "failed to repair WAL",
    "wal: ",
    "walpb: ",
    "proto: ",
];
/// With these the files may be intact, and a new member would fail in the same way.
const SIGNS_OF_OTHER_CAUSES: [&str; 4] = [
    "no space left on device",
    "read-only file system",
    "permission denied",
    "cannot allocate memory",
];
/// systemd logs this each time that etcd has exited.
const EXIT_MARK: &str = "Main process exited";
/// How many of etcd's last runs are searched in the journal. One is not enough: on a busy machine
/// systemd's [`EXIT_MARK`] can come before etcd's last lines, which then seem to be the next run's.
const EXITS_TO_READ: u32 = 3;

impl LocalMember<'_> {
    /// Finds out whether this machine's member is sound, has the corruption alarm, or can't open
    /// its files.
    pub async fn integrity(&self) -> Integrity {
        match self.integrity_at(LOCAL).await {
            Ok(integrity) => integrity,
            Err(_) if self.exits_with_damaged_files().await.unwrap_or(false) => {
                Integrity::Unreadable
            }
            Err(_) => Integrity::Unknown,
        }
    }

    /// Returns the integrity of the member at `host`. Fails if that member does not answer at all.
    async fn integrity_at(&self, host: &str) -> Result<Integrity> {
        let status = self.client.status_of(host).await?;
        let ids = alarms_in(&status)
            .into_iter()
            .filter(|alarm| alarm.name == CORRUPT)
            .map(|alarm| alarm.member_id);
        let named_ids: Vec<String> = ids.collect();
        let integrity = if named_ids.is_empty() {
            self.client
                .read_through(host)
                .await
                .map(|()| Integrity::Sound)
        } else {
            let is_named = named_ids
                .iter()
                .any(|id| status["header"]["member_id"] == **id);
            self.client
                .hash_of(host)
                .await
                .map(|hash| Integrity::Alarmed { hash, is_named })
        };
        Ok(integrity.unwrap_or_default())
    }

    async fn exits_with_damaged_files(&self) -> Result<bool> {
        let unit = self.cluster.service.name();
        // Stopping the unit and starting it again resets the count, so a new member is not judged
        // by its predecessor's log.
        let states = self.host.services().states(&[unit]).await?;
        let Some(exits) = states
            .iter()
            .find(|state| state.restarts > 0 && state.phase != UnitPhase::Stopped)
            .map(|state| state.restarts)
        else {
            return Ok(false);
        };
        // A panic prints the stack of every goroutine, after the line that says why.
        let journal = self.host.services().log(unit, 3000).await?;
        Ok(last_exits_show_damage(&journal, exits.min(EXITS_TO_READ)))
    }

    /// Asks each voter for its integrity now, since the reports that the command relied on may be
    /// old.
    async fn integrity_of_voters(&self) -> Result<BTreeMap<String, Integrity>> {
        let mut voters = BTreeMap::new();
        for name in self.client.voters(self.cluster).await? {
            let integrity = if name == self.member.name {
                self.integrity().await
            } else {
                self.integrity_at(&host_name(&name))
                    .await
                    .unwrap_or_default()
            };
            voters.insert(name, integrity);
        }
        Ok(voters)
    }

    /// Replaces this machine's member, if a comparison with the other voters shows that it is
    /// corrupt. Sets the member's files aside, and restarts the agent. Its boot then finds a blank
    /// disk, removes the old member from etcd, and joins as a learner. That also happens if the
    /// machine crashes in between.
    pub async fn replace_if_corrupt(&self) -> Result<()> {
        let integrity = self.integrity().await;
        // The restarted agent hears the same request again.
        if matches!(integrity, Integrity::Sound | Integrity::Unknown) {
            return Ok(());
        }
        let mut members = self.integrity_of_voters().await?;
        members.insert(self.member.name.clone(), integrity);
        match plan_repair(&members) {
            Repair::Replace { members, .. } if members.contains(&self.member.name) => {}
            Repair::Replace { .. } | Repair::NotNeeded => return Ok(()),
            Repair::NoMajority { .. } => {
                bail!(
                    "etcd cluster {} has no healthy majority, so replacing this member could \
                     lose data",
                    self.cluster.name
                )
            }
        }
        self.set_files_aside().await?;
        self.host
            .services()
            .control_units(UnitAction::RestartInBackground, &[AGENT_SERVICE])
            .await
    }

    /// Clears the alarm `CORRUPT`, but only if all voters have the same hash of their data.
    pub async fn disarm_corruption_alarm(&self) -> Result<()> {
        if !self.client.has_alarm(CORRUPT).await? {
            return Ok(());
        }
        let voters = self.integrity_of_voters().await?;
        let silent = voters
            .iter()
            .filter(|(_, integrity)| !matches!(integrity, Integrity::Alarmed { .. }));
        let silent: Vec<&str> = silent.map(|(name, _)| name.as_str()).collect();
        ensure!(
            silent.is_empty(),
            "can't compare the etcd members' data yet: there is no hash from {}",
            silent.join(", ")
        );
        ensure!(
            all_hold_the_same_data(&voters),
            "the members of etcd cluster {} hold different data, so the alarm stays raised",
            self.cluster.name
        );
        self.client.disarm(CORRUPT).await
    }
}

/// Whether etcd has been exiting because of damaged files. Among its last `exits` runs, the newest
/// one that shows any known cause decides.
fn last_exits_show_damage(journal: &str, exits: u32) -> bool {
    // Lines that are not JSON are the Go runtime's, or systemd's.
    let is_fatal = |line: &&str| match serde_json::from_str::<Value>(line) {
        Ok(entry) => entry["level"] == "fatal" || entry["level"] == "panic",
        Err(_) => true,
    };
    let verdict = |run: &str| {
        let mentions = |signs: &[&str]| {
            run.lines()
                .filter(is_fatal)
                .any(|line| signs.iter().any(|sign| line.contains(sign)))
        };
        if mentions(&SIGNS_OF_OTHER_CAUSES) {
            Some(false)
        } else if mentions(&SIGNS_OF_DAMAGE) {
            Some(true)
        } else {
            None
        }
    };
    journal
        .rsplit(EXIT_MARK)
        .skip(1)
        .take(exits as usize)
        .find_map(verdict)
        .unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_exit_shows_damage(journal: &str) -> bool {
        last_exits_show_damage(journal, 1)
    }

    #[test]
    fn damage_is_seen_when_the_journal_has_an_exit_before_its_lines() {
        let journal =
            format!("panic: failed to open database\n{EXIT_MARK}\nStarted etcd\n{EXIT_MARK}\n");
        assert!(
            last_exits_show_damage(&journal, EXITS_TO_READ) && !last_exits_show_damage(&journal, 1)
        );
    }

    #[test]
    fn only_the_last_exit_counts_and_only_if_it_blames_the_files() {
        let invalid =
            r#"{"level":"panic","msg":"failed to open database","error":"invalid database"}"#;
        let full = r#"{"level":"panic","msg":"failed to open database","error":"write db: no space left on device"}"#;
        let log = r#"{"level":"fatal","msg":"discovery failed","error":"walpb: crc mismatch"}"#;
        let page = "panic: assertion failed\ngoroutine 1 [running]:\ngo.etcd.io/bbolt.(*page).fastCheck(0x7f)";
        let warning = r#"{"level":"warn","msg":"ignored","error":"wal: file not found"}"#;
        let flag = "flag provided but not defined: -no-such-flag";
        let cases: [(&[&str], bool); 8] = [
            (&[invalid], true),
            (&[log], true),
            (&[flag, page], true),
            (&[invalid, flag], false),
            (&[full], false),
            (&[warning], false),
            (&[flag], false),
            (&[], false),
        ];
        for (runs, expected) in cases {
            let journal: String = runs
                .iter()
                .map(|run| format!("{run}\netcd.service: {EXIT_MARK}, code=exited\n"))
                .collect();
            assert_eq!(
                last_exit_shows_damage(&(journal + "Started etcd.service")),
                expected,
                "{runs:?}"
            );
        }
    }
}
