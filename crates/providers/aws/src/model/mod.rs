//! From a cluster to its resources. Everything here is pure.
//!
//! Properties have Terraform's names, where it has the same thing.

mod balancers;
mod firewall;
mod groups;
mod identity;
mod limits;
mod network;
mod notices;
mod policies;
mod user_data;

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use windlass_addons::Needs;
use windlass_plan::reference::reference;
use windlass_plan::{Desired, ResourceId};
use windlass_spec::aws::Aws;
use windlass_spec::{Cluster, Lock, Role};

pub(crate) use balancers::{API, BASTION};
pub(crate) use firewall::CERTIFICATES_PORT;

use crate::properties::{reshaped, tidy};
use crate::{inventory, tag_ownership, tags};

/// What only AWS knows. For Terraform, each is a reference to a data source.
#[derive(Default)]
pub(crate) struct Facts {
    pub account: String,
    /// The id and the root device, by the manifest's name.
    pub images: BTreeMap<String, (String, String)>,
    /// Of a borrowed VPC.
    pub gateway: String,
    pub zone: String,
}

/// Where the machines find the state, as `s3://` URLs.
pub(crate) struct Places {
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
    lock: &'a Lock,
    agent: &'a str,
    facts: &'a Facts,
    places: &'a Places,
    needs: Needs,
    resources: Vec<Desired>,
}

pub(crate) fn model(
    cluster: &Cluster,
    aws: &Aws,
    lock: &Lock,
    agent: &str,
    facts: &Facts,
    places: &Places,
) -> Result<Vec<Desired>> {
    let (spec, needs) = (&cluster.addons.spec, windlass_addons::needs(cluster));
    let mut model = Model {
        cluster,
        aws,
        spec,
        lock,
        agent,
        facts,
        places,
        needs,
        resources: Vec::new(),
    };
    model.network();
    model.firewall();
    model.identity()?;
    model.balancers();
    model.notices();
    model.groups()?;
    let mut resources = model.resources;
    let ids = inventory::by_identity(resources.iter().map(|resource| &resource.id));
    for resource in &mut resources {
        tidy(&mut resource.properties);
        if let Some(tags) = resource.properties.get_mut("tags") {
            tag_ownership::add_list(tags);
        }
        limits::check(resource)?;
        resource
            .needs
            .extend(inventory::referred(&mut resource.properties, &ids));
    }
    Ok(resources)
}

fn to(kind: &'static str, name: &str) -> String {
    reference(ResourceId::new(kind, name))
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

    /// Without those that make a resource ours.
    fn labels(&self, title: &str) -> Value {
        let name = self.cluster.name.as_str();
        reshaped(
            &self.spec["cloudLabels"],
            &[],
            json!({ "Name": title, tags::CLUSTER: name, tags::owned(name): "owned" }),
        )
    }

    /// `title` is its tag `Name`, and any `tags` of its properties are added to. A second of one name is left out.
    fn add(
        &mut self,
        id: ResourceId,
        title: &str,
        mut properties: Value,
        purpose: &str,
    ) -> &mut Desired {
        let own = reshaped(
            &properties["tags"],
            &[],
            json!({ tags::ID: self.lock.id, tags::RESOURCE: id.name }),
        );
        properties["tags"] = reshaped(&self.labels(title), &[], own);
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

    fn ids(&self, kinds: &[&str]) -> Vec<ResourceId> {
        self.resources
            .iter()
            .map(|own| own.id.clone())
            .filter(|id| kinds.contains(&id.kind))
            .collect()
    }

    fn arn(&self, service: &str, rest: &str) -> String {
        format!("arn:{}:{service}:{rest}", self.aws.place.partition().0)
    }
}
