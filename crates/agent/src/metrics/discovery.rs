//! Lets Prometheus find etcd, the controller manager, the scheduler and kube-proxy, which run as
//! systemd units and not as pods.
//!
//! Charts such as kube-prometheus-stack make Services in `kube-system` that select kubeadm's pods,
//! and ServiceMonitors that select those Services by their labels. Here such a Service has no
//! endpoints, and Kubernetes would undo any that were added to it. So it gets a companion: a
//! Service with the same labels and ports and no selector, whose endpoints are the nodes. A cluster
//! without such a chart gets no objects.

use std::collections::{BTreeSet, HashSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Endpoints, Service as KubeService};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch::Receiver;
use tokio::time::sleep;
use windlass_k8s::{call, call_if_found, list_where};
use windlass_protocol::join::View;
use windlass_protocol::{
    CONTROLLER_MANAGER_PORT, ETCD_METRICS_PORT, KUBE_PROXY_METRICS_PORT, SCHEDULER_PORT,
};
use windlass_spec::Revision;

use crate::services::{Node, Service};

const NAMESPACE: &str = "kube-system";
/// This label marks a companion, and names the service whose nodes it lists.
const COMPANION_LABEL: &str = "windlass/metrics-of";
const UPDATE_INTERVAL: Duration = Duration::from_secs(30);

/// Each component, the label whose value is its name on kubeadm's pods, and its metrics port.
const TARGETS: [(Service, &str, u16); 4] = [
    (Service::Etcd, "component", ETCD_METRICS_PORT),
    (
        Service::ControllerManager,
        "component",
        CONTROLLER_MANAGER_PORT,
    ),
    (Service::Scheduler, "component", SCHEDULER_PORT),
    (Service::KubeProxy, "k8s-app", KUBE_PROXY_METRICS_PORT),
];

struct Companion {
    name: String,
    service: Value,
    endpoints: Value,
}

/// Keeps the companion Services and their endpoints current. Every control plane does this, and all
/// arrive at the same objects. A failure is only logged, since it must not hold up a roll.
pub(crate) async fn keep_current(
    client: &kube::Client,
    node: &Node,
    mut view: Receiver<View>,
) -> ! {
    loop {
        let _ = view.wait_for(|view| view.routes.is_some()).await;
        let current = view.borrow().clone();
        if let Err(error) = update(client, node, &current).await {
            tracing::warn!("can't update the Services for metrics: {error:#}");
        }
        sleep(UPDATE_INTERVAL).await;
    }
}

async fn update(client: &kube::Client, node: &Node, view: &View) -> Result<()> {
    let services = Api::<KubeService>::namespaced(client.clone(), NAMESPACE);
    let endpoints = Api::<Endpoints>::namespaced(client.clone(), NAMESPACE);
    let existing = list_where(&services, ListParams::default(), |_| true).await?;
    let apply = PatchParams::apply("windlass").force();
    let mut wanted = HashSet::new();
    for original in &existing {
        let Some(companion) = companion_of(original, node, view) else {
            continue;
        };
        // If the original Service has endpoints, the operator runs pods with that label, such as a
        // metrics proxy. With a companion, the metrics would be scraped twice.
        let selected = call_if_found(endpoints.get(&original.name_any())).await?;
        if selected
            .and_then(|selected| selected.subsets)
            .is_some_and(|subsets| !subsets.is_empty())
        {
            continue;
        }
        let name = &companion.name;
        let context = || format!("can't apply {NAMESPACE}/{name}");
        call(services.patch(name, &apply, &Patch::Apply(&companion.service)))
            .await
            .with_context(context)?;
        call(endpoints.patch(name, &apply, &Patch::Apply(&companion.endpoints)))
            .await
            .with_context(context)?;
        wanted.insert(companion.name);
    }
    for service in existing
        .iter()
        .filter(|service| is_companion(service) && !wanted.contains(&service.name_any()))
    {
        call_if_found(services.delete(&service.name_any(), &DeleteParams::default())).await?;
    }
    Ok(())
}

fn is_companion(service: &KubeService) -> bool {
    service.labels().contains_key(COMPANION_LABEL) && service.name_any().starts_with("windlass-")
}

/// Builds the companion of a Service. Returns `None` unless the Service selects one of [`TARGETS`].
fn companion_of(original: &KubeService, node: &Node, view: &View) -> Option<Companion> {
    let spec = original
        .spec
        .as_ref()
        .filter(|_| original.metadata.deletion_timestamp.is_none())?;
    let mut selector = spec.selector.clone()?;
    // kubeadm's control plane pods have this label too.
    selector.retain(|key, value| !(key == "tier" && value == "control-plane"));
    let (service, _, default_port) = TARGETS.into_iter().find(|(service, label, _)| {
        selector.len() == 1
            && selector
                .get(*label)
                .is_some_and(|value| value == service.name())
    })?;
    if node.component(service).disabled {
        return None;
    }
    let addresses: BTreeSet<Ipv4Addr> = match service {
        Service::KubeProxy => view
            .routes
            .iter()
            .flatten()
            .filter_map(|(_, route)| route.address)
            .collect(),
        _ => view.control_planes.values().copied().collect(),
    };

    let mut service_ports = Vec::new();
    let mut endpoint_ports = Vec::new();
    for port in spec.ports.as_ref()? {
        let target = match port.target_port {
            Some(IntOrString::Int(number)) => number,
            _ => default_port.into(),
        };
        let name = port.name.clone().unwrap_or_default();
        service_ports.push(
            json!({ "name": name, "port": port.port, "targetPort": target, "protocol": "TCP" }),
        );
        endpoint_ports.push(json!({ "name": name, "port": target, "protocol": "TCP" }));
    }

    let name = format!(
        "windlass-{}-{}",
        service.name(),
        Revision::of(&original.name_any())
    );
    let mut labels = original.labels().clone();
    labels.insert(COMPANION_LABEL.into(), service.name().into());
    // The owner makes Kubernetes delete the companion when the chart is uninstalled.
    let owner = json!({ "apiVersion": "v1", "kind": "Service", "name": original.name_any(), "uid": original.uid()? });
    let metadata = json!({ "name": name, "labels": labels, "ownerReferences": [owner] });
    let addresses: Vec<Value> = addresses
        .iter()
        .map(|address| json!({ "ip": address }))
        .collect();
    let subsets = if addresses.is_empty() {
        json!([])
    } else {
        json!([{ "addresses": addresses, "ports": endpoint_ports }])
    };
    Some(Companion {
        name,
        service: json!({
            "apiVersion": "v1", "kind": "Service", "metadata": metadata,
            "spec": { "clusterIP": "None", "ports": service_ports },
        }),
        // Prometheus Operator reads Endpoints by default, and Kubernetes mirrors them into
        // EndpointSlices.
        endpoints: json!({ "apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::services::tests::control_plane_with;

    fn companion(node: &Node, selector: Value) -> Option<Companion> {
        let original = json!({
            "metadata": { "name": "a".repeat(63), "uid": "1", "labels": { "release": "monitoring" } },
            "spec": { "selector": selector, "ports": [{ "name": "http-metrics", "port": 80, "targetPort": "metrics" }] },
        });
        let view = View {
            control_planes: [("a".into(), [10, 0, 0, 5].into())].into(),
            ..View::default()
        };
        companion_of(&serde_json::from_value(original).unwrap(), node, &view)
    }

    #[test]
    fn a_service_that_selects_kubeadms_pods_gets_a_companion_with_the_nodes() {
        let selector = json!({ "component": "kube-controller-manager", "tier": "control-plane" });
        let found = companion(&control_plane_with("{}"), selector).unwrap();
        assert!(found.name.len() <= 63, "{}", found.name);
        assert_eq!(found.service["metadata"]["labels"]["release"], "monitoring");
        assert!(is_companion(
            &serde_json::from_value(found.service).unwrap()
        ));
        let ports = json!([{ "name": "http-metrics", "port": 10257, "protocol": "TCP" }]);
        assert_eq!(
            found.endpoints["subsets"],
            json!([{ "addresses": [{ "ip": "10.0.0.5" }], "ports": ports }])
        );
    }

    #[test]
    fn other_services_get_no_companion() {
        let mut node = control_plane_with("{}");
        for selector in [
            json!(null),
            json!({ "k8s-app": "kube-dns" }),
            json!({ "component": "etcd", "app": "mine" }),
        ] {
            assert!(companion(&node, selector.clone()).is_none(), "{selector}");
        }
        assert!(companion(&node, json!({ "k8s-app": "kube-proxy" })).is_some());
        node.config.settings.component_mut("kube-proxy").disabled = true;
        assert!(companion(&node, json!({ "k8s-app": "kube-proxy" })).is_none());
    }
}
