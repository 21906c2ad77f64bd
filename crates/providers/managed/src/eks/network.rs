//! The VPC of a cluster on EKS, with its subnets, routes and NAT gateways.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use windlass_spec::aws::{Subnet, SubnetKind};
use windlass_terraform::{ImportBy, Module, attribute};

use super::schema::VPC;
use crate::inputs::{CLUSTER_ID_TAG, Inputs, MAIN, merged};

const TABLE: &str = "aws_route_table";

/// Adds a resource whose id AWS chooses, so that it is imported by its tags. Returns a reference to
/// its id. `kind` and `label` are its Terraform type and label.
fn add_tagged(
    module: &mut Module,
    inputs: &Inputs,
    [kind, label]: [&str; 2],
    body: Value,
    purpose: &str,
) -> String {
    let name = format!("{label}.{}", inputs.cluster.name);
    let tags = inputs.tags(merged(json!({ "Name": name }), body["tags="].clone()));
    let mut search = json!({ "tags=": { CLUSTER_ID_TAG: inputs.lockfile.id, "Name": name } });
    if kind == "aws_nat_gateway" {
        // AWS lists a deleted NAT gateway for an hour, and the search must not find it.
        search["filter"] = json!({ "name": "state", "values": ["pending", "available"] });
    }
    module
        .add(kind, label, merged(body, json!({ "tags=": tags })), purpose)
        .import_by = Some(ImportBy::Search(search));
    attribute(kind, label, "id")
}

fn associate(module: &mut Module, subnet: &Subnet, id: &str, table: &str) {
    let body = json!({ "subnet_id": id, "route_table_id": table });
    module
        .add(
            "aws_route_table_association",
            &subnet.name,
            body,
            "the subnet's way out",
        )
        .imported_by(format!("{id}/{table}"));
}

/// Adds the network, unless the VPC is shared. Returns each subnet's id or a reference to it, by
/// the subnet's name.
pub(super) fn add(module: &mut Module, inputs: &Inputs) -> BTreeMap<String, String> {
    let subnets = &inputs.managed.zonal_subnets;
    if inputs.managed.location.network_id.is_some() {
        return subnets
            .iter()
            .filter_map(|subnet| Some((subnet.name.clone(), subnet.id.clone()?)))
            .collect();
    }
    let body = json!({ "cidr_block": inputs.cluster.network.nodes, "enable_dns_hostnames": true });
    let vpc = add_tagged(module, inputs, [VPC, MAIN], body, "the cluster's network");
    let gateway = add_tagged(
        module,
        inputs,
        ["aws_internet_gateway", MAIN],
        json!({ "vpc_id": vpc }),
        "the way to the internet",
    );
    let table = |module: &mut Module, label: &str, (key, target): (&str, &str)| {
        let table_id = add_tagged(
            module,
            inputs,
            [TABLE, label],
            json!({ "vpc_id": vpc }),
            "the routes of these subnets",
        );
        let body = json!({ "route_table_id": table_id, "destination_cidr_block": "0.0.0.0/0", key: target });
        module
            .add("aws_route", label, body, "the way out")
            .imported_by(format!("{table_id}_0.0.0.0/0"));
        table_id
    };
    let public = table(module, "public", ("gateway_id", &gateway));
    let mut ids = BTreeMap::new();
    for subnet in subnets {
        let is_private = subnet.kind == SubnetKind::Private;
        let role = format!(
            "kubernetes.io/role/{}elb",
            if is_private { "internal-" } else { "" }
        );
        let body = json!({ "vpc_id": vpc, "availability_zone": subnet.zone, "cidr_block": subnet.range, "map_public_ip_on_launch": subnet.kind == SubnetKind::Public, "tags=": { role: "1" } });
        ids.insert(
            subnet.name.clone(),
            add_tagged(
                module,
                inputs,
                ["aws_subnet", &subnet.name],
                body,
                &format!("addresses in {}", subnet.zone),
            ),
        );
    }
    let mut private_tables = BTreeMap::new();
    for subnet in subnets {
        let public_subnet = subnets.iter().find(|other| {
            subnet.kind == SubnetKind::Private
                && other.kind != SubnetKind::Private
                && other.zone == subnet.zone
        });
        let private = public_subnet.map(|public_subnet| {
            let add_private_table = || {
                let label = &subnet.zone;
                let purpose = "the way out of private subnets";
                let address = add_tagged(
                    module,
                    inputs,
                    ["aws_eip", label],
                    json!({ "domain": "vpc" }),
                    purpose,
                );
                let nat = add_tagged(
                    module,
                    inputs,
                    ["aws_nat_gateway", label],
                    json!({ "allocation_id": address, "subnet_id": ids[&public_subnet.name] }),
                    purpose,
                );
                if let Some(nat_block) = module.blocks.last_mut() {
                    nat_block.needs.push(format!("aws_internet_gateway.{MAIN}"));
                }
                table(module, label, ("nat_gateway_id", &nat))
            };
            private_tables
                .entry(&subnet.zone)
                .or_insert_with(add_private_table)
                .clone()
        });
        associate(
            module,
            subnet,
            &ids[&subnet.name],
            private.as_ref().unwrap_or(&public),
        );
    }
    ids
}
