//! GCE's disks and ingress controller, and what its controllers are told of the cluster.

use serde_json::json;
use windlass_spec::{Group, PodNetwork, Role, gce};

use super::{Definition, Source};
use crate::draft::{CONTROL_PLANES, Draft};
use crate::needs::Scope;

pub(super) const DISKS: Definition = Definition {
    after: &["snapshot-controller"],
    ..Definition::new(
        "gcp-pd-csi-driver",
        "cloudConfig.gcpPDCSIDriver",
        Source::Own(include_str!("../../charts/gcp-pd-csi-driver.yaml"), ""),
        disks,
    )
};

pub(super) const INGRESS: Definition = Definition::new(
    "gce-ingress-controller",
    "cloudConfig.gceIngressController",
    Source::Own(include_str!("../../charts/gce-ingress-controller.yaml"), ""),
    ingress,
);

/// One a zone, each with its least and its most machines.
pub(super) fn managed_groups(draft: &Draft, group: &Group) -> Vec<(String, u32, u32)> {
    let Some(own) = &draft.cluster.gce else {
        return Vec::new();
    };
    let shares = own
        .groups
        .iter()
        .filter(|fleet| fleet.name == group.name)
        .flat_map(|fleet| &fleet.shares);
    let url = |zone: &str| {
        let (project, name) = (
            &own.place.project,
            gce::manager_name(&draft.cluster.name, &group.name, zone),
        );
        format!(
            "https://www.googleapis.com/compute/v1/projects/{project}/zones/{zone}/instanceGroups/{name}"
        )
    };
    shares
        .filter(|share| share.max_size > 0)
        .map(|share| (url(&share.zone), share.size, share.max_size))
        .collect()
}

/// The cloud provider's config file.
pub(super) fn config(draft: &Draft) -> String {
    let (Some(own), name) = (&draft.cluster.gce, &draft.cluster.name) else {
        return String::new();
    };
    let (project, borrowed) = own.place.network();
    let settings = [
        ("project-id", Some(own.place.project.clone())),
        ("network-project-id", Some(project.into())),
        (
            "network-name",
            Some(borrowed.map_or(gce::network_name(name), str::to_owned)),
        ),
        (
            "subnetwork-name",
            own.groups.last().map(|fleet| fleet.subnet.name_in(name)),
        ),
        (
            "secondary-range-name",
            (draft.cluster.network.provider == PodNetwork::Gce).then(|| gce::name("pods", name)),
        ),
        ("node-tags", Some(gce::tag(name, Role::Node))),
        ("multizone", Some("true".into())),
        ("api-endpoint", own.place.endpoint.clone()),
    ];
    settings
        .into_iter()
        .filter_map(|(key, value)| Some(format!("{key} = {}\n", value?)))
        .fold("[global]\n".into(), |all, line| all + &line)
}

fn ingress(draft: &mut Draft) {
    draft.add(json!({
        "image": { "repository": "gcr.io/k8s-ingress-image-push/ingress-gce-glbc-amd64", "tag": "v1.23.1" },
        "backendImage": "registry.k8s.io/networking/ingress-gce-404-server-with-metrics-amd64:v1.10.11",
        "config": config(draft),
        "tolerations": draft.tolerations(),
        "resources": draft.requests((10, 10), (50, 25)),
    }));
    let all = "{create,delete,get,list,update,use}";
    let actions = format!(
        "compute.backendServices.{all} compute.urlMaps.{all} compute.instanceGroups.{all} compute.healthChecks.{{create,delete,get,list,update,useReadOnly}} \
         compute.targetHttpProxies.{{create,delete,get,list,setUrlMap,use}} compute.targetHttpsProxies.{{create,delete,get,list,setSslCertificates,setUrlMap,use}} \
         compute.sslCertificates.{{create,delete,get,list}} compute.globalAddresses.{{create,delete,get,list,use}} \
         compute.globalForwardingRules.{{create,delete,get,list,setTarget}} compute.firewalls.{{create,delete,get,update}} compute.networks.{{get,updatePolicy,use}} \
         compute.networkEndpointGroups.{{create,delete,get,list,use,attachNetworkEndpoints,detachNetworkEndpoints}} \
         compute.instances.{{get,list,use}} compute.subnetworks.{{get,use}} compute.zones.list compute.{{zone,region,global}}Operations.get"
    );
    draft.grant(CONTROL_PLANES, Scope::Any, &actions);
}

fn disks(draft: &mut Draft) {
    let has_snapshots = draft.cluster.addons.enabled.contains("snapshot-controller");
    draft.add(json!({
        "image": { "repository": "registry.k8s.io/cloud-provider-gcp/gcp-compute-persistent-disk-csi-driver", "tag": "v1.26.0" },
        "cluster": windlass_spec::shortened(&draft.cluster.name.dashed(), 63),
        "ownerLabel": gce::VOLUME_OWNER_LABEL,
        "clusterId": draft.cluster.addons.id,
        "snapshots": has_snapshots,
        "endpoint": draft.cluster.place().and_then(|place| place.endpoint.clone()).unwrap_or_default(),
        "tolerations": draft.tolerations(),
        "resources": draft.requests((10, 10), (40, 20)),
    }));
    if draft.spec("cloudConfig.manageStorageClasses") != false {
        draft.set("classes", json!({ "standard-csi": "pd-standard", "balanced-csi": "pd-balanced", "ssd-csi": "pd-ssd", "balanced-storage": "hyperdisk-balanced" }));
        draft.set(
            "defaultClass",
            draft
                .word("defaultStorageClassName")
                .unwrap_or("balanced-csi"),
        );
    }
    // These cover regional disks too. Cloning a disk, or attaching it read-only, takes `useReadOnly`.
    let actions = "compute.disks.{create,delete,get,list,resize,setLabels,update,use,useReadOnly} \
        compute.instances.{get,attachDisk,detachDisk} compute.{zone,region,global}Operations.get compute.zones.list iam.serviceAccounts.actAs";
    draft.grant(CONTROL_PLANES, Scope::Any, actions);
    if has_snapshots {
        draft.grant(
            CONTROL_PLANES,
            Scope::Any,
            "compute.snapshots.{create,delete,get,list,setLabels,useReadOnly} compute.disks.createSnapshot",
        );
    }
}
