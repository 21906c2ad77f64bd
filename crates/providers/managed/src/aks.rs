//! Azure Kubernetes Service.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windlass_spec::managed::Pool;
use windlass_terraform::{Module, attribute};

use crate::pools::PoolKind;
use crate::service::{Inputs, OWN, Service, hash, is_spot, items, joined, purpose, root_size};

pub(crate) const CLUSTER: &str = "azurerm_kubernetes_cluster";
pub(crate) const POOL: &str = "azurerm_kubernetes_cluster_node_pool";
const GROUP: &str = "azurerm_resource_group";
const NETWORK: &str = "azurerm_virtual_network";
const SUBNET: &str = "azurerm_subnet";
const CALLER: &str = "data.azurerm_client_config";
/// Microsoft's application for every cluster's API.
const SERVER_ID: &str = "6dae42f8-4368-4678-94ff-3960e28e3630";
/// The size of AKS's own pool.
pub(crate) const SYSTEM_NODES: u32 = 2;
/// Operators set these with `az` to get an upgrade through. The provider would replace the pool to unset them.
const DRAIN_SETTINGS: [&str; 2] = [
    "upgrade_settings[0].drain_timeout_in_minutes",
    "upgrade_settings[0].undrainable_node_behavior",
];
const POOLS: PoolKind = PoolKind {
    kind: POOL,
    name: "name",
    size: "/node_count",
    labels: "/node_labels",
    node_label: "kubernetes.azure.com/agentpool",
};

pub(crate) const SERVICE: Service = Service {
    kind: CLUSTER,
    pools: POOLS,
    model,
    check_change,
    api_ranges: |cluster| items(&cluster["api_server_access_profile"][0]["authorized_ip_ranges"]),
    access: |own| {
        [
            &own["kube_config"][0]["host"],
            &own["kube_config"][0]["cluster_ca_certificate"],
            &own["current_kubernetes_version"],
        ]
    },
    plugin: |_, _| {
        (
            "kubelogin",
            ["get-token", "--server-id", SERVER_ID, "--login", "azurecli"]
                .map(String::from)
                .into(),
            "run `az aks install-cli`",
        )
    },
};

/// Besides the listed ranges, AKS admits only the cluster's shared outbound address. A node with a public address of its
/// own does not use that. The list changes before any pool does, so the old nodes count too.
fn check_change(given: &Inputs) -> Result<()> {
    let mut pools = given.existing(POOL);
    pools.push(&given.attribute(CLUSTER, OWN)["default_node_pool"][0]);
    let has_public_nodes = !given.has_private_nodes()
        || pools
            .iter()
            .any(|pool| pool["node_public_ip_enabled"] == true);
    ensure!(
        !has_public_nodes || !given.narrows_api_access(),
        "nothing was changed, because spec.kubernetesApiAccess would lock out the nodes, which have public addresses\n\
         hint: with `windlass edit cluster --name {}`, set that field back and give the subnet `type: Private`; apply \
         that, which replaces the nodes, and then restrict the API",
        given.cluster.name
    );
    Ok(())
}

pub(crate) fn system_machine_type<'a>(given: &'a Inputs) -> &'a str {
    given.spec()["cloudConfig"]["azure"]["systemMachineType"]
        .as_str()
        .unwrap_or("Standard_D4ds_v5")
}

/// What every pool has.
fn common(given: &Inputs) -> Value {
    json!({
        "orchestrator_version": given.minor(), "vnet_subnet_id": attribute(SUBNET, OWN, "id"), "tags=": given.tags(Value::Null),
        "node_public_ip_enabled": !given.has_private_nodes(),
    })
}

fn model(given: &Inputs) -> Module {
    let (
        Inputs {
            cluster,
            managed,
            lock,
            ..
        },
        place,
    ) = (given, &given.managed.place);
    let mut module = Module::of(
        "azurerm",
        4,
        json!({ "subscription_id": place.project, "features": {} }),
        given.extra(),
    );
    module.require_provider(4, 74);
    // The name of the group that AKS makes for the nodes holds this one twice, and the region, in 80 characters.
    let (name, range) = (
        given.name(26),
        managed.subnets.first().and_then(|own| own.range),
    );
    let group = format!("/subscriptions/{}/resourceGroups/{name}", place.project);
    let (network, own) = (
        format!("{group}/providers/Microsoft.Network/virtualNetworks/{name}"),
        format!("{group}/providers/Microsoft.ContainerService/managedClusters/{name}"),
    );
    let placed =
        json!({ "name": name, "location": place.region, "tags=": given.tags(Value::Null) });
    module.add(CALLER, OWN, json!({}), "");
    module
        .add(GROUP, OWN, placed.clone(), "holds all of the cluster")
        .found_by(&group);
    let placed = joined(
        placed,
        json!({ "resource_group_name": attribute(GROUP, OWN, "name") }),
    );
    let space = Some(cluster.network.nodes)
        .filter(|own| own.prefix_len() > 0)
        .or(range);
    module
        .add(
            NETWORK,
            OWN,
            joined(placed.clone(), json!({ "address_space": [space] })),
            "the cluster's network",
        )
        .found_by(&network);
    let subnet = managed.subnets.first().map_or("nodes", |own| &own.name);
    let body = json!({ "name": subnet, "resource_group_name": placed["resource_group_name"], "virtual_network_name": attribute(NETWORK, OWN, "name"), "address_prefixes": [range] });
    module
        .add(SUBNET, OWN, body, "the nodes' addresses")
        .found_by(format!("{network}/subnets/{subnet}"));

    // AKS's first pool can't be removed or drained, so no group is made that one.
    let system = json!({
        "name": "system", "temporary_name_for_rotation": "systemnext", "node_count": SYSTEM_NODES, "only_critical_addons_enabled": true, "upgrade_settings": { "max_surge": "10%" },
        "vm_size": system_machine_type(given),
    });
    let ranges = &cluster.network;
    let body = json!({
        "dns_prefix": name, "kubernetes_version": given.minor(), "sku_tier": "Standard", "local_account_disabled": true, "oidc_issuer_enabled": true,
        "identity": { "type": "SystemAssigned" }, "default_node_pool": joined(system, common(given)),
        "azure_active_directory_role_based_access_control": { "azure_rbac_enabled": true, "tenant_id": attribute(CALLER, OWN, "tenant_id") },
        "api_server_access_profile": given.api_ranges().map(|all| json!({ "authorized_ip_ranges": all })),
        "timeouts": given.timeouts(),
        "network_profile": { "network_plugin": "azure", "network_plugin_mode": "overlay", "pod_cidr": ranges.pods, "service_cidr": ranges.services, "dns_service_ip": ranges.dns_service() },
    });
    let of_system_pool = DRAIN_SETTINGS.map(|setting| format!("default_node_pool[0].{setting}"));
    module
        .add(
            CLUSTER,
            OWN,
            joined(placed, body),
            "the control plane, and two nodes for its addons",
        )
        .found_by(&own)
        .ignoring(&of_system_pool.each_ref().map(String::as_str))
        .is_precious = true;

    let grants = [
        (
            "admin",
            "Azure Kubernetes Service RBAC Cluster Admin",
            (CLUSTER, own.clone()),
            attribute(CALLER, OWN, "object_id"),
            "whoever makes the cluster may use it",
        ),
        (
            "network",
            "Network Contributor",
            (SUBNET, format!("{network}/subnets/{subnet}")),
            attribute(CLUSTER, OWN, "identity[0].principal_id"),
            "Services get balancers in the subnet",
        ),
    ];
    for (label, role, (kind, scope), principal, purpose) in grants {
        let name = windlass_tofu::uuid(&(&lock.id, label));
        let body = json!({ "name": name, "scope": attribute(kind, OWN, "id"), "role_definition_name": role, "principal_id": principal });
        // The next to apply must not take it from the first.
        module
            .add("azurerm_role_assignment", label, body, purpose)
            .found_by(format!(
                "{scope}/providers/Microsoft.Authorization/roleAssignments/{name}"
            ))
            .ignoring(&["principal_id"]);
    }
    managed
        .pools
        .iter()
        .for_each(|each| pool(&mut module, given, each, &own));
    module.outputs.extend(
        [
            ("cluster_name", (CLUSTER, "name")),
            ("resource_group", (GROUP, "name")),
            ("endpoint", (CLUSTER, "fqdn")),
        ]
        .map(|(output, (kind, name))| (output.into(), json!(attribute(kind, OWN, name)))),
    );
    module
}

fn pool(module: &mut Module, given: &Inputs, pool: &Pool, cluster: &str) {
    let (is_spot, scales, common) = (is_spot(pool), pool.max_size > pool.size, common(given));
    let fixed = json!({
        "vm_size": pool.machine_type, "os_disk_size_gb": root_size(pool), "zones": pool.places, "node_public_ip_enabled": common["node_public_ip_enabled"],
        "priority": is_spot.then_some("Spot"), "eviction_policy": is_spot.then_some("Delete"),
    });
    let (hash, start) = (hash(pool, &fixed), pool.name.replace('-', ""));
    let (mut labels, mut taints) = (
        json!(pool.labels),
        pool.taints
            .iter()
            .map(|own| format!("{}={}:{}", own.key, own.value, own.effect))
            .collect::<Vec<_>>(),
    );
    if is_spot {
        // AKS adds these, and they would read back as a change.
        labels["kubernetes.azure.com/scalesetpriority"] = json!("spot");
        taints.push("kubernetes.azure.com/scalesetpriority=spot:NoSchedule".into());
    }
    let name = format!("{start:.6}{hash}");
    let size = POOLS
        .size_of_predecessor(given, pool, &name, None)
        .clamp(pool.size, pool.max_size);
    let body = json!({
        "name": name, "kubernetes_cluster_id": attribute(CLUSTER, OWN, "id"), "node_labels=": labels, "node_taints": taints,
        "node_count": size, "auto_scaling_enabled": scales, "min_count": scales.then_some(pool.size), "max_count": scales.then_some(pool.max_size),
        "upgrade_settings": (!is_spot).then(|| json!({ "max_surge": "10%" })), "timeouts": given.timeouts(),
    });
    // AKS sets `gpu_driver` on a pool with GPUs, and the provider would replace the pool to unset it.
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
            joined(joined(body, common), fixed),
            &purpose(pool),
        )
        .found_by(format!("{cluster}/agentPools/{name}"))
        .of_group(&pool.name)
        .replaced_by_renaming(POOLS.name)
        .ignoring(&ignored);
}
