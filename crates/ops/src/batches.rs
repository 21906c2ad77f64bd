//! Gathering an engine's steps into as few runs as the other steps allow.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;
use windlass_plan::{Action, Plan, ResourceId, Step};

const BATCH: &str = "batch";

/// The plan with one step for each run, and the steps that each of those stands for.
pub(crate) fn gather(
    plan: &Plan,
    is_engines: impl Fn(&ResourceId) -> bool,
) -> (Plan, HashMap<ResourceId, Vec<&Step>>) {
    // The last run that a step is in, or waits for. A new one begins after a step that lies between two of the engine's.
    let mut runs: HashMap<&ResourceId, usize> = HashMap::new();
    for _ in &plan.steps {
        let before = runs.clone();
        for step in &plan.steps {
            let is_own = is_engines(&step.resource);
            let waits = step.after.iter().filter_map(|other| {
                Some(runs.get(other)? + usize::from(is_own && !is_engines(other)))
            });
            let run = waits.max().or(is_own.then_some(0));
            runs.extend(run.map(|run| (&step.resource, run)));
        }
        if runs == before {
            break;
        }
    }
    let batch = |run: usize| ResourceId::new(BATCH, run + 1);
    let outer = |id: &ResourceId| {
        runs.get(id)
            .filter(|_| is_engines(id))
            .map_or(id.clone(), |run| batch(*run))
    };
    let (mut steps, mut members) = (Vec::<Step>::new(), HashMap::<ResourceId, Vec<&Step>>::new());
    for step in &plan.steps {
        let resource = outer(&step.resource);
        let after: BTreeSet<ResourceId> = step
            .after
            .iter()
            .map(outer)
            .filter(|other| *other != resource)
            .collect();
        if resource == step.resource {
            steps.push(Step {
                after,
                ..step.clone()
            });
            continue;
        }
        members.entry(resource.clone()).or_default().push(step);
        match steps.iter_mut().find(|own| own.resource == resource) {
            Some(own) => {
                (_, own.destructive) =
                    (own.after.extend(after), own.destructive || step.destructive)
            }
            None => {
                let after = after
                    .into_iter()
                    .chain(runs[&step.resource].checked_sub(1).map(batch))
                    .collect();
                steps.push(Step {
                    action: Action::Update,
                    resource,
                    properties: Value::Null,
                    after,
                    ..step.clone()
                });
            }
        }
    }
    (Plan { steps }, members)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_plan::{Desired, Observed, plan};

    use super::*;

    #[test]
    fn a_drain_between_two_steps_splits_the_run_and_nothing_else_does() {
        let (own, other) = (
            |name| ResourceId::new("own", name),
            |name| ResourceId::new("other", name),
        );
        let desired = [
            Desired::new(other("keys"), json!({}), ""),
            Desired::new(own("new"), json!({}), "").needs([other("keys")]),
        ];
        let observed = [
            Observed::new(own("rule"), json!({})),
            Observed::new(own("template"), json!({})),
            Observed::new(own("group"), json!({})).needs([own("template")]),
            Observed::new(other("machine"), json!({})).needs([own("group")]),
        ];
        let outline = |observed: &[Observed]| {
            let whole = plan(&desired, observed).unwrap();
            let (gathered, members) = gather(&whole, |id| id.kind == "own");
            let names = |ids: Vec<&ResourceId>| {
                ids.iter()
                    .map(|id| id.name.as_str())
                    .collect::<Vec<_>>()
                    .join(" ")
            };
            let line = |step: &Step| {
                let inner = members
                    .get(&step.resource)
                    .into_iter()
                    .flatten()
                    .map(|own| &own.resource)
                    .collect();
                format!(
                    "{} [{}] after {}",
                    step.resource.name,
                    names(inner),
                    names(step.after.iter().collect())
                )
            };
            gathered.steps.iter().map(line).collect::<Vec<_>>()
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
