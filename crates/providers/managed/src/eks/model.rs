//! The Terraform module of a cluster on EKS.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use windlass_spec::Architecture;
use windlass_spec::managed::Pool;
use windlass_terraform::json::items;
use windlass_terraform::{Module, attribute};

use super::iam::{role, trust};
use super::schema::{CLUSTER, LONGEST_NAME, POOL, POOLS, ROLE};
use super::{addons, network};
use crate::inputs::{Inputs, MAIN, hash, is_spot, merged, purpose, root_size, taints};
use crate::pools::has_failed;

pub(crate) fn model(inputs: &Inputs) -> Module {
    let mut module = Module::of(
        "aws",
        6,
        json!({ "region": inputs.managed.location.region }),
        inputs.extra(),
    );
    let subnets = network::add(&mut module, inputs);
    role(
        &mut module,
        inputs,
        "control-plane",
        trust("eks"),
        &["AmazonEKSClusterPolicy"],
    );
    role(
        &mut module,
        inputs,
        "nodes",
        trust("ec2"),
        &[
            "AmazonEKSWorkerNodePolicy",
            "AmazonEKS_CNI_Policy",
            "AmazonEC2ContainerRegistryPullOnly",
        ],
    );
    // Nodes can't join without their routes, and EKS can't clean up without its role's rights.
    let prerequisites: Vec<String> = module
        .blocks
        .iter()
        .map(|block| block.identity.clone())
        .collect();
    let name = inputs.name(LONGEST_NAME);
    let services = &inputs.spec()["serviceClusterIPRange"];
    let body = json!({
        "name": name, "version": inputs.minor(), "role_arn": attribute(ROLE, "control-plane", "arn"), "tags=": inputs.tags(Value::Null),
        "access_config": { "authentication_mode": "API", "bootstrap_cluster_creator_admin_permissions": true },
        "kubernetes_network_config": services.is_string().then(|| json!({ "service_ipv4_cidr": services })),
        "vpc_config": {
            "subnet_ids": subnets_of_control_plane(inputs, &subnets), "endpoint_private_access": true,
            "public_access_cidrs": inputs.api_ranges().map_or(json!(["0.0.0.0/0"]), |ranges| json!(ranges)),
        },
        "timeouts": inputs.timeouts(),
    });
    // AWS's API does not return these two settings, so a plan must ignore them.
    let unreadable = [
        "bootstrap_self_managed_addons",
        "access_config[0].bootstrap_cluster_creator_admin_permissions",
    ];
    let block = module
        .add(CLUSTER, MAIN, body, "the control plane")
        .imported_by(&name)
        .ignoring(&unreadable);
    block.prevent_destroy = true;
    block.needs = prerequisites;
    inputs
        .managed
        .pools
        .iter()
        .for_each(|group| pool(&mut module, inputs, group, &subnets));
    addons::add(&mut module, inputs);
    let outputs = [
        ("cluster_name", json!(attribute(CLUSTER, MAIN, "name"))),
        ("endpoint", json!(attribute(CLUSTER, MAIN, "endpoint"))),
        ("subnet_ids", json!(subnets)),
    ];
    module
        .outputs
        .extend(outputs.map(|(name, value)| (name.into(), value)));
    module
}

/// Returns those of the subnets' `ids` that the control plane uses. EKS keeps a control plane in
/// the zones that it was created in, so a subnet in a further zone is only for nodes.
fn subnets_of_control_plane<'a>(
    inputs: &Inputs,
    ids: &'a BTreeMap<String, String>,
) -> Vec<&'a String> {
    let subnets = &inputs.managed.zonal_subnets;
    let created = inputs.existing("aws_subnet");
    let zone_of = |id: &Value| {
        let shared = subnets
            .iter()
            .find(|subnet| subnet.id.as_ref().is_some_and(|known| id == known));
        let of_created = created
            .iter()
            .find(|subnet| subnet["id"] == *id)
            .and_then(|subnet| subnet["availability_zone"].as_str());
        shared
            .map(|subnet| subnet.zone.as_str())
            .or(of_created)
            .map(str::to_owned)
    };
    let present = items(&inputs.attribute(CLUSTER, MAIN)["vpc_config"][0]["subnet_ids"]);
    let zones: Option<BTreeSet<String>> = present.map(zone_of).collect();
    let can_stay = |zones: &BTreeSet<String>| {
        !zones.is_empty()
            && zones
                .iter()
                .all(|zone| subnets.iter().any(|subnet| subnet.zone == *zone))
    };
    let Some(zones) = zones.filter(can_stay) else {
        return ids.values().collect();
    };
    let is_in_zones = |name: &str| {
        subnets
            .iter()
            .any(|subnet| subnet.name == name && zones.contains(&subnet.zone))
    };
    ids.iter()
        .filter(|(name, _)| is_in_zones(name))
        .map(|(_, id)| id)
        .collect()
}

fn pool(module: &mut Module, inputs: &Inputs, pool: &Pool, subnets: &BTreeMap<String, String>) {
    // A node group can't change these settings, so a hash of them is part of its name.
    let fixed = json!({
        "instance_types": [pool.machine_type], "disk_size": root_size(pool), "capacity_type": if is_spot(pool) { "SPOT" } else { "ON_DEMAND" },
        "ami_type": if pool.architecture == Architecture::Arm64 { "AL2023_ARM_64_STANDARD" } else { "AL2023_x86_64_STANDARD" },
        "subnet_ids": pool.zones_or_subnets.iter().filter_map(|name| subnets.get(name)).collect::<BTreeSet<_>>(),
    });
    let name = format!("{}-{}", pool.name, hash(pool, &fixed));
    // The size that an autoscaler has set stays, as long as it is within the manifest's limits.
    let present = POOLS.size_of(POOLS.named(inputs, &name));
    let is_left_alone = pool.max_size > pool.size
        && present.is_none_or(|size| (pool.size..=pool.max_size).contains(&size));
    let desired = present
        .filter(|_| !is_left_alone)
        .unwrap_or(POOLS.size_of_predecessor(inputs, pool, &name, None));
    let body = json!({
        "node_group_name": name, "cluster_name": attribute(CLUSTER, MAIN, "name"), "node_role_arn": attribute(ROLE, "nodes", "arn"),
        // By this reference, the control plane is upgraded first.
        "version": attribute(CLUSTER, MAIN, "version"),
        "scaling_config": { "min_size": pool.size, "max_size": pool.max_size.max(1), "desired_size": desired.clamp(pool.size, pool.max_size) },
        "labels=": pool.labels, "taint": taints(pool), "tags=": inputs.tags(Value::Null), "timeouts": inputs.timeouts(),
    });
    let block = module
        .add(POOL, &pool.name, merged(body, fixed), &purpose(pool))
        .imported_by(format!("{}:{name}", inputs.name(LONGEST_NAME)))
        .of_group(&pool.name)
        .replaced_by_renaming(POOLS.name);
    block.ignoring(if is_left_alone {
        &["scaling_config[0].desired_size"]
    } else {
        &[]
    });
    if has_failed(POOLS.named(inputs, &name)) {
        // The replacement has the same name, so the failed node group must be deleted first.
        block.is_broken = true;
        block.body["lifecycle"]["create_before_destroy"] = json!(false);
    }
}
