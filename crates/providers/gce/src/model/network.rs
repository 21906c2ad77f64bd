//! The network, its subnets and their NAT. A cluster on GKE has the same.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde_json::{Value, json};
use windlass_spec::{CloudLocation, ClusterId, ClusterName, RegionalSubnet, gce};
use windlass_terraform::json::text_or_empty;
use windlass_terraform::{Block, Module, attribute};

use crate::names;
use crate::terraform_types::{NAT, NETWORK, SUBNET};

const ROUTER: &str = "google_compute_router";

/// The cluster that resources are added for, and its project, region and network.
pub struct ClusterNetwork<'a> {
    pub name: &'a ClusterName,
    pub id: &'a ClusterId,
    pub location: &'a CloudLocation,
}

/// The references by which other resources name the network and its subnets.
pub struct Links {
    pub network: String,
    /// The key is the subnet's name in the manifest.
    pub subnets: BTreeMap<String, String>,
}

impl ClusterNetwork<'_> {
    /// Adds a resource whose description has the cluster's id. It gets the name that kOps would
    /// give it, unless `body` has one. `kind` and `label` are its Terraform type and label.
    /// `collection` is the part of its URL between the project and the name.
    pub(crate) fn add<'m>(
        &self,
        module: &'m mut Module,
        [kind, label]: [&str; 2],
        [project, collection]: [&str; 2],
        body: Value,
        purpose: &str,
    ) -> &'m mut Block {
        let other = (project != self.location.project).then_some(project);
        let mut whole = json!({ "name": gce::name(label, self.name), "project": other, "description": names::description(self.id) });
        windlass_addons::merge(&mut whole, body);
        let id = format!(
            "projects/{project}/{collection}/{}",
            text_or_empty(&whole["name"])
        );
        module.add(kind, label, whole, purpose).imported_by(id)
    }
}

/// Adds the network and the subnets that are not shared, and NAT for the subnets that need it.
/// `aliases` is the range of the pods, if they get their addresses from the subnet.
pub fn add_network(
    module: &mut Module,
    cluster: &ClusterNetwork,
    subnets: &[RegionalSubnet],
    aliases: Option<impl Display>,
) -> Links {
    let (project, shared) = cluster.location.network();
    let region = &cluster.location.region;
    let network = shared.map_or(attribute(NETWORK, "own", "self_link"), |name| {
        format!("projects/{project}/global/networks/{name}")
    });
    if shared.is_none() {
        let body =
            json!({ "name": gce::network_name(cluster.name), "auto_create_subnetworks": false });
        cluster.add(
            module,
            [NETWORK, "own"],
            [project, "global/networks"],
            body,
            "the cluster's network",
        );
    }
    let collection = format!("regions/{region}/subnetworks");
    let mut links = BTreeMap::new();
    for subnet in subnets {
        let link = subnet
            .id
            .as_ref()
            .map_or(attribute(SUBNET, &subnet.name, "self_link"), |id| {
                format!("projects/{project}/{collection}/{id}")
            });
        links.insert(subnet.name.clone(), link);
        let Some(range) = subnet.range else {
            module.shared.push((SUBNET.into(), subnet.name.clone()));
            continue;
        };
        let secondary = aliases
            .as_ref()
            .map(|pods| json!({ "range_name": gce::name("pods", cluster.name), "ip_cidr_range": pods.to_string() }));
        let body = json!({ "network": network, "region": region, "ip_cidr_range": range, "private_ip_google_access": true, "secondary_ip_range": secondary });
        cluster.add(
            module,
            [SUBNET, &subnet.name],
            [project, &collection],
            body,
            &format!("the machines' addresses, {range}"),
        );
    }
    let translated = subnets.iter().filter(|subnet| subnet.has_nat).map(
        |subnet| json!({ "name": links[&subnet.name], "source_ip_ranges_to_nat": ["ALL_IP_RANGES"] }),
    );
    let translated = translated.collect::<Vec<_>>();
    let routers = format!("regions/{region}/routers");
    if !translated.is_empty() {
        let purpose = "the way out of private subnets";
        cluster.add(
            module,
            [ROUTER, "nat"],
            [project, &routers],
            json!({ "network": network, "region": region }),
            purpose,
        );
        // With the default of 64 fixed ports, all pods of a node together could hold only 64
        // connections to one address.
        let body = json!({
            "enable_dynamic_port_allocation": true, "min_ports_per_vm": 64, "enable_endpoint_independent_mapping": false,
            "description": null, "router": attribute(ROUTER, "nat", "name"), "region": region, "subnetwork": translated,
            "nat_ip_allocate_option": "AUTO_ONLY", "source_subnetwork_ip_ranges_to_nat": "LIST_OF_SUBNETWORKS",
        });
        cluster.add(
            module,
            [NAT, "nat"],
            [
                project,
                &format!("{routers}/{}", gce::name("nat", cluster.name)),
            ],
            body,
            purpose,
        );
    }
    Links {
        network,
        subnets: links,
    }
}
