//! A control plane certifies itself, from the cluster's keys.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use windlass_addons::{KUBELET_CLIENT_USER, TOKEN_WEBHOOK_CONFIG};
use windlass_pki::{Authority, Keyring, PrivateKey, Profile, Usage, node_lifetime};
use windlass_spec::{Revision, Secret, Upkeep};

use super::handed::Handed;
use crate::credentials::{self, KUBELET, node_profiles, write_certificate, write_key};
use crate::services::{Member, Node, Service, etcd};
use crate::{files, join, paths, restarts};

/// The agent's own credentials: for the API, for etcd, and for the join service.
pub(crate) const AGENT: &str = "windlass-agent";
pub(crate) const AGENT_ETCD: &str = "windlass-etcd-client";
pub(crate) const JOIN: &str = "windlass-join";
pub(crate) const AGENT_USER_PREFIX: &str = "windlass-agent:";

fn profiles<'a>(
    node: &Node,
    member: &Member,
    keys: &'a Keyring,
) -> Vec<(&'static str, &'a Authority, Profile)> {
    let (address, network) = (node.host.address.to_string(), &node.config.network);
    let names = |more: &[&str]| {
        ["localhost", "127.0.0.1"]
            .iter()
            .chain(more)
            .map(|&name| name.to_owned())
            .collect::<Vec<_>>()
    };
    let mut api_names = names(&[
        &address,
        &node.name,
        &network.api_service().to_string(),
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        &format!("kubernetes.default.svc.{}", network.dns_domain),
    ]);
    api_names.extend(node.config.additional_sans.clone());
    let peer = Profile {
        usage: Usage::Peer,
        ..Profile::server(
            &member.name,
            names(&[&address, &etcd::host_name(&member.name)]),
        )
    };
    let client = |user: &str| Profile::client(user, None);
    let mut profiles = vec![
        (
            "kube-apiserver",
            &keys.cluster,
            Profile::server("kube-apiserver", api_names),
        ),
        (
            "kube-apiserver-kubelet-client",
            &keys.cluster,
            client(KUBELET_CLIENT_USER),
        ),
        (
            "kube-apiserver-etcd-client",
            &keys.etcd,
            client("kube-apiserver"),
        ),
        (
            "front-proxy-client",
            &keys.front_proxy,
            client("front-proxy-client"),
        ),
        (
            "kube-controller-manager",
            &keys.cluster,
            client("system:kube-controller-manager"),
        ),
        (
            "kube-controller-manager-server",
            &keys.cluster,
            Profile::server("kube-controller-manager", names(&[&address])),
        ),
        (
            "kube-scheduler",
            &keys.cluster,
            client("system:kube-scheduler"),
        ),
        (
            "kube-scheduler-server",
            &keys.cluster,
            Profile::server("kube-scheduler", names(&[&address])),
        ),
        ("etcd", &keys.etcd, peer),
        (
            AGENT,
            &keys.cluster,
            Profile::client(
                &format!("{AGENT_USER_PREFIX}{}", node.name),
                Some("system:masters"),
            ),
        ),
        (AGENT_ETCD, &keys.etcd, client(AGENT)),
        (
            JOIN,
            &keys.cluster,
            Profile::server(JOIN, vec![join::SERVER_NAME.into()]),
        ),
    ];
    profiles.extend(has_webhook(node).then(|| {
        (
            "token-webhook",
            &keys.cluster,
            Profile::server("token-webhook", names(&[])),
        )
    }));
    profiles.extend(
        node_profiles(&node.name, node.host.address)
            .map(|(name, profile)| (name, &keys.cluster, profile)),
    );
    profiles
}

fn has_webhook(node: &Node) -> bool {
    node.component(Service::ApiServer)
        .flag("authentication-token-webhook-config-file")
        == Some(TOKEN_WEBHOOK_CONFIG)
}

/// The keys that this boot of the machine runs with.
pub(crate) async fn keys_in_use(handed: &Handed) -> Result<Keyring> {
    if !Path::new(restarts::KEYS_IN_USE).exists() {
        files::keep(
            restarts::KEYS_IN_USE,
            &windlass_state::encode(&handed.keyring().await?),
        )?;
    }
    files::read_document(restarts::KEYS_IN_USE)
}

/// Writes the keys and certificates, unless those that are there are still good.
pub(crate) fn ensure(
    node: &Node,
    member: &Member,
    keys: &Keyring,
    encryption: Option<&Secret>,
    upkeep: &Upkeep,
) -> Result<()> {
    // In /run, so that every boot starts over and nothing here has to survive a crash.
    let made_for = Revision::of(&(
        node.host.address,
        &node.config.additional_sans,
        has_webhook(node),
        encryption,
        keys,
    ));
    let (stamp, now) = (
        files::File::new("/run/windlass/certified-for", made_for),
        Timestamp::now(),
    );
    let is_good = credentials::facts(KUBELET).is_ok_and(|facts| {
        !credentials::needs_renewal(&facts, upkeep.certificate_lifetime_seconds)
    });
    if is_good && files::read(&stamp.path).is_ok_and(|found| found == stamp.text) {
        return Ok(());
    }
    restarts::note([restarts::CERTIFIED])?;
    let _ = std::fs::remove_file(&stamp.path);
    for (name, bundle) in ["ca", "etcd-ca", "front-proxy-ca"]
        .into_iter()
        .zip(keys.bundles())
    {
        write_certificate(name, &bundle)?;
    }
    // The controller manager signs approved CertificateSigningRequests.
    write_certificate("signing-ca", &keys.cluster.certificate)?;
    write_key("ca", keys.cluster.key())?;
    write_key("service-account", &keys.service_account)?;
    files::File::new(paths::TOKEN_VERIFIERS, keys.token_verifiers()?).write()?;
    let encryption = super::encryption::configuration(&keys.encryption_keys(), encryption)?;
    files::write(
        &Path::new(paths::PKI).join("encryption.json"),
        encryption.to_string().as_bytes(),
        0o600,
    )?;

    let lifetime = node_lifetime(upkeep.certificate_lifetime_seconds);
    for (name, authority, profile) in profiles(node, member, keys) {
        // A running etcd reads its two files for each connection, so only one of them may change.
        let kept = credentials::read(name)
            .ok()
            .map(|own| own.key)
            .filter(|key| name == "etcd" && key.public().is_ok());
        let key = kept.map_or_else(PrivateKey::generate, Ok)?;
        write_key(name, &key)?;
        write_certificate(
            name,
            &authority.certify(&key.public()?, &profile, now, lifetime)?,
        )?;
    }
    stamp.write().map(drop)
}
