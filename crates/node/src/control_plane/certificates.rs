//! A control plane certifies itself, from the cluster's keys.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use windlass_addons::KUBELET_CLIENT_USER;
use windlass_pki::{Authority, Keyring, Profile, Usage, node_lifetime};
use windlass_spec::Secret;

use crate::credentials::{self, KUBELET, node_profiles, write_certificate, write_key};
use crate::services::{Member, Node, etcd};
use crate::{files, join, paths};

/// The agent's own credentials: for the API, for etcd, and for the join service.
pub(crate) const AGENT: &str = "windlass-agent";
pub(crate) const AGENT_ETCD: &str = "windlass-etcd-client";
pub(crate) const JOIN: &str = "windlass-join";

fn profiles<'a>(node: &Node, member: &Member, keys: &'a Keyring) -> Vec<(&'static str, &'a Authority, Profile)> {
    let (address, network) = (node.host.address.to_string(), &node.config.network);
    let names =
        |more: &[&str]| ["localhost", "127.0.0.1"].iter().chain(more).map(|&name| name.to_owned()).collect::<Vec<_>>();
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
        ..Profile::server(&member.name, names(&[&address, &etcd::host_name(&member.name)]))
    };
    let client = |user: &str| Profile::client(user, None);
    let mut profiles = vec![
        ("kube-apiserver", &keys.cluster, Profile::server("kube-apiserver", api_names)),
        ("kube-apiserver-kubelet-client", &keys.cluster, client(KUBELET_CLIENT_USER)),
        ("kube-apiserver-etcd-client", &keys.etcd, client("kube-apiserver")),
        ("front-proxy-client", &keys.front_proxy, client("front-proxy-client")),
        ("kube-controller-manager", &keys.cluster, client("system:kube-controller-manager")),
        ("kube-controller-manager-server", &keys.cluster, Profile::server("kube-controller-manager", names(&[]))),
        ("kube-scheduler", &keys.cluster, client("system:kube-scheduler")),
        ("kube-scheduler-server", &keys.cluster, Profile::server("kube-scheduler", names(&[]))),
        ("etcd", &keys.etcd, peer),
        (AGENT, &keys.cluster, Profile::client(&format!("windlass-agent:{}", node.name), Some("system:masters"))),
        (AGENT_ETCD, &keys.etcd, client(AGENT)),
        (JOIN, &keys.cluster, Profile::server(JOIN, vec![join::SERVER_NAME.into()])),
    ];
    profiles.extend(node_profiles(&node.name, node.host.address).map(|(name, profile)| (name, &keys.cluster, profile)));
    profiles
}

/// Writes the keys and certificates, unless those that are there are still good. Returns whether it did.
pub(crate) fn ensure(
    node: &Node,
    member: &Member,
    keys: &Keyring,
    encryption: Option<&Secret>,
    now: Timestamp,
) -> Result<bool> {
    // In /run, so that every boot starts over and nothing here has to survive a crash.
    let stamp =
        files::File::new("/run/windlass/certified-for", format!("{} {}", node.host.address, node.config.revision()));
    let is_good = credentials::facts(KUBELET).is_ok_and(|facts| !facts.is_due(now));
    if is_good && files::read(&stamp.path).is_ok_and(|found| found == stamp.text) {
        return Ok(false);
    }
    let _ = std::fs::remove_file(&stamp.path);
    for (name, authority) in [("ca", &keys.cluster), ("etcd-ca", &keys.etcd), ("front-proxy-ca", &keys.front_proxy)] {
        write_certificate(name, &authority.certificate)?;
    }
    // The controller manager signs approved CertificateSigningRequests.
    write_key("ca", keys.cluster.key())?;
    write_key("service-account", &keys.service_account)?;
    let encryption = super::encryption::configuration(&keys.encryption, encryption)?;
    files::write(&Path::new(paths::PKI).join("encryption.json"), encryption.to_string().as_bytes(), 0o600)?;

    let lifetime = node_lifetime();
    for (name, authority, profile) in profiles(node, member, keys) {
        let credential = authority.issue(&profile, now, lifetime)?;
        write_key(name, &credential.key)?;
        write_certificate(name, &credential.certificate)?;
    }
    stamp.write().map(|_| true)
}
