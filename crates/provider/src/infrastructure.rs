//! The resources of a cluster: what the manifest asks for, what exists, and changing one of them.

use anyhow::Result;
use async_trait::async_trait;
use windlass_plan::{Desired, Observed, Plan, Step};
use windlass_spec::{Cluster, Lockfile};

use crate::machine::Machine;

#[derive(Clone, Copy)]
pub struct SurveyRequest<'a> {
    pub cluster: &'a Cluster,
    pub lock: &'a Lockfile,
    /// The checksum of the agent that new machines run. It is empty for a managed cluster.
    pub agent: &'a str,
}

/// The two sides that a plan is made from.
#[derive(Debug, Clone, Default)]
pub struct Survey {
    pub desired: Vec<Desired>,
    /// The machines of scaling groups have no reports here, because a plan must not cost a read
    /// for each node.
    pub observation: Observation,
}

/// What exists of a cluster.
#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// Each resource comes after those that it needs.
    pub resources: Vec<Observed>,
    pub machines: Vec<Machine>,
    /// The resources that `delete cluster` lists and leaves alone.
    pub unproven: Vec<Unproven>,
}

/// A resource that looks like the cluster's, for instance by its name, with no proof that it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unproven {
    /// The kind in words for the operator, such as `load balancer`.
    pub kind: &'static str,
    pub name: String,
    /// Why it may be the cluster's, and what proof it lacks.
    pub reason: String,
}

#[async_trait(?Send)]
pub trait Infrastructure {
    /// Returns the resources that the cluster needs and those that exist. It changes nothing.
    async fn survey(&self, request: SurveyRequest<'_>) -> Result<Survey>;

    /// Returns all that would be deleted with the cluster. It needs only the right to read, and no
    /// manifest, so that a cluster whose manifest is no longer valid can still be deleted.
    async fn observe(&self, lock: &Lockfile) -> Result<Observation>;

    /// Carries out a step on one of the provider's own kinds of resource, and is safe to repeat.
    /// `agent` is the checksum of the agent in the discovery prefix, and is absent while the
    /// cluster is being deleted.
    async fn execute(&self, lock: &Lockfile, step: &Step, agent: Option<&str>) -> Result<()>;
}

/// For a platform that can tell beforehand that a plan would fail halfway.
#[async_trait(?Send)]
pub trait PlanCheck {
    /// Fails, before anything is changed, if the plan can't be carried out from here.
    async fn check_plan(&self, plan: &Plan) -> Result<()>;
}

/// For a platform whose machines get their binaries from the command.
#[async_trait(?Send)]
pub trait Downloads {
    /// Fetches what the plan's steps will need. It touches no machine.
    async fn download_for(&self, lock: &Lockfile, plan: &Plan) -> Result<()>;
}

/// For a cloud that reacts to some changes by terminating machines, with no drain by Windlass.
pub trait Disruptions {
    /// The group in which the cloud terminates machines of its own choice because of this step.
    fn group_disrupted_by(&self, step: &Step) -> Option<String>;
}
