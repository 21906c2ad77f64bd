//! Which ports of a node have metrics that the agent must relay.

use windlass_protocol::{CONTROLLER_MANAGER_PORT, KUBE_PROXY_METRICS_PORT, SCHEDULER_PORT};

use crate::services::{Node, Service, etcd};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    /// The service does not authenticate requests.
    Http,
    /// The service itself authenticates and authorizes each request.
    Https,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Endpoint {
    pub service: Service,
    pub port: u16,
    pub protocol: Protocol,
}

/// The metrics ports of the node's services that listen on loopback only.
pub(super) fn loopback_endpoints(node: &Node) -> Vec<Endpoint> {
    let mut endpoints = vec![Endpoint {
        service: Service::KubeProxy,
        port: KUBE_PROXY_METRICS_PORT,
        protocol: Protocol::Http,
    }];
    // Only a control plane has an etcd member.
    if node.member.is_some() {
        endpoints.extend([
            Endpoint {
                service: Service::ControllerManager,
                port: CONTROLLER_MANAGER_PORT,
                protocol: Protocol::Https,
            },
            Endpoint {
                service: Service::Scheduler,
                port: SCHEDULER_PORT,
                protocol: Protocol::Https,
            },
        ]);
        for cluster in etcd::clusters(node) {
            endpoints.push(Endpoint {
                service: cluster.service,
                port: cluster.client_port + 2,
                protocol: Protocol::Http,
            });
        }
    }
    endpoints.retain(|endpoint| !is_left_to_manifest(node, endpoint));
    endpoints
}

/// Whether the manifest says where the service listens, or has something else run in its place. The
/// agent must then leave the port free.
fn is_left_to_manifest(node: &Node, endpoint: &Endpoint) -> bool {
    let component = node.component(endpoint.service);
    let has_flag = |name: &str| component.flags.contains_key(name);
    match endpoint.service {
        Service::KubeProxy => {
            component.disabled || has_flag("metrics-bind-address") || has_flag("config")
        }
        Service::Etcd | Service::EtcdEvents => {
            let mut urls = component
                .flag("listen-metrics-urls")
                .unwrap_or_default()
                .split(',');
            urls.any(|url| {
                url.trim_end_matches('/')
                    .ends_with(&format!(":{}", endpoint.port))
            })
        }
        _ => has_flag("bind-address"),
    }
}

#[cfg(test)]
mod tests {
    use windlass_spec::Role;

    use super::*;
    use crate::services::tests::{control_plane_with, node};
    use windlass_protocol::CgroupVersion;

    #[test]
    fn the_agent_takes_only_the_ports_that_the_manifest_leaves_on_loopback() {
        let ports = |node: &Node| {
            loopback_endpoints(node)
                .iter()
                .map(|endpoint| endpoint.port)
                .collect::<Vec<_>>()
        };
        assert_eq!(ports(&node(Role::Node, CgroupVersion::V2)), [10249]);
        assert_eq!(
            ports(&control_plane_with(
                "{etcdClusters: [{name: main}, {name: events}]}"
            )),
            [10249, 10257, 10259, 2381, 2384]
        );
        let with_bind_addresses = control_plane_with(
            "{kubeProxy: {metricsBindAddress: '0.0.0.0:10249'}, kubeScheduler: {extraArgs: {bind-address: 0.0.0.0}},
              etcdClusters: [{name: main, manager: {listenMetricsURLs: ['http://0.0.0.0:2381']}},
                             {name: events, manager: {listenMetricsURLs: ['http://0.0.0.0:8082']}}]}",
        );
        assert_eq!(ports(&with_bind_addresses), [10257, 2384]);
    }
}
