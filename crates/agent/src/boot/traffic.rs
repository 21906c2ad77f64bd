//! The requests that `windlass rehearse` has each node send to Services, to measure whether a
//! rolling update drops traffic. They take the same path as a pod's.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};
use windlass_protocol::join::View;
use windlass_retry::retry_until;
use windlass_state::documents::discovery::Probe;

use crate::core::Agent;
use crate::host::Network;

const REQUEST_INTERVAL: Duration = Duration::from_millis(100);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// Probes begin as soon as the workloads are ready, and kube-proxy may take a second or two to hear
/// of that.
const WARM_UP: Duration = Duration::from_secs(5);

/// Sends requests to each probe (a Service's port) that the view lists, and counts the results in
/// the node's report.
pub(crate) async fn keep_probing(agent: &Agent, mut view: Receiver<View>) -> ! {
    let status = &agent.status;
    let network = agent.host.network();
    let _ = view.wait_for(|view| !view.probes.is_empty()).await;
    // Until DNS has answered, this node's own routes and rules are not in place.
    let is_ready = || status.report().was_healthy && status.report().dns_problem.is_none();
    // A node that the rolling update creates gets no warm-up, because it must work at once.
    if is_ready() {
        let probes = view.borrow().probes.clone();
        let warm = async |probe| {
            retry_until(WARM_UP, |_| {}, async || request(network, probe).await).await
        };
        let _ = timeout(WARM_UP, join_all(probes.iter().map(warm))).await;
    }
    while !is_ready() {
        sleep(REQUEST_INTERVAL).await;
    }
    loop {
        let probes = view
            .wait_for(|view| !view.probes.is_empty())
            .await
            .map(|view| view.probes.clone());
        for probe in probes.unwrap_or_default() {
            let outcome = timeout(REQUEST_TIMEOUT, request(network, &probe))
                .await
                .context("the request timed out")
                .flatten();
            status.edit(|report| {
                let traffic = report.traffic.entry(probe.name).or_default();
                traffic.sent += 1;
                if let Err(error) = outcome {
                    traffic.failed += 1;
                    traffic.last_failure = Some(error.to_string());
                }
            });
            sleep(REQUEST_INTERVAL).await;
        }
        tokio::task::yield_now().await;
    }
}

async fn request(network: &dyn Network, probe: &Probe) -> Result<()> {
    let mut stream = TcpStream::connect(network.locate(probe.address)).await?;
    if probe.is_http {
        stream
            .write_all(format!("GET / HTTP/1.0\r\nHost: {}\r\n\r\n", probe.address).as_bytes())
            .await?;
        let mut start = [0; "HTTP/1.0 200".len()];
        stream.read_exact(&mut start).await?;
        ensure!(
            start[9] != b'5',
            "the Service answered {}",
            String::from_utf8_lossy(&start)
        );
    }
    Ok(())
}
