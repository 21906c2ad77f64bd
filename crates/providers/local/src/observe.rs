//! What exists of a local cluster.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use windlass_ops::{Machine, Observation, instance_id};
use windlass_plan::{Condition, Observed, ResourceId};

use crate::firewall;
use crate::layout::{
    BALANCER, CLUSTERS, EGRESS, FolderRecord, Layout, MachineRecord, NETWORK, Origin, entries,
    last_lines, machine_container, read_record,
};
use crate::model::{DISK, FOLDER, disk_of, needs};

pub(crate) fn observe(
    layout: &Layout,
    origin: &Origin,
    programs: &[PathBuf],
) -> Result<Observation> {
    let name = &origin.name;
    let stopped = || Condition::NeedsRepair("it is stopped".into());
    let mut resources = Vec::new();
    let folder = Observed::new(ResourceId::new(FOLDER, name), json!({}));
    if layout.home.exists() || layout.runtime.exists() {
        let is_whole = read_record::<FolderRecord>(&layout.folder_record())?
            .is_some_and(|record| record.image.exists());
        resources.push(
            folder.condition(
                match programs
                    .iter()
                    .all(|folder| layout.cache().join(folder).exists())
                {
                    _ if !is_whole => Condition::NeedsRepair("it is incomplete".into()),
                    false => Condition::NeedsRepair("it lacks the new programs".into()),
                    true => Condition::Sound,
                },
            ),
        );
    } else if let Some(orphan) = orphan_of(origin)? {
        let hint = format!(
            "hint: move or restore that state to its place, or delete its machines and data with `windlass local discard {orphan} --yes`"
        );
        let detail = format!(
            "it is of cluster id {orphan}, whose state in {} is gone\n{hint}",
            origin.store
        );
        resources.push(folder.condition(Condition::Foreign(detail)));
    }

    for kind in [NETWORK, BALANCER, EGRESS] {
        let run = layout.running(kind)?;
        if run.is_some() || layout.bundle(kind).exists() {
            let resource = Observed::new(
                ResourceId::new(kind, name),
                json!({ "port": run.as_ref().and_then(|run| run.port) }),
            );
            resources.push(resource.condition(match run {
                None => stopped(),
                Some(_) if kind == EGRESS && !firewall::is_loaded(layout) => {
                    Condition::NeedsRepair(
                        "it does not block the host's link-local range yet".into(),
                    )
                }
                Some(_) => Condition::Sound,
            }));
        }
    }
    resources.extend(
        entries(&layout.disks())?
            .iter()
            .map(|member| Observed::new(ResourceId::new(DISK, member), json!({}))),
    );

    let mut machines = Vec::new();
    for name in entries(&layout.machines())? {
        let Some(MachineRecord { instance }) = read_record(&layout.machine_record(&name))? else {
            continue;
        };
        let container = machine_container(&name);
        let address = layout.running(&container)?.and_then(|run| run.address);
        let resource = Observed::new(instance_id(&name), json!(instance)).needs(disk_of(&instance));
        resources.push(if address.is_some() {
            resource
        } else {
            resource.condition(stopped())
        });
        // A node can write anything there, and that must not stop a command such as `delete`.
        let report = read_record(&layout.bundle(&container).join("report/report.json"))
            .ok()
            .flatten()
            .filter(|_| address.is_some());
        let console = if report.is_none() {
            last_lines(&layout.console(&container))
        } else {
            Vec::new()
        };
        machines.push(Machine {
            address,
            report,
            console,
            ..Machine::stopped(instance)
        });
    }
    machines.sort_by(|a, b| {
        (a.instance.role, &a.instance.group).cmp(&(b.instance.role, &b.instance.group))
    });
    for resource in &mut resources {
        resource.needs.extend(needs(resource.id.kind, name));
    }
    Ok(Observation {
        resources,
        machines,
        unproven: Vec::new(),
    })
}

/// The id of a cluster on this host that was made from an earlier state in the same place. Other users' are unreadable.
fn orphan_of(origin: &Origin) -> Result<Option<String>> {
    let is_orphan = |id: &String| {
        let record = id
            .parse()
            .ok()
            .and_then(|id| read_record::<FolderRecord>(&Layout::new(&id).folder_record()).ok()?);
        record.is_some_and(|record| record.origin == *origin)
    };
    Ok(entries(Path::new(CLUSTERS))?.into_iter().find(is_orphan))
}
