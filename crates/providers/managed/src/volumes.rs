//! What becomes of each PersistentVolume's data when its managed cluster is deleted. Everything
//! here is pure.
//!
//! Each `on_*` function picks one cloud's volumes from those that the PersistentVolumes name, and
//! sets `is_proven` on the ones that count as the cluster's. Only those may be deleted with it.

use anyhow::{Result, bail};
use windlass_hint::{ContextWithHint, hinted};
use windlass_provider::{DriverVolume, Volume};
use windlass_spec::ClusterName;

fn listed(volume: &DriverVolume, is_proven: bool) -> Volume {
    Volume {
        id: volume.handle.clone(),
        claim: volume.claim.clone(),
        is_proven,
    }
}

/// The EBS volumes. Only those that the cluster's driver has created count as the cluster's.
pub(crate) fn on_eks(all: &[DriverVolume]) -> Vec<Volume> {
    let of_ebs = all
        .iter()
        .filter(|volume| volume.driver.starts_with("ebs.csi."));
    of_ebs
        .map(|volume| listed(volume, volume.is_provisioned))
        .collect()
}

/// The persistent disks. Only those that the cluster's driver has created in `project` count as the
/// cluster's.
pub(crate) fn on_gke(all: &[DriverVolume], project: &str) -> Vec<Volume> {
    let prefix = format!("projects/{project}/");
    let disk = |volume: &DriverVolume| match volume.handle.strip_prefix(&prefix) {
        Some(path) => Volume {
            id: path.into(),
            ..listed(volume, volume.is_provisioned)
        },
        None => listed(volume, false),
    };
    all.iter()
        .filter(|volume| volume.driver == "pd.csi.storage.gke.io")
        .map(disk)
        .collect()
}

/// Returns the Azure resource group that a volume names, if any. A disk's handle is its Azure id.
/// The handle of a file share or a blob container starts with its resource group and `#`.
fn resource_group(volume: &DriverVolume) -> Option<String> {
    let handle = volume.handle.to_lowercase();
    let in_id = handle
        .split_once("/resourcegroups/")
        .and_then(|(_, rest)| rest.split('/').next());
    let in_handle = in_id
        .or(handle.split_once('#').map(|(group, _)| group))
        .filter(|group| !group.is_empty());
    let in_attributes = volume
        .attributes
        .iter()
        .find(|(key, _)| key.eq_ignore_ascii_case("resourceGroup"));
    in_handle
        .map(str::to_owned)
        .or(in_attributes.map(|(_, group)| group.to_lowercase()))
}

/// Azure's volumes. Those that count as the cluster's are in its node resource group, which AKS
/// deletes with it. That group is the drivers' default, so a volume that names none is taken to be
/// there.
pub(crate) fn on_aks(all: &[DriverVolume], node_resource_group: &str) -> Vec<Volume> {
    let is_in_group = |volume| {
        resource_group(volume).is_none_or(|group| group.eq_ignore_ascii_case(node_resource_group))
    };
    let of_azure = all
        .iter()
        .filter(|volume| volume.driver.ends_with(".csi.azure.com"));
    of_azure
        .map(|volume| listed(volume, is_in_group(volume)))
        .collect()
}

/// Refuses to delete an AKS cluster without `--delete-volumes`, and names the volumes that would be
/// lost. It fails even if it knows of none, because a retained disk whose PersistentVolume is gone
/// does not show in the API.
pub(crate) fn refuse_loss_on_aks(name: &ClusterName, volumes: Result<Vec<Volume>>) -> Result<()> {
    let command = format!("`windlass delete cluster {name} --delete-volumes --yes`");
    let volumes = volumes.context_with_hint(|| {
        hinted(
            "AKS deletes the disks of PersistentVolumes with the cluster, and they can't be listed",
            format!("{command} deletes the cluster with any data that it has"),
        )
    })?;
    let line = |volume: &Volume| {
        format!(
            "\n  {}  {}",
            volume.claim.as_deref().unwrap_or("(no claim)"),
            volume.id
        )
    };
    let lost: String = volumes
        .iter()
        .filter(|volume| volume.is_proven)
        .map(line)
        .collect();
    let copy_first = "copy what you need into another resource group";
    if lost.is_empty() {
        bail!(hinted(
            "AKS deletes the cluster's node resource group with every disk and snapshot in it. No \
             PersistentVolume has its data there now, but the retained disks of deleted ones may \
             be left",
            format!("{copy_first}; then {command} deletes the cluster")
        ));
    }
    bail!(hinted(
        format!(
            "AKS deletes the cluster's node resource group, which holds the data of these \
             PersistentVolumeClaims:{lost}"
        ),
        format!("{copy_first}; then {command} deletes the cluster with these volumes")
    ))
}

#[cfg(test)]
mod tests {

    use super::*;

    fn volume(driver: &str, handle: &str, claim: &str) -> DriverVolume {
        DriverVolume {
            driver: driver.into(),
            handle: handle.into(),
            claim: Some(claim.into()),
            ..Default::default()
        }
    }

    #[test]
    fn aks_is_not_deleted_while_its_node_resource_group_may_hold_data() {
        let name: ClusterName = "prod".parse().unwrap();
        let disk = |group| {
            format!("/subscriptions/1/resourceGroups/{group}/providers/Microsoft.Compute/disks/a")
        };
        let safe = [
            volume("disk.csi.azure.com", &disk("data"), "shop/elsewhere"),
            volume(
                "file.csi.azure.com",
                "data#account#share###shop",
                "shop/shared",
            ),
            volume("nfs.csi.k8s.io", "server#export", "shop/nfs"),
        ];
        let lost = [
            volume("disk.csi.azure.com", &disk("mc_prod"), "shop/database"),
            volume(
                "file.csi.azure.com",
                "#account#share###shop",
                "shop/uploads",
            ),
        ];
        let refusal = refuse_loss_on_aks(&name, Ok(on_aks(&safe, "MC_prod")))
            .unwrap_err()
            .to_string();
        assert!(
            refusal.contains("retained disks") && !refusal.contains("shop/"),
            "{refusal}"
        );

        let all = [&safe[..], &lost[..]].concat();
        let refusal = refuse_loss_on_aks(&name, Ok(on_aks(&all, "MC_prod")))
            .unwrap_err()
            .to_string();
        let named: Vec<&str> = refusal
            .split_whitespace()
            .filter(|word| word.starts_with("shop/"))
            .collect();
        assert_eq!(named, ["shop/database", "shop/uploads"]);

        let refusal = refuse_loss_on_aks(&name, Err(anyhow::anyhow!("no answer"))).unwrap_err();
        let refusal = windlass_protocol::Explanation::of(&refusal).to_string();
        assert!(
            refusal.contains("no answer")
                && refusal.contains("cluster prod --delete-volumes --yes"),
            "{refusal}"
        );
    }

    #[test]
    fn on_gke_only_a_disk_that_was_provisioned_in_the_project_is_the_clusters() {
        let disk = |handle, is_provisioned| DriverVolume {
            is_provisioned,
            ..volume("pd.csi.storage.gke.io", handle, "a/b")
        };
        let all = [
            disk("projects/mine/zones/z/disks/made", true),
            disk("projects/mine/zones/z/disks/imported", false),
            disk("projects/other/zones/z/disks/copied", true),
        ];
        let found = on_gke(&all, "mine");
        assert_eq!(
            Vec::from_iter(
                found
                    .iter()
                    .map(|volume| (volume.id.as_str(), volume.is_proven))
            ),
            [
                ("zones/z/disks/made", true),
                ("zones/z/disks/imported", false),
                ("projects/other/zones/z/disks/copied", false)
            ]
        );
    }
}
