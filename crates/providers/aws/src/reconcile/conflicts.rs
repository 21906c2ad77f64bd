//! Looks for other people's resources that conflict with the desired ones.

use std::collections::HashSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use windlass_plan::{Condition, Desired, Observed, ResourceId};

use crate::api::cluster::ClusterClient;
use crate::reconcile::inventory;
use crate::resources::driver::Conflict;
use crate::resources::driver_for;
use crate::tags;

/// Looks for a conflict with each desired resource that is not among the observed `resources`. If a
/// foreign resource (one without this cluster's id) has the desired name, the foreign resource is
/// added to `resources`, so that the plan fails. If a foreign resource does the same job, the
/// desired resource is removed from `desired`.
pub(crate) async fn review(
    client: &ClusterClient,
    desired: &mut Vec<Desired>,
    resources: &mut Vec<Observed>,
) -> Result<()> {
    let observed_ids: HashSet<&ResourceId> =
        resources.iter().map(|resource| &resource.id).collect();
    let check = async |resource: &Desired| {
        let driver = driver_for(&resource.id)?;
        let (want, is_resolved) = inventory::resolved(client, &resource.properties);
        // Nothing can conflict with a resource inside a VPC or security group that does not exist
        // yet.
        let may_exist = is_resolved || (want["name"].is_string() && want["vpc_id"].is_null());
        let conflict = if may_exist {
            driver.find_conflict(client, &want).await?
        } else {
            None
        };
        anyhow::Ok((resource.id.clone(), conflict))
    };
    let conflicts: Vec<_> = stream::iter(
        desired
            .iter()
            .filter(|resource| !observed_ids.contains(&resource.id)),
    )
    .map(check)
    .buffered(16)
    .try_collect()
    .await?;
    for (id, conflict) in conflicts {
        match conflict {
            Some(Conflict::Equivalent) => desired.retain(|resource| resource.id != id),
            Some(Conflict::NameTaken) => {
                let detail = format!(
                    "it has the same name, but lacks the tag {}={}",
                    tags::ID,
                    client.cluster_id
                );
                resources.push(Observed::new(id, json!({})).condition(Condition::Foreign(detail)));
            }
            None => {}
        }
    }
    Ok(())
}
