//! Amazon's Elastic Kubernetes Service.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use windlass_spec::aws::{Subnet, SubnetKind};
use windlass_spec::managed::Pool;
use windlass_spec::{Architecture, shortened};
use windlass_terraform::{Module, Whereabouts, attribute};

use crate::eks_addons;
use crate::pools::{PoolKind, has_failed};
use crate::service::{
    ID, Inputs, OWN, Service, hash, is_spot, items, joined, purpose, root_size, taints,
};

pub(crate) const CLUSTER: &str = "aws_eks_cluster";
pub(crate) const VPC: &str = "aws_vpc";
pub(crate) const LONGEST_NAME: usize = 100;
pub(crate) const POOL: &str = "aws_eks_node_group";
pub(crate) const ROLE: &str = "aws_iam_role";
const TABLE: &str = "aws_route_table";
const POOLS: PoolKind = PoolKind {
    kind: POOL,
    name: "node_group_name",
    size: "/scaling_config/0/desired_size",
    labels: "/labels",
    node_label: "eks.amazonaws.com/nodegroup",
};

pub(crate) const SERVICE: Service = Service {
    kind: CLUSTER,
    pools: POOLS,
    model,
    check_change: |_| Ok(()),
    api_ranges: |cluster| items(&cluster["vpc_config"][0]["public_access_cidrs"]),
    access: |own| {
        [
            &own["endpoint"],
            &own["certificate_authority"][0]["data"],
            &own["version"],
        ]
    },
    plugin: |own, lock| {
        let (name, region) = (
            own["name"].as_str().unwrap_or_default(),
            lock.place.as_ref().map_or("", |place| &place.region),
        );
        (
            "aws",
            [
                "--region",
                region,
                "eks",
                "get-token",
                "--cluster-name",
                name,
                "--output",
                "json",
            ]
            .map(String::from)
            .into(),
            "install the AWS CLI",
        )
    },
};

fn model(given: &Inputs) -> Module {
    let mut module = Module::of(
        "aws",
        6,
        json!({ "region": given.managed.place.region }),
        given.extra(),
    );
    let subnets = network(&mut module, given);
    role(
        &mut module,
        given,
        "control-plane",
        trust("eks"),
        &["AmazonEKSClusterPolicy"],
    );
    role(
        &mut module,
        given,
        "nodes",
        trust("ec2"),
        &[
            "AmazonEKSWorkerNodePolicy",
            "AmazonEKS_CNI_Policy",
            "AmazonEC2ContainerRegistryPullOnly",
        ],
    );
    // Nodes can't join without their routes, and EKS can't clean up without its role's rights.
    let ground: Vec<String> = module
        .blocks
        .iter()
        .map(|own| own.identity.clone())
        .collect();
    let (name, services) = (
        given.name(LONGEST_NAME),
        &given.spec()["serviceClusterIPRange"],
    );
    let body = json!({
        "name": name, "version": given.minor(), "role_arn": attribute(ROLE, "control-plane", "arn"), "tags=": given.tags(Value::Null),
        "access_config": { "authentication_mode": "API", "bootstrap_cluster_creator_admin_permissions": true },
        "kubernetes_network_config": services.is_string().then(|| json!({ "service_ipv4_cidr": services })),
        "vpc_config": {
            "subnet_ids": subnets_of_control_plane(given, &subnets), "endpoint_private_access": true,
            "public_access_cidrs": given.api_ranges().map_or(json!(["0.0.0.0/0"]), |ranges| json!(ranges)),
        },
        "timeouts": given.timeouts(),
    });
    // AWS never says how these two were set.
    let unreadable = [
        "bootstrap_self_managed_addons",
        "access_config[0].bootstrap_cluster_creator_admin_permissions",
    ];
    let block = module
        .add(CLUSTER, OWN, body, "the control plane")
        .found_by(&name)
        .ignoring(&unreadable);
    (block.is_precious, block.needs) = (true, ground);
    given
        .managed
        .pools
        .iter()
        .for_each(|own| pool(&mut module, given, own, &subnets));
    eks_addons::add(&mut module, given);
    let outputs = [
        ("cluster_name", json!(attribute(CLUSTER, OWN, "name"))),
        ("endpoint", json!(attribute(CLUSTER, OWN, "endpoint"))),
        ("subnet_ids", json!(subnets)),
    ];
    module
        .outputs
        .extend(outputs.map(|(name, value)| (name.into(), value)));
    module
}

/// EKS keeps a control plane in the zones that it was created in, so a subnet in a further zone is only for nodes.
fn subnets_of_control_plane<'a>(
    given: &Inputs,
    ids: &'a BTreeMap<String, String>,
) -> Vec<&'a String> {
    let subnets = &given.managed.zonal_subnets;
    let created = given.existing("aws_subnet");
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
    let present = items(&given.attribute(CLUSTER, OWN)["vpc_config"][0]["subnet_ids"]);
    let zones: Option<BTreeSet<String>> = present.into_iter().map(zone_of).collect();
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

fn pool(module: &mut Module, given: &Inputs, pool: &Pool, subnets: &BTreeMap<String, String>) {
    let fixed = json!({
        "instance_types": [pool.machine_type], "disk_size": root_size(pool), "capacity_type": if is_spot(pool) { "SPOT" } else { "ON_DEMAND" },
        "ami_type": if pool.architecture == Architecture::Arm64 { "AL2023_ARM_64_STANDARD" } else { "AL2023_x86_64_STANDARD" },
        "subnet_ids": pool.places.iter().filter_map(|name| subnets.get(name)).collect::<BTreeSet<_>>(),
    });
    let name = format!("{}-{}", pool.name, hash(pool, &fixed));
    // An autoscaler's size stays while the manifest allows it.
    let present = POOLS.size_of(POOLS.named(given, &name));
    let is_left_alone = pool.max_size > pool.size
        && present.is_none_or(|size| (pool.size..=pool.max_size).contains(&size));
    let desired = present
        .filter(|_| !is_left_alone)
        .unwrap_or(POOLS.size_of_predecessor(given, pool, &name, None));
    let body = json!({
        "node_group_name": name, "cluster_name": attribute(CLUSTER, OWN, "name"), "node_role_arn": attribute(ROLE, "nodes", "arn"),
        // By this reference, the control plane is upgraded first.
        "version": attribute(CLUSTER, OWN, "version"),
        "scaling_config": { "min_size": pool.size, "max_size": pool.max_size.max(1), "desired_size": desired.clamp(pool.size, pool.max_size) },
        "labels=": pool.labels, "taint": taints(pool), "tags=": given.tags(Value::Null), "timeouts": given.timeouts(),
    });
    let block = module
        .add(POOL, &pool.name, joined(body, fixed), &purpose(pool))
        .found_by(format!("{}:{name}", given.name(LONGEST_NAME)))
        .of_group(&pool.name)
        .replaced_by_renaming(POOLS.name);
    block.ignoring(if is_left_alone {
        &["scaling_config[0].desired_size"]
    } else {
        &[]
    });
    if has_failed(POOLS.named(given, &name)) {
        // Its successor has the same name, so it must go first.
        block.is_broken = true;
        block.body["lifecycle"]["create_before_destroy"] = json!(false);
    }
}

/// The statement that lets one of AWS's services assume a role.
pub(crate) fn trust(service: &str) -> Value {
    json!({ "Effect": "Allow", "Action": "sts:AssumeRole", "Principal": { "Service": format!("{service}.amazonaws.com") } })
}

/// `policies` are AWS's managed ones, each with its path. Returns the role's name.
pub(crate) fn role(
    module: &mut Module,
    given: &Inputs,
    label: &str,
    trust: Value,
    policies: &[&str],
) -> String {
    let (name, partition) = (
        shortened(&format!("eks-{label}.{}", given.cluster.name), 64),
        given.managed.place.partition().0,
    );
    let body = json!({ "name": name, "assume_role_policy": json!({ "Version": "2012-10-17", "Statement": [trust] }).to_string(), "tags=": given.tags(Value::Null) });
    module
        .add(ROLE, label, body, "what these act as")
        .found_by(&name);
    for policy in policies {
        let arn = format!("arn:{partition}:iam::aws:policy/{policy}");
        let body = json!({ "role": attribute(ROLE, label, "name"), "policy_arn": arn });
        module
            .add(
                "aws_iam_role_policy_attachment",
                &format!("{label}-{policy}"),
                body,
                policy,
            )
            .found_by(format!("{name}/{arn}"));
    }
    name
}

/// One whose id AWS chooses, and which is found by its tags. Returns how others name it.
fn tagged(
    module: &mut Module,
    given: &Inputs,
    [kind, label]: [&str; 2],
    body: Value,
    purpose: &str,
) -> String {
    let name = format!("{label}.{}", given.cluster.name);
    let tags = given.tags(joined(json!({ "Name": name }), body["tags="].clone()));
    let mut search = json!({ "tags=": { ID: given.lock.id, "Name": name } });
    if kind == "aws_nat_gateway" {
        // One that was deleted is listed for an hour.
        search["filter"] = json!({ "name": "state", "values": ["pending", "available"] });
    }
    module
        .add(kind, label, joined(body, json!({ "tags=": tags })), purpose)
        .whereabouts = Some(Whereabouts::Search(search));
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
        .found_by(format!("{id}/{table}"));
}

/// Returns each subnet's id, by its name.
fn network(module: &mut Module, given: &Inputs) -> BTreeMap<String, String> {
    let subnets = &given.managed.zonal_subnets;
    if given.managed.place.network_id.is_some() {
        return subnets
            .iter()
            .filter_map(|own| Some((own.name.clone(), own.id.clone()?)))
            .collect();
    }
    let body = json!({ "cidr_block": given.cluster.network.nodes, "enable_dns_hostnames": true });
    let vpc = tagged(module, given, [VPC, OWN], body, "the cluster's network");
    let gateway = tagged(
        module,
        given,
        ["aws_internet_gateway", OWN],
        json!({ "vpc_id": vpc }),
        "the way to the internet",
    );
    let table = |module: &mut Module, label: &str, (key, target): (&str, &str)| {
        let own = tagged(
            module,
            given,
            [TABLE, label],
            json!({ "vpc_id": vpc }),
            "the routes of these subnets",
        );
        let body =
            json!({ "route_table_id": own, "destination_cidr_block": "0.0.0.0/0", key: target });
        module
            .add("aws_route", label, body, "the way out")
            .found_by(format!("{own}_0.0.0.0/0"));
        own
    };
    let (public, mut ids) = (
        table(module, "public", ("gateway_id", &gateway)),
        BTreeMap::new(),
    );
    for subnet in subnets {
        let is_private = subnet.kind == SubnetKind::Private;
        let role = format!(
            "kubernetes.io/role/{}elb",
            if is_private { "internal-" } else { "" }
        );
        let body = json!({ "vpc_id": vpc, "availability_zone": subnet.zone, "cidr_block": subnet.range, "map_public_ip_on_launch": subnet.kind == SubnetKind::Public, "tags=": { role: "1" } });
        ids.insert(
            subnet.name.clone(),
            tagged(
                module,
                given,
                ["aws_subnet", &subnet.name],
                body,
                &format!("addresses in {}", subnet.zone),
            ),
        );
    }
    let mut of_zones = BTreeMap::new();
    for subnet in subnets {
        let outer = subnets.iter().find(|own| {
            subnet.kind == SubnetKind::Private
                && own.kind != SubnetKind::Private
                && own.zone == subnet.zone
        });
        let private = outer.map(|outer| {
            let make = || {
                let (label, purpose) = (&subnet.zone, "the way out of private subnets");
                let address = tagged(
                    module,
                    given,
                    ["aws_eip", label],
                    json!({ "domain": "vpc" }),
                    purpose,
                );
                let nat = tagged(
                    module,
                    given,
                    ["aws_nat_gateway", label],
                    json!({ "allocation_id": address, "subnet_id": ids[&outer.name] }),
                    purpose,
                );
                module
                    .blocks
                    .last_mut()
                    .into_iter()
                    .for_each(|own| own.needs.push(format!("aws_internet_gateway.{OWN}")));
                table(module, label, ("nat_gateway_id", &nat))
            };
            of_zones.entry(&subnet.zone).or_insert_with(make).clone()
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
