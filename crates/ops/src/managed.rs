//! Clusters whose cloud runs the control plane and boots the nodes. They have no keys, no agents and no rolls of ours.

mod account;
mod objects;
mod pools;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use windlass_node::api::{node_address, status_code};
use windlass_plan::upgrade::{self, Check, Finding};
use windlass_spec::managed::GROUP_LABEL;
use windlass_spec::{Cluster, KubernetesVersion, Lock, Revision, Role};
use windlass_state::documents::Publication;

pub use self::account::{CloudAccount, ManagedRemains};
pub use self::objects::{DriverVolume, LOAD_BALANCER_OBJECTS};
pub use self::pools::POOL_NODES;
use crate::instances::{InstanceStatus, InstanceSummary, list_all, list_nodes};
use crate::manifests::Edit;
use crate::preview::{Preview, Work};
use crate::provider::ControlPlane;
use crate::roll::Roster;
use crate::session::Session;
use crate::staleness::Configs;
use crate::validate::{Failure, Validation, not_ready, of_pod};

const POLL: Duration = Duration::from_secs(2);

pub(crate) fn refuse(lock: &Lock) -> Result<()> {
    ensure!(
        !lock.cloud.is_managed(),
        "{} runs this cluster's machines, so this command can't work on it\n\
         hint: `up`, `upgrade cluster`, `validate cluster`, `get instances`, `export kubeconfig` and `delete` do",
        lock.cloud
    );
    Ok(())
}

pub(crate) fn summary(node: &Node) -> InstanceSummary {
    // Each cloud adds a build of its own after a dash.
    let kubelet = node.status.as_ref().and_then(|status| {
        status
            .node_info
            .as_ref()?
            .kubelet_version
            .split(['-', '+'])
            .next()
    });
    InstanceSummary {
        name: node.name_any(),
        group: node.labels().get(GROUP_LABEL).cloned().unwrap_or_default(),
        role: Role::Node,
        address: node_address(node),
        version: kubelet.and_then(|text| text.parse().ok()),
        status: if not_ready(node).is_none() {
            InstanceStatus::Ready
        } else {
            InstanceStatus::NotReady
        },
    }
}

fn failures(
    cluster: &Cluster,
    version: &KubernetesVersion,
    nodes: &[Node],
    pods: &[Pod],
) -> Vec<Failure> {
    let summaries: Vec<InstanceSummary> = nodes.iter().map(summary).collect();
    let short = cluster.groups.iter().filter_map(|group| {
        let count = summaries
            .iter()
            .filter(|own| own.group == group.name)
            .count();
        (count < group.size as usize).then(|| {
            Failure::new(
                "InstanceGroup",
                &group.name,
                format!("it has {count} of its {} nodes", group.size),
            )
        })
    });
    let unwell = nodes.iter().zip(&summaries).filter_map(|(node, own)| {
        let behind = own
            .version
            .as_ref()
            .filter(|own| own.minor() < version.minor())
            .map(|own| format!("the node still runs {own}"));
        Some(Failure::new(
            "Node",
            &own.name,
            not_ready(node)
                .map(|cause| format!("the node is not Ready: {cause}"))
                .or(behind)?,
        ))
    });
    let cordoned = nodes.iter().filter(|node| pools::has_our_cordon(node)).map(|node| {
        let message = format!(
            "an interrupted drain left the node cordoned; `windlass update cluster --name {} --yes` finishes the drain, \
             and `kubectl uncordon {} --context {0}` gives the node back if its pool stays",
            cluster.name,
            node.name_any()
        );
        Failure::new("Node", &node.name_any(), message)
    });
    short
        .chain(unwell)
        .chain(cordoned)
        .chain(pods.iter().filter_map(of_pod))
        .collect()
}

/// A cloud drops the connections from other addresses, which looks just like an API that is down.
fn explain_api_error(cluster: &Cluster, error: &anyhow::Error) -> String {
    let ranges: Vec<String> = cluster
        .managed
        .iter()
        .flat_map(|managed| &managed.api_access)
        .map(ToString::to_string)
        .collect();
    if ranges.is_empty() || status_code(error).is_some() {
        return format!("{error:#}");
    }
    format!(
        "{error:#}; only {} may connect. If this machine's public address is not among them, add it to \
         spec.kubernetesApiAccess with `windlass edit cluster --name {name}`, and run \
         `windlass update cluster --name {name} --yes`, which works without the API",
        ranges.join(", "),
        name = cluster.name
    )
}

/// EKS leaves the add-ons that it has installed by itself at their versions for ever.
fn addons_left_behind(cluster: &Cluster) -> Option<Finding> {
    let fields = &cluster.managed.as_ref()?.eks_addons.undecided;
    if fields.is_empty() {
        return None;
    }
    let settings: String = fields
        .iter()
        .map(|field| format!(" --set {field}=true"))
        .collect();
    let fix = format!(
        "have EKS take them over, which resets changes made to them by hand: `windlass edit cluster --name {}{settings}`; \
         write false for one that you upgrade yourself",
        cluster.name
    );
    Some(Finding::new(
        Check::Addons,
        format!("these add-ons would not be upgraded: {}", fields.join(", ")),
        fix,
    ))
}

impl Session {
    pub(crate) async fn control_plane(&self, lock: &Lock) -> Result<ControlPlane> {
        let found = self.provider(lock.cloud)?.control_plane(lock).await?;
        found.with_context(|| {
            format!(
                "cluster {} has no control plane yet\nhint: run `windlass up --name {0} --yes`",
                self.name
            )
        })
    }

    pub(crate) async fn draw_managed(
        &self,
        edit: &Edit,
        cluster: Cluster,
        drawn: Option<&Lock>,
        surveys: bool,
    ) -> Result<Preview> {
        let (provider, stored_lock) = (self.provider(cluster.cloud)?, self.stored_lock().await?);
        let lock = self
            .next_lock(&cluster, stored_lock.clone().or(drawn.cloned()), &*provider)
            .await?;
        let (version, mut findings) = (&cluster.kubernetes_version, Vec::new());
        // The API is asked only about a version that no apply has begun on, so that nothing it says can strand one halfway.
        let is_new = stored_lock
            .as_ref()
            .is_some_and(|stored| stored.kubernetes_version != *version);
        let (desired, observation) = if surveys {
            provider.survey(&cluster, &lock, "").await?
        } else {
            Default::default()
        };
        if let Some(running) = if surveys || is_new {
            provider.control_plane(&lock).await?
        } else {
            None
        } {
            findings.extend(upgrade::kubernetes(&running.version, version));
            if is_new && findings.is_empty() {
                findings = self.ask_api(&lock, &running.version, version, 1).await.0;
                findings.extend(addons_left_behind(&cluster));
            }
        }
        findings.sort_by_key(|finding| (!finding.required, finding.check));
        let mut plan = windlass_plan::plan(&desired, &observation.resources)?;
        pools::explain_deletions(&mut plan);
        let (groups, pins, held, held_addons, upkeep, proposal) = Default::default();
        Ok(Preview {
            cluster: self.name.clone(),
            has_changes: !plan.steps.is_empty() || edit.is_change(),
            manifest_changes: edit.changes(),
            plan,
            stale_nodes: Vec::new(),
            findings,
            obstacles: Vec::new(),
            volumes: Default::default(),
            roll: None,
            etcd_repairs: Vec::new(),
            work: Work {
                roster: Roster::new([].into(), Vec::new(), None, &*provider),
                publication: Publication {
                    groups,
                    pins,
                    addons: Revision::of(&()),
                    held,
                    held_addons,
                    upkeep,
                    proposal,
                    agents: [].into(),
                },
                configs: Configs::new(self.state()),
                keys: cluster.keys.clone(),
                agent: String::new(),
                addons: Vec::new(),
                is_narrowed: false,
                stored_lock,
                lock,
                provider,
                cluster,
            },
        })
    }

    pub(crate) async fn validate_managed(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        limit: Duration,
    ) -> Result<Validation> {
        let (
            ControlPlane {
                server,
                authority,
                plugin,
                ..
            },
            start,
        ) = (self.control_plane(lock).await?, Instant::now());
        let client = windlass_node::api::client_through(&server, &authority, &plugin)?;
        loop {
            let pods = kube::Api::all(client.clone());
            let (nodes, failures) = match tokio::try_join!(list_nodes(&client), list_all(&pods)) {
                Ok((nodes, pods)) => (
                    nodes.iter().map(summary).collect(),
                    failures(cluster, &lock.kubernetes_version, &nodes, &pods),
                ),
                Err(error) => (
                    Vec::new(),
                    vec![Failure::new(
                        "API",
                        &server,
                        explain_api_error(cluster, &error),
                    )],
                ),
            };
            match failures.first().filter(|_| start.elapsed() < limit) {
                Some(first) => self.ui.doing(&format!("waiting: {first}")),
                None => {
                    return Ok(Validation {
                        cluster: self.name.clone(),
                        valid: failures.is_empty(),
                        nodes,
                        failures,
                        warnings: Vec::new(),
                    });
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
