//! What differs from one kind of machine to another.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use windlass_assets::Cache;
use windlass_node::{Assignment, Contents, Report};
use windlass_pki::JoinToken;
use windlass_plan::{Desired, Observed, Plan, ResourceId, Step};
use windlass_spec::{
    Asset, Cluster, ClusterName, Instance, KubernetesVersion, Lock, MachineTraits, NodeConfig,
    Revision,
};
use windlass_state::{Lease, Prefix, Store, documents};
use windlass_terraform::Module;

use crate::account_checks::AccountCheck;
use crate::session::Ui;

/// The kind of resource that is a machine. Its properties are an [`Instance`].
pub const INSTANCE: &str = "instance";

pub fn instance_id(name: &str) -> ResourceId {
    ResourceId::new(INSTANCE, name)
}

pub fn instance_resource(instance: &Instance) -> Desired {
    Desired::new(
        instance_id(&instance.name),
        json!(instance),
        format!("group {} calls for it", instance.group),
    )
}

#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// Each after what it needs.
    pub resources: Vec<Observed>,
    pub machines: Vec<Machine>,
    /// What `delete cluster` lists and leaves alone.
    pub unproven: Vec<Unproven>,
}

/// A resource that looks like the cluster's, for instance by its name, with nothing to prove that it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unproven {
    /// Such as `load balancer`.
    pub kind: &'static str,
    pub name: String,
    /// Why it may be the cluster's, and what proof it lacks.
    pub reason: String,
}

/// The cloud disk of a PersistentVolume.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Volume {
    /// The disk's id in its cloud.
    pub id: String,
    /// The PersistentVolumeClaim that it was made for, as `namespace/name`.
    pub claim: Option<String>,
    /// Whether it provably belongs to this cluster. If not, it is only ever listed.
    pub is_proven: bool,
}

/// An instance that exists.
#[derive(Debug, Clone)]
pub struct Machine {
    pub instance: Instance,
    /// Absent while the machine is stopped.
    pub address: Option<Ipv4Addr>,
    /// From this boot of the machine.
    pub report: Option<Report>,
    /// The last lines of its console, which tell why there is no report.
    pub console: Vec<String>,
    pub in_group: Option<InGroup>,
    /// Why nothing is known of a machine that may well run.
    pub out_of_reach: Option<String>,
}

impl Machine {
    pub fn stopped(instance: Instance) -> Self {
        Self {
            instance,
            address: None,
            report: None,
            console: Vec::new(),
            in_group: None,
            out_of_reach: None,
        }
    }

    pub fn is_terminating(&self) -> bool {
        self.in_group
            .as_ref()
            .is_some_and(|in_group| in_group.is_terminating)
    }
}

/// What a cloud knows of a machine that one of its groups made.
#[derive(Debug, Clone)]
pub struct InGroup {
    /// Of its config.
    pub revision: Option<Revision>,
    pub is_spare: bool,
    /// Its group has begun to terminate it. It still runs its pods, but no longer counts toward the group's size.
    pub is_terminating: bool,
    /// What the machine was made with, and what a new one would be.
    pub made_with: Value,
    pub template: Value,
}

/// A machine that only forwards SSH. It has no agent and no Node.
#[derive(Debug, Clone)]
pub struct Bastion {
    pub name: String,
    pub group: String,
    /// As in [`InGroup`].
    pub made_with: Value,
    pub template: Value,
    /// Why its load balancer sends it no connections.
    pub problem: Option<String>,
}

/// Of a cloud that keeps each group at its size, names the machines, and replaces one that ends.
#[async_trait(?Send)]
pub trait Groups {
    /// It must outlive the group's machines. Without one, a survey lists the machines that must go first.
    fn resource(&self, _group: &str) -> Option<ResourceId> {
        None
    }

    /// As [`InGroup::template`] will be once `desired` is applied.
    fn template(&self, desired: &[Desired], group: &str) -> Option<Value>;

    /// Why the group has fewer machines than it should, if it has.
    async fn vacancy(&self, lock: &Lock, group: &str) -> Result<Option<String>>;

    /// Makes a machine beside the group's own, and returns its name.
    async fn launch_spare(&self, lock: &Lock, group: &str) -> Result<String>;

    /// The bastions that count toward the sizes of their groups.
    async fn bastions(&self, _lock: &Lock) -> Result<Vec<Bastion>> {
        Ok(Vec::new())
    }
}

/// Of a provider whose machines are never replaced, and can't fetch anything.
#[async_trait(?Send)]
pub trait Hosts {
    /// Gives an instance's machine the programs of a config, and changes nothing that runs. It fails if that is out of reach.
    async fn stage(
        &self,
        lock: &Lock,
        instance: &str,
        config: &NodeConfig,
        ui: &dyn Ui,
    ) -> Result<()>;

    /// Has its agent start over with an assignment that is staged.
    async fn assign(&self, lock: &Lock, instance: &str, assignment: &Assignment) -> Result<()>;

    /// A port on loopback that leads to the API servers in turn, for as long as this process runs.
    async fn api_port(&self, lock: &Lock) -> Result<u16>;
}

/// A way into the machines that does not depend on their agents.
#[async_trait(?Send)]
pub trait Shell {
    /// Runs a command on a machine, with this process's standard streams, and returns its exit code.
    async fn exec(&self, lock: &Lock, instance: &str, command: &[String]) -> Result<u8>;
}

/// Of a provider that has another program carry out many steps at once.
#[async_trait(?Send)]
pub trait Engine {
    fn has(&self, resource: &ResourceId) -> bool;

    /// All other steps that these wait for are done. It tells of each that it finishes, and stops if the lease is lost.
    async fn run(&self, steps: &[&Step], lease: &Lease) -> Result<()>;

    /// The operator will apply this module, so any of its resources may exist from now on.
    async fn hand_out(&self, module: Module, lease: &Lease) -> Result<()>;
}

/// One that a cloud runs.
#[derive(Debug, Clone)]
pub struct ControlPlane {
    pub server: String,
    /// In PEM.
    pub authority: String,
    /// A kubeconfig's `exec`.
    pub plugin: Value,
    /// With patch 0.
    pub version: KubernetesVersion,
}

/// What a step may need from the cluster's state.
#[derive(Debug, Clone)]
pub struct Launch {
    /// The checksum of the agent in the discovery prefix.
    pub agent: String,
    /// For a new worker.
    pub token: Option<JoinToken>,
    /// For a new instance of [`Hosts`].
    pub assignment: Option<Assignment>,
}

impl Launch {
    pub(crate) fn new(agent: &str) -> Self {
        Self {
            agent: agent.into(),
            token: None,
            assignment: None,
        }
    }
}

/// Where the machines find the cluster's state and keys.
pub struct Site {
    /// Their own copy of the state, if they can't reach the store. What they write is only here.
    pub copy: Option<Prefix>,
    /// The control planes' own copy of the keys and secrets.
    pub keys: Prefix,
    /// Where the control planes put their backups: the store's own prefix if they can reach it.
    pub backups: Prefix,
    /// Where they put them, or did before, if they can't.
    pub outbox: Prefix,
    /// Where every node may put a dump.
    pub dumps: Prefix,
    /// The resource that holds the copy and the keys. With an empty name, each of its kind does.
    pub resource: ResourceId,
}

impl Site {
    pub(crate) fn is_in(&self, id: &ResourceId) -> bool {
        *id == self.resource || (self.resource.name.is_empty() && id.kind == self.resource.kind)
    }
}

/// Where the machines of a cloud find the cluster, all in its own store.
pub fn site_in_store(store: &Store, name: &ClusterName, lock: &Lock) -> Site {
    let (state, other) = (
        store.cluster(name),
        lock.backup_store
            .as_ref()
            .and_then(|own| store.open_other(own).ok()),
    );
    let backups = other.as_ref().unwrap_or(store).backups_of(name);
    let (keys, dumps) = (state.below("private/handover"), state.below("dumps"));
    Site {
        copy: None,
        keys,
        outbox: backups.clone(),
        backups,
        dumps,
        resource: ResourceId::new("store", name),
    }
}

/// Adds what each has written there. `writer` gives a machine's name among the reports, and `console` a way to see its boot.
pub async fn with_reports(
    machines: Vec<Machine>,
    reports: &Prefix,
    writer: impl Fn(&str) -> Option<String>,
    console: impl Fn(&str) -> String,
) -> Result<Vec<Machine>> {
    let with_report = async |machine: Machine| {
        let Some(writer) = writer(&machine.instance.name) else {
            return Ok(Machine {
                console: vec![format!(
                    "`{}` shows its boot",
                    console(&machine.instance.name)
                )],
                ..machine
            });
        };
        // A node writes it, so one that is damaged must not keep the others from being seen.
        match reports.read(&documents::report(&writer)).await {
            Err(error @ windlass_state::Error::Unusable { .. }) => Err(anyhow::Error::from(error)),
            report => Ok(Machine {
                report: report.ok().flatten(),
                ..machine
            }),
        }
    };
    stream::iter(machines)
        .map(with_report)
        .buffered(32)
        .try_collect()
        .await
}

#[async_trait(?Send)]
pub trait Provider {
    fn traits(&self) -> MachineTraits;

    /// The host and port at which the operator will reach the API. `lock` holds those of a cluster that exists.
    fn api_endpoint(&self, cluster: &Cluster, lock: Option<&Lock>) -> Result<(String, u16)>;

    /// Fails if the machines can't run this binary as their agent. It is for a provider whose machines all have one image.
    fn check_agent(&self, _program: &std::path::Path) -> Result<()> {
        Ok(())
    }

    /// The name of an image that the manifest gives by its id.
    async fn image_name(&self, _lock: &Lock, _image: &str) -> Result<Option<String>> {
        Ok(None)
    }

    fn site(&self, lock: &Lock) -> Site;

    /// The resource that holds an etcd member's data.
    fn disk(&self, member: &str) -> ResourceId;

    fn groups(&self) -> Option<&dyn Groups> {
        None
    }

    fn hosts(&self) -> Option<&dyn Hosts> {
        None
    }

    /// Without one, `windlass exec` goes through the machine's agent.
    fn shell(&self) -> Option<&dyn Shell> {
        None
    }

    fn engine(&self) -> Option<&dyn Engine> {
        None
    }

    /// The group in which the cloud terminates machines of its own choice when this step is carried out.
    fn group_disrupted_by(&self, _step: &Step) -> Option<String> {
        None
    }

    /// Of a managed cluster, once it exists.
    async fn control_plane(&self, _lock: &Lock) -> Result<Option<ControlPlane>> {
        Ok(None)
    }

    /// For a lock that names no host.
    async fn find_api_host(&self, lock: &Lock) -> Result<String> {
        Ok(lock.api_host.clone())
    }

    /// The resources that the cluster needs, and what exists. `agent` is this program's checksum. The machines need have
    /// no reports, if they are in groups.
    async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        agent: &str,
    ) -> Result<(Vec<Desired>, Observation)>;

    /// The same resources for Terraform, with no call to the cloud. Writing `proposal` into the store publishes them.
    async fn terraform(
        &self,
        cluster: &Cluster,
        _lock: &Lock,
        _agent: &str,
        _proposal: &str,
    ) -> Result<Module> {
        bail!(
            "{} clusters have no Terraform target\nhint: review changes with --save-plan FILE and -o json",
            cluster.cloud
        )
    }

    /// All that goes with the cluster. It changes nothing, and needs no more than the right to read.
    async fn observe(&self, lock: &Lock) -> Result<Observation>;

    async fn machines(&self, lock: &Lock) -> Result<Vec<Machine>> {
        Ok(self.observe(lock).await?.machines)
    }

    /// The disks of the cluster's PersistentVolumes, which [`Provider::observe`] must leave out. It needs only the
    /// lock, because it is also called after the cluster and its state are gone.
    async fn volumes(&self, _lock: &Lock) -> Result<Vec<Volume>> {
        Ok(Vec::new())
    }

    /// Deletes one of those, once the cluster's machines are gone. It is safe to repeat.
    async fn delete_volume(&self, lock: &Lock, volume: &Volume) -> Result<()> {
        bail!(
            "{} clusters have no cloud disks, so {} can't be deleted",
            lock.cloud,
            volume.id
        )
    }

    /// The inner error says why an upload is not that node's part of the dump. Most stores let only the node write under its name.
    async fn verify_bundle(
        &self,
        _lock: &Lock,
        _dump: &Revision,
        _node: &str,
        _upload: &[u8],
    ) -> Result<Result<()>> {
        Ok(Ok(()))
    }

    /// Fails if the cloud would delete the disks of PersistentVolumes together with the cluster.
    async fn check_volumes_can_stay(&self, _lock: &Lock) -> Result<()> {
        Ok(())
    }

    /// Runs before the first step of a cluster's deletion. It gives the cluster's id to those of the plan's resources,
    /// and of its proven `volumes`, for which the evidence would go with the cluster.
    async fn record_ownership(
        &self,
        _lock: &Lock,
        _plan: &Plan,
        _volumes: &[Volume],
    ) -> Result<()> {
        Ok(())
    }

    /// Checks that the cloud account can hold the cluster. It only reads, and local clusters and SSH hosts have no account.
    async fn check_account(&self, _cluster: &Cluster, _lock: &Lock) -> Vec<AccountCheck> {
        Vec::new()
    }

    /// Fails, before anything is changed, if the plan can't be carried out from here.
    async fn check(&self, plan: &Plan, ui: &dyn Ui) -> Result<()>;

    /// Gets what the plan's steps will need. It touches no machine.
    async fn prepare(&self, plan: &Plan, lock: &Lock, ui: &dyn Ui) -> Result<()>;

    /// Safe to repeat. Steps that delete get no `launch`. One with the property `seenAt` must not delete a machine that
    /// runs at another address. With `isLast`, no other machine takes its place.
    async fn execute(&self, step: &Step, lock: &Lock, launch: Option<&Launch>) -> Result<()>;

    /// Restores a snapshot into a scratch etcd that can reach nothing, and reads it. It needs no cluster.
    async fn examine_snapshot(
        &self,
        etcd: &Asset,
        snapshot: &std::path::Path,
        ui: &dyn Ui,
    ) -> Result<Contents>;
}

/// The checksum of the agent for the nodes that `spec.assets.agents` names none for.
pub(crate) fn agent(provider: &dyn Provider, cache: &Cache) -> Result<String> {
    let checksum = cache.agent_checksum().with_context(|| match cache.chosen_agent() {
        Some(_) => {
            "can't read the agent that WINDLASS_AGENT names\nhint: correct the variable, or run `unset WINDLASS_AGENT`"
        }
        None => "can't read this Windlass, which nodes run as their agent",
    })?;
    provider.check_agent(&cache.agent_file()?)?;
    Ok(checksum)
}
