//! Lists EC2's instances, and reads their tags.

use anyhow::Result;
use aws_sdk_ec2::types::{Filter, Instance};
use windlass_spec::ClusterId;

use crate::api::clients::Api;
use crate::api::ec2_requests::{any_of, tagged};
use crate::tags;

/// Auto Scaling puts its group's name into this tag, and nobody else can set it.
pub(crate) const AUTO_SCALING_GROUP_TAG: &str = "aws:autoscaling:groupName";

const RUNNING: [&str; 2] = ["pending", "running"];

/// The states from which an instance can still run.
pub(crate) const RUNNING_OR_STOPPED: [&str; 4] = ["pending", "running", "stopping", "stopped"];

pub(crate) fn in_states(states: &[&str]) -> Filter {
    any_of("instance-state-name", states.iter().copied())
}

pub(crate) async fn describe(api: &Api, filters: Vec<Filter>) -> Result<Vec<Instance>> {
    let reservations = all!(api.ec2.describe_instances().set_filters(Some(filters)))?;
    Ok(reservations
        .into_iter()
        .flat_map(|reservation| reservation.instances.unwrap_or_default())
        .collect())
}

/// Lists the cluster's instances that are starting or running.
pub(crate) async fn list(
    api: &Api,
    cluster: &ClusterId,
    extra_filter: Option<Filter>,
) -> Result<Vec<Instance>> {
    describe(
        api,
        [tagged(tags::ID, cluster.as_str()), in_states(&RUNNING)]
            .into_iter()
            .chain(extra_filter)
            .collect(),
    )
    .await
}

pub(crate) fn tag<'a>(instance: &'a Instance, key: &str) -> Option<&'a str> {
    instance
        .tags()
        .iter()
        .find(|tag| tag.key() == Some(key))?
        .value()
}

/// Returns whether the instance is in an Auto Scaling group or is a surge node, the extra worker
/// that a rolling update launches outside the group. An instance that somebody has detached from
/// its group is neither.
pub(crate) fn is_in_group_or_surge(instance: &Instance) -> bool {
    tag(instance, AUTO_SCALING_GROUP_TAG).is_some() || tag(instance, tags::SURGE).is_some()
}
