//! Backups, restores, rotations, certificates and dumps, as a person reads them.

use std::fmt::Write;
use std::path::Path;

use windlass_ops::backup::ListedBackup;
use windlass_ops::diagnose::{Dumped, ListedCertificate};
use windlass_ops::restore::RestorePreview;
use windlass_ops::rotation::RotationPreview;
use windlass_pki::Rotated;

use super::rolling::node_volumes;
use super::text::{count, megabytes, or_dash, relative, table};

pub fn backups(listed: &[ListedBackup]) -> String {
    let row = |ListedBackup {
                   backup, is_stored, ..
               }: &ListedBackup| {
        let place = if *is_stored { "store" } else { "machines only" };
        [
            backup.id.clone(),
            relative(backup.when),
            backup.reason.to_string(),
            backup.kubernetes_version.to_string(),
            megabytes(backup.bytes),
            place.into(),
        ]
    };
    table(
        ["ID", "TAKEN", "REASON", "VERSION", "SIZE", "WHERE"],
        listed.iter().map(row),
    )
}

pub fn restore(preview: &RestorePreview) -> String {
    let backup = &preview.backup.backup;
    let terminations = match preview.terminated_nodes.join(", ") {
        names if names.is_empty() => names,
        names => format!(
            "  5. DESTRUCTIVE: terminate the machines that are not in the manifest, and replace \
             those newer than the backup's Kubernetes: {names}\n"
        ),
    };
    let start = if preview.recreates {
        "recreate the cluster from the manifest and the keys that are stored with the backup"
    } else {
        "save etcd's current data: as a backup if etcd answers, and as a copy on its disks"
    };
    format!(
        "{} backup {}, taken {} at {:.0}, of Kubernetes {}:\n  1. verify the backup\n  2. \
         {start}\n  3. DESTRUCTIVE: replace {}, and start etcd from the backup. All later changes \
         are undone\n  4. apply the stored manifest, with Kubernetes {}, and restart kubelet and \
         kube-proxy on every worker\n{terminations}",
        if preview.resumes {
            "Resume restoring"
        } else {
            "Restore"
        },
        backup.id,
        relative(backup.when),
        backup.when,
        backup.kubernetes_version,
        preview.control_planes.join(", "),
        preview.kubernetes_version,
    ) + &node_volumes(&preview.volumes)
}

pub fn rotation(preview: &RotationPreview) -> String {
    let pods = format!(
        "; then restart the {} that use the API, respecting their PodDisruptionBudgets",
        count(preview.pods, "pod")
    );
    // `first` and `second` are what stages 1 and 2 do besides restarting services.
    let (nodes, first, second) = match preview.of {
        Rotated::Ca => ("every node", pods.as_str(), ""),
        Rotated::ServiceAccountKey => ("the control planes", "", pods.as_str()),
        Rotated::EncryptionKey => ("the control planes", "", "; then rewrite every Secret"),
    };
    let resumed = preview.resumes.map_or(String::new(), |stage| {
        format!(", resuming from stage {stage}")
    });
    let mut text = format!(
        "Rotate the {}{resumed}. Each stage restarts the services of {nodes}, one by one:\n  1. \
         take a backup, and trust both the old and the new key{first}\n  2. switch to the new \
         key{second}\n  3. stop trusting the old key\n",
        preview.of
    );
    for warning in &preview.warnings {
        let _ = writeln!(text, "warning: {warning}");
    }
    text
}

pub fn certificates(listed: &[ListedCertificate]) -> String {
    let row = |certificate: &ListedCertificate| {
        let expiry = certificate.validity.not_after;
        let mark = if certificate.is_ending {
            " (overdue)"
        } else {
            ""
        };
        [
            or_dash(certificate.node.as_ref()),
            certificate.name.clone(),
            format!("{expiry:.0}"),
            format!("{}{mark}", relative(expiry)),
        ]
    };
    table(["NODE", "NAME", "EXPIRES", ""], listed.iter().map(row))
}

pub fn dumped(dumped: &Dumped, folder: &Path) -> String {
    let objects = if dumped.api_error.is_none() {
        " and the cluster's objects"
    } else {
        ""
    };
    let mut text = format!(
        "The dump in {} contains {}{objects}.\n",
        folder.display(),
        count(dumped.nodes.len(), "node")
    );
    for (node, cause) in &dumped.missing {
        let _ = writeln!(text, "Node {node} is missing from the dump: {cause}");
    }
    if let Some(cause) = &dumped.api_error {
        let _ = writeln!(
            text,
            "The cluster's objects are missing from the dump: {cause}"
        );
    }
    if dumped.passed_over > 0 {
        let _ = writeln!(
            text,
            "--max-nodes left out {}.",
            count(dumped.passed_over, "node")
        );
    }
    text + "Secrets are redacted by pattern matching, so review the dump before you share it.\n"
}
