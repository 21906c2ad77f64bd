//! A rehearsal's requests to Services, which take the same way as a pod's.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};
use windlass_state::documents::discovery::Probe;

use crate::join::View;
use crate::status::Status;

const EVERY: Duration = Duration::from_millis(100);
const LIMIT: Duration = Duration::from_secs(3);
/// Probes begin as soon as the workloads are ready, and kube-proxy may take a second or two to hear of that.
const WARM_UP: Duration = Duration::from_secs(5);

pub(crate) async fn keep_probing(status: &Status, mut view: Receiver<View>) -> ! {
    let _ = view.wait_for(|view| !view.probes.is_empty()).await;
    // Until DNS has answered, this node's own routes and rules are not in place.
    let is_ready = || status.report().was_healthy && status.report().dns_problem.is_none();
    // A node that the roll makes gets no such grace.
    if is_ready() {
        let probes = view.borrow().probes.clone();
        let warm = async |probe| {
            while request(probe).await.is_err() {
                sleep(EVERY).await;
            }
        };
        let _ = timeout(WARM_UP, join_all(probes.iter().map(warm))).await;
    }
    while !is_ready() {
        sleep(EVERY).await;
    }
    loop {
        let probes = view
            .wait_for(|view| !view.probes.is_empty())
            .await
            .map(|view| view.probes.clone());
        for probe in probes.unwrap_or_default() {
            let outcome = timeout(LIMIT, request(&probe))
                .await
                .context("no answer in time")
                .flatten();
            status.edit(|report| {
                let traffic = report.traffic.entry(probe.name).or_default();
                traffic.sent += 1;
                if let Err(error) = outcome {
                    (traffic.failed, traffic.last_failure) =
                        (traffic.failed + 1, Some(error.to_string()));
                }
            });
            sleep(EVERY).await;
        }
        tokio::task::yield_now().await;
    }
}

async fn request(probe: &Probe) -> Result<()> {
    let mut stream = TcpStream::connect(probe.address).await?;
    if probe.is_http {
        stream
            .write_all(format!("GET / HTTP/1.0\r\nHost: {}\r\n\r\n", probe.address).as_bytes())
            .await?;
        let mut start = [0; "HTTP/1.0 200".len()];
        stream.read_exact(&mut start).await?;
        ensure!(
            start[9] != b'5',
            "it answered {}",
            String::from_utf8_lossy(&start)
        );
    }
    Ok(())
}
