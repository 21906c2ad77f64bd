//! The paths on a node that a provider or the command must know too.

/// The agent's binary. The provider installs it, [`BOOT`] and [`AGENT_UNIT`] before the agent
/// starts.
pub const AGENT: &str = "/opt/windlass/windlass";
/// The [`Boot`](crate::Boot) document, which tells the agent who its machine is.
pub const BOOT: &str = "/etc/windlass/boot.json";
pub const AGENT_UNIT: &str = "/etc/systemd/system/windlass-agent.service";

/// The node's asset cache, which a provider may fill beforehand.
pub const CACHE: &str = "/var/cache/windlass";
/// This directory has a link to each binary of the node's config.
pub const BIN: &str = "/opt/windlass/bin";

/// The agent stores here what must survive a reboot.
pub const DATA: &str = "/var/lib/windlass";
/// The newest [`Assignment`](crate::Assignment): the config that a command has given an SSH host.
pub const ASSIGNMENT: &str = "/var/lib/windlass/assignment.json";
/// The last assignment with which that host was healthy, and to which it rolls back.
pub const GOOD_ASSIGNMENT: &str = "/var/lib/windlass/good.json";
/// A host's copy of the state, its keys, its backups and its etcd disk, which outlive its node.
pub const PERSISTENT_FOLDERS: [&str; 4] = [
    "/var/lib/windlass/state",
    "/var/lib/windlass/keys",
    "/var/lib/windlass/backups",
    "/var/lib/windlass/etcd",
];
/// The operator may put environment variables for the agent here, such as a bucket's credentials.
pub const VARIABLES: &str = "/etc/default/windlass";

/// The API server writes its audit log here, unless the manifest sets `auditLogPath`.
pub const AUDIT_LOG: &str = "/var/log/kube-apiserver-audit.log";

pub const CNI_BIN: &str = "/opt/cni/bin";
