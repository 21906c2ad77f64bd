//! Whether the zones, the machine types and the images exist, and fit together.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::{StreamExt, stream};
use reqwest::StatusCode;
use serde_json::Value;
use windlass_provider::{AccountCheck, Subject};
use windlass_spec::Architecture;
use windlass_spec::gce::MachineGroup;
use windlass_terraform::json::{items, text_or_empty};

use crate::account::failures::{has_status, unreadable};
use crate::account::needs::ProjectNeeds;
use crate::api::client::{Api, last_segment};

const CONCURRENT_CALLS: usize = 8;

/// Compute Engine's description of each machine type, by the type's name.
pub(super) type MachineTypes<'a> = BTreeMap<&'a str, Value>;

fn has_zone(region: &Value, zone: &str) -> bool {
    items(&region["zones"]).any(|url| last_segment(url) == zone)
}

/// Returns whether the reply says that the resource does not exist. Compute Engine answers 400
/// rather than 404 to some names that it does not know.
fn is_missing(reply: &Result<Option<Value>>) -> bool {
    match reply {
        Ok(found) => found.is_none(),
        Err(error) => has_status(error, StatusCode::BAD_REQUEST),
    }
}

/// Checks that the region and each group's zones exist. `region` is the result of reading the
/// region from Compute Engine.
pub(super) fn check_zones(
    needs: &ProjectNeeds,
    region: &Result<Option<Value>>,
) -> Vec<AccountCheck> {
    let name = &needs.location.region;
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
                "choose a region that `gcloud compute regions list --project {}` shows",
                needs.location.project
            );
            return vec![AccountCheck::failed(
                Subject::Zones,
                format!("the region {name} does not exist"),
                fix,
            )];
        }
    };
    let offered = items(&region["zones"])
        .map(last_segment)
        .collect::<Vec<_>>()
        .join(", ");
    let mut checks = Vec::new();
    for machines in &needs.machines {
        for zone_size in machines
            .zone_sizes
            .iter()
            .filter(|zone_size| !has_zone(region, &zone_size.zone))
        {
            checks.push(AccountCheck::failed(
                Subject::Zones,
                format!(
                    "group {} is in the zone {}, which does not exist",
                    machines.group, zone_size.zone
                ),
                format!("choose the group's zones from {offered}"),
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

/// Checks that each group's zones offer its machine type. Also returns the types that were found,
/// which the check of the quotas needs.
pub(super) async fn check_types<'a>(
    compute: &Api,
    needs: &ProjectNeeds<'a>,
    region: &Value,
) -> (Vec<AccountCheck>, MachineTypes<'a>) {
    let mut zones_by_type = BTreeSet::<(&'a str, String)>::new();
    for machines in &needs.machines {
        let zone_sizes = machines
            .zone_sizes
            .iter()
            .filter(|zone_size| has_zone(region, &zone_size.zone));
        zones_by_type
            .extend(zone_sizes.map(|zone_size| (machines.machine_type, zone_size.zone.clone())));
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
                needs.location.project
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
fn incompatibility(group: &MachineGroup, image: &Value) -> Option<(String, String)> {
    let other_architecture = if group.architecture == Architecture::Arm64 {
        "X86_64"
    } else {
        "ARM64"
    };
    let state = text_or_empty(&image["deprecated"]["state"]);
    let size: u32 = text_or_empty(&image["diskSizeGb"]).parse().unwrap_or(0);
    if ["OBSOLETE", "DELETED"].contains(&state) {
        Some((
            format!("is {}", state.to_lowercase()),
            format!("give group {} a newer image", group.name),
        ))
    } else if image["architecture"] == other_architecture {
        Some((
            format!(
                "is for {other_architecture}, which {} is not",
                group.machine_type
            ),
            format!(
                "give group {} an image for {}",
                group.name, group.architecture
            ),
        ))
    } else if size > group.root_size {
        Some((
            format!(
                "needs a boot disk of {size} GiB, and gets {} GiB",
                group.root_size
            ),
            format!(
                "set the rootVolumeSize of group {} to at least {size}",
                group.name
            ),
        ))
    } else {
        None
    }
}

pub(super) async fn check_images(compute: &Api, groups: &[MachineGroup]) -> Vec<AccountCheck> {
    let mut checks = Vec::new();
    for name in groups
        .iter()
        .map(|group| group.image.as_str())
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
        let incompatibilities: Vec<_> = groups
            .iter()
            .filter(|group| group.image == name)
            .filter_map(|group| incompatibility(group, &image))
            .collect();
        if incompatibilities.is_empty() {
            checks.push(AccountCheck::passed(
                Subject::Image,
                format!("the image {name} is compatible with its groups"),
            ));
        }
        for (cause, fix) in incompatibilities {
            checks.push(AccountCheck::failed(
                Subject::Image,
                format!("the image {name} {cause}"),
                fix,
            ));
        }
    }
    checks
}
