//! Google Kubernetes Engine, with a regional control plane.

use anyhow::{Result, ensure};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use windlass_gce::{NetworkSite, add_account, add_network, labels};
use windlass_spec::managed::Pool;
use windlass_spec::{Share, shortened};
use windlass_terraform::{Module, attribute};

use crate::pools::PoolKind;
use crate::service::{
    Inputs, OWN, Service, hash, is_spot, items, joined, purpose, root_size, taints,
};

pub(crate) const CLUSTER: &str = "google_container_cluster";
pub(crate) const POOL: &str = "google_container_node_pool";
/// Of a cluster's name, and of a pool's.
const LONGEST: usize = 40;
const POOLS: PoolKind = PoolKind {
    kind: POOL,
    name: "name",
    size: "/node_count",
    labels: "/node_config/0/labels",
    node_label: "cloud.google.com/gke-nodepool",
};

pub(crate) const SERVICE: Service = Service {
    kind: CLUSTER,
    pools: POOLS,
    model,
    check_change,
    api_ranges: |cluster| {
        let blocks = items(&cluster["master_authorized_networks_config"][0]["cidr_blocks"]);
        blocks
            .into_iter()
            .map(|block| &block["cidr_block"])
            .collect()
    },
    access: |own| {
        [
            &own["endpoint"],
            &own["master_auth"][0]["cluster_ca_certificate"],
            &own["master_version"],
        ]
    },
    plugin: |_, _| {
        (
            "gke-gcloud-auth-plugin",
            Vec::new(),
            "run `gcloud components install gke-gcloud-auth-plugin`",
        )
    },
};

/// The pools would keep their kind of address, and private ones would lose their NAT.
fn check_change(given: &Inputs) -> Result<()> {
    let cluster = given.attribute(CLUSTER, OWN);
    let is_private = cluster["private_cluster_config"][0]["enable_private_nodes"] == true;
    let present = if is_private { "Private" } else { "Public" };
    ensure!(
        cluster.is_null() || is_private == given.has_private_nodes(),
        "nothing was changed, because the subnet of a GKE cluster can't change its type, which is {present}\n\
         hint: run `windlass edit cluster --name {} --set 'spec.subnets[0].type={present}'`",
        given.cluster.name
    );
    Ok(())
}

/// After an update, the provider waits for the cluster's other operations under the time-out of a creation.
fn timeouts(given: &Inputs) -> Value {
    joined(
        given.timeouts(),
        json!({ "create": given.rollout_timeout() }),
    )
}

fn model(given: &Inputs) -> Module {
    let (
        Inputs {
            cluster,
            managed,
            lock,
            ..
        },
        spec,
        place,
    ) = (given, given.spec(), &given.managed.place);
    let mut module = windlass_gce::provider(cluster, place);
    module.require_provider(7, 33);
    let links = add_network(
        &mut module,
        &NetworkSite {
            name: &cluster.name,
            id: &lock.id,
            place,
        },
        &managed.subnets,
        None::<&str>,
    );
    let account = add_account(
        &mut module,
        "node",
        &lock.id,
        &place.project,
        &[
            "container.defaultNodeServiceAccount",
            "artifactregistry.reader",
        ],
    );
    // GKE adds the pods' range there itself, and a subnet whose config names none keeps those that it has.
    let ground: Vec<String> = module
        .blocks
        .iter()
        .map(|own| own.identity.clone())
        .collect();
    // Files for Terraform can't know whether the API has been restricted before.
    let ranges = given.api_ranges().or(given.known.is_none().then(|| vec![Ipv4Net::default()])).map(
        |all| json!({ "cidr_blocks": all.iter().map(|range| json!({ "cidr_block": range })).collect::<Vec<_>>() }),
    );
    // Google takes no cluster outside a channel. This keeps the channel from changing the minor while that is supported.
    let hold = json!({
        "exclusion_name": "windlass-holds-the-minor", "start_time": "2026-01-01T00:00:00Z",
        "exclusion_options": { "scope": "NO_MINOR_UPGRADES", "end_time_behavior": "UNTIL_END_OF_SUPPORT" },
    });
    let body = json!({
        "name": given.name(LONGEST), "location": place.region, "min_master_version": given.minor(), "deletion_protection": false,
        "network": links.network, "subnetwork": links.subnets.values().next(), "resource_labels=": labels(cluster, &lock.id, &Value::Null),
        "remove_default_node_pool": true, "initial_node_count": 1, "node_config": { "service_account": account },
        "ip_allocation_policy": { "cluster_ipv4_cidr_block": spec["podCIDR"], "services_ipv4_cidr_block": spec["serviceClusterIPRange"] },
        "private_cluster_config": given.has_private_nodes().then(|| json!({ "enable_private_nodes": true })),
        "master_authorized_networks_config": ranges, "release_channel": { "channel": "REGULAR" },
        "maintenance_policy": { "daily_maintenance_window": { "start_time": "03:00" }, "maintenance_exclusion": hold },
        "workload_identity_config": { "workload_pool": format!("{}.svc.id.goog", place.project) },
        "timeouts": timeouts(given),
    });
    let id = format!(
        "projects/{}/locations/{}/clusters/{}",
        place.project,
        place.region,
        given.name(LONGEST)
    );
    let block = module
        .add(CLUSTER, OWN, body, "the control plane")
        .found_by(id)
        .ignoring(&["initial_node_count", "node_config"]);
    (block.is_precious, block.needs) = (true, ground);
    for own in &managed.pools {
        Share::divide(&own.places, own.size, own.max_size)
            .iter()
            .for_each(|share| pool(&mut module, given, (own, share), &account));
    }
    module.outputs.extend(["name", "endpoint"].map(|name| {
        (
            name.replace("name", "cluster_name"),
            json!(attribute(CLUSTER, OWN, name)),
        )
    }));
    module
}

/// One for each zone, since GKE's sizes are for each, and a group's are for all.
fn pool(module: &mut Module, given: &Inputs, (pool, share): (&Pool, &Share), account: &str) {
    let (fixed, place) = (
        json!({ "machine_type": pool.machine_type, "disk_size_gb": root_size(pool), "spot": is_spot(pool) }),
        &given.managed.place,
    );
    let label = format!("{}-{}", shortened(&pool.name, LONGEST - 12), share.letter());
    let name = format!("{label}-{}", hash(pool, &fixed));
    let config = json!({
        "service_account": account, "oauth_scopes": ["https://www.googleapis.com/auth/cloud-platform"], "labels=": pool.labels, "taint": taints(pool),
        "resource_labels=": labels(given.cluster, &given.lock.id, &Value::Null), "workload_metadata_config": { "mode": "GKE_METADATA" },
    });
    // A pool's version reads back with its patch, which Google moves. So it is set only for an upgrade: `-` is the control plane's.
    let is_behind = POOLS.named(given, &name)["version"]
        .as_str()
        .is_some_and(|own| !own.starts_with(&format!("{}.", given.minor())));
    let version = if given.known.is_some() {
        is_behind.then(|| "-".into())
    } else {
        Some(attribute(CLUSTER, OWN, "master_version"))
    };
    let scales = share.max_size > share.size;
    let size = POOLS
        .size_of_predecessor(given, pool, &name, Some(&share.zone))
        .clamp(share.size, share.max_size);
    let body = json!({
        "name": name, "cluster": attribute(CLUSTER, OWN, "id"), "node_locations": [share.zone], "version": version,
        if scales { "initial_node_count" } else { "node_count" }: size,
        "autoscaling": scales.then(|| json!({ "min_node_count": share.size, "max_node_count": share.max_size })),
        "node_config": joined(config, fixed), "timeouts": timeouts(given),
        // Without this, GKE deletes a pool's pods regardless of their PodDisruptionBudgets.
        "node_drain_config": { "respect_pdb_during_node_pool_deletion": true },
    });
    let id = format!(
        "{}/{}/{}/{name}",
        place.project,
        place.region,
        given.name(LONGEST)
    );
    module
        .add(POOL, &label, body, &purpose(pool))
        .found_by(id)
        .of_group(&pool.name)
        .replaced_by_renaming(POOLS.name)
        .ignoring(&["initial_node_count"]);
}
