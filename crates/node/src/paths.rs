//! Where things are on a node.

/// The provider puts these three there before the agent starts.
pub const AGENT: &str = "/opt/windlass/windlass";
pub const BOOT: &str = "/etc/windlass/boot.json";
pub const AGENT_UNIT: &str = "/etc/systemd/system/windlass-agent.service";

/// The node's asset cache, which a provider may fill beforehand.
pub const CACHE: &str = "/var/cache/windlass";
/// A link to each program of the node's config.
pub const BIN: &str = "/opt/windlass/bin";

/// What the agent remembers.
pub const DATA: &str = "/var/lib/windlass";
/// On a machine that is changed in place: the newest assignment, and the last with which it was healthy.
pub const ASSIGNMENT: &str = "/var/lib/windlass/assignment.json";
pub const GOOD_ASSIGNMENT: &str = "/var/lib/windlass/good.json";
/// Its copy of the state, its keys, its backups and its etcd disk, which outlive its node.
pub const HANDED: [&str; 4] = [
    "/var/lib/windlass/state",
    "/var/lib/windlass/keys",
    "/var/lib/windlass/backups",
    "/var/lib/windlass/etcd",
];
/// The operator's own variables for the agent.
pub const VARIABLES: &str = "/etc/default/windlass";

/// Unless the manifest sets `auditLogPath`.
pub const AUDIT_LOG: &str = "/var/log/kube-apiserver-audit.log";

pub const CNI_BIN: &str = "/opt/cni/bin";
pub(crate) const CONFIG: &str = "/etc/kubernetes";
pub(crate) const PKI: &str = "/etc/kubernetes/pki";
pub(crate) const TOKEN_VERIFIERS: &str = "/etc/kubernetes/pki/service-account.pub";
pub(crate) const UNITS: &str = "/etc/systemd/system";
/// Where kubelet looks for the logins of registries.
pub(crate) const REGISTRY_LOGINS: &str = "/var/lib/kubelet/config.json";

/// The name of the unit that a file is, if it is one.
pub(crate) fn unit_at(path: &str) -> Option<&str> {
    path.strip_prefix(UNITS)?
        .strip_prefix('/')
        .filter(|name| !name.contains('/'))
}

/// A value for `PATH` that finds the node's programs before the machine's.
pub(crate) fn search_path() -> String {
    format!("{BIN}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
}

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
