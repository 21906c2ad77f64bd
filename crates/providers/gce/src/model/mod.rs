//! From a cluster to its module. Everything here is pure.

mod balancer;
mod dns;
mod firewall;
mod groups;
mod identity;
pub(crate) mod network;
mod startup;

use std::collections::HashMap;

use anyhow::Result;
pub(crate) use groups::etcd_disks;
pub use identity::add_account;
use serde_json::{Value, json};
use windlass_addons::Needs;
use windlass_spec::{Cluster, ClusterId, Lock, Place, PodNetwork, gce};
use windlass_terraform::{Block, Module};

use crate::names;

pub(crate) const ADDRESS: &str = "google_compute_address";
pub(crate) const BUCKET_GRANT: &str = "google_storage_bucket_iam_member";
pub(crate) const MANAGER: &str = "google_compute_instance_group_manager";
pub(crate) const TEMPLATE: &str = "google_compute_instance_template";

/// Where the machines find the state, as `gs://` URLs.
pub(crate) struct Places {
    pub state: String,
    pub discovery: String,
    pub keys: String,
    pub reports: String,
    pub dumps: String,
    pub backups: String,
}

pub(crate) struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub gce: &'a gce::Gce,
    pub lock: &'a Lock,
    pub agent: &'a str,
    pub places: Places,
    /// Those that the managed groups have now, by name. Absent for the Terraform target.
    pub sizes: Option<HashMap<String, u64>>,
    /// The Cloud DNS zone of the API's record. Absent for the Terraform target, whose file looks it up.
    pub dns_zone: Option<String>,
    /// The module that was applied or handed out last.
    pub previous: &'a Module,
}

struct Model<'a> {
    given: &'a Inputs<'a>,
    /// The cluster's `spec`, with each value in its one proper form.
    spec: &'a Value,
    links: network::Links,
    needs: Needs,
    module: Module,
}

/// A module with nothing but Google's provider.
pub fn provider(cluster: &Cluster, place: &Place) -> Module {
    let settings = json!({ "project": place.project, "region": place.region, "compute_custom_endpoint": place.endpoint, "add_terraform_attribution_label": false });
    Module::of(
        "google",
        7,
        settings,
        &cluster.addons.spec["target"]["terraform"]["providerExtraConfig"],
    )
}

/// The operator's, from the cluster and then from `more`, and those that make a resource ours.
pub fn labels(cluster: &Cluster, id: &ClusterId, more: &Value) -> Value {
    let given = [&cluster.addons.spec["cloudLabels"], more]
        .into_iter()
        .filter_map(Value::as_object)
        .flatten();
    let given = given.map(|(key, value)| {
        (
            key.to_lowercase(),
            value.as_str().unwrap_or_default().to_lowercase(),
        )
    });
    given
        .chain([
            (names::ID.into(), id.to_string()),
            (names::CLUSTER_NAME.into(), gce::network_name(&cluster.name)),
        ])
        .collect()
}

pub(crate) fn model(given: &Inputs) -> Result<Module> {
    let (
        Inputs {
            cluster, gce, lock, ..
        },
        mut module,
    ) = (given, provider(given.cluster, &given.gce.place));
    let aliases = (cluster.network.provider == PodNetwork::Gce).then_some(cluster.network.pods);
    let links = network::add_network(
        &mut module,
        &network::Site {
            name: &cluster.name,
            id: &lock.id,
            place: &gce.place,
        },
        &gce.subnets,
        aliases,
    );
    let outputs = [
        ("cluster_name", json!(cluster.name)),
        ("project", json!(gce.place.project)),
        ("region", json!(gce.place.region)),
    ];
    module.outputs.extend(
        outputs
            .into_iter()
            .chain([
                ("network", json!(links.network)),
                ("subnetworks", json!(links.subnets)),
            ])
            .map(|(name, value)| (name.into(), value)),
    );
    let mut model = Model {
        given,
        spec: &cluster.addons.spec,
        links,
        needs: windlass_addons::needs(cluster),
        module,
    };
    model.firewall();
    model.identity();
    model.groups()?;
    model.balancer();
    Ok(model.module)
}

/// With the object that puts the new configs into effect, once the groups and their rights are as those need them.
pub(crate) fn with_publication(mut module: Module, places: &Places, proposal: &str) -> Module {
    let needs = module
        .blocks
        .iter()
        .filter(|own| own.kind == MANAGER || own.kind.contains("_iam_"))
        .map(|own| own.identity.clone())
        .collect();
    let (bucket, path) = bucket_and_path(&places.state);
    let body =
        json!({ "bucket": bucket, "name": format!("{path}/proposal.json"), "content": proposal });
    module
        .add("google_storage_bucket_object", "publication", body, "")
        .needs = needs;
    module
}

fn bucket_and_path(place: &str) -> (&str, &str) {
    place
        .trim_start_matches("gs://")
        .split_once('/')
        .unwrap_or_default()
}

impl Model<'_> {
    fn site(&self) -> network::Site<'_> {
        network::Site {
            name: &self.given.cluster.name,
            id: &self.given.lock.id,
            place: &self.given.gce.place,
        }
    }

    /// In the cluster's own project, and under kOps' name unless `body` has one. `collection` is as in its URL.
    fn add(
        &mut self,
        kind: &str,
        label: &str,
        collection: &str,
        body: Value,
        purpose: &str,
    ) -> &mut Block {
        let Inputs {
            cluster, lock, gce, ..
        } = self.given;
        let site = network::Site {
            name: &cluster.name,
            id: &lock.id,
            place: &gce.place,
        };
        site.add(
            &mut self.module,
            [kind, label],
            [&gce.place.project, collection],
            body,
            purpose,
        )
    }

    fn in_region(&self, collection: &str) -> String {
        format!("regions/{}/{collection}", self.site().place.region)
    }
}
