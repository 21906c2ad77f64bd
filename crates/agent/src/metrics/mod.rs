//! Makes the metrics of the services, which are systemd units on loopback, available to Prometheus
//! in the cluster.

pub(crate) mod discovery;
mod endpoints;
pub(crate) mod relay;
