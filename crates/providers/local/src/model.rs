//! The resources of a local cluster.

use serde_json::json;
use windlass_ops::instance_resource;
use windlass_plan::{Desired, ResourceId};
use windlass_spec::{Cluster, ClusterName, Instance, Lock};

use crate::layout::{BALANCER, EGRESS, NETWORK};

pub(crate) const FOLDER: &str = "folder";
pub(crate) const DISK: &str = "disk";

/// What a resource of this kind needs, apart from an instance's disk.
pub(crate) fn needs(kind: &str, cluster: &ClusterName) -> Vec<ResourceId> {
    let kinds: &[&str] = match kind {
        FOLDER => &[],
        NETWORK | DISK => &[FOLDER],
        _ => &[FOLDER, NETWORK],
    };
    kinds
        .iter()
        .map(|kind| ResourceId::new(kind, cluster))
        .collect()
}

pub(crate) fn disk_of(instance: &Instance) -> Option<ResourceId> {
    instance
        .etcd_member
        .as_ref()
        .map(|member| ResourceId::new(DISK, member))
}

pub(crate) fn model(cluster: &Cluster, lock: &Lock) -> Vec<Desired> {
    let single = |kind, properties, purpose: &str| {
        Desired::new(ResourceId::new(kind, &cluster.name), properties, purpose)
    };
    let mut resources = vec![
        single(
            FOLDER,
            json!({}),
            "the machines' disks and programs, on this host",
        ),
        single(
            NETWORK,
            json!({}),
            &format!("{}, in a namespace of its own", cluster.network.nodes),
        ),
        single(
            BALANCER,
            json!({ "port": lock.api_port }),
            "the API, on a loopback port",
        ),
    ];
    if !cluster.local.isolated {
        resources.push(single(EGRESS, json!({}), "the way out for nodes and pods"));
    }
    for instance in cluster.instances() {
        resources.extend(
            disk_of(&instance).map(|disk| {
                Desired::new(disk, json!({}), "etcd's data, which outlives its machine")
            }),
        );
        resources.push(instance_resource(&instance).needs(disk_of(&instance)));
    }
    let with_needs = |resource: Desired| {
        let needs = needs(resource.id.kind, &cluster.name);
        resource.needs(needs)
    };
    resources.into_iter().map(with_needs).collect()
}
