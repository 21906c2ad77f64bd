//! Status, backups, certificates and dumps, for people.

use std::fmt::Write;
use std::path::Path;

use jiff::Timestamp;
use windlass_ops::{
    AgentVersion, Dumped, ListedBackup, ListedCertificate, RestorePreview, RotationPreview, Status,
};
use windlass_pki::Rotated;
use windlass_spec::Role;

use super::rolling::count;
use super::{or_dash, table};

/// Of more, most follow from the first.
const SHOWN_PROBLEMS: usize = 6;
const SHOWN_LINES: usize = 4;

/// In its largest unit.
fn relative(time: Timestamp) -> String {
    let seconds = time.duration_since(Timestamp::now()).as_secs();
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let unit = units
        .iter()
        .find(|(length, _)| seconds.unsigned_abs() >= *length);
    let amount = unit.map_or("under a minute".into(), |(length, word)| {
        count((seconds.unsigned_abs() / length) as usize, word)
    });
    if seconds > 0 {
        format!("in {amount}")
    } else {
        format!("{amount} ago")
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

fn agents(agents: &AgentVersion) -> String {
    let build = agents
        .sha256
        .as_ref()
        .map_or(String::new(), |sha256| format!(" ({sha256:.8})"));
    format!(
        "{}{build} on {}",
        agents.version,
        count(agents.nodes.len(), "node")
    )
}

pub fn status(status: &Status) -> String {
    let (verdict, api) = (
        if status.healthy {
            "healthy"
        } else {
            "NOT HEALTHY"
        },
        if status.api_answers {
            "answers"
        } else {
            "DOES NOT ANSWER"
        },
    );
    let mut text = format!(
        "Cluster {} is {verdict}. Kubernetes {}; the API at {} {api}.\n\n",
        status.cluster, status.kubernetes_version, status.api
    );
    let row = |node: &windlass_ops::InstanceSummary| {
        let members = status
            .etcd
            .iter()
            .filter(|member| member.node == node.name)
            .map(|member| {
                let own = &member.status;
                let state = serde_json::json!(own.state).as_str().map(str::to_owned);
                let parts = [
                    state,
                    own.is_leader.then(|| "leader".into()),
                    own.bytes.map(megabytes),
                ]
                .into_iter()
                .flatten();
                format!(
                    "{}: {}",
                    member.cluster,
                    parts
                        .chain(own.alarms.clone())
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            });
        [
            node.name.clone(),
            node.status.to_string(),
            or_dash(node.version.as_ref()),
            members.collect::<Vec<_>>().join("; "),
        ]
    };
    text += &table(
        ["CONTROL PLANE", "STATUS", "VERSION", "ETCD"],
        status.control_planes.iter().map(row),
    );
    let groups: Vec<_> = status
        .groups
        .iter()
        .filter(|group| group.role == Role::Node)
        .collect();
    if !groups.is_empty() {
        let ready = |ready: usize| {
            if status.api_answers {
                ready.to_string()
            } else {
                "?".into()
            }
        };
        let rows = groups.iter().map(|own| {
            [
                own.name.clone(),
                format!("{}/{}", ready(own.ready), own.size),
                own.stale.to_string(),
            ]
        });
        text += &format!("\n{}", table(["GROUP", "READY", "STALE"], rows));
    }

    let list = |items: Vec<String>| match items.len() {
        0 => "none".into(),
        1..=5 => items.join(", "),
        all => format!("{} and {} more", items[..5].join(", "), all - 5),
    };
    let expiry = |own: &ListedCertificate| {
        format!(
            "{}{}, {}",
            own.name,
            own.node
                .as_ref()
                .map_or(String::new(), |node| format!(" of {node}")),
            relative(own.validity.not_after)
        )
    };
    let lines = [
        (
            "Stale nodes",
            list(
                status
                    .stale_nodes
                    .iter()
                    .map(|node| node.name.clone())
                    .collect(),
            ),
        ),
        (
            "Not applied",
            list(
                status
                    .unapplied_changes
                    .iter()
                    .map(|change| change.path.clone())
                    .collect(),
            ),
        ),
        ("Agents", list(status.agents.iter().map(agents).collect())),
        (
            "Addons",
            list(
                status
                    .addons
                    .iter()
                    .map(|addon| format!("{} {}", addon.name, addon.state))
                    .collect(),
            ),
        ),
        (
            "Last backup",
            list(
                status
                    .last_backup
                    .iter()
                    .map(|own| format!("{}, {}", own.id, relative(own.when)))
                    .collect(),
            ),
        ),
        (
            "Next expiry",
            list(status.next_expiry.iter().map(expiry).collect()),
        ),
        ("Operation", list(status.operations.clone())),
    ];
    text += "\n";
    lines
        .iter()
        .for_each(|(name, value)| _ = writeln!(text, "{name:13}{value}"));
    status
        .warnings
        .iter()
        .for_each(|warning| _ = writeln!(text, "warning: {warning}"));

    for (index, problem) in status.problems.iter().enumerate().take(SHOWN_PROBLEMS) {
        let _ = writeln!(text, "\n[{}] {}", problem.cause, problem.failure);
        let log = problem
            .failure
            .log
            .iter()
            .filter(|line| !line.contains(".service") && index < SHOWN_PROBLEMS / 2)
            .collect::<Vec<_>>();
        log[log.len().saturating_sub(SHOWN_LINES)..]
            .iter()
            .for_each(|line| _ = writeln!(text, "    | {line}"));
        let _ = writeln!(text, "    next: {}", problem.next);
    }
    if let Some(more) = status
        .problems
        .len()
        .checked_sub(SHOWN_PROBLEMS)
        .filter(|more| *more > 0)
    {
        let _ = writeln!(
            text,
            "\n-o json has {more} more, which may follow from these."
        );
    }
    text
}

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
    let ended = match preview.ended_nodes.join(", ") {
        names if names.is_empty() => names,
        names => format!(
            "  5. DESTRUCTIVE: end the machines that the manifest lacks, and replace those that are too new: {names}\n"
        ),
    };
    let start = match preview.recreates {
        true => "make the cluster again, from the manifest and the keys that are kept with it",
        false => "keep what etcd holds now, as a backup if it answers, and set aside on its disks",
    };
    format!(
        "{} backup {}, taken {} at {:.0}, of Kubernetes {}:\n  1. verify it\n  2. {start}\n  \
         3. DESTRUCTIVE: replace {}, and start etcd from the backup. All later changes are undone\n  \
         4. apply the stored manifest, with Kubernetes {}, and restart kubelet and kube-proxy on every worker\n{ended}",
        if preview.resumes {
            "Go on restoring"
        } else {
            "Restore"
        },
        backup.id,
        relative(backup.when),
        backup.when,
        backup.kubernetes_version,
        preview.control_planes.join(", "),
        preview.kubernetes_version,
    ) + &super::node_volumes(&preview.volumes)
}

pub fn rotation(preview: &RotationPreview) -> String {
    let pods = format!(
        "; then restart the {} that use the API, within their budgets",
        count(preview.pods, "pod")
    );
    let (nodes, first, second) = match preview.of {
        Rotated::Ca => ("every node", pods.as_str(), ""),
        Rotated::ServiceAccountKey => ("the control planes", "", pods.as_str()),
        Rotated::EncryptionKey => ("the control planes", "", "; then rewrite every Secret"),
    };
    let resumed = preview
        .resumes
        .map_or(String::new(), |stage| format!(", going on from {stage}"));
    let mut text = format!(
        "Rotate the {}{resumed}. Each stage restarts the services of {nodes}, one by one:\n  \
         1. take a backup, and trust both{first}\n  2. switch to the new{second}\n  3. drop the old\n",
        preview.of
    );
    preview
        .warnings
        .iter()
        .for_each(|warning| _ = writeln!(text, "warning: {warning}"));
    text
}

pub fn certificates(listed: &[ListedCertificate]) -> String {
    let row = |own: &ListedCertificate| {
        let (end, mark) = (
            own.validity.not_after,
            if own.is_ending { " (overdue)" } else { "" },
        );
        [
            or_dash(own.node.as_ref()),
            own.name.clone(),
            format!("{end:.0}"),
            format!("{}{mark}", relative(end)),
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
        "{} has {}{objects}.\n",
        folder.display(),
        count(dumped.nodes.len(), "node")
    );
    dumped
        .missing
        .iter()
        .for_each(|(node, cause)| _ = writeln!(text, "Not {node}: {cause}"));
    dumped
        .api_error
        .iter()
        .for_each(|cause| _ = writeln!(text, "Not the cluster's objects: {cause}"));
    if dumped.passed_over > 0 {
        let _ = writeln!(
            text,
            "--max-nodes left out {}.",
            count(dumped.passed_over, "node")
        );
    }
    text + "Secrets are redacted by their form, so read it before you pass it on.\n"
}
