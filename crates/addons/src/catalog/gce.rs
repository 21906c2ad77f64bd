//! GCE's disks, and the names of its groups.

use serde_json::json;
use windlass_spec::Group;

use super::{Definition, Source};
use crate::draft::{CONTROL_PLANES, Draft, items, text};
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

/// One a zone, under kOps' names.
pub(super) fn managed_groups(draft: &Draft, group: &Group) -> Vec<String> {
    let url = |zone: String| {
        let (project, letter) =
            (draft.spec("project").as_str().unwrap_or_default(), zone.rsplit('-').next().unwrap_or_default());
        format!(
            "https://www.googleapis.com/compute/v1/projects/{project}/zones/{zone}/instanceGroups/{letter}-{}-{}",
            group.name,
            draft.dashed_name()
        )
    };
    items(&draft.cluster.addons.groups[&group.name]["zones"]).map(text).map(url).collect()
}

fn disks(draft: &mut Draft) {
    let has_snapshots = draft.cluster.addons.enabled.contains("snapshot-controller");
    draft.add(json!({
        "image": { "repository": "registry.k8s.io/cloud-provider-gcp/gcp-compute-persistent-disk-csi-driver", "tag": "v1.26.0" },
        "cluster": draft.dashed_name(),
        "snapshots": has_snapshots,
        "tolerations": draft.tolerations(),
        "resources": draft.requests((10, 10), (40, 20)),
    }));
    if draft.spec("cloudConfig.manageStorageClasses") != false {
        draft.set("classes", json!({ "standard-csi": "pd-standard", "balanced-csi": "pd-balanced", "ssd-csi": "pd-ssd", "balanced-storage": "hyperdisk-balanced" }));
        draft.set("defaultClass", draft.word("defaultStorageClassName").unwrap_or("balanced-csi"));
    }
    let actions = "compute.disks.{create,delete,get,list,resize,setLabels,update,use} compute.regionDisks.{create,delete,get,list,resize,use} \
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
