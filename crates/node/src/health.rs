//! Checks the node's services and cluster DNS, and writes the report.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::timeout;
use windlass_spec::Network;
use windlass_state::{Prefix, documents};

use crate::cloud::Cloud;
use crate::control_plane::certificates;
use crate::credentials::{self, https_client};
use crate::report::{Report, ServiceReport, Stage};
use crate::services::Service;
use crate::status::Status;
use crate::{files, logs, paths, systemd};

const DISKS: [&str; 4] = ["/", "/var/log", "/var/lib/containerd", "/var/lib/kubelet"];
/// etcd needs as much for each file of its log.
const LEAST_ROOM: u64 = 64 << 20;
const AT_REST: Duration = Duration::from_secs(2);
/// While a node is about to become healthy, somebody is waiting for it.
const EAGER: Duration = Duration::from_millis(300);
const EAGER_FOR: Duration = Duration::from_secs(60);
/// A service that is merely starting has nothing to say in its log yet.
const GRACE: Duration = Duration::from_secs(10);

/// On a control plane it has the agent's credential, since the manifest may forbid anonymous requests.
pub(crate) fn client() -> Result<reqwest::Client> {
    let credential = credentials::read(certificates::AGENT).ok();
    Ok(
        https_client(&files::read(paths::certificate("ca"))?, credential.as_ref())?
            .timeout(Duration::from_secs(3))
            .build()?,
    )
}

pub(crate) async fn probe(client: &reqwest::Client, service: Service) -> Result<()> {
    let Some(url) = service.health_url() else {
        return Ok(());
    };
    let response = match client.get(url).send().await {
        Ok(response) => response,
        Err(error) => bail!(
            "{} does not answer: {}",
            service.name(),
            anyhow::Error::from(error).root_cause()
        ),
    };
    let (status, body) = (response.status(), response.text().await.unwrap_or_default());
    // Kubernetes lists every check, and marks those that failed.
    let failed: Vec<&str> = body
        .lines()
        .filter(|line| !line.starts_with("[+]"))
        .take(3)
        .collect();
    ensure!(
        status.is_success(),
        "{} is not healthy: {}",
        service.name(),
        failed.join("; ")
    );
    Ok(())
}

/// What is remembered of a service between rounds.
struct History {
    /// systemd's count when the service was last healthy, or first seen.
    restarts: u32,
    healthy_at: Instant,
}

pub(crate) async fn keep_reporting(
    status: &Status,
    reports: &Prefix,
    cloud: Option<&dyn Cloud>,
    network: &OnceCell<Network>,
) -> ! {
    let (newest, mut unwritten) = watch::channel(Report::default());
    let write = |report: Report| drop(newest.send_replace(report));
    let store = async {
        let (mut last, mut written) = (Report::default(), Instant::now());
        loop {
            let _ = unwritten.changed().await;
            let report = unwritten.borrow_and_update().clone();
            let is_news = Report {
                checked_at: last.checked_at,
                ..report.clone()
            } != last;
            let outcome = match reports.folder() {
                Some(folder) => files::write(
                    &folder.join("report.json"),
                    &windlass_state::encode(&report),
                    0o644,
                )
                .map(drop),
                None if !is_news && written.elapsed() < reports.pace(AT_REST) => continue,
                None => upload(reports, cloud, &report).await,
            };
            match outcome {
                Ok(()) => (last, written) = (report, Instant::now()),
                Err(error) => eprintln!("{error:#}"),
            }
            tokio::time::sleep(reports.write_interval()).await;
        }
    };
    // A round of checks can take seconds, and a roll waits for each answer.
    let answer = async {
        loop {
            status.answered.notified().await;
            let last = newest.borrow().clone();
            write(Report {
                answer: status.report().answer,
                ..last
            });
        }
    };
    tokio::select! { never = store => never, never = answer => never, never = keep_checking(status, network, &write) => never }
}

async fn upload(reports: &Prefix, cloud: Option<&dyn Cloud>, report: &Report) -> Result<()> {
    let cloud =
        cloud.context("only a machine in a cloud has a name to report under in a bucket")?;
    let signed = cloud.sign_report(serde_json::to_value(report)?).await?;
    Ok(reports
        .overwrite(&documents::report(cloud.report_name()), &signed)
        .await?)
}

async fn keep_checking(status: &Status, network: &OnceCell<Network>, write: &dyn Fn(Report)) -> ! {
    let marker = paths::data("was-healthy");
    status.edit(|report| report.was_healthy = Path::new(&marker).exists());
    let (start, mut histories, mut http) = (Instant::now(), HashMap::new(), None);
    loop {
        let checked_at = jiff::Timestamp::now();
        let is_running = status.report().stage == Stage::Running;
        let started = status.started();
        // Not before a service has started, and with that the certificates are this boot's.
        http = http.or_else(|| client().ok().filter(|_| !started.is_empty()));
        let services = async {
            check_services(http.as_ref()?, &started, &mut histories)
                .await
                .into()
        };
        let dns = async { check_dns(network.get().filter(|_| is_running)?).await.err() };
        let (services, dns): (Option<Vec<ServiceReport>>, _) = tokio::join!(services, dns);
        let mut services = services.unwrap_or_default();
        // Without the hooks: a node whose hook has failed still runs pods, and must not pass for one that never did.
        let is_healthy = is_running && services.iter().all(|service| service.problem.is_none());
        services.extend(check_hooks(&status.hooks()).await);

        let full = full_disks(status.disks.borrow().iter());
        let is_eager = is_running && (!is_healthy || dns.is_some()) && start.elapsed() < EAGER_FOR;
        status.edit(|report| {
            report.was_healthy =
                report.was_healthy || (is_healthy && files::keep(&marker, b"").is_ok());
            (report.checked_at, report.services, report.full_disks) = (checked_at, services, full);
            report.dns_problem = dns.map(|error| format!("{error:#}"));
        });
        // A report must not say `running` on the strength of checks that began in an earlier stage.
        let report = status.report();
        if is_running || report.stage != Stage::Running {
            write(report);
            let _ = timeout(
                if is_eager { EAGER } else { AT_REST },
                status.changed.notified(),
            )
            .await;
        }
    }
}

fn full_disks<'a>(more: impl Iterator<Item = &'a String>) -> Vec<String> {
    let is_full = |folder: &&str| {
        rustix::fs::statvfs(*folder).is_ok_and(|disk| {
            disk.f_bavail.saturating_mul(disk.f_frsize) < LEAST_ROOM
                || (disk.f_files > 0 && disk.f_favail == 0)
        })
    };
    more.map(String::as_str)
        .chain(DISKS)
        .filter(is_full)
        .map(str::to_owned)
        .collect()
}

async fn check_services(
    client: &reqwest::Client,
    services: &[Service],
    histories: &mut HashMap<Service, History>,
) -> Vec<ServiceReport> {
    let names: Vec<&str> = services.iter().map(|service| service.name()).collect();
    let (units, probes) = tokio::join!(
        systemd::states(&names),
        join_all(services.iter().map(|service| probe(client, *service)))
    );
    let mut reports = Vec::new();
    for (index, (service, probe)) in services.iter().zip(probes).enumerate() {
        let unit = units
            .iter()
            .flatten()
            .nth(index)
            .cloned()
            .unwrap_or_default();
        let is_running = unit.state == "running";
        let problem = match (&units, unit.state.as_str()) {
            (Err(error), _) => Some(format!("{error:#}")),
            (_, "running") => probe.err().map(|error| error.to_string()),
            (_, "dead") => Some(format!("{} is stopped", service.name())),
            (_, state) if state.starts_with("auto-restart") => {
                Some(format!("{} exited", service.name()))
            }
            (_, state) => Some(format!("{} is in state {state}", service.name())),
        };
        let now = History {
            restarts: unit.restarts,
            healthy_at: Instant::now(),
        };
        let history = histories.entry(*service).or_insert(History { ..now });
        if problem.is_none() {
            *history = now;
        }
        let exits = unit.restarts.saturating_sub(history.restarts);
        let wants_log =
            problem.is_some() && (!is_running || exits > 0 || history.healthy_at.elapsed() > GRACE);
        let log = if wants_log {
            logs::last_lines(service.name()).await
        } else {
            Vec::new()
        };
        reports.push(ServiceReport {
            name: service.name().into(),
            problem,
            exits,
            is_given_up: false,
            log,
        });
    }
    reports
}

/// A hook may end, or run for ever. It must only not fail.
async fn check_hooks(units: &[String]) -> Vec<ServiceReport> {
    let states = systemd::states(&units.iter().map(String::as_str).collect::<Vec<_>>())
        .await
        .unwrap_or_default();
    let mut reports = Vec::new();
    for (name, unit) in units.iter().zip(states) {
        let is_given_up = unit.state == "failed";
        let problem = (is_given_up || (unit.state.starts_with("auto-restart") && unit.has_failed))
            .then(|| format!("hook {name} failed"));
        let log = if problem.is_some() {
            logs::last_lines(name).await
        } else {
            Vec::new()
        };
        reports.push(ServiceReport {
            name: name.clone(),
            problem,
            exits: 0,
            is_given_up,
            log,
        });
    }
    reports
}

/// Asks cluster DNS for the API's Service, through kube-proxy and the pod network, as a pod would.
async fn check_dns(network: &Network) -> Result<()> {
    let (server, name) = (
        network.dns_service(),
        format!("kubernetes.default.svc.{}", network.dns_domain),
    );
    // An id, the flag for recursion, and one question.
    let mut query = vec![0x77, 0x6c, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    name.split('.')
        .for_each(|label| query.extend([&[label.len() as u8], label.as_bytes()].concat()));
    query.extend([0, 0, 1, 0, 1]);
    for limit in [300, 700, 2000] {
        // A new socket each time, so that kube-proxy chooses an endpoint again.
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
        socket.connect((server, 53)).await?;
        let mut answer = [0; 512];
        let exchange = async {
            socket
                .send(&query)
                .await
                .and(socket.recv(&mut answer).await)
        };
        match timeout(Duration::from_millis(limit), exchange).await {
            Ok(Ok(length)) if answer[..length].ends_with(&network.api_service().octets()) => {
                return Ok(());
            }
            Ok(Ok(_)) => bail!("DNS at {server} does not know {name}"),
            Ok(Err(error)) => bail!("DNS at {server} does not answer: {error}"),
            Err(_) => {}
        }
    }
    bail!("DNS at {server} does not answer in time")
}
