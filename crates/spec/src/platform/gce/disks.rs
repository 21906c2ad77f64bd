//! The types of root disks and of etcd's disks.

use super::MachineGroup;
use super::google::series;
use crate::diagnostic::{Code, Diagnostics};
use crate::group::Role;
use crate::manifest::Field;
use crate::manifest::readers::check_word;
use crate::platform::regional::plain_name;

const DISKS: &str = "pd-standard pd-balanced pd-ssd pd-extreme hyperdisk-balanced";
const HYPERDISK_ONLY: [&str; 12] = [
    "c4", "c4a", "c4d", "n4", "n4a", "n4d", "m4", "x4", "h4d", "a4", "a4x", "g4",
];

/// Whether machines of this type can't attach persistent disks.
pub(super) fn needs_hyperdisk(machine_type: &str) -> bool {
    HYPERDISK_ONLY.contains(&series(machine_type))
}

pub(super) fn disk_type(
    [kind, iops, throughput]: [Field; 3],
    default: &str,
    found: &mut Diagnostics,
) -> String {
    check_word(&kind, DISKS, found);
    let kind = kind.word().unwrap_or(default.into());
    for (field, fits) in [
        (iops, kind.starts_with("hyperdisk") || kind == "pd-extreme"),
        (throughput, kind.starts_with("hyperdisk")),
    ] {
        if field.is_set() && !fits {
            field
                .invalid(found, format!("a disk of type {kind} has no such setting"))
                .hint("remove it, or use hyperdisk-balanced");
        }
    }
    kind
}

pub(super) fn check_disks(spec: &Field, machine_groups: &[MachineGroup], found: &mut Diagnostics) {
    let members: Vec<Field> = spec
        .get("etcdClusters")
        .items()
        .iter()
        .flat_map(|cluster| cluster.get("etcdMembers").items())
        .collect();
    for member in &members {
        disk_type(
            ["volumeType", "volumeIops", "volumeThroughput"].map(|name| member.get(name)),
            "pd-ssd",
            found,
        );
        member
            .get("name")
            .parse_with(found, |name| plain_name(name, 63));
    }
    for machine_group in machine_groups {
        if machine_group.role != Role::ControlPlane || !needs_hyperdisk(&machine_group.machine_type)
        {
            continue;
        }
        let its_members: Vec<&Field> = members
            .iter()
            .filter(|member| {
                member.get("instanceGroup").text().as_ref() == Some(&machine_group.name)
            })
            .collect();
        let unfit = its_members
            .iter()
            .map(|member| member.get("volumeType"))
            .find(|kind| kind.word().is_none_or(|word| word.starts_with("pd-")));
        if let Some(field) = unfit.or(its_members.is_empty().then(|| spec.get("etcdClusters"))) {
            let message = format!(
                "{} can't attach the persistent disks that etcd gets by default",
                machine_group.machine_type
            );
            field
                .report(found, Code::Risky, message)
                .hint("give each of its etcdMembers the volumeType hyperdisk-balanced");
        }
    }
}
