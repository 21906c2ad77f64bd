//! Whether the zones, the machine types and the images exist, and fit together.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, stream};
use reqwest::StatusCode;
use serde_json::Value;
use windlass_ops::{AccountCheck, Subject};
use windlass_spec::Architecture;
use windlass_spec::gce::Fleet;

use super::{ProjectNeeds, has_status, unreadable};
use crate::api::{Api, items, last, word};

const CONCURRENT_CALLS: usize = 8;

/// Compute Engine's descriptions, by name.
pub(super) type MachineTypes<'a> = BTreeMap<&'a str, Value>;

fn has_zone(region: &Value, zone: &str) -> bool {
    items(&region["zones"]).any(|url| last(url) == zone)
}

/// Compute Engine answers 400 rather than 404 to some names that it does not know.
fn is_missing(reply: &Result<Option<Value>>) -> bool {
    match reply {
        Ok(found) => found.is_none(),
        Err(error) => has_status(error, StatusCode::BAD_REQUEST),
    }
}

pub(super) fn check_zones(
    needs: &ProjectNeeds,
    region: &Result<Option<Value>>,
) -> Vec<AccountCheck> {
    let name = &needs.place.region;
    let region = match region {
        Ok(Some(region)) => region,
        Err(error) if !is_missing(region) => {
            let what = format!("the zones, machine types and quotas of {name}");
            return vec![unreadable(
                Subject::Zones,
                &what,
                "compute.regions.get",
                error,
            )];
        }
        _ => {
            let fix = format!(
                "choose one that `gcloud compute regions list --project {}` shows",
                needs.place.project
            );
            return vec![AccountCheck::failed(
                Subject::Zones,
                format!("the region {name} does not exist"),
                fix,
            )];
        }
    };
    let offered = items(&region["zones"])
        .map(last)
        .collect::<Vec<_>>()
        .join(", ");
    let mut checks = Vec::new();
    for machines in &needs.machines {
        for share in machines
            .shares
            .iter()
            .filter(|share| !has_zone(region, &share.zone))
        {
            checks.push(AccountCheck::failed(
                Subject::Zones,
                format!(
                    "group {} is in the zone {}, which does not exist",
                    machines.group, share.zone
                ),
                format!("choose its zones from {offered}"),
            ));
        }
    }
    if checks.is_empty() {
        checks.push(AccountCheck::passed(
            Subject::Zones,
            format!("the zones of all groups exist in {name}"),
        ));
    }
    checks
}

pub(super) async fn check_types<'a>(
    compute: &Api,
    needs: &ProjectNeeds<'a>,
    region: &Value,
) -> (Vec<AccountCheck>, MachineTypes<'a>) {
    let mut zones_by_type = BTreeSet::<(&'a str, String)>::new();
    for machines in &needs.machines {
        let shares = machines
            .shares
            .iter()
            .filter(|share| has_zone(region, &share.zone));
        zones_by_type.extend(shares.map(|share| (machines.machine_type, share.zone.clone())));
    }
    let paths = zones_by_type
        .iter()
        .map(|(name, zone)| format!("zones/{zone}/machineTypes/{name}"));
    let replies: Vec<_> = stream::iter(paths)
        .map(|path| async move { compute.get(&path).await })
        .buffered(CONCURRENT_CALLS)
        .collect()
        .await;

    let mut checks = Vec::new();
    let mut found = MachineTypes::new();
    for ((name, zone), reply) in zones_by_type.iter().zip(replies) {
        if is_missing(&reply) {
            let finding = format!("the zone {zone} does not offer the machine type {name}");
            let fix = format!(
                "choose other zones, or a type that `gcloud compute machine-types list --zones {zone} --project {}` shows",
                needs.place.project
            );
            // Google documents no way to ask whether a custom shape is valid.
            checks.push(if name.contains("custom") {
                AccountCheck::unknown(Subject::MachineTypes, finding, fix)
            } else {
                AccountCheck::failed(Subject::MachineTypes, finding, fix)
            });
            continue;
        }
        match reply {
            Ok(description) => found.extend(description.map(|description| (*name, description))),
            Err(error) => {
                let what = format!("the machine type {name} in {zone}");
                checks.push(unreadable(
                    Subject::MachineTypes,
                    &what,
                    "compute.machineTypes.get",
                    &error,
                ));
            }
        }
    }
    if checks.is_empty() && !found.is_empty() {
        let names = found.keys().copied().collect::<Vec<_>>().join(", ");
        checks.push(AccountCheck::passed(
            Subject::MachineTypes,
            format!("the groups' zones offer {names}"),
        ));
    }
    (checks, found)
}

/// Returns why the group's machines can't boot from the image, and the fix.
fn misfit(fleet: &Fleet, image: &Value) -> Option<(String, String)> {
    let other_architecture = if fleet.architecture == Architecture::Arm64 {
        "X86_64"
    } else {
        "ARM64"
    };
    let state = word(&image["deprecated"]["state"]);
    let size: u32 = word(&image["diskSizeGb"]).parse().unwrap_or(0);
    if ["OBSOLETE", "DELETED"].contains(&state) {
        Some((
            format!("is {}", state.to_lowercase()),
            format!("give group {} a newer image", fleet.name),
        ))
    } else if image["architecture"] == other_architecture {
        Some((
            format!(
                "is for {other_architecture}, which {} is not",
                fleet.machine_type
            ),
            format!(
                "give group {} an image for {}",
                fleet.name, fleet.architecture
            ),
        ))
    } else if size > fleet.root_size {
        Some((
            format!(
                "needs a boot disk of {size} GiB, and gets {} GiB",
                fleet.root_size
            ),
            format!(
                "set the rootVolumeSize of group {} to at least {size}",
                fleet.name
            ),
        ))
    } else {
        None
    }
}

pub(super) async fn check_images(compute: &Api, fleets: &[Fleet]) -> Vec<AccountCheck> {
    let mut checks = Vec::new();
    for name in fleets
        .iter()
        .map(|fleet| fleet.image.as_str())
        .collect::<BTreeSet<_>>()
    {
        let (project, path) = name.split_once('/').unwrap_or_default();
        let image = match compute
            .in_project(project)
            .get(&format!("global/images/{path}"))
            .await
        {
            Ok(Some(image)) => image,
            Ok(None) => {
                let fix = format!(
                    "set spec.image of its groups to one that `gcloud compute images list --project {project}` shows, as {project}/NAME"
                );
                checks.push(AccountCheck::failed(
                    Subject::Image,
                    format!("the image {name} does not exist"),
                    fix,
                ));
                continue;
            }
            Err(error) => {
                checks.push(unreadable(
                    Subject::Image,
                    &format!("the image {name}"),
                    "compute.images.get",
                    &error,
                ));
                continue;
            }
        };
        let misfits: Vec<_> = fleets
            .iter()
            .filter(|fleet| fleet.image == name)
            .filter_map(|fleet| misfit(fleet, &image))
            .collect();
        if misfits.is_empty() {
            checks.push(AccountCheck::passed(
                Subject::Image,
                format!("the image {name} fits its groups"),
            ));
        }
        for (cause, fix) in misfits {
            checks.push(AccountCheck::failed(
                Subject::Image,
                format!("the image {name} {cause}"),
                fix,
            ));
        }
    }
    checks
}
