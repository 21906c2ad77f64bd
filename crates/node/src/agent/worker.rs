//! The boot of a worker.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;
use windlass_pki::{Facts, JoinToken};
use windlass_spec::Revision;
use windlass_state::documents::discovery;

use super::{Agent, start, until_due};
use crate::credentials::{self, KUBELET, KUBELET_SERVER, NODE_CREDENTIALS};
use crate::forwarder::local_discovery;
use crate::host::Host;
use crate::join::{
    self, Certificates, Claim, Client, Grant, JoinRequest, Proof, Refused, View, ViewRequest,
    ViewResponse,
};
use crate::published::PublishedConfig;
use crate::report::Stage;
use crate::services::{Node, Service};
use crate::status::{Status, pause_since};
use crate::{files, machine, metrics, paths, restarts, systemd};

/// The file that holds [`Grant::life`].
const LIFE: &str = "life";
/// Shorter gaps are a control plane that restarts.
const CUT_OFF_AFTER: Duration = Duration::from_secs(60);

pub(super) async fn run(agent: &Agent, host: Host, token: Option<&Path>) -> Result<()> {
    let status = &agent.status;
    let prepare = async || {
        let trust = agent.discovery.require(&discovery::trust()).await?;
        ensure!(
            trust.cluster_id == agent.boot.cluster_id,
            "the discovery prefix is another cluster's"
        );
        if files::read(paths::certificate("ca")).is_ok_and(|found| found != trust.bundle) {
            restarts::note([restarts::CERTIFIED])?;
        }
        credentials::write_certificate("ca", &trust.bundle)?;
        local_discovery()
            .update(&discovery::trust(), |found| {
                (found.as_ref() != Some(&trust)).then(|| trust.clone())
            })
            .await?;
        let client =
            |credential| Client::new(&agent.discovery, &trust.bundle, credential, join::PORT);
        let published = match agent.assignment() {
            Some(assignment) => PublishedConfig::from(&assignment.config),
            None => join_once(agent, &client(None), token).await?,
        };
        let public_keys = credentials::public_keys()?;
        status.edit(|report| {
            report.public_keys = public_keys;
            report.life = files::read(paths::data(LIFE)).unwrap_or_default();
        });
        recertify_if_needed(agent, &client(None), &host, &trust.bundle).await?;
        let keys = credentials::facts(KUBELET_SERVER)?
            .is_signed_by_first_of(&trust.bundle)
            .then(|| Revision::of(&trust.bundle));
        anyhow::Ok((
            published.parse()?,
            published.revision(),
            keys,
            client(Some(credentials::read(KUBELET)?)),
        ))
    };
    let (config, revision, keys, client) = status.stage(Stage::Certificates, prepare).await;
    let node = Node {
        name: agent.boot.name.clone(),
        host,
        config,
        member: None,
    };

    let (views, view) = watch::channel(View::default());
    let boot = async {
        agent.install(&node, revision.clone(), keys).await;
        let runs = agent.assignment().map(|_| &revision);
        status
            .stage(Stage::Services, async || {
                start(status, &[Service::Forwarder]).await
            })
            .await;
        agent.start_runtime(&node).await;
        // This waits for the API too. A kubelet that starts before it spends longer backing off.
        let register = async || {
            ask::<()>(status, &client, "register", &runs).await?;
            let heard = async || {
                if view.borrow().routes.is_some() {
                    Ok(())
                } else {
                    anyhow::bail!("no control plane has answered")
                }
            };
            status.until(heard).await;
            anyhow::Ok(())
        };
        status.stage(Stage::Register, register).await;
        agent
            .run_node(&node, &view, async || client.call("register", &runs).await)
            .await
    };
    tokio::select! {
        never = boot => never,
        never = metrics::relay::serve(&node, view.clone()) => never,
        never = follow_view(agent, &client, &views) => never,
        result = renew_when_due(status, &client, &view) => result,
        result = until_restored(view.clone()) => result,
    }
}

async fn ask<T: DeserializeOwned>(
    status: &Status,
    client: &Client,
    operation: &str,
    request: &impl Serialize,
) -> Result<T> {
    until_answered(status, async || client.call(operation, request).await).await
}

/// Only a refusal is a failure.
async fn until_answered<T>(status: &Status, call: impl AsyncFn() -> Result<T>) -> Result<T> {
    let attempt = async || match call().await {
        Err(error) if !error.is::<Refused>() => Err(error),
        answer => Ok(answer),
    };
    status.until(attempt).await
}

/// Returns the config that the node got when it joined, which it keeps for life.
async fn join_once(
    agent: &Agent,
    client: &Client,
    token_file: Option<&Path>,
) -> Result<PublishedConfig> {
    let config_file = paths::data("config.json");
    if !Path::new(&config_file).exists() {
        let claim = claim(agent)?;
        // A cloud's proof is good for minutes, and the first control plane may take longer.
        let attempt = async || {
            let proof = match (token_file, &agent.cloud) {
                (Some(file), _) => Proof::Token {
                    signature: files::read_document::<JoinToken>(file)?.sign(&claim.message()),
                },
                (None, cloud) => Proof::Cloud {
                    evidence: cloud
                        .as_ref()
                        .context("there is no cloud")?
                        .prove(&claim.message())
                        .await?,
                },
            };
            client
                .call(
                    "join",
                    &JoinRequest {
                        claim: claim.clone(),
                        proof,
                    },
                )
                .await
        };
        let grant: Grant = until_answered(&agent.status, attempt).await?;
        keep_certificates(&grant.certificates)?;
        machine::keep_logins(grant.registry_logins.as_ref())?;
        files::keep(paths::data(LIFE), grant.life.as_bytes())?;
        files::keep(&config_file, &windlass_state::encode(&grant.config))?;
    }
    let _ = token_file.map(std::fs::remove_file);
    files::read_document(config_file)
}

fn claim(agent: &Agent) -> Result<Claim> {
    let keys = credentials::public_keys()?;
    Ok(Claim {
        cluster_id: agent.boot.cluster_id.clone(),
        name: agent.boot.name.clone(),
        keys,
    })
}

/// By its key, since the certificate that it has may be of no use any longer.
async fn recertify_if_needed(
    agent: &Agent,
    client: &Client,
    host: &Host,
    bundle: &str,
) -> Result<()> {
    let is_good = |serving: Facts| {
        Timestamp::now() < serving.validity.not_after
            && serving.is_signed_by_first_of(bundle)
            && serving.addresses.contains(&host.address.into())
    };
    if credentials::facts(KUBELET_SERVER).is_ok_and(is_good) {
        return Ok(());
    }
    let claim = claim(agent)?;
    let proof = Proof::Key {
        signature: credentials::key(KUBELET)?.sign(&claim.message())?,
    };
    keep_certificates(
        &ask(
            &agent.status,
            client,
            "rejoin",
            &JoinRequest { claim, proof },
        )
        .await?,
    )
}

/// Returns once the node has new certificates, or must join again for them.
async fn renew_when_due(
    status: &Status,
    client: &Client,
    view: &watch::Receiver<View>,
) -> Result<()> {
    let end = credentials::facts(KUBELET_SERVER)?.validity.not_after;
    while Timestamp::now() < end {
        until_due(view, None).await?;
        match client.call("renew", &()).await {
            Ok(certificates) => return keep_certificates(&certificates),
            Err(error) => status.duty(
                "certificates",
                Err(error.context(format!("they expire at {end}"))),
            ),
        }
    }
    Ok(())
}

/// Returns when etcd was restored, with kubelet and kube-proxy stopped. Their Node may be gone or another, so the boot
/// must register it and start them again.
async fn until_restored(mut view: watch::Receiver<View>) -> Result<()> {
    let file = paths::data("epoch.json");
    loop {
        let known = files::read_document::<u32>(&file).ok();
        let epoch = view.wait_for(|view| view.epoch > known).await?.epoch;
        if known.is_some() {
            systemd::systemctl(
                "stop",
                &[Service::Kubelet.name(), Service::KubeProxy.name()],
            )
            .await?;
        }
        files::keep(&file, &windlass_state::encode(&epoch))?;
        if known.is_some() {
            return Ok(());
        }
    }
}

fn keep_certificates(certificates: &Certificates) -> Result<()> {
    restarts::note([restarts::CERTIFIED])?;
    // The serving certificate goes last, because it is the one that says whether a renewal is needed.
    let mut names = NODE_CREDENTIALS;
    names.sort_by_key(|name| *name == KUBELET_SERVER);
    for name in names {
        ensure!(
            certificates.contains_key(name),
            "the join service sent no certificate for {name}"
        );
        files::keep(paths::certificate(name), certificates[name].as_bytes())?;
    }
    Ok(())
}

/// Hears of changes from the join service, and reads the store only while no control plane answers.
async fn follow_view(agent: &Agent, client: &Client, views: &watch::Sender<View>) -> ! {
    let (mut known, mut answered) = (None, Instant::now());
    loop {
        let view = match client
            .call(
                "view",
                &ViewRequest {
                    known: known.take(),
                },
            )
            .await
        {
            Ok(ViewResponse { revision, view }) => {
                (known, answered) = (Some(revision), Instant::now());
                agent.status.duty("join service", Ok(()));
                agent.heard.send_replace(Some(view.requests.clone()));
                agent.wanted_agents.send_replace(view.agents.clone());
                view
            }
            Err(error) => {
                agent.heard.send_replace(None);
                if answered.elapsed() > CUT_OFF_AFTER || error.is::<Refused>() {
                    agent.status.duty("join service", Err(error));
                }
                sleep(pause_since(answered)).await;
                let listed = agent
                    .discovery
                    .read(&discovery::control_planes())
                    .await
                    .ok()
                    .flatten();
                let last = views.borrow().clone();
                View {
                    control_planes: listed.unwrap_or(last.control_planes),
                    routes: None,
                    ..last
                }
            }
        };
        let servers = &view.control_planes;
        let (copy, key) = (local_discovery(), discovery::control_planes());
        let written = copy
            .update(&key, |found| {
                (found.as_ref() != Some(servers)).then(|| servers.clone())
            })
            .await;
        agent.status.duty("forwarder", written.map_err(Into::into));
        if *views.borrow() != view {
            views.send_replace(view);
        }
    }
}
