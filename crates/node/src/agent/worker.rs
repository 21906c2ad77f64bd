//! The boot of a worker.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::sleep;
use windlass_pki::{JoinToken, PrivateKey};
use windlass_spec::NodeConfig;
use windlass_state::documents::discovery;

use super::{Agent, start};
use crate::credentials::{self, KUBELET, KUBELET_SERVER, NODE_CREDENTIALS};
use crate::forwarder::local_discovery;
use crate::host::Host;
use crate::join::{
    self, Certificates, Claim, Client, Grant, JoinRequest, Proof, Refused, View, ViewRequest, ViewResponse,
};
use crate::report::Stage;
use crate::services::{Node, Service};
use crate::status::{Status, pause_since};
use crate::{files, machine, paths};

/// Shorter gaps are a control plane that restarts.
const CUT_OFF_AFTER: Duration = Duration::from_secs(60);

pub(super) async fn run(agent: &Agent, host: Host, token: &Path) -> Result<()> {
    let status = &agent.status;
    let prepare = async || {
        let trust = agent.discovery.require(&discovery::trust()).await?;
        ensure!(trust.cluster_id == agent.boot.cluster_id, "the discovery prefix is another cluster's");
        credentials::write_certificate("ca", &trust.bundle)?;
        local_discovery()
            .update(&discovery::trust(), |found| (found.as_ref() != Some(&trust)).then(|| trust.clone()))
            .await?;
        let client = |credential| Client::new(&agent.discovery, &trust.bundle, credential, join::PORT);
        let config = join_once(agent, &client(None), token).await?;
        let renewed = renew_if_needed(status, &client(Some(credentials::read(KUBELET)?)), &host).await?;
        anyhow::Ok((config, renewed, client(Some(credentials::read(KUBELET)?))))
    };
    let (config, renewed, client) = status.stage(Stage::Certificates, prepare).await;
    let node = Node { name: agent.boot.name.clone(), host, config, member: None };

    let (views, view) = watch::channel(View::default());
    let boot = async {
        agent.install(&node, renewed).await;
        status.stage(Stage::Services, async || start(status, &[Service::Forwarder]).await).await;
        agent.start_runtime(&node).await;
        // This waits for the API too. A kubelet that starts before it spends longer backing off.
        let register = async || {
            ask::<()>(status, &client, "register", &()).await?;
            let heard = async || {
                if view.borrow().routes.is_some() { Ok(()) } else { anyhow::bail!("no control plane has answered") }
            };
            status.until(heard).await;
            anyhow::Ok(())
        };
        status.stage(Stage::Register, register).await;
        agent.run_node(&node, &view).await
    };
    tokio::select! { result = boot => result, never = follow_view(agent, &client, &views) => never }
}

/// Waits for an answer. Only a refusal is a failure.
async fn ask<T: DeserializeOwned>(
    status: &Status,
    client: &Client,
    operation: &str,
    request: &impl Serialize,
) -> Result<T> {
    let attempt = async || match client.call(operation, request).await {
        Err(error) if !error.is::<Refused>() => Err(error),
        answer => Ok(answer),
    };
    status.until(attempt).await
}

/// Returns the config that the node got when it joined, which it keeps for life.
async fn join_once(agent: &Agent, client: &Client, token_file: &Path) -> Result<NodeConfig> {
    let config_file = paths::data("config.json");
    if !Path::new(&config_file).exists() {
        // The keys must survive a crash before the token is spent on them.
        let public_key = |name: &str| {
            if !Path::new(&paths::key(name)).exists() {
                files::keep(paths::key(name), PrivateKey::generate()?.expose().as_bytes())?;
            }
            anyhow::Ok((name.to_owned(), PrivateKey::from_pem(files::read(paths::key(name))?).public()?))
        };
        let keys = NODE_CREDENTIALS.into_iter().map(public_key).collect::<Result<_>>()?;
        let claim = Claim { cluster_id: agent.boot.cluster_id.clone(), name: agent.boot.name.clone(), keys };
        let signature = files::read_document::<JoinToken>(token_file)?.sign(&claim.message());
        let grant: Grant =
            ask(&agent.status, client, "join", &JoinRequest { claim, proof: Proof::Token { signature } }).await?;
        keep_certificates(&grant.certificates)?;
        machine::keep_logins(grant.registry_logins.as_ref())?;
        files::keep(&config_file, &windlass_state::encode(&grant.config))?;
    }
    let _ = std::fs::remove_file(token_file);
    files::read_document(config_file)
}

/// Returns whether the node has new certificates.
async fn renew_if_needed(status: &Status, client: &Client, host: &Host) -> Result<bool> {
    let serving = credentials::facts(KUBELET_SERVER)?;
    ensure!(Timestamp::now() < serving.not_after, "the node's certificates expired at {}", serving.not_after);
    let certificates = if !serving.addresses.contains(&host.address.into()) {
        Some(ask(status, client, "renew", &()).await?)
    } else if serving.is_due(Timestamp::now()) {
        // They are still good, so the node must not wait for a control plane that is down.
        let mut renewed = None;
        let answer = client.call("renew", &()).await.map(|certificates| renewed = Some(certificates));
        status.duty("certificates", answer.with_context(|| format!("they expire at {}", serving.not_after)));
        renewed
    } else {
        None
    };
    certificates.as_ref().map(keep_certificates).transpose().map(|kept| kept.is_some())
}

fn keep_certificates(certificates: &Certificates) -> Result<()> {
    // The serving certificate goes last, because it is the one that says whether a renewal is needed.
    let mut names = NODE_CREDENTIALS;
    names.sort_by_key(|name| *name == KUBELET_SERVER);
    for name in names {
        ensure!(certificates.contains_key(name), "the join service sent no certificate for {name}");
        files::keep(paths::certificate(name), certificates[name].as_bytes())?;
    }
    Ok(())
}

/// Hears of changes from the join service, and reads the store only while no control plane answers.
async fn follow_view(agent: &Agent, client: &Client, views: &watch::Sender<View>) -> ! {
    let (mut known, mut answered) = (None, Instant::now());
    loop {
        let view = match client.call("view", &ViewRequest { known: known.take() }).await {
            Ok(ViewResponse { revision, view }) => {
                (known, answered) = (Some(revision), Instant::now());
                agent.status.duty("join service", Ok(()));
                view
            }
            Err(error) => {
                if answered.elapsed() > CUT_OFF_AFTER {
                    agent.status.duty("join service", Err(error));
                }
                sleep(pause_since(answered)).await;
                let listed = agent.discovery.read(&discovery::control_planes()).await.ok().flatten();
                let last = views.borrow().clone();
                View { control_planes: listed.unwrap_or(last.control_planes), routes: None, ..last }
            }
        };
        let servers = &view.control_planes;
        let (copy, key) = (local_discovery(), discovery::control_planes());
        let written = copy.update(&key, |found| (found.as_ref() != Some(servers)).then(|| servers.clone())).await;
        agent.status.duty("forwarder", written.map_err(Into::into));
        if *views.borrow() != view {
            views.send_replace(view);
        }
    }
}
