//! Whether the quotas have room for what the cluster does not have yet.
//!
//! These are the quotas that Compute Engine lists with a region and a project. Those of the newest
//! machine families, of GPUs, of local SSDs and of Hyperdisk are not checked.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde_json::Value;
use windlass_provider::{AccountCheck, Subject};
use windlass_spec::{ZoneSize, gce};
use windlass_terraform::json::{items, text_or_empty};

use super::machines::MachineTypes;
use crate::account::failures::unreadable;
use crate::account::needs::{MachineNeeds, ProjectNeeds};
use crate::api::client::{Api, last_segment};
use crate::names;

/// These machine series share the quota `CPUS`.
const SERIES_WITH_SHARED_QUOTA: [&str; 5] = ["e2", "n1", "f1", "g1", "custom"];
/// Each of these machine series has its own quota, such as `N2_CPUS`.
const SERIES_WITH_OWN_QUOTA: [&str; 10] = [
    "n2", "n2d", "c2", "c2d", "c3", "t2a", "t2d", "m1", "m2", "m3",
];
/// These are quotas of the whole project. All others are a region's.
const GLOBAL_METRICS: [&str; 2] = ["CPUS_ALL_REGIONS", "NETWORKS"];

/// An amount for each quota, by the name of its metric.
type Amounts = BTreeMap<String, u64>;

/// What the cluster has already, which the quotas' usage includes.
struct Existing {
    /// The number of instances, by zone and machine type.
    instances: HashMap<(String, String), u32>,
    disks: Amounts,
    has_network: bool,
}

fn add(amounts: &mut Amounts, metric: &str, amount: u64) {
    *amounts.entry(metric.into()).or_default() += amount;
}

fn add_disk(amounts: &mut Amounts, disk_type: &str, size: u64) {
    match disk_type {
        "pd-standard" => add(amounts, "DISKS_TOTAL_GB", size),
        "pd-balanced" | "pd-ssd" => add(amounts, "SSD_TOTAL_GB", size),
        _ => {}
    }
}

/// Returns the limit and the usage of a quota. `owner` is a region or a project, as Compute Engine
/// describes it. The result is `None` if the quota is not listed or is unlimited, which Google
/// writes as a negative limit.
fn quota(owner: &Value, metric: &str) -> Option<(u64, u64)> {
    let quota = items(&owner["quotas"]).find(|quota| quota["metric"] == metric)?;
    let limit = quota["limit"].as_f64().filter(|limit| *limit >= 0.0)?;
    Some((limit as u64, quota["usage"].as_f64().unwrap_or(0.0) as u64))
}

/// Returns the regional quota that these machines' CPUs count against, if it is one that we check.
fn cpu_metric(machines: &MachineNeeds, region: &Value) -> Option<String> {
    let series = machines.machine_type.split('-').next()?;
    // Spot machines count against the ordinary quota until the project has been granted
    // `PREEMPTIBLE_CPUS`.
    if machines.is_spot && quota(region, "PREEMPTIBLE_CPUS").is_some_and(|(limit, _)| limit > 0) {
        Some("PREEMPTIBLE_CPUS".into())
    } else if SERIES_WITH_SHARED_QUOTA.contains(&series) {
        Some("CPUS".into())
    } else {
        SERIES_WITH_OWN_QUOTA
            .contains(&series)
            .then(|| format!("{}_CPUS", series.to_uppercase()))
    }
}

async fn existing(compute: &Api, needs: &ProjectNeeds<'_>) -> Result<Existing> {
    let region = &needs.location.region;
    let filter = format!("(labels.{} = \"{}\")", names::ID, needs.id);
    let mut instances = HashMap::<(String, String), u32>::new();
    for instance in compute
        .in_region(region, "instances", &filter, "zone,machineType")
        .await?
    {
        *instances
            .entry((
                last_segment(&instance["zone"]).into(),
                last_segment(&instance["machineType"]).into(),
            ))
            .or_default() += 1;
    }
    let mut disks = Amounts::new();
    for disk in compute
        .in_region(region, "disks", &filter, "type,sizeGb")
        .await?
    {
        add_disk(
            &mut disks,
            last_segment(&disk["type"]),
            text_or_empty(&disk["sizeGb"]).parse().unwrap_or(0),
        );
    }
    let has_network = needs.location.network_id.is_some()
        || compute
            .get(&format!(
                "global/networks/{}",
                gce::network_name(needs.name)
            ))
            .await?
            .is_some();
    Ok(Existing {
        instances,
        disks,
        has_network,
    })
}

/// What the cluster needs beyond what it has, by quota. `size` picks a group's number of machines
/// in a zone: its minimum or its maximum.
fn demand(
    needs: &ProjectNeeds,
    existing: &Existing,
    machine_types: &MachineTypes,
    region: &Value,
    size: fn(&ZoneSize) -> u32,
) -> Amounts {
    let mut amounts = Amounts::new();
    for (disk_type, size) in &needs.disks {
        add_disk(&mut amounts, disk_type, *size);
    }
    for (metric, amount) in &mut amounts {
        *amount = amount.saturating_sub(existing.disks.get(metric).copied().unwrap_or(0));
    }
    add(&mut amounts, "NETWORKS", u64::from(!existing.has_network));

    let mut uncounted = existing.instances.clone();
    for machines in &needs.machines {
        let mut missing = 0;
        for zone_size in &machines.zone_sizes {
            let running = uncounted
                .entry((zone_size.zone.clone(), machines.machine_type.into()))
                .or_default();
            missing += u64::from(size(zone_size).saturating_sub(*running));
            *running = running.saturating_sub(size(zone_size));
        }
        add(&mut amounts, "INSTANCES", missing);
        add_disk(
            &mut amounts,
            machines.disk_type,
            missing * u64::from(machines.disk_size),
        );
        if machines.has_external_address {
            add(&mut amounts, "IN_USE_ADDRESSES", missing);
        }
        if let Some((metric, machine_type)) =
            cpu_metric(machines, region).zip(machine_types.get(machines.machine_type))
        {
            let cpus = machine_type["guestCpus"].as_u64().unwrap_or(0);
            // A shared-core type may be charged less than the two vCPUs that it shows, and a check
            // must fail only if the quota is certainly too small.
            let cpus = if machine_type["isSharedCpu"] == true {
                cpus / 2
            } else {
                cpus
            };
            add(&mut amounts, &metric, missing * cpus);
            if metric != "PREEMPTIBLE_CPUS" {
                add(&mut amounts, "CPUS_ALL_REGIONS", missing * cpus);
            }
        }
    }
    amounts
}

pub(super) async fn check(
    compute: &Api,
    needs: &ProjectNeeds<'_>,
    machine_types: &MachineTypes<'_>,
    region: &Value,
    project: &Value,
) -> Vec<AccountCheck> {
    let existing = match existing(compute, needs).await {
        Ok(existing) => existing,
        Err(error) => {
            return vec![unreadable(
                Subject::Quotas,
                "the quotas",
                "that the error names",
                &error,
            )];
        }
    };
    let at_min_size = demand(needs, &existing, machine_types, region, |zone_size| {
        zone_size.size
    });
    let at_max_size = demand(needs, &existing, machine_types, region, |zone_size| {
        zone_size.max_size
    });
    let fix = format!(
        "request a higher quota at https://console.cloud.google.com/iam-admin/quotas?project={}, or make the cluster smaller",
        needs.location.project
    );
    let mut checks = Vec::new();
    for (metric, needed_at_max) in at_max_size {
        let is_global = GLOBAL_METRICS.contains(&metric.as_str());
        let Some((limit, usage)) = quota(if is_global { project } else { region }, &metric) else {
            continue;
        };
        let free = limit.saturating_sub(usage);
        let needed_at_min = at_min_size.get(&metric).copied().unwrap_or(0);
        let owner = if is_global {
            "the project"
        } else {
            needs.location.region.as_str()
        };
        let room = format!("the quota {metric} of {owner} has {free} of {limit} free");
        if needed_at_min > free {
            let finding = format!("{room}, and the cluster needs {needed_at_min}");
            // A shortage is only a warning if the usage may include room that the cluster can take:
            // the CPUs of reservations, or machines that a rolling update will replace.
            let may_be_reserved = metric.contains("CPUS") && needed_at_min <= limit;
            checks.push(if may_be_reserved || !existing.instances.is_empty() {
                AccountCheck::unknown(Subject::Quotas, finding, fix.clone())
            } else {
                AccountCheck::failed(Subject::Quotas, finding, fix.clone())
            });
        } else if needed_at_max > free {
            let finding =
                format!("{room}, and the groups need {needed_at_max} to reach their maxSize");
            checks.push(AccountCheck::unknown(Subject::Quotas, finding, fix.clone()));
        }
    }
    if checks.is_empty() {
        let finding = format!(
            "the quotas that Compute Engine lists for {} have room for the cluster",
            needs.location.region
        );
        checks.push(AccountCheck::passed(Subject::Quotas, finding));
    }
    checks
}
