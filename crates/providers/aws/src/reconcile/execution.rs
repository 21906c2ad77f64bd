//! Applies one step of a plan, and retries it until AWS's eventual consistency has caught up.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use windlass_hint::hinted;
use windlass_plan::{Action, ResourceId, Step};
use windlass_retry::{Backoff, Pace, Poller};

use crate::api::cluster::ClusterClient;
use crate::api::errors::{ErrorKind, error_kind};
use crate::reconcile::inventory;
use crate::resources::driver_for;
use crate::tags;

/// How long a new resource may stay unknown to a part of AWS, and how long a throttled step is
/// tried again.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a resource may stay in use by another that is being deleted.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long AWS may still list a resource that was just deleted. Until then, it is not reported as
/// blocking another deletion.
const STILL_LISTED_FOR: Duration = Duration::from_secs(5);
/// How long a resource whose creation got no reply may take to be listed.
const LISTING_TIMEOUT: Duration = Duration::from_secs(8);
/// How often a creation is sent again after it got no reply and was never listed.
const MAX_LOST_REPLIES: u32 = 5;
/// How often a creation is tried while AWS says that the resource exists. The pauses in between
/// give it at least 16 seconds to be listed.
const MAX_CONFLICTS: u32 = 8;

/// Carries out one step. A replacement deletes the old resource before it creates the new one.
pub(crate) async fn execute(client: &ClusterClient, step: &Step) -> Result<()> {
    if step.action == Action::Delete {
        let (to_delete, _) = inventory::resolved(client, &step.properties);
        return until_consistent(client, step, Some(&to_delete)).await;
    }
    let existing = client
        .known
        .borrow()
        .get(&step.resource.to_string())
        .cloned();
    if step.action == Action::Replace
        && let Some(old) = existing
    {
        until_consistent(client, step, Some(&old)).await?;
        // AWS deletes a load balancer's listeners with it.
        let stays = |resource: &Value| {
            resource["id"] != old["id"] && resource["load_balancer_arn"] != old["id"]
        };
        client
            .known
            .borrow_mut()
            .retain(|_, resource| stays(resource));
    }
    until_consistent(client, step, None).await
}

/// Deletes `to_delete` if it is given, and otherwise creates or updates the step's resource. It
/// retries each error that may pass by itself, within the limits above.
async fn until_consistent(
    client: &ClusterClient,
    step: &Step,
    to_delete: Option<&Value>,
) -> Result<()> {
    let driver = driver_for(&step.resource)?;
    let mut poller = Poller::unlimited(Pace::Cloud);
    let mut conflicts = Backoff::with_attempts(MAX_CONFLICTS);
    let mut lost_replies = 0;
    loop {
        let outcome = match to_delete {
            Some(to_delete) => driver.delete(client, to_delete).await,
            None => create_or_update(client, step).await,
        };
        let Err(error) = outcome else { return Ok(()) };
        match error_kind(&error) {
            ErrorKind::NotFound if to_delete.is_some() => return Ok(()),
            ErrorKind::NotFound | ErrorKind::Throttled
                if poller.elapsed() < PROPAGATION_TIMEOUT => {}
            // An attempt whose reply was lost may have created the resource.
            ErrorKind::Exists => {
                if !conflicts.wait(&error).await {
                    return Err(error);
                }
                observe_again(client, &step.resource).await?;
                continue;
            }
            // Another attempt would create a duplicate, so the resource of the first attempt gets
            // time to be listed.
            ErrorKind::MaybeApplied if lost_replies < MAX_LOST_REPLIES => {
                lost_replies += 1;
                await_listing(client, &step.resource).await?;
            }
            ErrorKind::InUse if poller.elapsed() < IN_USE_TIMEOUT => {
                if let Some(to_delete) = to_delete
                    && poller.elapsed() > STILL_LISTED_FOR
                {
                    let blockers = driver.blockers(client, to_delete).await?;
                    ensure!(
                        blockers.is_empty(),
                        hinted(
                            format!("it is still in use by {}", blockers.join(", ")),
                            "Windlass deletes only the cluster's own resources; remove the \
                             others yourself, and run the command again"
                        )
                    );
                }
            }
            _ => return Err(error),
        }
        poller.wait(&error).await;
    }
}

/// Creates the step's resource unless `client` already knows it, and then updates it, because the
/// call that creates a resource can't always set every property.
async fn create_or_update(client: &ClusterClient, step: &Step) -> Result<()> {
    let id = &step.resource;
    let driver = driver_for(id)?;
    let (want, _) = inventory::resolved(client, &step.properties);
    let known = client.known.borrow().get(&id.to_string()).cloned();
    let have = match known {
        Some(have) => have,
        None => driver.create(client, &want).await?,
    };
    client
        .known
        .borrow_mut()
        .insert(id.to_string(), have.clone());
    driver
        .update(
            client,
            &want,
            &tags::ownership::within_plan(&want, &have, &step.changes),
        )
        .await
}

/// Gives a resource that may have been created the time to be listed.
async fn await_listing(client: &ClusterClient, id: &ResourceId) -> Result<()> {
    let mut poller = Poller::new(LISTING_TIMEOUT, Pace::Cloud);
    while poller.wait(&format!("AWS does not list {id} yet")).await {
        if observe_again(client, id).await? {
            break;
        }
    }
    Ok(())
}

/// Returns whether the resource exists, and notes its properties in `client` if it does.
async fn observe_again(client: &ClusterClient, id: &ResourceId) -> Result<bool> {
    inventory::observed(client, inventory::list_one(client, id).await?)?;
    Ok(client.known.borrow().contains_key(&id.to_string()))
}

#[cfg(test)]
mod tests;
