//! Looks for other people's resources that are in the way of the desired ones.

use std::collections::HashSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use windlass_plan::{Condition, Desired, Observed, ResourceId};

use crate::api::cluster::ClusterClient;
use crate::reconcile::inventory;
use crate::resources::driver::Obstacle;
use crate::resources::driver_for;
use crate::tags;

/// Drops what somebody else's resource does just as well, and adds those that are in the way.
pub(crate) async fn review(
    client: &ClusterClient,
    desired: &mut Vec<Desired>,
    resources: &mut Vec<Observed>,
) -> Result<()> {
    let seen: HashSet<&ResourceId> = resources.iter().map(|resource| &resource.id).collect();
    let ask = async |resource: &Desired| {
        let driver = driver_for(&resource.id)?;
        let (want, is_whole) = inventory::resolved(client, &resource.properties);
        // A rule or a group can be in nobody's way in what does not exist yet.
        let may_exist = is_whole || (want["name"].is_string() && want["vpc_id"].is_null());
        anyhow::Ok((
            resource.id.clone(),
            if may_exist {
                driver.obstacle(client, &want).await?
            } else {
                None
            },
        ))
    };
    let answers: Vec<_> = stream::iter(
        desired
            .iter()
            .filter(|resource| !seen.contains(&resource.id)),
    )
    .map(ask)
    .buffered(16)
    .try_collect()
    .await?;
    for (id, obstacle) in answers {
        match obstacle {
            Some(Obstacle::Serves) => desired.retain(|resource| resource.id != id),
            Some(Obstacle::Foreign) => {
                let detail = format!(
                    "it has the name, and lacks the tag {}={}",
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
