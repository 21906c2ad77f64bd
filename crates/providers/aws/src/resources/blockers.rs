//! Finds other people's instances and network interfaces that keep a resource from being deleted.

use anyhow::Result;
use aws_sdk_ec2::types::{Filter, NetworkInterface};

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{MAX_FILTER_VALUES, any_of};
use crate::api::instances;
use crate::api::instances::{RUNNING_OR_STOPPED, in_states, is_in_group_or_surge, tag};
use crate::tags;

/// How the pod networks describe the interfaces that they make.
const OF_POD_NETWORKS: [&str; 2] = ["aws-K8S-", "Cilium-CNI"];

/// The deletion of a security group takes along those of these interfaces that no instance has any
/// more.
pub(crate) fn is_of_pod_network(interface: &NetworkInterface) -> bool {
    interface
        .description()
        .is_some_and(|text| OF_POD_NETWORKS.iter().any(|start| text.starts_with(start)))
}

/// Returns those of `ids` that are running or stopped, and that are not deleted with the cluster.
pub(crate) async fn staying(client: &ClusterClient, ids: Vec<String>) -> Result<Vec<String>> {
    let mut staying = Vec::new();
    // This uses a filter, because a list of ids fails as a whole if one of them has gone.
    for some in ids.chunks(MAX_FILTER_VALUES - RUNNING_OR_STOPPED.len()) {
        for instance in instances::describe(
            &client.api,
            vec![any_of("instance-id", some), in_states(&RUNNING_OR_STOPPED)],
        )
        .await?
        {
            if tag(&instance, tags::ID) != Some(client.cluster_id.as_str())
                || !is_in_group_or_surge(&instance)
            {
                staying.extend(instance.instance_id);
            }
        }
    }
    Ok(staying)
}

fn has_our_security_group(client: &ClusterClient, interface: &NetworkInterface) -> bool {
    let known = client.known.borrow();
    let mut groups = interface
        .groups()
        .iter()
        .filter_map(|group| group.group_id());
    groups.any(|id| known.values().any(|resource| resource["id"] == id))
}

/// Returns other people's instances and unattached interfaces in a subnet or a security group.
pub(crate) async fn users(client: &ClusterClient, within: Filter) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut holders = Vec::new();
    for interface in all!(client.api.ec2.describe_network_interfaces().filters(within))? {
        match interface
            .attachment()
            .and_then(|attachment| attachment.instance_id.clone())
        {
            Some(holder) => holders.push(holder),
            // The interfaces of load balancers and gateways go some time after their owners.
            None if interface.requester_managed == Some(true) => {}
            None if is_of_pod_network(&interface) && has_our_security_group(client, &interface) => {
            }
            None => names.extend(interface.network_interface_id),
        }
    }
    Ok([staying(client, holders).await?, names].concat())
}
