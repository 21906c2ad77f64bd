//! The Terraform module of a cluster on AKS.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_spec::managed::Pool;
use windlass_terraform::json::items;
use windlass_terraform::{Module, attribute};

use crate::inputs::{Inputs, MAIN, hash, is_spot, merged, purpose, root_size};
use crate::schema::{CredentialPlugin, PoolSchema, Schema};

pub(crate) const CLUSTER: &str = "azurerm_kubernetes_cluster";
pub(crate) const POOL: &str = "azurerm_kubernetes_cluster_node_pool";
const GROUP: &str = "azurerm_resource_group";
const NETWORK: &str = "azurerm_virtual_network";
const SUBNET: &str = "azurerm_subnet";
const CALLER: &str = "data.azurerm_client_config";
/// The id of the Microsoft Entra application for which `kubelogin` gets tokens. It is the same for
/// every AKS cluster.
const SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";
/// The number of nodes in the system pool, which runs AKS's own addons.
pub(crate) const SYSTEM_NODES: u32 = 2;
/// Operators set these with `az` to get an upgrade through. The provider would replace the pool to
/// unset them.
const DRAIN_SETTINGS: [&str; 2] = [
    "upgrade_settings[0].drain_timeout_in_minutes",
    "upgrade_settings[0].undrainable_node_behavior",
];
const POOLS: PoolSchema = PoolSchema {
    kind: POOL,
    name: "name",
    size: "/node_count",
    labels: "/node_labels",
    node_label: "kubernetes.azure.com/agentpool",
};

pub(crate) const SCHEMA: Schema = Schema {
    kind: CLUSTER,
    pools: POOLS,
    api_ranges: |cluster| {
        items(&cluster["api_server_access_profile"][0]["authorized_ip_ranges"]).collect()
    },
    server: "/kube_config/0/host",
    ca: "/kube_config/0/cluster_ca_certificate",
    version: "/current_kubernetes_version",
    credential_plugin: |_, _| CredentialPlugin {
        binary: "kubelogin",
        arguments: ["get-token", "--server-id", SERVER_ID, "--login", "azurecli"]
            .map(String::from)
            .into(),
        install_hint: "run `az aks install-cli`",
        needs_cluster_info: false,
    },
};

/// Fails if narrowing `spec.kubernetesApiAccess` would lock the nodes out of the API.
///
/// Besides the listed ranges, AKS admits only the cluster's shared outbound address, which a node
/// with a public address does not use. The ranges change before any pool does, so the existing
/// nodes count too.
pub(crate) fn check_change(inputs: &Inputs) -> Result<()> {
    let mut pools = inputs.existing(POOL);
    pools.push(&inputs.attribute(CLUSTER, MAIN)["default_node_pool"][0]);
    let has_public_nodes = !inputs.has_private_nodes()
        || pools
            .iter()
            .any(|pool| pool["node_public_ip_enabled"] == true);
    ensure!(
        !has_public_nodes || !inputs.narrows_api_access(),
        hinted(
            "nothing was changed, because spec.kubernetesApiAccess would lock out the nodes, which \
             have public addresses",
            format!(
                "run `windlass edit cluster --name {}` to revert that field and give the subnet \
                 `type: Private`; apply that, which replaces the nodes, and then restrict the API",
                inputs.cluster.name
            )
        )
    );
    Ok(())
}

pub(crate) fn system_machine_type<'a>(inputs: &'a Inputs) -> &'a str {
    inputs.spec()["cloudConfig"]["azure"]["systemMachineType"]
        .as_str()
        .unwrap_or("Standard_D4ds_v5")
}

/// Returns the settings that every pool has.
fn common(inputs: &Inputs) -> Value {
    json!({
        "orchestrator_version": inputs.minor(), "vnet_subnet_id": attribute(SUBNET, MAIN, "id"), "tags=": inputs.tags(Value::Null),
        "node_public_ip_enabled": !inputs.has_private_nodes(),
    })
}

pub(crate) fn model(inputs: &Inputs) -> Module {
    let Inputs {
        cluster,
        managed,
        lockfile,
        ..
    } = inputs;
    let location = &inputs.managed.location;
    let mut module = Module::of(
        "azurerm",
        4,
        json!({ "subscription_id": location.project, "features": {} }),
        inputs.extra(),
    );
    module.require_provider(4, 74);
    // AKS creates a resource group for the nodes, whose name holds this name twice and the region,
    // and may have at most 80 characters.
    let name = inputs.name(26);
    let range = managed.subnets.first().and_then(|subnet| subnet.range);
    let group = format!("/subscriptions/{}/resourceGroups/{name}", location.project);
    let network = format!("{group}/providers/Microsoft.Network/virtualNetworks/{name}");
    let cluster_id = format!("{group}/providers/Microsoft.ContainerService/managedClusters/{name}");
    let placed =
        json!({ "name": name, "location": location.region, "tags=": inputs.tags(Value::Null) });
    module.add(CALLER, MAIN, json!({}), "");
    module
        .add(GROUP, MAIN, placed.clone(), "holds all of the cluster")
        .imported_by(&group);
    let placed = merged(
        placed,
        json!({ "resource_group_name": attribute(GROUP, MAIN, "name") }),
    );
    let space = Some(cluster.network.nodes)
        .filter(|nodes| nodes.prefix_len() > 0)
        .or(range);
    module
        .add(
            NETWORK,
            MAIN,
            merged(placed.clone(), json!({ "address_space": [space] })),
            "the cluster's network",
        )
        .imported_by(&network);
    let subnet = managed
        .subnets
        .first()
        .map_or("nodes", |subnet| &subnet.name);
    let body = json!({ "name": subnet, "resource_group_name": placed["resource_group_name"], "virtual_network_name": attribute(NETWORK, MAIN, "name"), "address_prefixes": [range] });
    module
        .add(SUBNET, MAIN, body, "the nodes' addresses")
        .imported_by(format!("{network}/subnets/{subnet}"));

    // AKS's first pool can't be removed or drained, so it is a pool of its own rather than one of
    // the manifest's groups.
    let system = json!({
        "name": "system", "temporary_name_for_rotation": "systemnext", "node_count": SYSTEM_NODES, "only_critical_addons_enabled": true, "upgrade_settings": { "max_surge": "10%" },
        "vm_size": system_machine_type(inputs),
    });
    let ranges = &cluster.network;
    let body = json!({
        "dns_prefix": name, "kubernetes_version": inputs.minor(), "sku_tier": "Standard", "local_account_disabled": true, "oidc_issuer_enabled": true,
        "identity": { "type": "SystemAssigned" }, "default_node_pool": merged(system, common(inputs)),
        "azure_active_directory_role_based_access_control": { "azure_rbac_enabled": true, "tenant_id": attribute(CALLER, MAIN, "tenant_id") },
        "api_server_access_profile": inputs.api_ranges().map(|all| json!({ "authorized_ip_ranges": all })),
        "timeouts": inputs.timeouts(),
        "network_profile": { "network_plugin": "azure", "network_plugin_mode": "overlay", "pod_cidr": ranges.pods, "service_cidr": ranges.services, "dns_service_ip": ranges.dns_service() },
    });
    let of_system_pool = DRAIN_SETTINGS.map(|setting| format!("default_node_pool[0].{setting}"));
    module
        .add(
            CLUSTER,
            MAIN,
            merged(placed, body),
            "the control plane, and two nodes for its addons",
        )
        .imported_by(&cluster_id)
        .ignoring(&of_system_pool.each_ref().map(String::as_str))
        .prevent_destroy = true;

    let grants = [
        (
            "admin",
            "Azure Kubernetes Service RBAC Cluster Admin",
            (CLUSTER, cluster_id.clone()),
            attribute(CALLER, MAIN, "object_id"),
            "whoever makes the cluster may use it",
        ),
        (
            "network",
            "Network Contributor",
            (SUBNET, format!("{network}/subnets/{subnet}")),
            attribute(CLUSTER, MAIN, "identity[0].principal_id"),
            "Services get balancers in the subnet",
        ),
    ];
    for (label, role, (kind, scope), principal, purpose) in grants {
        let name = windlass_tofu::uuid(&(&lockfile.id, label));
        let body = json!({ "name": name, "scope": attribute(kind, MAIN, "id"), "role_definition_name": role, "principal_id": principal });
        // The principal is ignored, so that a second operator's apply does not take the role from
        // the first.
        module
            .add("azurerm_role_assignment", label, body, purpose)
            .imported_by(format!(
                "{scope}/providers/Microsoft.Authorization/roleAssignments/{name}"
            ))
            .ignoring(&["principal_id"]);
    }
    managed
        .pools
        .iter()
        .for_each(|each| pool(&mut module, inputs, each, &cluster_id));
    module.outputs.extend(
        [
            ("cluster_name", (CLUSTER, "name")),
            ("resource_group", (GROUP, "name")),
            ("endpoint", (CLUSTER, "fqdn")),
        ]
        .map(|(output, (kind, name))| (output.into(), json!(attribute(kind, MAIN, name)))),
    );
    module
}

fn pool(module: &mut Module, inputs: &Inputs, pool: &Pool, cluster: &str) {
    let is_spot = is_spot(pool);
    let scales = pool.max_size > pool.size;
    let common = common(inputs);
    // A pool can't change these settings, so a hash of them is part of its name.
    let fixed = json!({
        "vm_size": pool.machine_type, "os_disk_size_gb": root_size(pool), "zones": pool.zones_or_subnets, "node_public_ip_enabled": common["node_public_ip_enabled"],
        "priority": is_spot.then_some("Spot"), "eviction_policy": is_spot.then_some("Delete"),
    });
    let hash = hash(pool, &fixed);
    let start = pool.name.replace('-', "");
    let mut labels = json!(pool.labels);
    let mut taints = pool
        .taints
        .iter()
        .map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect))
        .collect::<Vec<_>>();
    if is_spot {
        // AKS adds this label and this taint to a Spot pool. Without them here, every plan would
        // show a change.
        labels["kubernetes.azure.com/scalesetpriority"] = json!("spot");
        taints.push("kubernetes.azure.com/scalesetpriority=spot:NoSchedule".into());
    }
    let name = format!("{start:.6}{hash}");
    let size = POOLS
        .size_of_predecessor(inputs, pool, &name, None)
        .clamp(pool.size, pool.max_size);
    let body = json!({
        "name": name, "kubernetes_cluster_id": attribute(CLUSTER, MAIN, "id"), "node_labels=": labels, "node_taints": taints,
        "node_count": size, "auto_scaling_enabled": scales, "min_count": scales.then_some(pool.size), "max_count": scales.then_some(pool.max_size),
        "upgrade_settings": (!is_spot).then(|| json!({ "max_surge": "10%" })), "timeouts": inputs.timeouts(),
    });
    // AKS sets `gpu_driver` on a pool with GPUs, and the provider would replace the pool to unset
    // it.
    let mut ignored = vec!["gpu_driver"];
    if !is_spot {
        ignored.extend(DRAIN_SETTINGS);
    }
    if scales {
        ignored.push("node_count");
    }
    module
        .add(
            POOL,
            &pool.name,
            merged(merged(body, common), fixed),
            &purpose(pool),
        )
        .imported_by(format!("{cluster}/agentPools/{name}"))
        .of_group(&pool.name)
        .replaced_by_renaming(POOLS.name)
        .ignoring(&ignored);
}
