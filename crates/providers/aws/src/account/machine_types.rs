//! Checks that each group's machine types are offered in its zones. Auto Scaling accepts a group
//! whose type is not, and only its launches fail.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use aws_sdk_ec2::types::{InstanceTypeInfo, LocationType};
use windlass_provider::{AccountCheck, Subject};

use super::needs::{GroupNeeds, Needs};
use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{MAX_FILTER_VALUES, any_of};
use crate::lookups::images::aws_name;

/// The zones in which each machine type is offered.
type Offerings = HashMap<String, BTreeSet<String>>;

/// Describes those of the cluster's machine types that the region has, by name.
pub(super) async fn describe(
    client: &ClusterClient,
    needs: &Needs,
) -> Result<HashMap<String, InstanceTypeInfo>> {
    let mut types = HashMap::new();
    // This uses a filter, because a request with a list of names fails as a whole if one is
    // unknown.
    for names in Vec::from_iter(needs.machine_types()).chunks(MAX_FILTER_VALUES) {
        for info in all!(
            client
                .api
                .ec2
                .describe_instance_types()
                .filters(any_of("instance-type", names.iter().copied()))
        )? {
            types.insert(
                info.instance_type()
                    .map_or("", |name| name.as_str())
                    .to_owned(),
                info,
            );
        }
    }
    Ok(types)
}

async fn offerings(client: &ClusterClient, needs: &Needs) -> Result<Offerings> {
    let mut offerings = Offerings::new();
    for names in Vec::from_iter(needs.machine_types()).chunks(MAX_FILTER_VALUES) {
        let request = client
            .api
            .ec2
            .describe_instance_type_offerings()
            .location_type(LocationType::AvailabilityZone);
        for offering in all!(request.filters(any_of("instance-type", names.iter().copied())))? {
            let name = offering
                .instance_type()
                .map_or("", |name| name.as_str())
                .to_owned();
            offerings.entry(name).or_default().extend(offering.location);
        }
    }
    Ok(offerings)
}

pub(super) async fn check(client: &ClusterClient, needs: &Needs) -> Result<Vec<AccountCheck>> {
    let (types, offerings) = tokio::try_join!(describe(client, needs), offerings(client, needs))?;
    let problem = |group: &GroupNeeds| {
        architecture_problem(group, &types)
            .or_else(|| offering_problem(&client.location.region, group, &offerings))
    };
    let mut checks: Vec<AccountCheck> = needs.groups.iter().filter_map(problem).collect();
    if checks.is_empty() {
        checks.push(AccountCheck::passed(
            Subject::MachineTypes,
            "Each group's machine type is offered in its zones.",
        ));
    }
    Ok(checks)
}

/// Returns a failed check if one of the group's machine types does not have the group's
/// architecture. Windlass infers the architecture from the type's name, and chooses the image and
/// the binaries by that guess.
fn architecture_problem(
    group: &GroupNeeds,
    types: &HashMap<String, InstanceTypeInfo>,
) -> Option<AccountCheck> {
    let wanted = aws_name(group.architecture);
    let cannot_run = |name: &&String| {
        let processor = types.get(*name).and_then(|info| info.processor_info());
        processor.is_some_and(|processor| {
            processor
                .supported_architectures()
                .iter()
                .all(|kind| kind.as_str() != wanted)
        })
    };
    let name = group.machine_types.iter().find(cannot_run)?;
    let finding = format!(
        "Machine type {name} of group {} can't run an image for {wanted}.",
        group.name
    );
    Some(AccountCheck::failed(
        Subject::MachineTypes,
        finding,
        "give the group another machine type",
    ))
}

/// Returns a finding if one of the group's zones offers none of its machine types, or if the whole
/// region lacks one of the types.
fn offering_problem(
    region: &str,
    group: &GroupNeeds,
    offerings: &Offerings,
) -> Option<AccountCheck> {
    let offered: BTreeSet<&str> = group
        .machine_types
        .iter()
        .filter_map(|name| offerings.get(name))
        .flatten()
        .map(String::as_str)
        .collect();
    let missing_zones: Vec<&str> = group
        .zones
        .iter()
        .map(String::as_str)
        .filter(|zone| !offered.contains(zone))
        .collect();
    let Some(zone) = missing_zones.first() else {
        let unknown = group
            .machine_types
            .iter()
            .find(|name| !offerings.contains_key(*name))?;
        let finding = format!(
            "Machine type {unknown} of group {} is not offered in {region}.",
            group.name
        );
        return Some(AccountCheck::unknown(
            Subject::MachineTypes,
            finding,
            "remove that type from the group's spec.mixedInstancesPolicy.instances",
        ));
    };
    let finding = format!(
        "Machine type {} of group {} is not offered in {}.",
        group.machine_types.join(" or "),
        group.name,
        missing_zones.join(", ")
    );
    let mut fix = format!(
        "use a type that `aws ec2 describe-instance-type-offerings --region {region} --location-type availability-zone \
         --filters Name=location,Values={zone}` lists"
    );
    if !offered.is_empty() {
        fix += &format!(
            ", or one of these zones: {}",
            Vec::from_iter(offered).join(", ")
        );
    }
    // Auto Scaling launches in a group's other zones, if it has any.
    if missing_zones.len() == group.zones.len() && group.min_size > 0 {
        Some(AccountCheck::failed(Subject::MachineTypes, finding, fix))
    } else {
        Some(AccountCheck::unknown(Subject::MachineTypes, finding, fix))
    }
}

#[cfg(test)]
mod tests {
    use windlass_provider::Outcome;

    use super::*;

    #[test]
    fn only_a_group_that_can_launch_nowhere_fails() {
        let offerings: Offerings = [("in-a", "a"), ("in-b", "b"), ("in-c", "c")]
            .map(|(name, zone)| (name.to_owned(), BTreeSet::from([zone.to_owned()])))
            .into();
        let cases: [(&[&str], u32, Option<Outcome>); 6] = [
            (&["in-a", "in-b"], 1, None),
            (&["in-a", "in-b", "mistyped"], 1, Some(Outcome::Unknown)),
            (&["in-a"], 1, Some(Outcome::Unknown)),
            (&["in-c"], 0, Some(Outcome::Unknown)),
            (&["in-c"], 1, Some(Outcome::Failed)),
            (&["mistyped"], 1, Some(Outcome::Failed)),
        ];
        for (types, size, expected) in cases {
            let problem =
                offering_problem("us-east-1", &GroupNeeds::sample(types, size), &offerings);
            assert_eq!(problem.map(|check| check.outcome), expected, "{types:?}");
        }
    }
}
