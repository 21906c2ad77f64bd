//! The addon list that a plan publishes, and how its releases are.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use kube::Api;
use serde::Serialize;
use serde_json::{Value, json};
use windlass_addons::{Needs, Release};
use windlass_node::{ReleaseReport, ReleaseState};
use windlass_plan::{Change, diff};
use windlass_spec::{Cluster, NodeConfig, Revision};
use windlass_state::documents::{self, HeldAddons, Publication};

use crate::instances::list_all;
use crate::provider::Machine;
use crate::roll::Roster;
use crate::session::Session;
use crate::staleness::{Configs, by_name};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedAddon {
    pub name: String,
    pub namespace: String,
    pub chart: String,
    pub version: Option<String>,
    /// Absent if this form of it is not applied yet, or no control plane reports.
    pub state: Option<ReleaseState>,
    pub message: Option<String>,
    /// Of its Deployments, DaemonSets and StatefulSets. Absent if the API does not answer.
    pub pods: Option<Pods>,
    pub needs: Needs,
    pub values: Value,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Pods {
    pub ready: u64,
    pub wanted: u64,
}

/// The core objects, and the releases that suit API servers of this minor.
pub(crate) fn list(cluster: &Cluster, minor: u32) -> Vec<Value> {
    let releases = windlass_addons::addons(cluster, minor)
        .into_iter()
        .map(|addon| addon.release.to_item());
    windlass_addons::core_objects(cluster)
        .into_iter()
        .chain(releases)
        .collect()
}

impl Configs {
    /// Keeps the list for the cluster's version back while an API server is older, and the `running` releases that serve
    /// nodes as they are while a node relies on them. Returns the lists, the last one first.
    pub async fn hold_addons(
        &self,
        cluster: &Cluster,
        publication: &mut Publication,
        wanted: Vec<Value>,
        running: Option<&Publication>,
        roster: &Roster,
    ) -> Result<Vec<Vec<Value>>> {
        let minor = cluster.kubernetes_version.minor();
        let mut meanwhile = list(
            cluster,
            self.lowest_minor(publication)
                .await?
                .unwrap_or(minor)
                .min(minor),
        );
        let until_rolled = self.rely_on_addons(roster, publication).await?;
        if let Some(running) = running.filter(|_| until_rolled) {
            let (_, old) = Release::split(
                self.state
                    .require(&documents::addons(&running.addons))
                    .await?,
            )?;
            let (objects, new) = Release::split(meanwhile)?;
            let releases = old
                .iter()
                .filter(|own| own.serves_nodes())
                .chain(new.iter().filter(|own| !own.serves_nodes()));
            meanwhile = objects
                .into_iter()
                .chain(releases.map(Release::to_item))
                .collect();
        }
        if meanwhile == wanted {
            return Ok(vec![wanted]);
        }
        let revision = std::mem::replace(&mut publication.addons, Revision::of(&meanwhile));
        publication.held_addons = Some(HeldAddons {
            revision,
            minor,
            until_rolled,
        });
        Ok(vec![wanted, meanwhile])
    }

    pub async fn release_addons(&self, publication: &mut Publication) -> Result<()> {
        let lowest = self
            .lowest_minor(publication)
            .await?
            .filter(|_| publication.held.is_empty());
        if let Some(held) = publication
            .held_addons
            .take_if(|held| !held.until_rolled && lowest >= Some(held.minor))
        {
            publication.addons = held.revision;
        }
        Ok(())
    }

    /// Whether a node lacks the kube-proxy, or the cluster's own DNS address, that its successor will have.
    pub async fn rely_on_addons(&self, roster: &Roster, publication: &Publication) -> Result<bool> {
        let leaves = |config: &NodeConfig| {
            let component = |name: &str| config.settings.components.get(name);
            let dns = component("kubelet").is_some_and(|own| own.flags.contains_key("cluster-dns"));
            [component("kube-proxy").is_some_and(|own| own.disabled), dns]
        };
        for (name, admission) in &roster.admissions {
            if let Some((running, target)) = roster
                .revision(name, publication)
                .zip(publication.target(&admission.group))
            {
                let (now, then) = (
                    leaves(&*self.get(running).await?),
                    leaves(&*self.get(target).await?),
                );
                if now.iter().zip(then).any(|(now, then)| *now && !then) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    async fn lowest_minor(&self, publication: &Publication) -> Result<Option<u32>> {
        Ok(self
            .of_pins(publication)
            .await?
            .iter()
            .map(|pin| pin.kubernetes_version.minor())
            .min())
    }
}

/// A release that comes or goes is one change.
pub(crate) fn changes(before: Vec<Value>, after: Vec<Value>) -> Result<Vec<Change>> {
    let ((old_objects, old), (new_objects, new)) =
        (Release::split(before)?, Release::split(after)?);
    let shown = |releases: &[Release], others: &[Release]| {
        let one = |own: &Release| match others.iter().any(|other| other.name == own.name) {
            true => {
                json!({ "chart": own.chart.to_string(), "version": own.chart.version(), "namespace": own.namespace, "values": own.values, "after": own.after, "timeoutSeconds": own.timeout_seconds })
            }
            false => json!(
                format!("{} {}", own.chart, own.chart.version().unwrap_or_default()).trim_end()
            ),
        };
        Value::Object(
            releases
                .iter()
                .map(|own| (own.name.clone(), one(own)))
                .collect(),
        )
    };
    Ok([
        diff("addons", &by_name(&old_objects), &by_name(&new_objects)),
        diff("releases", &shown(&old, &new), &shown(&new, &old)),
    ]
    .concat())
}

/// One that moves to another namespace is uninstalled first.
pub(crate) fn removes_a_release(change: &Change) -> bool {
    let below = change
        .path
        .strip_prefix("releases.")
        .map(|path| path.split_once('.').map(|(_, below)| below));
    below.is_some_and(|below| below.map_or(change.to.is_null(), |below| below == "namespace"))
}

/// From the control plane that has heard the latest about the published list.
pub(crate) fn reported<'a>(
    machines: impl IntoIterator<Item = &'a Machine>,
    publication: &Publication,
) -> Option<&'a BTreeMap<String, ReleaseReport>> {
    let reports = machines
        .into_iter()
        .filter(|machine| machine.address.is_some())
        .flat_map(|machine| &machine.report);
    let current = reports
        .filter(|report| report.addons.as_ref() == Some(&publication.addons))
        .map(|report| &report.releases);
    current.max_by_key(|releases| {
        (
            releases.values().map(|own| own.since).max(),
            std::cmp::Reverse(releases.len()),
        )
    })
}

/// By release.
async fn count_pods(client: kube::Client) -> Result<BTreeMap<String, Pods>> {
    let (deployments, daemons, sets) = (
        Api::<Deployment>::all(client.clone()),
        Api::<DaemonSet>::all(client.clone()),
        Api::<StatefulSet>::all(client),
    );
    let (deployments, daemons, sets) =
        tokio::try_join!(list_all(&deployments), list_all(&daemons), list_all(&sets))?;
    let mut counts = BTreeMap::<String, Pods>::new();
    for workload in deployments
        .iter()
        .map(|own| json!(own))
        .chain(daemons.iter().map(|own| json!(own)))
        .chain(sets.iter().map(|own| json!(own)))
    {
        let Some(release) =
            workload["metadata"]["annotations"]["meta.helm.sh/release-name"].as_str()
        else {
            continue;
        };
        let (own, status) = (
            counts.entry(release.into()).or_default(),
            &workload["status"],
        );
        own.ready += status["readyReplicas"]
            .as_u64()
            .or(status["numberReady"].as_u64())
            .unwrap_or(0);
        own.wanted += workload["spec"]["replicas"]
            .as_u64()
            .or(status["desiredNumberScheduled"].as_u64())
            .unwrap_or(0);
    }
    Ok(counts)
}

impl Session {
    /// Those of the stored manifest.
    pub async fn addons(&self) -> Result<Vec<ListedAddon>> {
        let (lock, publication) = (
            self.stored_lock().await?,
            documents::published(&self.state()).await?,
        );
        let (mut cluster, _) = self.manifest().await?.resolve(lock.as_ref())?;
        // Some releases have the id among their values, and would not match their reports without it.
        cluster.addons.dns_owner = lock.as_ref().and_then(|lock| lock.dns_owner.clone());
        cluster.addons.id = lock
            .as_ref()
            .map(|lock| lock.id.to_string())
            .unwrap_or_default();
        let (mut reports, mut pods, mut minor) =
            (BTreeMap::new(), None, cluster.kubernetes_version.minor());
        if let Some((lock, publication)) = lock.zip(publication) {
            minor = Configs::new(self.state())
                .lowest_minor(&publication)
                .await?
                .unwrap_or(minor);
            reports = reported(
                &self.provider(lock.cloud)?.machines(&lock).await?,
                &publication,
            )
            .cloned()
            .unwrap_or_default();
            pods = async { count_pods(self.api(&lock).await?).await }
                .await
                .ok();
        }
        let listed = |windlass_addons::Addon { release, needs, .. }| {
            let report = reports
                .remove(&release.name)
                .filter(|own| own.revision == release.revision());
            ListedAddon {
                pods: pods
                    .as_ref()
                    .map(|pods| pods.get(&release.name).copied().unwrap_or_default()),
                state: report.as_ref().map(|own| own.state),
                message: report.and_then(|own| own.message),
                version: release.chart.version().map(str::to_owned),
                chart: release.chart.to_string(),
                name: release.name,
                namespace: release.namespace,
                values: release.values,
                needs,
            }
        };
        Ok(windlass_addons::addons(&cluster, minor)
            .into_iter()
            .map(listed)
            .collect())
    }
}
