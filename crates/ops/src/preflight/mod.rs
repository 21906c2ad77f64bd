//! Gathering what the upgrade pre-flight must know of a running cluster.

mod apis;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use futures::future::try_join_all;
use kube::ResourceExt;
use windlass_node::CgroupVersion;
use windlass_plan::upgrade::{Check, Finding, NodeFacts, Upgrade};
use windlass_spec::{Cluster, KubernetesVersion, Lock, Revision};
use windlass_state::documents::Publication;

use crate::preview::Preview;
use crate::roll::{Forecast, ObstacleKind, Roster};
use crate::session::Session;
use crate::staleness::Configs;

impl Preview {
    /// Makes advice of the findings of these checks.
    pub fn ignore(&mut self, checks: &[Check]) {
        self.findings
            .iter_mut()
            .filter(|found| checks.contains(&found.check))
            .for_each(|found| found.required = false);
    }

    pub fn require_preflight(&self) -> Result<()> {
        let checks: BTreeSet<Check> = self
            .findings
            .iter()
            .filter(|found| found.required)
            .map(|found| found.check)
            .collect();
        let names = checks
            .iter()
            .map(Check::to_string)
            .collect::<Vec<_>>()
            .join(",");
        match checks.iter().all(|check| check.can_be_ignored()) {
            _ if checks.is_empty() => Ok(()),
            true => bail!(
                "the pre-flight requires action first, so nothing was changed\nhint: apply each fix; if you know better, add --ignore-findings {names}"
            ),
            false => bail!(
                "the pre-flight requires action first, so nothing was changed\nhint: apply each fix"
            ),
        }
    }
}

impl Session {
    /// What is wrong with going from one version to another, as far as only the cluster can tell.
    pub(crate) async fn ask_api(
        &self,
        lock: &Lock,
        from: &KubernetesVersion,
        to: &KubernetesVersion,
        servers: usize,
    ) -> (Vec<Finding>, Option<Forecast>) {
        let mut forecast = None;
        let ask = async {
            forecast = Some(Forecast::read(&self.api(lock).await?).await?);
            self.removed_apis(lock, from, to, servers).await
        };
        let mut found = ask.await.unwrap_or_else(|error| {
            let message = format!(
                "removed APIs and budgets could not be checked: {}",
                crate::first_line(&error)
            );
            vec![Finding::new(
                Check::Api,
                message,
                "get the cluster healthy on its present version first",
            )]
        });
        let obstacles = forecast.iter().flat_map(|own| {
            own.nodes
                .iter()
                .flat_map(|node| own.of_node(&node.name_any(), false))
        });
        for obstacle in obstacles.filter(|own| !own.budgets.is_empty()) {
            found.push(
                Finding::new(Check::Budget, obstacle.message, obstacle.fix)
                    .required_if(obstacle.kind == ObstacleKind::Blocked),
            );
        }
        (found, forecast)
    }

    /// The API is asked only about a version that is not published yet, so that nothing it says can strand a roll halfway.
    pub(crate) async fn preflight(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        published: &Publication,
        targets: &BTreeMap<String, Revision>,
        configs: &Configs,
        roster: &Roster,
    ) -> Result<Vec<Finding>> {
        let (mut pins, version) = (
            configs.of_pins(published).await?,
            &cluster.kubernetes_version,
        );
        let servers = pins.len();
        // A control plane that is changed in place is ahead of its pin until it is healthy.
        for (name, _) in roster
            .admissions
            .iter()
            .filter(|(_, own)| own.member.is_some())
        {
            if let Some(running) = roster
                .revision(name, published)
                .filter(|own| !published.pins.values().any(|pin| pin == *own))
            {
                pins.push(configs.get(running).await?);
            }
        }
        let Some(lowest) = pins.iter().map(|pin| &pin.kubernetes_version).min() else {
            return Ok(Vec::new());
        };
        let announced =
            try_join_all(published.revisions().map(|revision| configs.get(revision))).await?;
        let is_new = announced
            .iter()
            .all(|config| config.kubernetes_version != *version);

        let (mut found, forecast) = if is_new {
            self.ask_api(lock, lowest, version, servers).await
        } else {
            Default::default()
        };

        let mut nodes = Vec::new();
        let runtimes: BTreeMap<String, &str> = (forecast.iter().flat_map(|own| &own.nodes))
            .filter_map(|node| {
                Some((
                    node.name_any(),
                    node.status
                        .as_ref()?
                        .node_info
                        .as_ref()?
                        .container_runtime_version
                        .as_str(),
                ))
            })
            .collect();
        for (name, admission) in &roster.admissions {
            let report = roster
                .machines
                .get(name)
                .and_then(|machine| machine.report.as_ref());
            let containerd = runtimes.get(name).and_then(|text| {
                text.strip_prefix("containerd://")?
                    .split(['~', '-', '+'])
                    .next()?
                    .parse()
                    .ok()
            });
            let kubelet = match roster.revision(name, published) {
                Some(revision) => Some(configs.get(revision).await?.kubelet().clone()),
                None => None,
            };
            let has_cgroup_v1 =
                report.is_some_and(|report| report.cgroups == Some(CgroupVersion::V1));
            nodes.push(NodeFacts {
                group: admission.group.clone(),
                kubelet,
                has_cgroup_v1,
                containerd,
            });
        }

        let targets = try_join_all(targets.values().map(|revision| configs.get(revision))).await?;
        let members: BTreeSet<&String> = cluster.etcd_members.values().collect();
        let upgrade = Upgrade {
            pins: pins.iter().map(AsRef::as_ref).collect(),
            targets: targets.iter().map(AsRef::as_ref).collect(),
            changes_members: !published.pins.keys().eq(members),
            nodes: &nodes,
        };
        found.extend(upgrade.findings());
        if is_new {
            let unfit = windlass_addons::addons(cluster, version.minor())
                .into_iter()
                .filter_map(|addon| addon.doubt);
            found.extend(unfit.map(|doubt| {
                Finding::new(Check::Addons, doubt.message, doubt.fix).required_if(doubt.is_certain)
            }));
            let ending =
                crate::certificates::ending(&self.inventory().await?, roster.machines.values());
            found.extend(ending.into_iter().map(|(message, fix)| {
                Finding::new(Check::Certificates, message, fix).required_if(false)
            }));
        }
        found.sort_by_key(|finding| (!finding.required, finding.check));
        Ok(found)
    }
}
