//! `etcd defragment`.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use windlass_plan::etcd_maintenance::{DatabaseSize, Maintenance};
use windlass_spec::ClusterName;
use windlass_state::Lease;
use windlass_state::documents::ETCD_CLUSTERS;

use super::order;
use crate::provider::Machine;
use crate::roll::Commander;
use crate::session::Session;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DefragmentPreview {
    pub cluster: ClusterName,
    /// In the order of their turns. Each etcd cluster's leader goes last, so that its leadership moves only once.
    pub members: Vec<DefragmentedMember>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DefragmentedMember {
    /// `main` or `events`.
    pub etcd_cluster: &'static str,
    pub member: String,
    pub node: String,
    pub bytes: u64,
    pub alarms: Vec<String>,
}

impl Session {
    pub async fn preview_defragment(&self) -> Result<DefragmentPreview> {
        let lock = self.lock().await?;
        draw_preview(
            &self.name,
            &self.provider(lock.cloud)?.machines(&lock).await?,
        )
    }

    /// Fails, and leaves the alarm, if a member's data alone is over the quota.
    pub async fn defragment(&self, preview: &DefragmentPreview, lease: &Lease) -> Result<()> {
        let lock = self.lock().await?;
        let provider = self.provider(lock.cloud)?;
        let commander = Commander::new(&*provider, &lock, self.machines_state(&lock)?, lease);
        let ask = async |member: &DefragmentedMember, action| {
            order(
                &commander,
                &member.node,
                &member.member,
                member.etcd_cluster,
                action,
            )
            .await
        };
        let name = &self.name;
        let mut over_quota = Vec::new();
        for members in preview
            .members
            .chunk_by(|a, b| a.etcd_cluster == b.etcd_cluster)
        {
            let first = &members[0];
            let cluster = first.etcd_cluster;
            self.ui.doing(&format!("compacting etcd {cluster}"));
            ask(first, Maintenance::Compact).await?;
            let mut fits = true;
            for member in members {
                self.ui
                    .doing(&format!("defragmenting etcd {cluster} on {}", member.node));
                let answer = ask(member, Maintenance::Defragment).await.with_context(|| {
                    format!("can't defragment etcd {cluster}\nhint: `windlass status --name {name}` shows each member")
                })?;
                let size: DatabaseSize =
                    serde_json::from_str(&answer).context("the agent's answer is garbled")?;
                let [before, after] = [member.bytes, size.bytes].map(|bytes| bytes as f64 / 1e6);
                self.ui.warn(&format!(
                    "defragmented etcd {cluster} on {}: {before:.1} MB -> {after:.1} MB",
                    member.node
                ));
                fits &= !size.is_over_quota();
            }
            if fits {
                ask(first, Maintenance::DisarmNoSpace).await?;
            } else {
                over_quota.push(cluster);
            }
        }
        ensure!(
            over_quota.is_empty(),
            "etcd {} is still over its quota, so the alarm NOSPACE stays\n\
             hint: delete objects with kubectl, and run `windlass etcd defragment --name {name} --yes` again",
            over_quota.join(" and ")
        );
        Ok(())
    }
}

fn how_to_get_new_agents(name: &ClusterName, machine: &Machine) -> String {
    let apply = format!("`windlass update cluster --name {name} --yes`");
    let has_alarm = machine
        .report
        .iter()
        .flat_map(|report| report.etcd.values())
        .any(|etcd| !etcd.alarms.is_empty());
    match machine.in_group {
        None => format!("{apply} updates the agents in place"),
        // No control plane may be rolled while etcd has an alarm.
        Some(_) if has_alarm => format!(
            "run `windlass backup create --name {name}` and then `windlass backup restore latest --name {name} --yes`, \
             which replaces the control planes and clears the alarm"
        ),
        Some(_) => format!(
            "run {apply} and then `windlass rolling-update cluster --name {name} --instance-group-roles control-plane --force --yes`"
        ),
    }
}

fn draw_preview(name: &ClusterName, machines: &[Machine]) -> Result<DefragmentPreview> {
    let mut members = Vec::new();
    let mut warnings = Vec::new();
    for machine in machines {
        let Some(member) = &machine.instance.etcd_member else {
            continue;
        };
        let node = &machine.instance.name;
        let report = machine
            .report
            .clone()
            .filter(|_| machine.address.is_some())
            .unwrap_or_default();
        ensure!(
            !report.predates_etcd_maintenance(),
            "{node} runs an agent that is too old to defragment etcd\nhint: {}",
            how_to_get_new_agents(name, machine)
        );
        for etcd_cluster in ETCD_CLUSTERS {
            let status = report.etcd.get(etcd_cluster);
            if let Some(status) = status
                && let Some(bytes) = status.bytes
            {
                ensure!(
                    !status.alarms.iter().any(|alarm| alarm == "CORRUPT"),
                    "etcd {etcd_cluster} has the alarm CORRUPT\nhint: `windlass up --name {name} --yes` replaces the corrupt member"
                );
                let alarms = std::collections::BTreeSet::from_iter(status.alarms.clone())
                    .into_iter()
                    .collect();
                let turn = DefragmentedMember {
                    etcd_cluster,
                    member: member.clone(),
                    node: node.clone(),
                    bytes,
                    alarms,
                };
                members.push((status.is_leader, turn));
            } else if status.is_some() || etcd_cluster == ETCD_CLUSTERS[0] {
                warnings.push(format!(
                    "the member of etcd {etcd_cluster} on {node} does not answer, and is left out"
                ));
            }
        }
    }
    ensure!(
        !members.is_empty(),
        "no etcd member answers\nhint: `windlass status --name {name}` says why"
    );
    members
        .sort_by_key(|(is_leader, member)| (member.etcd_cluster != ETCD_CLUSTERS[0], *is_leader));
    let members: Vec<DefragmentedMember> = members.into_iter().map(|(_, member)| member).collect();
    if members.iter().all(|member| member.node == members[0].node) {
        warnings.push(
            "the API does not answer while its only etcd member is defragmented; pods keep running"
                .into(),
        );
    }
    Ok(DefragmentPreview {
        cluster: name.clone(),
        members,
        warnings,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_spec::{Instance, Role};

    use super::*;

    fn control_plane(name: &str, is_leader: bool, is_old_agent: bool) -> Machine {
        let status = json!({ "state": "lagging", "isLeader": is_leader, "bytes": 9, "alarms": ["NOSPACE", "NOSPACE"] });
        let mut report = json!({ "etcd": { "main": status, "events": status } });
        if !is_old_agent {
            report["etcdIntegrity"] = json!({ "main": { "name": "sound" } });
        }
        let instance = Instance {
            name: name.into(),
            group: "cp".into(),
            role: Role::ControlPlane,
            etcd_member: Some(name.into()),
        };
        let report = Some(serde_json::from_value(report).unwrap());
        Machine {
            address: Some([10, 0, 0, 1].into()),
            report,
            ..Machine::stopped(instance)
        }
    }

    #[test]
    fn leaders_go_last_and_an_old_agent_is_given_no_order() {
        let name = "prod".parse().unwrap();
        let preview = draw_preview(
            &name,
            &[
                control_plane("a", true, false),
                control_plane("b", false, false),
            ],
        )
        .unwrap();
        let turns = preview
            .members
            .iter()
            .map(|member| format!("{} {}", member.etcd_cluster, member.node));
        assert!(turns.eq(["main b", "main a", "events b", "events a"]));

        let error = draw_preview(
            &name,
            &[
                control_plane("a", true, false),
                control_plane("b", false, true),
            ],
        )
        .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("b runs an agent that is too old"),
            "{error}"
        );
    }
}
