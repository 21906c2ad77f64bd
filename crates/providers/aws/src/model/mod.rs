//! Turns a cluster into the resources that it needs. Everything here is pure.
//!
//! Properties have Terraform's names, where it has the same thing.

mod groups;
mod identity;
mod limits;
mod load_balancers;
mod network;
mod policies;
mod security_groups;
mod termination_events;
mod user_data;

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use windlass_addons::Needs;
use windlass_plan::reference::reference;
use windlass_plan::{Desired, ResourceId};
use windlass_spec::aws::Aws;
use windlass_spec::{Cluster, Lockfile, Role};

use crate::kind::{Kind, is_one_of};
use crate::properties::{reshaped, tidy};
use crate::{references, tags};

pub(crate) use security_groups::CERTIFICATES_PORT;

/// What only AWS knows. For Terraform, each is a reference to a data source.
#[derive(Default)]
pub(crate) struct Lookups {
    pub account: String,
    /// Each image's id and root device, by the name that the manifest gives it.
    pub images: BTreeMap<String, (String, String)>,
    /// The internet gateway of a shared VPC.
    pub gateway: String,
    pub zone: String,
}

/// Where the machines find the state, as `s3://` URLs.
pub(crate) struct StoreUrls {
    pub region: String,
    pub state: String,
    pub discovery: String,
    pub keys: String,
    pub reports: String,
    pub dumps: String,
    pub backups: String,
}

struct Model<'a> {
    cluster: &'a Cluster,
    aws: &'a Aws,
    /// The cluster's `spec`, with each value in its one proper form.
    spec: &'a Value,
    lock: &'a Lockfile,
    agent: &'a str,
    looked_up: &'a Lookups,
    urls: &'a StoreUrls,
    needs: Needs,
    resources: Vec<Desired>,
}

pub(crate) fn model(
    cluster: &Cluster,
    aws: &Aws,
    lock: &Lockfile,
    agent: &str,
    looked_up: &Lookups,
    urls: &StoreUrls,
) -> Result<Vec<Desired>> {
    let spec = &cluster.addons.spec;
    let needs = windlass_addons::needs(cluster);
    let mut model = Model {
        cluster,
        aws,
        spec,
        lock,
        agent,
        looked_up,
        urls,
        needs,
        resources: Vec::new(),
    };
    model.network();
    model.security_groups();
    model.identity()?;
    model.load_balancers();
    model.termination_events();
    model.groups()?;
    let mut resources = model.resources;
    let ids = references::by_identity(resources.iter().map(|resource| &resource.id));
    for resource in &mut resources {
        tidy(&mut resource.properties);
        if let Some(tags) = resource.properties.get_mut("tags") {
            tags::ownership::add_list(tags);
        }
        limits::check(resource)?;
        resource
            .needs
            .extend(references::referred(&mut resource.properties, &ids));
    }
    Ok(resources)
}

fn reference_to(kind: Kind, name: &str) -> String {
    reference(kind.id(name))
}

/// kOps' word for the machines of a role. A bastion has none.
fn plural(role: Option<Role>) -> &'static str {
    match role {
        Some(Role::ControlPlane) => "masters",
        Some(Role::Node) => "nodes",
        None => "bastions",
    }
}

impl Model<'_> {
    fn named(&self, prefix: &str) -> String {
        format!("{prefix}.{}", self.cluster.name)
    }

    /// The tags of every resource, without those that prove its owner.
    fn labels(&self, title: &str) -> Value {
        let name = self.cluster.name.as_str();
        reshaped(
            &self.spec["cloudLabels"],
            &[],
            json!({ "Name": title, tags::CLUSTER: name, tags::owned(name): "owned" }),
        )
    }

    /// `title` is its tag `Name`, and any `tags` of its properties are added to. A second resource
    /// with the same id is left out.
    fn add(
        &mut self,
        id: ResourceId,
        title: &str,
        mut properties: Value,
        purpose: &str,
    ) -> &mut Desired {
        let tags = reshaped(
            &properties["tags"],
            &[],
            json!({ tags::ID: self.lock.id, tags::RESOURCE: id.name }),
        );
        properties["tags"] = reshaped(&self.labels(title), &[], tags);
        self.add_untagged(id, properties, purpose)
    }

    fn add_untagged(&mut self, id: ResourceId, properties: Value, purpose: &str) -> &mut Desired {
        let at = self
            .resources
            .iter()
            .position(|other| other.id == id)
            .unwrap_or_else(|| {
                self.resources.push(Desired::new(id, properties, purpose));
                self.resources.len() - 1
            });
        &mut self.resources[at]
    }

    fn ids(&self, kinds: &[Kind]) -> Vec<ResourceId> {
        self.resources
            .iter()
            .map(|resource| resource.id.clone())
            .filter(|id| is_one_of(id.kind, kinds))
            .collect()
    }

    fn arn(&self, service: &str, rest: &str) -> String {
        format!("arn:{}:{service}:{rest}", self.aws.location.partition().0)
    }
}
