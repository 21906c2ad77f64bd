//! Runs a plan's steps. It decides nothing.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use windlass_plan::{Plan, Step};
use windlass_state::Lease;

use crate::session::Session;

const CONCURRENCY: usize = 8;

impl Session {
    /// Runs a plan under a lease. A destructive step starts only once its intent is in the lease, so a command that
    /// slept while another took over does no harm, and the one that takes over knows what was under way.
    pub(crate) async fn carry_out(
        &self,
        plan: &Plan,
        lease: &Lease,
        run: impl AsyncFn(&Step) -> Result<()>,
    ) -> Result<()> {
        let is_inherited = |step: &Step| lease.inherited().contains(&step.resource.to_string());
        for resource in lease.inherited() {
            match plan.steps.iter().find(|step| step.resource.to_string() == *resource) {
                Some(step) => self.ui.warn(&format!(
                    "An earlier command left {resource} unfinished. This one will {} it first.",
                    step.action
                )),
                None => lease.settle(resource).await?,
            }
        }
        let mut plan = plan.clone();
        plan.steps.sort_by_key(|step| !is_inherited(step));
        let fenced = async |step: &Step| {
            let resource = step.resource.to_string();
            if step.destructive {
                lease.intend(&resource).await?
            } else {
                lease.check().await?
            }
            run(step).await?;
            if step.destructive || is_inherited(step) {
                lease.settle(&resource).await?;
            }
            self.ui.finished(step);
            Ok(())
        };
        execute(&plan, fenced).await
    }
}

/// Starts each step as soon as those before it are done. After a failure, running steps finish and no other starts.
async fn execute(plan: &Plan, run: impl AsyncFn(&Step) -> Result<()>) -> Result<()> {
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
