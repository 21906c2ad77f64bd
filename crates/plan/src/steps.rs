//! The steps from what exists to what is wanted.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Serialize;
use serde_json::Value;

use crate::diff::{Change, diff};
use crate::facts::Facts;
use crate::resource::{Condition, Desired, Observed, ResourceId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Replace,
    Delete,
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// One change to one resource.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Step {
    pub action: Action,
    #[serde(flatten)]
    pub resource: ResourceId,
    pub reason: String,
    /// Whether something may be lost that no later step brings back.
    pub destructive: bool,
    pub changes: Vec<Change>,
    /// The desired properties or, for a deletion, the observed ones.
    pub properties: Value,
    /// The facts of the same resource that `properties` comes from.
    #[serde(skip)]
    pub facts: Facts,
    /// The resources whose steps must have finished.
    pub after: BTreeSet<ResourceId>,
}

impl Step {
    /// A step with no reason, properties or dependencies, to report work that no plan has listed.
    pub fn new(action: Action, resource: ResourceId) -> Self {
        Self {
            action,
            resource,
            reason: String::new(),
            destructive: matches!(action, Action::Replace | Action::Delete),
            changes: Vec::new(),
            properties: Value::Object(Default::default()),
            facts: Facts::default(),
            after: BTreeSet::new(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize)]
pub struct Plan {
    pub steps: Vec<Step>,
}

/// A resource that the manifest needs exists already, and is not this cluster's.
#[derive(Debug, thiserror::Error)]
#[error("{resource} exists but does not belong to this cluster: {detail}")]
pub struct Conflict {
    resource: ResourceId,
    detail: String,
}

/// Returns the steps that turn the `observed` resources into the `desired` ones. Deletions wait for
/// all other steps, so that a resource's replacement exists before the resource is deleted.
pub fn plan(desired: &[Desired], observed: &[Observed]) -> Result<Plan, Conflict> {
    let wanted: HashMap<&ResourceId, &Desired> = desired
        .iter()
        .map(|resource| (&resource.id, resource))
        .collect();
    let mut owned = HashMap::new();
    for resource in observed {
        match &resource.condition {
            Condition::Foreign(detail) if wanted.contains_key(&resource.id) => {
                return Err(Conflict {
                    resource: resource.id.clone(),
                    detail: detail.clone(),
                });
            }
            Condition::Foreign(_) => {}
            _ => {
                owned.insert(&resource.id, resource);
            }
        }
    }

    let mut steps: Vec<Step> = desired
        .iter()
        .filter_map(|want| converge(want, owned.get(&want.id).copied()))
        .collect();
    let changing: HashSet<ResourceId> = steps.iter().map(|step| step.resource.clone()).collect();
    for step in &mut steps {
        step.after = all_needs(&step.resource, &wanted)
            .filter(|id| changing.contains(id))
            .cloned()
            .collect();
    }

    let is_unwanted = |resource: &&Observed| {
        !wanted.contains_key(&resource.id) && !matches!(resource.condition, Condition::Foreign(_))
    };
    let mut dependents = HashMap::<&ResourceId, Vec<ResourceId>>::new();
    for resource in observed.iter().filter(is_unwanted) {
        for need in &resource.needs {
            dependents
                .entry(need)
                .or_default()
                .push(resource.id.clone());
        }
    }
    let reason = if desired.is_empty() {
        "the cluster is being deleted"
    } else {
        "no longer in the manifest"
    };
    for resource in observed.iter().rev().filter(is_unwanted) {
        let dependents = dependents.remove(&resource.id).unwrap_or_default();
        steps.push(Step {
            reason: reason.into(),
            properties: resource.properties.clone(),
            facts: resource.facts.clone(),
            after: changing.iter().cloned().chain(dependents).collect(),
            ..Step::new(Action::Delete, resource.id.clone())
        });
    }
    Ok(Plan { steps })
}

/// The step that makes a resource what it should be, unless it is that already.
fn converge(want: &Desired, have: Option<&Observed>) -> Option<Step> {
    let step = |action, reason: &str, changes| {
        Some(Step {
            reason: reason.into(),
            changes,
            properties: want.properties.clone(),
            facts: want.facts.clone(),
            ..Step::new(action, want.id.clone())
        })
    };
    let Some(have) = have else {
        return step(Action::Create, &want.purpose, Vec::new());
    };
    let managed = want.properties.as_object().into_iter().flatten();
    let changes: Vec<Change> = managed
        .flat_map(|(key, value)| diff(key, &have.properties[key], value))
        .collect();
    match &have.condition {
        Condition::NeedsReplacing(reason) => step(Action::Replace, reason, changes),
        Condition::NeedsRepair(reason) => step(Action::Update, reason, changes),
        _ if changes.is_empty() => None,
        _ => step(Action::Update, "it differs from the manifest", changes),
    }
}

/// Returns all that a resource needs, directly or through others.
fn all_needs<'a>(
    id: &ResourceId,
    wanted: &HashMap<&ResourceId, &'a Desired>,
) -> impl Iterator<Item = &'a ResourceId> {
    let needs_of = |id: &ResourceId| wanted.get(id).map_or(&[][..], |resource| &resource.needs);
    let mut seen = HashSet::new();
    let mut pending: Vec<&ResourceId> = needs_of(id).iter().collect();
    while let Some(need) = pending.pop() {
        if seen.insert(need) {
            pending.extend(needs_of(need));
        }
    }
    seen.into_iter()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn id(name: &str) -> ResourceId {
        ResourceId::provider("thing", name)
    }

    fn want(name: &str, properties: Value) -> Desired {
        Desired::new(id(name), properties, "wanted")
    }

    fn have(name: &str, properties: Value) -> Observed {
        Observed::new(id(name), properties)
    }

    fn outline(desired: &[Desired], observed: &[Observed]) -> Vec<String> {
        let line = |step: &Step| {
            let after: Vec<_> = step.after.iter().map(|id| id.name.as_str()).collect();
            format!(
                "{:?} {} after [{}]",
                step.action,
                step.resource.name,
                after.join(" ")
            )
        };
        plan(desired, observed)
            .unwrap()
            .steps
            .iter()
            .map(line)
            .collect()
    }

    #[test]
    fn unmanaged_absent_and_set_are_three_things() {
        let observed = [have("a", json!({"size": 1}))];
        assert!(outline(&[want("a", json!({}))], &observed).is_empty());
        assert!(
            outline(
                &[want("a", json!({"size": 1, "tags": {}, "port": null}))],
                &observed
            )
            .is_empty()
        );
        let steps = plan(&[want("a", json!({"size": null}))], &observed)
            .unwrap()
            .steps;
        assert_eq!(steps[0].changes[0].to_string(), "size: 1 -> (none)");
    }

    #[test]
    fn a_step_waits_for_what_it_needs_through_unchanged_resources() {
        let desired = [
            want("a", json!({})),
            want("b", json!({})).needs([id("a")]),
            want("c", json!({})).needs([id("b")]),
        ];
        assert_eq!(
            outline(&desired, &[have("b", json!({}))]),
            ["Create a after []", "Create c after [a]"]
        );
    }

    #[test]
    fn deletions_come_last_and_users_go_first() {
        let observed = [
            have("disk", json!({})),
            have("old", json!({})).needs([id("disk")]),
        ];
        assert_eq!(
            outline(&[want("new", json!({}))], &observed),
            [
                "Create new after []",
                "Delete old after [new]",
                "Delete disk after [new old]"
            ]
        );
    }

    #[test]
    fn a_foreign_resource_is_a_conflict_and_is_never_deleted() {
        let foreign = [have("a", json!({})).condition(Condition::Foreign("made by hand".into()))];
        assert!(
            plan(&[want("a", json!({}))], &foreign)
                .unwrap_err()
                .to_string()
                .contains("made by hand")
        );
        assert!(outline(&[], &foreign).is_empty());
    }

    #[test]
    fn a_broken_resource_gets_a_step_with_its_reason() {
        let stopped =
            have("a", json!({})).condition(Condition::NeedsRepair("it is stopped".into()));
        let steps = plan(&[want("a", json!({}))], &[stopped]).unwrap().steps;
        assert_eq!(
            (steps[0].action, steps[0].reason.as_str()),
            (Action::Update, "it is stopped")
        );
    }

    #[test]
    fn steps_carry_the_facts_of_their_resources_and_serialize_only_the_properties() {
        let instance = windlass_spec::Instance {
            name: "control-plane-1".into(),
            group: "control-plane".into(),
            role: windlass_spec::Role::ControlPlane,
            etcd_member: Some("a".into()),
        };
        let mut template = have("template", json!({ "size": 1 }));
        template.set_group("nodes");
        let steps = plan(&[Desired::instance(&instance)], &[template])
            .unwrap()
            .steps;

        assert_eq!(steps[0].facts.etcd_member(), Some("a"));
        assert_eq!(steps[0].facts.group.as_deref(), Some("control-plane"));
        assert_eq!(steps[0].properties, json!(instance));
        assert_eq!(steps[1].facts.group.as_deref(), Some("nodes"));
        assert_eq!(
            json!(steps[1]),
            json!({
                "action": "delete",
                "kind": "thing",
                "name": "template",
                "reason": "no longer in the manifest",
                "destructive": true,
                "changes": [],
                "properties": { "size": 1, "group": "nodes" },
                "after": [{ "kind": "instance", "name": "control-plane-1" }],
            })
        );
    }
}
