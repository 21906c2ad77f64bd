//! Translates OpenTofu's plan into desired and observed resources, from which Windlass's planner
//! derives the same steps.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};
use windlass_plan::{Condition, Desired, Observed, ResourceId};
use windlass_terraform::Block;
use windlass_terraform::json::{items, text_or_empty};

use crate::state::resources;

/// Turns an OpenTofu address, such as `aws_vpc.main`, into an id for Windlass's plan. An id's kind
/// must be `'static`, so each Terraform type is leaked once.
fn id_of(address: &str) -> ResourceId {
    static KINDS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let (kind, name) = address.split_once('.').unwrap_or((address, ""));
    let mut kinds = KINDS.lock().unwrap_or_else(PoisonError::into_inner);
    let kind = kinds
        .get(kind)
        .copied()
        .unwrap_or_else(|| kind.to_owned().leak());
    kinds.insert(kind);
    ResourceId::terraform(kind, name)
}

/// Returns `value` with `text` in place of each part for which `mask` has `true`.
fn masked(value: &Value, mask: &Value, text: &str) -> Value {
    match (value, mask) {
        (_, Value::Bool(true)) => json!(text),
        (Value::Array(list), Value::Array(_)) => list
            .iter()
            .enumerate()
            .map(|(index, item)| masked(item, &mask[index], text))
            .collect(),
        (Value::Object(fields), Value::Object(masks)) => {
            let keys = fields
                .keys()
                .chain(masks.keys().filter(|key| !fields.contains_key(*key)));
            keys.map(|key| (key, masked(&value[key], &mask[key], text)))
                .collect()
        }
        _ => value.clone(),
    }
}

/// What a plan does to one resource.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PlannedChange {
    pub address: String,
    /// OpenTofu's own words, in its order. A replacement has both `create` and `delete`.
    pub actions: Vec<String>,
}

impl PlannedChange {
    pub fn creates(&self) -> bool {
        self.actions.iter().any(|action| action == "create")
    }

    pub fn deletes(&self) -> bool {
        self.actions.iter().any(|action| action == "delete")
    }
}

/// Returns the changes of a plan, without those that do nothing.
pub(crate) fn planned_changes(plan: &Value) -> BTreeSet<PlannedChange> {
    changes(plan)
        .map(|entry| PlannedChange {
            address: text_or_empty(&entry["address"]).into(),
            actions: items(&entry["change"]["actions"])
                .map(|action| text_or_empty(action).into())
                .collect(),
        })
        .filter(|change| change.actions != ["no-op"])
        .collect()
}

fn changes(plan: &Value) -> impl Iterator<Item = &Value> {
    items(&plan["resource_changes"]).filter(|change| change["mode"] == "managed")
}

/// Returns the condition that makes Windlass's planner choose the action that OpenTofu has chosen.
fn condition(plan: &Value, address: &str, change: &Value, actions: &[&str]) -> Condition {
    let has_drifted = items(&plan["resource_drift"]).any(|drift| drift["address"] == address);
    let immutable_attributes: Vec<String> = items(&change["replace_paths"])
        .map(|path| {
            items(path)
                .filter_map(Value::as_str)
                .collect::<Vec<_>>()
                .join(".")
        })
        .collect();
    match actions {
        ["update"] if has_drifted => Condition::NeedsRepair(
            "it differs from the manifest, or was changed outside Windlass".into(),
        ),
        ["update"] => Condition::NeedsRepair("it differs from the manifest".into()),
        // Only a replacement has two actions.
        [_, _] if immutable_attributes.is_empty() => {
            Condition::NeedsReplacing("its creation never finished".into())
        }
        [_, _] => Condition::NeedsReplacing(format!(
            "its {} can't change",
            immutable_attributes.join(", ")
        )),
        _ => Condition::Sound,
    }
}

/// Returns the desired and the observed resources of a plan. `plan` is the output of `tofu show
/// -json`, and `state` is OpenTofu's. `blocks` has the module's block for each address. `groups`
/// has each stored resource's instance group, which is needed once its block has left the module.
pub(crate) fn translate(
    plan: &Value,
    state: &Value,
    blocks: &HashMap<&str, &Block>,
    groups: &BTreeMap<String, String>,
) -> (Vec<Desired>, Vec<Observed>) {
    let mut desired = Vec::new();
    let mut observed = Vec::new();
    let stored = resources(state);
    for entry in changes(plan) {
        let address = text_or_empty(&entry["address"]);
        let change = &entry["change"];
        // A deposed object is an old copy that an interrupted replacement has left at the same
        // address.
        let id = id_of(
            &entry["deposed"]
                .as_str()
                .map_or(address.into(), |key| format!("{address} ({key})")),
        );
        let block = blocks.get(address);
        let actions: Vec<&str> = items(&change["actions"]).map(text_or_empty).collect();
        let group = block
            .and_then(|block| block.group.as_ref())
            .or(groups.get(address));
        let follows_groups = block.is_some_and(|block| block.follows_groups);
        // `Desired` and `Observed` have the same setters, and no trait for them.
        macro_rules! with_facts {
            ($resource:expr) => {{
                let mut resource = $resource;
                resource.set_terraform_address(address);
                if let Some(group) = group {
                    resource.set_group(group);
                }
                if follows_groups {
                    resource.set_follows_groups();
                }
                resource
            }};
        }
        let before = masked(&change["before"], &change["before_sensitive"], "(secret)");
        if actions != ["create"] {
            let needs = stored
                .get(address)
                .into_iter()
                .flat_map(|resource| items(&resource["instances"][0]["dependencies"]));
            observed.push(
                with_facts!(Observed::new(id.clone(), before.clone()))
                    .condition(condition(plan, address, change, &actions))
                    .needs(needs.map(|dependency| id_of(text_or_empty(dependency)))),
            );
        }
        let after = masked(&change["after"], &change["after_sensitive"], "(secret)");
        let properties = match actions[..] {
            ["delete" | "forget"] => continue,
            ["no-op"] => before,
            ["create"] => after
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(_, value)| !value.is_null() && **value != json!([]))
                .map(|(key, value)| (key, value.clone()))
                .collect(),
            _ => masked(&after, &change["after_unknown"], "(not known yet)"),
        };
        let purpose = block.map_or("", |block| &block.purpose);
        desired.push(with_facts!(Desired::new(id, properties, purpose)));
    }
    (desired, observed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_action_becomes_its_step_and_no_secret_shows() {
        let entry = |name: &str, actions: Value| {
            let before = json!({ "size": 1, "key": "hidden" });
            let after = json!({ "size": if name == "same" { 1 } else { 2 }, "key": "hidden" });
            let change = json!({
                "actions": actions,
                "before": before,
                "after": after,
                "before_sensitive": { "key": true },
                "after_sensitive": { "key": true },
                "replace_paths": [["size"]],
            });
            json!({ "address": format!("a_b.{name}"), "mode": "managed", "change": change })
        };
        let all = [
            ("same", json!(["no-op"])),
            ("new", json!(["create"])),
            ("other", json!(["update"])),
            ("again", json!(["delete", "create"])),
            ("old", json!(["delete"])),
        ];
        let shown = json!({ "resource_changes": all.map(|(name, actions)| entry(name, actions)) });
        let (desired, observed) = translate(
            &shown,
            &Value::Null,
            &HashMap::new(),
            &[("a_b.old".into(), "g".into())].into(),
        );
        let plan = windlass_plan::plan(&desired, &observed).unwrap();
        let steps: Vec<String> = plan
            .steps
            .iter()
            .map(|step| format!("{} {} {}", step.action, step.resource, step.changes.len()))
            .collect();
        assert_eq!(
            steps,
            [
                "create a_b new 0",
                "update a_b other 1",
                "replace a_b again 1",
                "delete a_b old 0"
            ]
        );
        assert!(
            plan.steps[3].properties["group"] == "g" && !json!(plan).to_string().contains("hidden")
        );
        let deletion = &plan.steps[3];
        assert_eq!(deletion.facts.group.as_deref(), Some("g"));
        assert_eq!(deletion.facts.terraform_address.as_deref(), Some("a_b.old"));
        assert!(deletion.resource.kind.is_run_by_opentofu());
    }
}
