//! The TCP ports of a node, which providers open in their firewalls and load balancers.

/// On a control plane its API server listens here, and on a worker the forwarder.
pub const API_PORT: u16 = 6443;
/// Where a control plane in a cloud serves the API to the outside.
pub const PUBLIC_PORT: u16 = 443;
/// Where a load balancer asks whether a control plane is in service.
pub const HEALTH_PORT: u16 = 3990;
/// Where the pods of a smoke test listen.
pub const SMOKE_PORT: u16 = 8080;

pub const ETCD_METRICS_PORT: u16 = 2381;
pub const ETCD_EVENTS_METRICS_PORT: u16 = 2384;
/// The operator installs node-exporter, which runs on the host network of every node.
const NODE_EXPORTER_PORT: u16 = 9100;
pub const KUBE_PROXY_METRICS_PORT: u16 = 10249;
pub const CONTROLLER_MANAGER_PORT: u16 = 10257;
pub const SCHEDULER_PORT: u16 = 10259;

/// The ports of a control plane that a cloud's firewall must open to workers and pods, so that
/// Prometheus can scrape it.
pub const METRICS_PORTS: [u16; 6] = [
    ETCD_METRICS_PORT,
    ETCD_EVENTS_METRICS_PORT,
    NODE_EXPORTER_PORT,
    KUBE_PROXY_METRICS_PORT,
    CONTROLLER_MANAGER_PORT,
    SCHEDULER_PORT,
];
