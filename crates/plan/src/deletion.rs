//! The plan that deletes a cluster: the steps from what exists to nothing.

use serde_json::json;
use windlass_spec::{ClusterId, ClusterName};

use crate::kind::ResourceKind;
use crate::resource::{Observed, ResourceId};
use crate::steps::{self, Conflict, Plan};

/// Everything that was read from the store and the provider.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub name: ClusterName,
    /// There is no id if the cluster was never applied, or has been deleted.
    pub id: Option<ClusterId>,
    /// Whether the store holds anything of the cluster, be it only its manifest.
    pub has_state: bool,
    /// The provider's resources that provably belong to the cluster.
    pub resources: Vec<Observed>,
    /// How many backups the operator has asked to delete.
    pub backups: usize,
    /// The disks of this cluster, and those that deleted clusters of its name have left.
    pub disks: Vec<Disk>,
}

/// The cloud disk of a PersistentVolume.
#[derive(Debug, Clone)]
pub struct Disk {
    pub id: String,
    /// Its PersistentVolumeClaim, as `namespace/name`.
    pub claim: Option<String>,
    /// The cluster that it provably belongs to. A disk without one is never deleted.
    pub owner: Option<ClusterId>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is nothing to delete")]
    NothingToDelete,
    /// With a cluster of this name running again, `--delete-volumes` could be meant for either
    /// one's disks.
    #[error(
        "nothing was deleted: a deleted cluster {0} has left disks, and another cluster {0} \
         exists now"
    )]
    AmbiguousDisks(ClusterName),
    #[error(transparent)]
    Conflict(#[from] Conflict),
}

/// Returns the steps that delete the cluster and, with `deletes_disks`, the disks of its
/// PersistentVolumes.
///
/// The provider's resources are deleted first. The backups and the disks follow, once no machine
/// can add a backup or hold a disk. The state is deleted last, because without it nothing could
/// prove what belongs to the cluster.
pub fn plan(snapshot: &Snapshot, deletes_disks: bool) -> Result<Plan, Error> {
    let mut data = Vec::new();
    if snapshot.backups > 0 {
        let id = ResourceId::new(ResourceKind::Backups, &snapshot.name);
        data.push(Observed::new(id, json!({ "count": snapshot.backups })));
    }
    if deletes_disks {
        data.extend(owned_disks(snapshot)?);
    }

    let mut observed = Vec::new();
    if snapshot.has_state {
        let state = ResourceId::new(ResourceKind::State, &snapshot.name);
        observed.push(Observed::new(state.clone(), json!({})));
        for resource in &mut data {
            resource.needs.push(state.clone());
        }
    }
    observed.extend(data);
    if observed.is_empty() {
        return Err(Error::NothingToDelete);
    }
    // A resource is deleted before the resources that it needs.
    let deleted_last: Vec<ResourceId> = observed
        .iter()
        .map(|resource| resource.id.clone())
        .collect();
    for resource in &snapshot.resources {
        observed.push(resource.clone().needs(deleted_last.clone()));
    }

    let mut plan = steps::plan(&[], &observed)?;
    for step in &mut plan.steps {
        if let Some(claim) = &step.facts.claim {
            step.reason = format!("it holds the data of PersistentVolumeClaim {claim}");
        }
    }
    Ok(plan)
}

/// Returns the disks whose owner is proven. It fails if the cluster exists and one of them belongs
/// to an earlier cluster of the same name.
fn owned_disks(snapshot: &Snapshot) -> Result<Vec<Observed>, Error> {
    let mut owned = Vec::new();
    for disk in &snapshot.disks {
        let Some(owner) = &disk.owner else { continue };
        if snapshot.id.as_ref().is_some_and(|id| id != owner) {
            return Err(Error::AmbiguousDisks(snapshot.name.clone()));
        }
        owned.push(Observed::persistent_volume(&disk.id, disk.claim.as_deref()));
    }
    Ok(owned)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resource::Condition;

    fn cluster_id(seed: u8) -> Option<ClusterId> {
        Some(ClusterId::from_random([seed; 8]))
    }

    fn disk(id: &str, owner: Option<ClusterId>) -> Disk {
        Disk {
            id: id.into(),
            claim: Some(format!("default/{id}")),
            owner,
        }
    }

    fn running() -> Snapshot {
        let resource = |name| Observed::new(ResourceId::provider("network", name), json!({}));
        Snapshot {
            name: "dev".parse().unwrap(),
            id: cluster_id(1),
            has_state: true,
            resources: vec![
                resource("ours"),
                resource("theirs").condition(Condition::Foreign("made by hand".into())),
            ],
            backups: 0,
            disks: vec![disk("data", cluster_id(1)), disk("unproven", None)],
        }
    }

    fn deleted() -> Snapshot {
        Snapshot {
            id: None,
            has_state: false,
            resources: Vec::new(),
            ..running()
        }
    }

    fn outline(snapshot: &Snapshot, deletes_disks: bool) -> Vec<String> {
        let line = |step: &steps::Step| {
            let after: Vec<String> = step.after.iter().map(ToString::to_string).collect();
            format!("{} [{}]", step.resource, after.join(", "))
        };
        plan(snapshot, deletes_disks)
            .unwrap()
            .steps
            .iter()
            .map(line)
            .collect()
    }

    #[test]
    fn data_goes_only_on_request_and_after_the_machines_and_the_state_goes_last() {
        assert_eq!(
            outline(&running(), false),
            ["network ours []", "state dev [network ours]"]
        );
        assert_eq!(
            outline(
                &Snapshot {
                    backups: 3,
                    ..running()
                },
                true
            ),
            [
                "network ours []",
                "persistent-volume data [network ours]",
                "backups dev [network ours]",
                "state dev [backups dev, network ours, persistent-volume data]",
            ]
        );
    }

    #[test]
    fn the_disks_of_a_deleted_cluster_can_be_deleted_later() {
        let steps = plan(&deleted(), true).unwrap().steps;
        assert_eq!(steps.len(), 1);
        assert_eq!(
            steps[0].reason,
            "it holds the data of PersistentVolumeClaim default/data"
        );
        assert!(matches!(
            plan(&deleted(), false),
            Err(Error::NothingToDelete)
        ));
    }

    #[test]
    fn the_disks_of_an_earlier_cluster_of_the_same_name_are_not_deleted_with_this_one() {
        let mut snapshot = running();
        snapshot.disks.push(disk("earlier", cluster_id(2)));
        assert!(matches!(
            plan(&snapshot, true),
            Err(Error::AmbiguousDisks(_))
        ));
        assert_eq!(outline(&snapshot, false).len(), 2);
    }
}
