//! The Terraform module and the account checks of a cluster on Google Kubernetes Engine, with a
//! regional control plane.

use anyhow::{Result, ensure};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use windlass_gce::{
    ClusterNetwork, GoogleApi, MachineNeeds, ProjectNeeds, add_account, add_network, labels,
};
use windlass_hint::hinted;
use windlass_provider::AccountCheck;
use windlass_spec::managed::Pool;
use windlass_spec::{ZoneSize, shortened};
use windlass_state::Access;
use windlass_terraform::json::items;
use windlass_terraform::{Module, attribute};

use crate::inputs::{Inputs, MAIN, hash, is_spot, merged, purpose, root_size, taints};
use crate::schema::{CredentialPlugin, PoolSchema, Schema};

pub(crate) const CLUSTER: &str = "google_container_cluster";
pub(crate) const POOL: &str = "google_container_node_pool";
/// GKE allows this many characters in the name of a cluster or a pool.
const LONGEST_NAME: usize = 40;
const POOLS: PoolSchema = PoolSchema {
    kind: POOL,
    name: "name",
    size: "/node_count",
    labels: "/node_config/0/labels",
    node_label: "cloud.google.com/gke-nodepool",
};

pub(crate) const SCHEMA: Schema = Schema {
    kind: CLUSTER,
    pools: POOLS,
    api_ranges: |cluster| {
        items(&cluster["master_authorized_networks_config"][0]["cidr_blocks"])
            .map(|block| &block["cidr_block"])
            .collect()
    },
    server: "/endpoint",
    ca: "/master_auth/0/cluster_ca_certificate",
    version: "/master_version",
    credential_plugin: |_, _| CredentialPlugin {
        binary: "gke-gcloud-auth-plugin",
        arguments: Vec::new(),
        install_hint: "run `gcloud components install gke-gcloud-auth-plugin`",
        needs_cluster_info: true,
    },
};

/// Refuses a change between a public and a private subnet. The pools would keep their kind of
/// address, and private ones would lose their NAT.
pub(crate) fn check_change(inputs: &Inputs) -> Result<()> {
    let cluster = inputs.attribute(CLUSTER, MAIN);
    let is_private = cluster["private_cluster_config"][0]["enable_private_nodes"] == true;
    let present = if is_private { "Private" } else { "Public" };
    ensure!(
        cluster.is_null() || is_private == inputs.has_private_nodes(),
        hinted(
            format!(
                "nothing was changed, because the subnet of a GKE cluster can't change its type, \
                 which is {present}"
            ),
            format!(
                "run `windlass edit cluster --name {} --set 'spec.subnets[0].type={present}'`",
                inputs.cluster.name
            )
        )
    );
    Ok(())
}

/// Returns the `timeouts` block, with as long for a creation as for an update. After an update, the
/// Terraform provider waits for the cluster's other operations under the time-out of a creation.
fn timeouts(inputs: &Inputs) -> Value {
    merged(
        inputs.timeouts(),
        json!({ "create": inputs.rollout_timeout() }),
    )
}

pub(crate) fn model(inputs: &Inputs) -> Module {
    let Inputs {
        cluster,
        managed,
        lockfile,
        ..
    } = inputs;
    let spec = inputs.spec();
    let location = &inputs.managed.location;
    let mut module = windlass_gce::provider(cluster, location);
    module.require_provider(7, 33);
    let links = add_network(
        &mut module,
        &ClusterNetwork {
            name: &cluster.name,
            id: &lockfile.id,
            location,
        },
        &managed.subnets,
        None::<&str>,
    );
    let account = add_account(
        &mut module,
        "node",
        &lockfile.id,
        &location.project,
        &[
            "container.defaultNodeServiceAccount",
            "artifactregistry.reader",
        ],
    );
    // The subnet above has no secondary range for pods, because GKE adds one itself, and Terraform
    // keeps the ranges of a subnet whose block names none. The cluster waits for every block so
    // far.
    let prerequisites: Vec<String> = module
        .blocks
        .iter()
        .map(|block| block.identity.clone())
        .collect();
    // With `--target terraform`, Windlass can't know whether the API has been restricted before, so
    // the files always have a list of ranges.
    let ranges = inputs.api_ranges().or(inputs.known.is_none().then(|| vec![Ipv4Net::default()])).map(
        |all| json!({ "cidr_blocks": all.iter().map(|range| json!({ "cidr_block": range })).collect::<Vec<_>>() }),
    );
    // GKE requires a release channel. This maintenance exclusion keeps the channel from upgrading
    // the minor version for as long as that version is supported.
    let hold = json!({
        "exclusion_name": "windlass-holds-the-minor", "start_time": "2026-01-01T00:00:00Z",
        "exclusion_options": { "scope": "NO_MINOR_UPGRADES", "end_time_behavior": "UNTIL_END_OF_SUPPORT" },
    });
    let body = json!({
        "name": inputs.name(LONGEST_NAME), "location": location.region, "min_master_version": inputs.minor(), "deletion_protection": false,
        "network": links.network, "subnetwork": links.subnets.values().next(), "resource_labels=": labels(cluster, &lockfile.id, &Value::Null),
        "remove_default_node_pool": true, "initial_node_count": 1, "node_config": { "service_account": account },
        "ip_allocation_policy": { "cluster_ipv4_cidr_block": spec["podCIDR"], "services_ipv4_cidr_block": spec["serviceClusterIPRange"] },
        "private_cluster_config": inputs.has_private_nodes().then(|| json!({ "enable_private_nodes": true })),
        "master_authorized_networks_config": ranges, "release_channel": { "channel": "REGULAR" },
        "maintenance_policy": { "daily_maintenance_window": { "start_time": "03:00" }, "maintenance_exclusion": hold },
        "workload_identity_config": { "workload_pool": format!("{}.svc.id.goog", location.project) },
        "timeouts": timeouts(inputs),
    });
    let id = format!(
        "projects/{}/locations/{}/clusters/{}",
        location.project,
        location.region,
        inputs.name(LONGEST_NAME)
    );
    let block = module
        .add(CLUSTER, MAIN, body, "the control plane")
        .imported_by(id)
        .ignoring(&["initial_node_count", "node_config"]);
    block.prevent_destroy = true;
    block.needs = prerequisites;
    for group in &managed.pools {
        ZoneSize::divide(&group.zones_or_subnets, group.size, group.max_size)
            .iter()
            .for_each(|zone_size| pool(&mut module, inputs, group, zone_size, &account));
    }
    for (output, name) in [("cluster_name", "name"), ("endpoint", "endpoint")] {
        module
            .outputs
            .push((output.into(), json!(attribute(CLUSTER, MAIN, name))));
    }
    module
}

/// Adds the node pool of one instance group in one zone. A group gets one pool for each zone,
/// because a GKE pool's size counts for each of its zones, while a group's size is a total.
fn pool(module: &mut Module, inputs: &Inputs, pool: &Pool, zone_size: &ZoneSize, account: &str) {
    // A pool can't change these settings, so a hash of them is part of its name.
    let fixed = json!({ "machine_type": pool.machine_type, "disk_size_gb": root_size(pool), "spot": is_spot(pool) });
    let location = &inputs.managed.location;
    let label = format!(
        "{}-{}",
        shortened(&pool.name, LONGEST_NAME - 12),
        zone_size.letter()
    );
    let name = format!("{label}-{}", hash(pool, &fixed));
    let config = json!({
        "service_account": account, "oauth_scopes": ["https://www.googleapis.com/auth/cloud-platform"], "labels=": pool.labels, "taint": taints(pool),
        "resource_labels=": labels(inputs.cluster, &inputs.lockfile.id, &Value::Null), "workload_metadata_config": { "mode": "GKE_METADATA" },
    });
    // A pool's version reads back with its patch number, which Google upgrades by itself. So the
    // version is set only for an upgrade of the minor version, and `-` stands for the control
    // plane's version.
    let is_behind = POOLS.named(inputs, &name)["version"]
        .as_str()
        .is_some_and(|version| !version.starts_with(&format!("{}.", inputs.minor())));
    let version = if inputs.known.is_some() {
        is_behind.then(|| "-".into())
    } else {
        Some(attribute(CLUSTER, MAIN, "master_version"))
    };
    let scales = zone_size.max_size > zone_size.size;
    let size = POOLS
        .size_of_predecessor(inputs, pool, &name, Some(&zone_size.zone))
        .clamp(zone_size.size, zone_size.max_size);
    let body = json!({
        "name": name, "cluster": attribute(CLUSTER, MAIN, "id"), "node_locations": [zone_size.zone], "version": version,
        if scales { "initial_node_count" } else { "node_count" }: size,
        "autoscaling": scales.then(|| json!({ "min_node_count": zone_size.size, "max_node_count": zone_size.max_size })),
        "node_config": merged(config, fixed), "timeouts": timeouts(inputs),
        // Without this, GKE deletes a pool's pods regardless of their PodDisruptionBudgets.
        "node_drain_config": { "respect_pdb_during_node_pool_deletion": true },
    });
    let id = format!(
        "{}/{}/{}/{name}",
        location.project,
        location.region,
        inputs.name(LONGEST_NAME)
    );
    module
        .add(POOL, &label, body, &purpose(pool))
        .imported_by(id)
        .of_group(&pool.name)
        .replaced_by_renaming(POOLS.name)
        .ignoring(&["initial_node_count"]);
}

fn machine_needs<'a>(inputs: &Inputs, pool: &'a Pool) -> MachineNeeds<'a> {
    MachineNeeds {
        group: &pool.name,
        machine_type: &pool.machine_type,
        zone_sizes: ZoneSize::divide(&pool.zones_or_subnets, pool.size, pool.max_size),
        disk_type: "pd-balanced",
        disk_size: root_size(pool).try_into().unwrap_or(u32::MAX),
        is_spot: is_spot(pool),
        has_external_address: !inputs.has_private_nodes(),
    }
}

pub(crate) async fn check_account(access: &Access, inputs: &Inputs<'_>) -> Vec<AccountCheck> {
    let needs = ProjectNeeds {
        name: &inputs.cluster.name,
        id: &inputs.lockfile.id,
        location: &inputs.managed.location,
        apis: vec![GoogleApi::Iam, GoogleApi::Container],
        permissions: vec!["container.clusters.create"],
        machines: inputs
            .managed
            .pools
            .iter()
            .map(|pool| machine_needs(inputs, pool))
            .collect(),
        disks: Vec::new(),
    };
    windlass_gce::check_project(access, &needs).await
}
