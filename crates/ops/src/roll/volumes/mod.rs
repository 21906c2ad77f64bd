//! PersistentVolumes whose data is on a node's own disk, and goes with its machine.
//!
//! A preview lists them, and a command refuses before it changes anything. A claim can be bound at any time, and the
//! API may have been down for the preview, so each machine is checked again before its drain and before its end.

mod guard;
mod locate;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Node, PersistentVolume};
use kube::ResourceExt;
use locate::Storage;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_plan::{Action, Step};
use windlass_spec::managed::GROUP_LABEL;
use windlass_spec::{Cluster, Lock, Role};

use super::DrainOptions;
use crate::instances::list_nodes;
use crate::preview::{Preview, Work};
use crate::provider::{INSTANCE, Machine};
use crate::session::Session;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NodeVolume {
    pub node: String,
    /// `namespace/name`.
    pub claim: String,
    /// The name of the PersistentVolume.
    pub volume: String,
    /// `hostPath`, `local` or `csi`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// Its path on the node, or its CSI driver.
    pub location: String,
    /// The claim was deleted, and the volume is retained.
    #[serde(rename = "released")]
    pub is_released: bool,
    /// False for a volume without node affinity that no pod uses, whose data may be on any node.
    #[serde(rename = "certain")]
    pub is_certain: bool,
}

impl std::fmt::Display for NodeVolume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            node,
            claim,
            volume,
            kind,
            location,
            ..
        } = self;
        let subject = if self.is_released {
            "deleted claim"
        } else {
            "claim"
        };
        let verb = if self.is_certain { "has" } else { "may have" };
        write!(
            f,
            "{subject} {claim} {verb} data on {node} (PersistentVolume {volume}, {kind} {location})"
        )?;
        if !self.is_certain {
            f.write_str(": it has no node affinity, and no pod shows where it was used")?;
        }
        Ok(())
    }
}

/// What is on the machines that a command would terminate.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeCheck {
    pub node_volumes: Vec<NodeVolume>,
    /// Why the API could not be asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_volumes_error: Option<String>,
    /// The groups in which the cloud terminates machines by itself, so that no later check can stop it.
    #[serde(skip)]
    unguarded_groups: Vec<String>,
    /// The nodes about which the API could not be asked.
    #[serde(skip)]
    unchecked_nodes: Vec<String>,
}

impl VolumeCheck {
    fn new(found: Result<Vec<NodeVolume>>) -> Self {
        match found {
            Ok(node_volumes) => Self {
                node_volumes,
                ..Self::default()
            },
            Err(error) => Self {
                node_volumes_error: Some(crate::first_line(&error)),
                ..Self::default()
            },
        }
    }

    pub(crate) fn require_consent(&self, deletes_node_volumes: bool) -> Result<()> {
        if deletes_node_volumes {
            Ok(())
        } else {
            refuse(&self.node_volumes).context("nothing was changed")
        }
    }

    /// If the API could not be asked, a restore goes by the volumes that its backup holds.
    pub(crate) fn require_consent_by_backup(
        &self,
        volumes: &[Value],
        deletes_node_volumes: bool,
    ) -> Result<()> {
        if deletes_node_volumes || self.unchecked_nodes.is_empty() {
            return Ok(());
        }
        let volumes = volumes
            .iter()
            .map(PersistentVolume::deserialize)
            .collect::<Result<_, _>>();
        let storage = Storage {
            volumes: volumes.context("can't read the backup's PersistentVolumes")?,
            ..Storage::default()
        };
        let found: Vec<NodeVolume> = self
            .unchecked_nodes
            .iter()
            .flat_map(|node| storage.on_node(node))
            .collect();
        refuse(&found).context("nothing was stopped")
    }
}

/// Fails unless there are no volumes.
fn refuse<'a>(volumes: impl IntoIterator<Item = &'a NodeVolume>) -> Result<()> {
    let listed: String = volumes
        .into_iter()
        .map(|volume| format!("\n    {volume}"))
        .collect();
    if listed.is_empty() {
        return Ok(());
    }
    bail!(
        "a node that holds the data of a PersistentVolume is replaced or removed only with --delete-node-volumes:{listed}\n\
         hint: move the data and delete each claim and its PersistentVolume, or add --delete-node-volumes to give the data up"
    )
}

async fn find(client: &kube::Client, nodes: &[String]) -> Result<Vec<NodeVolume>> {
    let storage = Storage::read(client).await?;
    Ok(nodes
        .iter()
        .flat_map(|node| storage.on_node(node))
        .collect())
}

impl Work {
    /// Those that exist, and are not a roll's surge nodes.
    fn machines_of(&self, group: &str) -> Vec<String> {
        let is_member = |machine: &&Machine| {
            machine.instance.group == group
                && self
                    .roster
                    .admissions
                    .get(&machine.instance.name)
                    .is_some_and(|admission| !admission.is_spare)
        };
        let mut names: Vec<String> = self
            .roster
            .machines
            .values()
            .filter(is_member)
            .map(|machine| machine.instance.name.clone())
            .collect();
        names.sort();
        names
    }

    /// The group in which the cloud terminates machines of its own choice because of a step.
    fn group_disrupted_by(&self, step: &Step) -> Option<String> {
        let shrunk = self.cluster.groups.iter().find(|group| {
            self.provider
                .groups()
                .and_then(|groups| groups.resource(&group.name))
                .as_ref()
                == Some(&step.resource)
                && group.role == Role::Node
                && self.machines_of(&group.name).len() > group.max_size as usize
        });
        shrunk
            .map(|group| group.name.clone())
            .or_else(|| self.provider.group_disrupted_by(step))
    }

    /// A host whose node is made anew keeps its files.
    fn is_terminated_by(&self, step: &Step) -> bool {
        step.resource.kind == INSTANCE
            && self.roster.machines.contains_key(&step.resource.name)
            && (step.action == Action::Delete
                || (step.action == Action::Replace && self.provider.hosts().is_none()))
    }
}

impl Preview {
    /// Those of the plan, and of the roll that follows it.
    pub(crate) fn node_volumes(&self) -> impl Iterator<Item = &NodeVolume> {
        self.volumes
            .node_volumes
            .iter()
            .chain(self.roll.iter().flat_map(|roll| &roll.volumes.node_volumes))
    }

    /// Fails if the plan or its roll would destroy data, or might, and no flag has asked for that.
    pub(crate) fn require_consent(&self, drain: DrainOptions) -> Result<()> {
        if !drain.deletes_node_volumes {
            refuse(self.node_volumes()).context("nothing was changed")?;
        }
        if let Some(cause) = &self.volumes.node_volumes_error
            && !self.volumes.unguarded_groups.is_empty()
            && !drain.is_cloud_only
        {
            bail!(
                "nothing was changed, because the cloud would terminate nodes of group {} and their volumes can't be checked: {cause}\n\
                 hint: get the API to answer, or add --cloudonly to terminate them with whatever is on them",
                self.volumes.unguarded_groups.join(", ")
            );
        }
        Ok(())
    }
}

impl Session {
    /// The API is not asked if there are no nodes.
    pub(crate) async fn check_volumes(&self, lock: &Lock, nodes: &[String]) -> VolumeCheck {
        if nodes.is_empty() {
            return VolumeCheck::default();
        }
        let mut check = VolumeCheck::new(async { find(&self.api(lock).await?, nodes).await }.await);
        if check.node_volumes_error.is_some() {
            check.unchecked_nodes = nodes.to_vec();
        }
        check
    }

    pub(super) async fn check_volumes_of_plan(&self, preview: &Preview) -> VolumeCheck {
        let Preview { plan, work, .. } = preview;
        let terminated = plan.steps.iter().filter(|step| work.is_terminated_by(step));
        let mut nodes: Vec<String> = terminated.map(|step| step.resource.name.clone()).collect();
        let mut groups: Vec<String> = plan
            .steps
            .iter()
            .filter_map(|step| work.group_disrupted_by(step))
            .collect();
        groups.sort();
        groups.dedup();
        let check = if work.cluster.managed.is_some() && !groups.is_empty() {
            VolumeCheck::new(self.volumes_in_pools(&work.lock, &groups).await)
        } else {
            groups.retain(|group| !work.machines_of(group).is_empty());
            nodes.extend(groups.iter().flat_map(|group| work.machines_of(group)));
            self.check_volumes(&work.lock, &nodes).await
        };
        // A pool that is made again under its name is one whose creation was interrupted, perhaps before the API existed.
        let is_unguarded = |group: &String| {
            let mut steps = plan
                .steps
                .iter()
                .filter(|step| step.action != Action::Replace);
            steps.any(|step| work.group_disrupted_by(step).as_ref() == Some(group))
        };
        VolumeCheck {
            unguarded_groups: groups.into_iter().filter(is_unguarded).collect(),
            ..check
        }
    }

    /// Only the API knows the nodes of a managed cluster.
    async fn volumes_in_pools(&self, lock: &Lock, groups: &[String]) -> Result<Vec<NodeVolume>> {
        let client = self.api(lock).await?;
        let is_in_group = |node: &&Node| {
            node.labels()
                .get(GROUP_LABEL)
                .is_some_and(|group| groups.contains(group))
        };
        let nodes: Vec<String> = list_nodes(&client)
            .await?
            .iter()
            .filter(is_in_group)
            .map(Node::name_any)
            .collect();
        find(&client, &nodes).await
    }

    /// A restore replaces the machines of the control planes, unless an earlier command has, and ends the `ended` nodes.
    /// Of hosts, only those that leave the cluster count.
    pub(crate) async fn check_volumes_of_restore(
        &self,
        lock: &Lock,
        cluster: &Cluster,
        machines: &[Machine],
        ended: &[String],
        resumes: bool,
    ) -> Result<VolumeCheck> {
        let has_hosts = self.provider(lock.cloud)?.hosts().is_some();
        let instances = machines
            .iter()
            .map(|machine| &machine.instance)
            .filter(|instance| match has_hosts {
                true => !cluster.wants(instance),
                false => {
                    ended.contains(&instance.name)
                        || (instance.role == Role::ControlPlane && !resumes)
                }
            });
        let nodes: Vec<String> = instances.map(|instance| instance.name.clone()).collect();
        Ok(self.check_volumes(lock, &nodes).await)
    }
}
