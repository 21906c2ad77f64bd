//! The credentials that every node has, and the files that hold them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use windlass_pki::{Credential, Facts, PrivateKey, Profile, Validity};

use crate::{files, paths};

/// The credential with which a node also speaks to the join service.
pub(crate) const KUBELET: &str = "kubelet";
pub(crate) const KUBELET_SERVER: &str = "kubelet-server";
pub(crate) const NODE_CREDENTIALS: [&str; 3] = [KUBELET, KUBELET_SERVER, "kube-proxy"];
pub(crate) const NODE_USER_PREFIX: &str = "system:node:";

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

pub(crate) fn read(name: &str) -> Result<Credential> {
    Ok(Credential {
        key: key(name)?,
        certificate: files::read(paths::certificate(name))?,
    })
}

/// Of a worker's own keys, which must survive a crash before it is admitted with them.
pub(crate) fn public_keys() -> Result<BTreeMap<String, String>> {
    let public_key = |name: &str| {
        if !Path::new(&paths::key(name)).exists() {
            files::keep(
                paths::key(name),
                PrivateKey::generate()?.expose().as_bytes(),
            )?;
        }
        anyhow::Ok((name.to_owned(), key(name)?.public()?))
    };
    NODE_CREDENTIALS.into_iter().map(public_key).collect()
}

pub(crate) fn key(name: &str) -> Result<PrivateKey> {
    Ok(PrivateKey::from_pem(files::read(paths::key(name))?))
}

pub(crate) fn facts(name: &str) -> Result<Facts> {
    Ok(Facts::from_pem(&files::read(paths::certificate(name))?)?)
}

/// Also if the manifest has shortened the `lifetime` since.
pub(crate) fn needs_renewal(facts: &Facts, lifetime: Option<u32>) -> bool {
    let is_too_long = lifetime
        .is_some_and(|seconds| facts.validity.lifetime().as_secs() > 2 * i64::from(seconds));
    is_too_long || facts.validity.is_due(jiff::Timestamp::now())
}

/// Every certificate of this node but the authorities'.
pub(crate) fn validities() -> BTreeMap<String, Validity> {
    let files = std::fs::read_dir(paths::PKI)
        .into_iter()
        .flatten()
        .flatten();
    let names =
        files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".crt")?.to_owned()));
    names
        .filter(|name| name != "ca" && !name.ends_with("-ca"))
        .filter_map(|name| Some((name.clone(), facts(&name).ok()?.validity)))
        .collect()
}

pub(crate) fn write_certificate(name: &str, pem: &str) -> Result<bool> {
    files::write(Path::new(&paths::certificate(name)), pem.as_bytes(), 0o644)
}

/// For a key that the node can make or read again.
pub(crate) fn write_key(name: &str, key: &PrivateKey) -> Result<bool> {
    files::write(Path::new(&paths::key(name)), key.expose().as_bytes(), 0o600)
}

/// A client that trusts `authority` alone, and never goes through a proxy.
pub(crate) fn https_client(
    authority: &str,
    credential: Option<&Credential>,
) -> Result<reqwest::ClientBuilder> {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only(reqwest::Certificate::from_pem_bundle(authority.as_bytes())?)
        .connect_timeout(std::time::Duration::from_secs(1));
    Ok(match credential {
        Some(Credential { certificate, key }) => builder.identity(reqwest::Identity::from_pem(
            format!("{certificate}{}", key.expose()).as_bytes(),
        )?),
        None => builder,
    })
}
