//! Running a plan's steps in their order, under the cluster's lease. The executor decides nothing.
//!
//! An apply and a deletion both call [`carry_out`]. The lease is the cluster's write lock. An
//! intent is a note in the lease that a destructive step has begun, and a command inherits the
//! intents that an interrupted command has left.

mod batches;

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;
use windlass_plan::{Plan, Step};
use windlass_provider::OpenTofuRunner;
use windlass_state::Lease;

use self::batches::Batched;
use crate::session::Session;

const MAX_CONCURRENT_STEPS: usize = 8;

/// Runs the plan. It gives OpenTofu's steps to `opentofu`, and each of the others to `run`.
///
/// A destructive step starts only once its intent is written into the lease. That write fails if
/// another command has taken the lease over, so a command that was suspended meanwhile does no
/// harm. It also tells the next command what was under way.
pub(crate) async fn carry_out(
    session: &Session,
    plan: &Plan,
    opentofu: Option<&dyn OpenTofuRunner>,
    lease: &Lease,
    run: impl AsyncFn(&Step) -> Result<()>,
) -> Result<()> {
    let Batched { plan, batches } = batches::gather(plan, |id| {
        opentofu.is_some() && id.kind.is_run_by_opentofu()
    });
    let is_inherited = |step: &Step| lease.inherited().contains(&step.resource.to_string());
    for step in plan.steps.iter().filter(|step| is_inherited(step)) {
        session.ui.warn(&format!(
            "An earlier command was interrupted while changing {}. This command will {} it \
             first.",
            step.resource, step.action
        ));
    }
    let plan = put_first(&plan, is_inherited);
    let run_under_lease = async |step: &Step| {
        let resource = step.resource.to_string();
        if step.destructive {
            lease.intend(&resource).await?;
        } else {
            lease.check().await?;
        }
        tracing::info!(action = %step.action, resource, destructive = step.destructive, "starting a step");
        let start = Instant::now();
        let batch = opentofu.zip(batches.get(&step.resource));
        let outcome = match batch {
            Some((opentofu, steps)) => opentofu.run(steps, lease).await,
            None => run(step)
                .await
                .with_context(|| format!("can't {} {resource}", step.action)),
        };
        tracing::info!(action = %step.action, resource, succeeded = outcome.is_ok(), duration = ?start.elapsed(), "ended a step");
        outcome?;
        if step.destructive || is_inherited(step) {
            lease.finish_intent(&resource).await?;
        }
        // OpenTofu reports each step of a batch itself.
        if batch.is_none() {
            session.ui.finished(step);
        }
        Ok(())
    };
    execute(&plan, run_under_lease).await
}

/// Drops each inherited intent whose resource has no step in `plan`, since that resource needs no
/// more work. `plan` must be the cluster's complete plan.
pub(crate) async fn clear_finished_intents(plan: &Plan, lease: &Lease) -> Result<()> {
    for resource in lease.inherited() {
        if !plan
            .steps
            .iter()
            .any(|step| step.resource.to_string() == *resource)
        {
            lease.finish_intent(resource).await?;
        }
    }
    Ok(())
}

/// Returns the plan with every destructive step waiting for the urgent steps, except for those that
/// an urgent step itself depends on.
fn put_first(plan: &Plan, is_urgent: impl Fn(&Step) -> bool) -> Plan {
    let urgent: Vec<_> = plan
        .steps
        .iter()
        .filter(|step| is_urgent(step))
        .map(|step| &step.resource)
        .collect();
    let mut needed = HashSet::new();
    let mut unvisited = urgent.clone();
    while let Some(id) = unvisited.pop() {
        if needed.insert(id) {
            unvisited.extend(
                plan.steps
                    .iter()
                    .filter(|step| step.resource == *id)
                    .flat_map(|step| &step.after),
            );
        }
    }
    let mut ordered = plan.clone();
    for step in &mut ordered.steps {
        if step.destructive && !needed.contains(&step.resource) {
            step.after.extend(urgent.iter().copied().cloned());
        }
    }
    ordered.steps.sort_by_key(|step| !is_urgent(step));
    ordered
}

/// Starts each step as soon as those before it are done. After a failure, running steps finish and
/// no other starts.
async fn execute(plan: &Plan, run: impl AsyncFn(&Step) -> Result<()>) -> Result<()> {
    let mut pending: Vec<&Step> = plan.steps.iter().collect();
    let mut done = HashSet::new();
    let mut running = FuturesUnordered::new();
    let mut outcome = Ok(());
    let start = async |step| (step, run(step).await);
    loop {
        let room = if outcome.is_ok() {
            MAX_CONCURRENT_STEPS - running.len()
        } else {
            0
        };
        let ready = pending.extract_if(.., |step| step.after.iter().all(|id| done.contains(id)));
        running.extend(ready.take(room).map(&start));
        match running.next().await {
            Some((step, Ok(()))) => {
                done.insert(&step.resource);
            }
            Some((_, failure)) => outcome = outcome.and(failure),
            None => break,
        }
    }
    outcome?;
    ensure!(
        pending.is_empty(),
        "the plan has steps that wait for each other"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use windlass_plan::{Desired, Observed, ResourceId, plan};

    use super::*;

    #[tokio::test]
    async fn nothing_else_is_destroyed_before_an_unfinished_step_and_what_it_waits_for() {
        let id = |name| ResourceId::provider("thing", name);
        let thing = |name| Observed::new(id(name), serde_json::json!({}));
        let plan = plan(
            &[],
            &[
                thing("another"),
                thing("half gone"),
                thing("on it").needs([id("half gone")]),
            ],
        )
        .unwrap();
        let started = RefCell::new(Vec::new());
        let run = async |step: &Step| {
            started.borrow_mut().push(step.resource.name.clone());
            tokio::task::yield_now().await;
            Ok(())
        };
        execute(
            &put_first(&plan, |step| step.resource.name == "half gone"),
            run,
        )
        .await
        .unwrap();
        assert_eq!(started.into_inner(), ["on it", "half gone", "another"]);
    }

    #[tokio::test]
    async fn a_failure_lets_running_steps_finish_and_starts_no_more() {
        let id = |name| ResourceId::provider("thing", name);
        let thing = |name| Desired::new(id(name), serde_json::json!({}), "");
        let plan = plan(
            &[
                thing("slow"),
                thing("bad"),
                thing("later").needs([id("slow")]),
            ],
            &[],
        )
        .unwrap();
        let finished = RefCell::new(Vec::new());
        let run = async |step: &Step| {
            ensure!(step.resource.name != "bad", "broken");
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            finished.borrow_mut().push(step.resource.name.clone());
            Ok(())
        };
        assert_eq!(
            format!("{:#}", execute(&plan, run).await.unwrap_err()),
            "broken"
        );
        assert_eq!(finished.into_inner(), ["slow"]);
    }
}
