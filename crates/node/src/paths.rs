//! Where things are on a node.

/// The provider puts these three there before the agent starts.
pub const AGENT: &str = "/opt/windlass/windlass";
pub const BOOT: &str = "/etc/windlass/boot.json";
pub const AGENT_UNIT: &str = "/etc/systemd/system/windlass-agent.service";

/// The node's asset cache, which a provider may fill beforehand.
pub const CACHE: &str = "/var/cache/windlass";
/// A link to each program of the node's config.
pub const BIN: &str = "/opt/windlass/bin";

pub(crate) const CNI_BIN: &str = "/opt/cni/bin";
pub(crate) const CONFIG: &str = "/etc/kubernetes";
pub(crate) const PKI: &str = "/etc/kubernetes/pki";
pub(crate) const TOKEN_VERIFIERS: &str = "/etc/kubernetes/pki/service-account.pub";
pub(crate) const UNITS: &str = "/etc/systemd/system";
/// What the agent remembers.
pub(crate) const DATA: &str = "/var/lib/windlass";
/// Where kubelet looks for the logins of registries.
pub(crate) const REGISTRY_LOGINS: &str = "/var/lib/kubelet/config.json";

pub(crate) fn program(name: &str) -> String {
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
