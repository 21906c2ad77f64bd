//! Gathering OpenTofu's steps into as few runs as the other steps allow, because each run takes
//! many seconds.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;
use windlass_plan::{Action, Plan, ResourceId, ResourceKind, Step};

pub(super) struct Batched<'a> {
    /// The plan to execute: one step for each run of OpenTofu, and all the steps that are not
    /// OpenTofu's.
    pub plan: Plan,
    /// The steps that each run carries out.
    pub batches: HashMap<ResourceId, Vec<&'a Step>>,
}

/// Replaces the steps for which `is_batched` holds with one step for each run of OpenTofu, and
/// keeps the order between all steps.
pub(super) fn gather(plan: &Plan, is_batched: impl Fn(&ResourceId) -> bool) -> Batched<'_> {
    let runs = number_runs(plan, &is_batched);
    let batch_or_itself = |id: &ResourceId| match runs.get(id) {
        Some(run) if is_batched(id) => batch_id(*run),
        _ => id.clone(),
    };
    let mut steps = Vec::<Step>::new();
    let mut batches = HashMap::<ResourceId, Vec<&Step>>::new();
    for step in &plan.steps {
        let resource = batch_or_itself(&step.resource);
        let mut after: BTreeSet<ResourceId> = step.after.iter().map(batch_or_itself).collect();
        after.remove(&resource);
        if resource == step.resource {
            steps.push(Step {
                after,
                ..step.clone()
            });
            continue;
        }
        batches.entry(resource.clone()).or_default().push(step);
        if let Some(batch) = steps.iter_mut().find(|batch| batch.resource == resource) {
            batch.after.extend(after);
            batch.destructive |= step.destructive;
        } else {
            // Two runs share one OpenTofu state, so they must never overlap.
            after.extend(runs[&step.resource].checked_sub(1).map(batch_id));
            steps.push(Step {
                action: Action::Update,
                resource,
                properties: Value::Null,
                after,
                ..step.clone()
            });
        }
    }
    Batched {
        plan: Plan { steps },
        batches,
    }
}

/// Gives each step the number of the last run that it is in, or waits for. A new run begins only
/// after another kind of step, such as a drain, that lies between two of OpenTofu's.
fn number_runs<'a>(
    plan: &'a Plan,
    is_batched: &impl Fn(&ResourceId) -> bool,
) -> HashMap<&'a ResourceId, usize> {
    let mut runs: HashMap<&ResourceId, usize> = HashMap::new();
    // The steps are in no particular order, so this repeats until no number changes.
    for _ in &plan.steps {
        let before = runs.clone();
        for step in &plan.steps {
            let is_in_a_run = is_batched(&step.resource);
            let earliest_runs = step.after.iter().filter_map(|other| {
                let starts_new_run = is_in_a_run && !is_batched(other);
                Some(runs.get(other)? + usize::from(starts_new_run))
            });
            if let Some(run) = earliest_runs.max().or(is_in_a_run.then_some(0)) {
                runs.insert(&step.resource, run);
            }
        }
        if runs == before {
            break;
        }
    }
    runs
}

fn batch_id(run: usize) -> ResourceId {
    ResourceId::new(ResourceKind::Batch, run + 1)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_plan::{Desired, Observed, plan};

    use super::*;

    #[test]
    fn a_drain_between_two_steps_splits_the_run_and_nothing_else_does() {
        let batched = |name| ResourceId::terraform("cloud_thing", name);
        let other = |name| ResourceId::provider("other", name);
        let desired = [
            Desired::new(other("keys"), json!({}), ""),
            Desired::new(batched("new"), json!({}), "").needs([other("keys")]),
        ];
        let observed = [
            Observed::new(batched("rule"), json!({})),
            Observed::new(batched("template"), json!({})),
            Observed::new(batched("group"), json!({})).needs([batched("template")]),
            Observed::new(other("machine"), json!({})).needs([batched("group")]),
        ];
        let outline = |observed: &[Observed]| {
            let whole = plan(&desired, observed).unwrap();
            let gathered = gather(&whole, |id| id.kind.is_run_by_opentofu());
            let names = |ids: Vec<&ResourceId>| {
                ids.iter()
                    .map(|id| id.name.as_str())
                    .collect::<Vec<_>>()
                    .join(" ")
            };
            let line = |step: &Step| {
                let members = gathered.batches.get(&step.resource).into_iter().flatten();
                let members = members.map(|member| &member.resource).collect();
                format!(
                    "{} [{}] after {}",
                    step.resource.name,
                    names(members),
                    names(step.after.iter().collect())
                )
            };
            gathered.plan.steps.iter().map(line).collect::<Vec<_>>()
        };
        assert_eq!(
            outline(&observed[..3]),
            ["keys [] after ", "1 [new group template rule] after keys"]
        );
        assert_eq!(
            outline(&observed),
            [
                "keys [] after ",
                "1 [new rule] after keys",
                "machine [] after 1 keys",
                "2 [group template] after 1 keys machine"
            ]
        );
    }
}
