//! Telling an API that is about to answer from one that will stay down.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use tokio::time::Instant;
use windlass_k8s::call;
use windlass_protocol::Stage;
use windlass_provider::Machine;
use windlass_retry::Poller;
use windlass_spec::{Lockfile, Role};

use super::context::OUTAGE_TIMEOUT;
use crate::api_client::api;
use crate::nodes::list_machines;
use crate::session::Session;
use crate::wait::{Wait, pace_of_reports};

/// Waits up to `timeout` for the API, but gives up early if no control plane is on its way to
/// serving it.
pub(super) async fn await_api(
    session: &Session,
    lockfile: &Lockfile,
    timeout: Duration,
) -> Result<kube::Client> {
    let client = api(session, lockfile).await?;
    let nodes = kube::Api::<Node>::all(client.clone());
    let mut poller = Poller::new(timeout, pace_of_reports(&session.state()));
    let mut last_seen_starting = Instant::now();
    loop {
        let Err(error) = call(nodes.list(&ListParams::default().limit(1))).await else {
            return Ok(client);
        };
        if list_machines(session, lockfile)
            .await?
            .iter()
            .any(may_serve_soon)
        {
            last_seen_starting = Instant::now();
        }
        if last_seen_starting.elapsed() > OUTAGE_TIMEOUT || poller.has_timed_out() {
            return Err(error.into());
        }
        session.ui.waiting(&Wait::Api(error.clone()));
        poller.wait(&error).await;
    }
}

/// Whether this is a control plane that is still starting, or that its load balancer may not have
/// noticed yet.
fn may_serve_soon(machine: &Machine) -> bool {
    let is_broken = machine.report.as_ref().is_some_and(|report| {
        let is_api_server_failing = report
            .services
            .iter()
            .any(|service| service.name == "kube-apiserver" && service.problem.is_some());
        report.is_stuck() || (report.stage == Stage::Running && is_api_server_failing)
    });
    machine.instance.role == Role::ControlPlane
        && machine.address.is_some()
        && machine.read_failure.is_none()
        && !is_broken
}
