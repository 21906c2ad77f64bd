//! Carries out one step of a plan, and waits out AWS's eventual consistency.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use windlass_plan::{Action, ResourceId, Step};

use crate::api::{Fault, fault};
use crate::resources::{Scope, kind_of};
use crate::{inventory, tag_ownership};

/// How long a new resource may stay unknown to a part of AWS, and how long a throttled step is tried again.
const UNKNOWN_FOR: Duration = Duration::from_secs(120);
/// How long a resource that is being deleted may hold on to another.
const IN_USE_FOR: Duration = Duration::from_secs(600);
/// How long a resource that was just deleted may still be listed, and so pass for one that blocks a deletion.
const LISTED_FOR: Duration = Duration::from_secs(5);
const MOST_LOOKS: u32 = 5;

pub(crate) async fn carry_out(scope: &Scope, step: &Step) -> Result<()> {
    if step.action == Action::Delete {
        let (doomed, _) = inventory::resolved(scope, &step.properties);
        return retry(scope, step, Some(&doomed)).await;
    }
    let existing = scope
        .known
        .borrow()
        .get(&step.resource.to_string())
        .cloned();
    if let Some(old) = existing.filter(|_| step.action == Action::Replace) {
        retry(scope, step, Some(&old)).await?;
        // A load balancer takes its listeners with it.
        let stays = |resource: &Value| {
            resource["id"] != old["id"] && resource["load_balancer_arn"] != old["id"]
        };
        scope
            .known
            .borrow_mut()
            .retain(|_, resource| stays(resource));
    }
    retry(scope, step, None).await
}

/// Deletes `doomed` if it is given, and otherwise makes or changes the step's resource.
async fn retry(scope: &Scope, step: &Step, doomed: Option<&Value>) -> Result<()> {
    let kind = kind_of(&step.resource)?;
    let start = Instant::now();
    let mut looks = 0;
    loop {
        let outcome = match doomed {
            Some(doomed) => kind.delete(scope, doomed).await,
            None => converge(scope, step).await,
        };
        let Err(error) = outcome else { return Ok(()) };
        match fault(&error) {
            Fault::Unknown if doomed.is_some() => return Ok(()),
            Fault::Unknown | Fault::Throttled if start.elapsed() < UNKNOWN_FOR => {}
            // An attempt whose reply was lost may have made it.
            Fault::Exists if looks < MOST_LOOKS => {
                looks += 1;
                look_for(scope, &step.resource, looks).await?;
            }
            // Another attempt would make a twin, so the first gets time to be listed.
            Fault::Unsure if looks < MOST_LOOKS => {
                looks += 1;
                for round in 1..MOST_LOOKS {
                    if look_for(scope, &step.resource, round).await? {
                        break;
                    }
                }
            }
            Fault::InUse if start.elapsed() < IN_USE_FOR => {
                if let Some(doomed) = doomed.filter(|_| start.elapsed() > LISTED_FOR) {
                    let blockers = kind.blockers(scope, doomed).await?;
                    ensure!(
                        blockers.is_empty(),
                        "it is held by {}\nhint: Windlass deletes only what is the cluster's; remove that, and run the command again",
                        blockers.join(", ")
                    );
                }
            }
            _ => return Err(error),
        }
        tokio::time::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(250), Duration::from_secs(10)),
        )
        .await;
    }
}

async fn converge(scope: &Scope, step: &Step) -> Result<()> {
    let id = &step.resource;
    let kind = kind_of(id)?;
    let (want, _) = inventory::resolved(scope, &step.properties);
    let known = scope.known.borrow().get(&id.to_string()).cloned();
    let have = match known {
        Some(have) => have,
        None => kind.create(scope, &want).await?,
    };
    scope
        .known
        .borrow_mut()
        .insert(id.to_string(), have.clone());
    kind.update(
        scope,
        &want,
        &tag_ownership::within_plan(&want, &have, &step.changes),
    )
    .await
}

/// Observes a resource again, after a pause that grows with each `round`. Returns whether it exists.
async fn look_for(scope: &Scope, id: &ResourceId, round: u32) -> Result<bool> {
    tokio::time::sleep(Duration::from_millis(250) * round * round).await;
    inventory::observed(scope, inventory::list_with(scope, id).await?)?;
    Ok(scope.known.borrow().contains_key(&id.to_string()))
}

#[cfg(test)]
mod tests;
