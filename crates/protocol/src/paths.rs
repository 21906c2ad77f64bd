//! The paths on a node that a provider or the command must know too.

/// The provider puts these three there before the agent starts.
pub const AGENT: &str = "/opt/windlass/windlass";
pub const BOOT: &str = "/etc/windlass/boot.json";
pub const AGENT_UNIT: &str = "/etc/systemd/system/windlass-agent.service";

/// The node's asset cache, which a provider may fill beforehand.
pub const CACHE: &str = "/var/cache/windlass";
/// A link to each binary of the node's config.
pub const BIN: &str = "/opt/windlass/bin";

/// What the agent remembers.
pub const DATA: &str = "/var/lib/windlass";
/// On a machine that is changed in place: the newest assignment, and the last with which it was healthy.
pub const ASSIGNMENT: &str = "/var/lib/windlass/assignment.json";
pub const GOOD_ASSIGNMENT: &str = "/var/lib/windlass/good.json";
/// A host's copy of the state, its keys, its backups and its etcd disk, which outlive its node.
pub const PERSISTENT_FOLDERS: [&str; 4] = [
    "/var/lib/windlass/state",
    "/var/lib/windlass/keys",
    "/var/lib/windlass/backups",
    "/var/lib/windlass/etcd",
];
/// The operator's own variables for the agent.
pub const VARIABLES: &str = "/etc/default/windlass";

/// The API server writes its audit log here, unless the manifest sets `auditLogPath`.
pub const AUDIT_LOG: &str = "/var/log/kube-apiserver-audit.log";

pub const CNI_BIN: &str = "/opt/cni/bin";
