//! Where things are on a node.

pub(crate) use windlass_protocol::paths::*;

pub(crate) const CONFIG: &str = "/etc/kubernetes";
pub(crate) const PKI: &str = "/etc/kubernetes/pki";
/// The public keys with which the API server verifies service account tokens.
pub(crate) const TOKEN_VERIFIERS: &str = "/etc/kubernetes/pki/service-account.pub";
pub(crate) const UNITS: &str = "/etc/systemd/system";
/// Where kubelet looks for the logins of registries.
pub(crate) const REGISTRY_LOGINS: &str = "/var/lib/kubelet/config.json";

/// Returns the unit's name, if `path` is that of a systemd unit file.
pub(crate) fn unit_at(path: &str) -> Option<&str> {
    path.strip_prefix(UNITS)?
        .strip_prefix('/')
        .filter(|name| !name.contains('/'))
}

/// A value for `PATH` that finds the node's binaries before the machine's.
pub(crate) fn search_path() -> String {
    format!("{BIN}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
}

pub(crate) fn binary(name: &str) -> String {
    format!("{BIN}/{name}")
}

pub(crate) fn certificate(name: &str) -> String {
    format!("{PKI}/{name}.crt")
}

pub(crate) fn key(name: &str) -> String {
    format!("{PKI}/{name}.key")
}

pub(crate) fn config(name: &str) -> String {
    format!("{CONFIG}/{name}")
}

pub(crate) fn data(name: &str) -> String {
    format!("{DATA}/{name}")
}
