//! Runs a plan's steps. It decides nothing.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use windlass_plan::{Plan, Step};

const CONCURRENCY: usize = 8;

/// Starts each step as soon as those before it are done. After a failure, running steps finish and no other starts.
pub(crate) async fn execute(plan: &Plan, run: impl AsyncFn(&Step) -> Result<()>) -> Result<()> {
    let mut pending: Vec<&Step> = plan.steps.iter().collect();
    let (mut done, mut running, mut outcome) = (HashSet::new(), FuturesUnordered::new(), Ok(()));
    let start = async |step| (step, run(step).await);
    loop {
        let room = if outcome.is_ok() { CONCURRENCY - running.len() } else { 0 };
        running.extend(
            pending.extract_if(.., |step| step.after.iter().all(|id| done.contains(id))).take(room).map(&start),
        );
        match running.next().await {
            Some((step, Ok(()))) => drop(done.insert(&step.resource)),
            Some((step, failure)) => {
                outcome = outcome.and(failure.with_context(|| format!("can't {} {}", step.action, step.resource)));
            }
            None => break,
        }
    }
    outcome?;
    ensure!(pending.is_empty(), "the plan has steps that wait for each other");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use windlass_plan::{Desired, ResourceId, plan};

    use super::*;

    #[tokio::test]
    async fn a_failure_lets_running_steps_finish_and_starts_no_more() {
        let id = |name| ResourceId::new("thing", name);
        let thing = |name| Desired::new(id(name), serde_json::json!({}), "");
        let plan = plan(&[thing("slow"), thing("bad"), thing("later").needs([id("slow")])], &[]).unwrap();
        let finished = RefCell::new(Vec::new());
        let run = async |step: &Step| {
            ensure!(step.resource.name != "bad", "broken");
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            finished.borrow_mut().push(step.resource.name.clone());
            Ok(())
        };
        assert_eq!(format!("{:#}", execute(&plan, run).await.unwrap_err()), "can't create thing bad: broken");
        assert_eq!(finished.into_inner(), ["slow"]);
    }
}
