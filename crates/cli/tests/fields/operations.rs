//! The fields that change what an operation does, and not a file, a chart or a cloud resource that
//! can be rendered.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use windlass_spec::{Cluster, Group, Host};
use windlass_testkit::samples::samples;

pub struct Operation {
    /// The paths below `spec`, in a cluster or in a group.
    fields: &'static [&'static str],
    /// The one value that the operation takes from these fields.
    pub input: fn(&Cluster) -> Value,
    /// The file or the folder below `crates` whose code acts on that value, and the expression by
    /// which it reads it.
    reader: (&'static str, &'static str),
    /// The file or the folder of the tests that set the field, and the name by which they do. It is
    /// `None` if no test does.
    shown_in: Option<(&'static str, &'static str)>,
}

const OPERATIONS: &[Operation] = &[
    Operation {
        fields: &["rollingUpdate.maxSurge"],
        input: |cluster| of_groups(cluster, |group| json!(group.rolling_update.max_surge)),
        reader: ("ops/src/rollout", ".max_surge"),
        shown_in: Some(("simulation/src/tests", "max_surge")),
    },
    Operation {
        fields: &["rollingUpdate.maxUnavailable"],
        input: |cluster| of_groups(cluster, |group| json!(group.rolling_update.max_unavailable)),
        reader: ("ops/src/rollout", ".max_unavailable"),
        shown_in: Some(("simulation/src/tests", "max_unavailable")),
    },
    Operation {
        fields: &["rollingUpdate.drainAndTerminate"],
        input: |cluster| {
            of_groups(cluster, |group| {
                json!(group.rolling_update.drain_and_terminate)
            })
        },
        reader: ("ops/src/rollout", ".drain_and_terminate"),
        shown_in: None,
    },
    Operation {
        fields: &["rollingUpdate.maxConcurrentNodes"],
        input: |cluster| json!(cluster.max_concurrent_nodes),
        reader: ("ops/src/rollout", "cluster.max_concurrent_nodes"),
        shown_in: Some(("simulation/src/tests", "max_concurrent")),
    },
    Operation {
        fields: &["certificateLifetime"],
        input: |cluster| json!(cluster.maintenance.certificate_lifetime_seconds),
        reader: ("agent/src", ".certificate_lifetime_seconds"),
        shown_in: Some(("cli/tests/clusters", "certificateLifetime")),
    },
    Operation {
        fields: &["etcdClusters[].manager.backupInterval"],
        input: |cluster| json!(cluster.maintenance.backup_interval_seconds),
        reader: ("agent/src/control_plane", ".backup_interval_seconds"),
        shown_in: Some(("cli/tests/clusters", "backupInterval")),
    },
    Operation {
        fields: &["etcdClusters[].manager.backupRetentionDays"],
        input: |cluster| json!(cluster.maintenance.backup_retention_days),
        reader: ("agent/src/control_plane", ".backup_retention_days"),
        shown_in: None,
    },
    Operation {
        fields: &["etcdClusters[].backups.backupStore"],
        input: |cluster| json!(cluster.backup_store),
        reader: ("ops/src/backup", "lock.backup_store"),
        shown_in: Some(("cli/tests/clusters", "backupStore")),
    },
    Operation {
        fields: &["keyStore"],
        input: |cluster| json!(cluster.keys.key_store),
        reader: ("ops/src/keys", ".key_store"),
        shown_in: Some(("cli/tests/clusters", "keyStore")),
    },
    Operation {
        fields: &["secretStore"],
        input: |cluster| json!(cluster.keys.secret_store),
        reader: ("ops/src/keys", ".secret_store"),
        shown_in: Some(("cli/tests/clusters", "secretStore")),
    },
    Operation {
        fields: &["keyEncryption.passphrase"],
        input: |cluster| json!(cluster.keys.has_passphrase),
        reader: ("ops/src/keys", ".has_passphrase"),
        shown_in: Some(("cli/tests/manifests.rs", "keyEncryption.passphrase")),
    },
    Operation {
        fields: &["encryptionConfig"],
        input: |cluster| json!(cluster.has_encryption_config),
        reader: ("spec/src/node_config.rs", "cluster.has_encryption_config"),
        shown_in: Some(("cli/tests/clusters", "encryptionConfig")),
    },
    Operation {
        fields: &["packages"],
        input: |cluster| of_groups(cluster, |group| json!(group.settings.packages)),
        reader: ("agent/src/host/linux", "settings.packages"),
        shown_in: Some(("cli/tests/clusters", "packages")),
    },
    Operation {
        fields: &["updatePolicy"],
        input: |cluster| of_groups(cluster, |group| json!(group.settings.update_policy)),
        reader: ("agent/src/host/linux", ".update_policy"),
        shown_in: Some(("cli/tests/clusters", "updatePolicy")),
    },
    Operation {
        fields: &["publicKey"],
        input: |cluster| json!(cluster.ssh_keys),
        reader: ("agent/src/host/linux", ".ssh_keys"),
        shown_in: Some(("cli/tests/metal", "authorized_keys")),
    },
    Operation {
        fields: &["kubeProxy.enabled"],
        input: |cluster| {
            of_groups(cluster, |group| {
                json!(group.settings.components["kube-proxy"].disabled)
            })
        },
        reader: ("agent/src/boot", "(Service::KubeProxy).disabled"),
        shown_in: None,
    },
    Operation {
        fields: &["local.isolated"],
        input: |cluster| json!(cluster.local().map(|local| local.isolated)),
        reader: ("providers/local/src", "local.isolated"),
        shown_in: Some(("cli/tests/clusters", "isolated")),
    },
    Operation {
        fields: &["hosts[].address"],
        input: |cluster| of_hosts(cluster, |host| json!(host.login.address)),
        reader: ("providers/metal/src/ssh.rs", ".address"),
        shown_in: Some(("testkit/src/metal", "address")),
    },
    Operation {
        fields: &["hosts[].user", "metal.sshUser"],
        input: |cluster| of_hosts(cluster, |host| json!(host.login.user)),
        reader: ("providers/metal/src/ssh.rs", ".user"),
        shown_in: None,
    },
    Operation {
        fields: &["hosts[].port", "metal.sshPort"],
        input: |cluster| of_hosts(cluster, |host| json!(host.login.port)),
        reader: ("providers/metal/src/ssh.rs", ".port"),
        shown_in: None,
    },
    Operation {
        fields: &["hosts[].privateAddress"],
        input: |cluster| of_hosts(cluster, |host| json!(host.private_address)),
        reader: ("providers/metal/src", ".private_address"),
        shown_in: None,
    },
];

fn of_groups(cluster: &Cluster, value: fn(&Group) -> Value) -> Value {
    cluster.groups.iter().map(value).collect()
}

fn of_hosts(cluster: &Cluster, value: fn(&Host) -> Value) -> Value {
    cluster
        .groups
        .iter()
        .flat_map(|group| group.hosts.iter().flatten())
        .map(value)
        .collect()
}

pub fn that_reads(field: &str) -> Option<&'static Operation> {
    OPERATIONS
        .iter()
        .find(|operation| operation.fields.contains(&field))
}

/// Whether a file at or below `path` has `text` in it.
fn mentions(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| mentions(&entry.path(), text)),
        Err(_) => fs::read_to_string(path).is_ok_and(|code| code.contains(text)),
    }
}

#[test]
fn each_field_of_an_operation_is_honoured_and_is_read_and_tested_where_the_list_says() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let samples = samples();
    let mut problems = Vec::new();
    for operation in OPERATIONS {
        for field in operation.fields {
            if !samples.iter().any(|sample| sample.path == *field) {
                problems.push(format!("{field} is not an honoured field"));
            }
        }
        for (path, text) in [operation.reader].into_iter().chain(operation.shown_in) {
            if !mentions(&crates.join(path), text) {
                problems.push(format!(
                    "{:?}: crates/{path} does not mention {text}",
                    operation.fields
                ));
            }
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}
