//! The credentials that every node has, and the files that hold them. A credential is a private key
//! with its certificate. The constants here are their names, which also name their files.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use windlass_pki::{CertificateInfo, Credential, PrivateKey, Profile, Validity};
use windlass_spec::Secret;

use crate::host::Files;
use crate::paths;

/// The credential with which a node also speaks to the join service.
pub(crate) const KUBELET: &str = "kubelet";
pub(crate) const KUBELET_SERVER: &str = "kubelet-server";
pub(crate) const NODE_CREDENTIALS: [&str; 3] = [KUBELET, KUBELET_SERVER, "kube-proxy"];
pub(crate) const NODE_USER_PREFIX: &str = "system:node:";

/// The credential of a control plane's agent for the API, and for the other agents.
pub(crate) const AGENT: &str = "windlass-agent";
pub(crate) const AGENT_ETCD: &str = "windlass-etcd-client";
pub(crate) const JOIN_SERVICE: &str = "windlass-join";
pub(crate) const AGENT_USER_PREFIX: &str = "windlass-agent:";

/// What each of a node's certificates says, by the credential's name.
pub(crate) fn node_profiles(name: &str, address: Ipv4Addr) -> [(&'static str, Profile); 3] {
    let user = format!("{NODE_USER_PREFIX}{name}");
    [
        (KUBELET, Profile::client(&user, Some("system:nodes"))),
        (
            KUBELET_SERVER,
            Profile::server(&user, vec![name.into(), address.to_string()]),
        ),
        ("kube-proxy", Profile::client("system:kube-proxy", None)),
    ]
}

pub(crate) fn read(files: &Files, name: &str) -> Result<Credential> {
    Ok(Credential {
        key: key(files, name)?,
        certificate: files.read(paths::certificate(name))?,
    })
}

/// Generates a worker's keys unless it has them, and returns the public ones. The keys are written
/// durably, because the node is known by them once it has joined.
pub(crate) fn public_keys(files: &Files) -> Result<BTreeMap<String, String>> {
    let public_key = |name: &str| {
        if !files.exists(paths::key(name)) {
            files.write_durably(
                paths::key(name),
                PrivateKey::generate()?.expose().as_bytes(),
            )?;
        }
        anyhow::Ok((name.to_owned(), key(files, name)?.public()?))
    };
    NODE_CREDENTIALS.into_iter().map(public_key).collect()
}

pub(crate) fn key(files: &Files, name: &str) -> Result<PrivateKey> {
    Ok(PrivateKey::from_pem(files.read(paths::key(name))?))
}

pub(crate) fn certificate_info(files: &Files, name: &str) -> Result<CertificateInfo> {
    Ok(CertificateInfo::from_pem(
        &files.read(paths::certificate(name))?,
    )?)
}

/// Whether a certificate is due for renewal, or lasts more than twice the manifest's `lifetime` in
/// seconds, which must have been shortened since it was issued.
pub(crate) fn needs_renewal(certificate: &CertificateInfo, lifetime: Option<u32>) -> bool {
    let is_too_long = lifetime
        .is_some_and(|seconds| certificate.validity.lifetime().as_secs() > 2 * i64::from(seconds));
    is_too_long || certificate.validity.is_due(jiff::Timestamp::now())
}

/// The validity of each of this node's certificates, apart from those of the CAs.
pub(crate) fn validities(files: &Files) -> BTreeMap<String, Validity> {
    let entries = std::fs::read_dir(files.locate(paths::PKI))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".crt")?.to_owned()))
        .filter(|name| name != "ca" && !name.ends_with("-ca"))
        .filter_map(|name| Some((name.clone(), certificate_info(files, &name).ok()?.validity)))
        .collect()
}

pub(crate) fn write_certificate(files: &Files, name: &str, pem: &str) -> Result<bool> {
    files.write(paths::certificate(name), pem.as_bytes(), 0o644)
}

/// Writes a key, and returns whether the file has changed. The key may be lost in a crash, so it
/// must be one that the node can generate or read again.
pub(crate) fn write_key(files: &Files, name: &str, key: &PrivateKey) -> Result<bool> {
    files.write(paths::key(name), key.expose().as_bytes(), 0o600)
}

/// Saves the secret `dockerconfig` for kubelet, if the cluster has one.
pub(crate) fn write_registry_logins(files: &Files, logins: Option<&Secret>) -> Result<()> {
    match logins {
        Some(logins) => files.write_durably(paths::REGISTRY_LOGINS, logins.expose().as_bytes()),
        None => Ok(()),
    }
}
