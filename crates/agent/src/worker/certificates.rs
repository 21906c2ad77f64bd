//! How a worker gets its config and its certificates, and renews those.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tokio::sync::watch;
use windlass_pki::{CertificateInfo, JoinToken};
use windlass_protocol::join::{
    Certificates, Claim, Grant, JoinRequest, Operation, Proof, Refused, View,
};
use windlass_protocol::{FailureCause, PublishedConfig};
use windlass_spec::{NodeConfig, Revision};
use windlass_state::documents::discovery;

use super::view::local_discovery;
use crate::boot::until_renewal_is_due;
use crate::core::credentials::{self, KUBELET, KUBELET_SERVER, NODE_CREDENTIALS};
use crate::core::{Agent, BackgroundTask, KnownFailure, Status, Wait, restarts};
use crate::host::Files;
use crate::join::Client;
use crate::paths;
use crate::services::MachineFacts;

/// The file that holds [`Grant::cloud_machine_id`], the id that tells this machine from an earlier
/// one of the same name.
const CLOUD_MACHINE_ID_FILE: &str = "life";

/// What a worker has once it has joined.
pub(super) struct Membership<'a> {
    pub config: NodeConfig,
    /// The config's revision, which is the hash of the document that a command stored.
    pub revision: Revision,
    /// The hash of the trusted CA certificates, for the report. It is absent unless the CA that
    /// signs now has signed the node's certificates.
    pub keys: Option<Revision>,
    /// This client shows the node's certificate.
    pub client: Client<'a>,
}

/// Joins the cluster unless the node has joined already, and makes sure that its certificates are
/// valid.
pub(super) async fn join<'a>(
    agent: &'a Agent,
    facts: &MachineFacts,
    token: Option<&Path>,
) -> Result<Membership<'a>> {
    let files = agent.files();
    let ca_bundle = install_ca(agent).await?;
    let client = |credential| {
        Client::new(
            agent.host.network(),
            &agent.discovery,
            &ca_bundle,
            credential,
        )
    };
    // An SSH host does not join: a command has given it its config, as an assignment.
    let published = match agent.assignment.get() {
        Some(assignment) => PublishedConfig::from(&assignment.config),
        None => join_once(agent, &client(None), token).await?,
    };
    let public_keys = credentials::public_keys(files)?;
    agent.status.edit(|report| {
        report.public_keys = public_keys;
        report.cloud_machine_id = files
            .read(paths::data(CLOUD_MACHINE_ID_FILE))
            .unwrap_or_default();
    });
    rejoin_if_needed(agent, &client(None), facts, &ca_bundle).await?;
    let has_newest_ca =
        credentials::certificate_info(files, KUBELET_SERVER)?.is_signed_by_first_of(&ca_bundle);
    Ok(Membership {
        config: published.parse()?,
        revision: published.revision(),
        keys: has_newest_ca.then(|| Revision::of(&ca_bundle)),
        client: client(Some(credentials::read(files, KUBELET)?)),
    })
}

/// Saves the cluster's CA certificates for the services and for the forwarder, and returns them.
async fn install_ca(agent: &Agent) -> Result<String> {
    let files = agent.files();
    let trust = agent.discovery.require(&discovery::trust()).await?;
    ensure!(
        trust.cluster_id == agent.boot.cluster_id,
        "the state store now holds a different cluster from the one that this machine was \
         created for"
    );
    if files
        .read(paths::certificate("ca"))
        .is_ok_and(|found| found != trust.bundle)
    {
        restarts::schedule(files, [restarts::CERTIFICATE_USERS])?;
    }
    credentials::write_certificate(files, "ca", &trust.bundle)?;
    local_discovery(files)
        .update(&discovery::trust(), |found| {
            (found.as_ref() != Some(&trust)).then(|| trust.clone())
        })
        .await?;
    Ok(trust.bundle)
}

/// Repeats a call to the join service until one answers. Only a refusal is a failure.
pub(super) async fn until_answered<T>(
    status: &Status,
    call: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let attempt = async || match call().await {
        Err(error) if !error.is::<Refused>() => Err(Wait::JoinService(error)),
        answer => Ok(answer),
    };
    status.wait_until(attempt).await
}

/// Returns the config that the node got when it joined, which it runs until it is replaced.
async fn join_once(
    agent: &Agent,
    client: &Client<'_>,
    token: Option<&Path>,
) -> Result<PublishedConfig> {
    let files = agent.files();
    let config_file = paths::data("config.json");
    if !files.exists(&config_file) {
        let claim = claim(agent)?;
        // Each attempt has a new proof: a cloud's is good for minutes, and the first control plane
        // may take longer.
        let attempt = async || {
            let request = JoinRequest {
                proof: prove(agent, &claim, token).await?,
                claim: claim.clone(),
            };
            client.call(Operation::Join, &request).await
        };
        let grant: Grant = until_answered(&agent.status, attempt).await?;
        save_certificates(files, &grant.certificates)?;
        credentials::write_registry_logins(files, grant.registry_logins.as_ref())?;
        files.write_durably(
            paths::data(CLOUD_MACHINE_ID_FILE),
            grant.cloud_machine_id.as_bytes(),
        )?;
        // The config goes last, because it is what says that the node has joined.
        files.write_document(&config_file, &grant.config)?;
    }
    if let Some(token) = token {
        let _ = files.remove(token);
    }
    files.read_document(config_file)
}

fn claim(agent: &Agent) -> Result<Claim> {
    Ok(Claim {
        cluster_id: agent.boot.cluster_id.clone(),
        name: agent.boot.name.clone(),
        keys: credentials::public_keys(agent.files())?,
    })
}

async fn prove(agent: &Agent, claim: &Claim, token: Option<&Path>) -> Result<Proof> {
    if let Some(file) = token {
        let token: JoinToken = agent.files().read_document(file)?;
        return Ok(Proof::Token {
            signature: token.sign(&claim.message()),
        });
    }
    let cloud = agent
        .cloud
        .as_ref()
        .context("the machine has neither a join token nor a cloud identity to join with")?;
    Ok(Proof::Cloud {
        evidence: cloud.prove(&claim.message()).await?,
    })
}

/// Gets new certificates if the node's are missing or expired, are from an earlier CA, or are for
/// another address. The node proves who it is with its key, because its certificate may no longer
/// be accepted.
async fn rejoin_if_needed(
    agent: &Agent,
    client: &Client<'_>,
    facts: &MachineFacts,
    ca_bundle: &str,
) -> Result<()> {
    let files = agent.files();
    let is_valid = |serving: CertificateInfo| {
        Timestamp::now() < serving.validity.not_after
            && serving.is_signed_by_first_of(ca_bundle)
            && serving.addresses.contains(&facts.address.into())
    };
    if credentials::certificate_info(files, KUBELET_SERVER).is_ok_and(is_valid) {
        return Ok(());
    }
    let claim = claim(agent)?;
    let signature = credentials::key(files, KUBELET)?.sign(&claim.message())?;
    let request = JoinRequest {
        claim,
        proof: Proof::Key { signature },
    };
    let rejoin = async || {
        client
            .call::<Certificates>(Operation::Rejoin, &request)
            .await
    };
    save_certificates(files, &until_answered(&agent.status, rejoin).await?)
}

/// Returns once the node has new certificates, or once the old ones have expired. The agent then
/// restarts, and its boot gets new certificates if it still needs them.
pub(super) async fn renew_when_due(
    agent: &Agent,
    client: &Client<'_>,
    view: &watch::Receiver<View>,
) -> Result<()> {
    let files = agent.files();
    let expiry = credentials::certificate_info(files, KUBELET_SERVER)?
        .validity
        .not_after;
    while Timestamp::now() < expiry {
        until_renewal_is_due(files, view, None).await?;
        match client.call(Operation::Renew, &()).await {
            Ok(certificates) => return save_certificates(files, &certificates),
            Err(error) => {
                let context = KnownFailure::new(
                    FailureCause::ExpiredCertificate,
                    format!("can't renew the node's certificates, and they expire at {expiry}"),
                );
                agent
                    .status
                    .record(BackgroundTask::Certificates, Err(error.context(context)));
            }
        }
    }
    Ok(())
}

fn save_certificates(files: &Files, certificates: &Certificates) -> Result<()> {
    restarts::schedule(files, [restarts::CERTIFICATE_USERS])?;
    // The serving certificate goes last, because it is the one that says whether a renewal is
    // needed.
    let mut names = NODE_CREDENTIALS;
    names.sort_by_key(|name| *name == KUBELET_SERVER);
    for name in names {
        let certificate = certificates
            .get(name)
            .with_context(|| format!("the join service sent no certificate for {name}"))?;
        files.write_durably(paths::certificate(name), certificate.as_bytes())?;
    }
    Ok(())
}
