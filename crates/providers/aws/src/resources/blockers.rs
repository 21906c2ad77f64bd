//! Finds other people's instances and network interfaces that keep a resource from being deleted.

use anyhow::Result;
use aws_sdk_ec2::types::{Filter, NetworkInterface};

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{MAX_FILTER_VALUES, any_of};
use crate::api::instances;
use crate::api::instances::{RUNNING_OR_STOPPED, in_states, is_in_group_or_surge, tag};
use crate::tags;

/// The starts of the descriptions of the network interfaces that CNI plugins create.
const CNI_DESCRIPTIONS: [&str; 2] = ["aws-K8S-", "Cilium-CNI"];

/// Returns whether a CNI plugin has created the interface. If no instance has such an interface any
/// more, Windlass deletes it together with its security group.
pub(crate) fn is_of_pod_network(interface: &NetworkInterface) -> bool {
    interface
        .description()
        .is_some_and(|text| CNI_DESCRIPTIONS.iter().any(|start| text.starts_with(start)))
}

/// Returns those of the instances `ids` that are running or stopped, and that are not deleted with
/// the cluster.
pub(crate) async fn foreign_instances(
    client: &ClusterClient,
    ids: Vec<String>,
) -> Result<Vec<String>> {
    let mut foreign_instances = Vec::new();
    // This uses a filter, because a list of ids fails as a whole if one of them has gone.
    for batch in ids.chunks(MAX_FILTER_VALUES - RUNNING_OR_STOPPED.len()) {
        for instance in instances::describe(
            &client.api,
            vec![any_of("instance-id", batch), in_states(&RUNNING_OR_STOPPED)],
        )
        .await?
        {
            if tag(&instance, tags::ID) != Some(client.cluster_id.as_str())
                || !is_in_group_or_surge(&instance)
            {
                foreign_instances.extend(instance.instance_id);
            }
        }
    }
    Ok(foreign_instances)
}

fn has_our_security_group(client: &ClusterClient, interface: &NetworkInterface) -> bool {
    let known = client.known.borrow();
    let mut groups = interface
        .groups()
        .iter()
        .filter_map(|group| group.group_id());
    groups.any(|id| known.values().any(|resource| resource["id"] == id))
}

/// Returns other people's instances and unattached interfaces in the subnet or security group that
/// the filter `within` selects.
pub(crate) async fn users(client: &ClusterClient, within: Filter) -> Result<Vec<String>> {
    let mut interfaces = Vec::new();
    let mut attached_instances = Vec::new();
    for interface in all!(client.api.ec2.describe_network_interfaces().filters(within))? {
        match interface
            .attachment()
            .and_then(|attachment| attachment.instance_id.clone())
        {
            Some(instance) => attached_instances.push(instance),
            // AWS deletes the interfaces of load balancers and gateways some time after their
            // owners.
            None if interface.requester_managed == Some(true) => {}
            None if is_of_pod_network(&interface) && has_our_security_group(client, &interface) => {
            }
            None => interfaces.extend(interface.network_interface_id),
        }
    }
    Ok([
        foreign_instances(client, attached_instances).await?,
        interfaces,
    ]
    .concat())
}
