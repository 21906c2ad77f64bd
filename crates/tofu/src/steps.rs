//! From OpenTofu's plan to resources that give the same steps in ours.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};
use windlass_plan::{Condition, Desired, Observed, ResourceId};
use windlass_terraform::Block;

use crate::record::{items, resources, word};

/// The property that holds OpenTofu's name for a step's resource.
pub(crate) const ADDRESS: &str = "terraformAddress";

pub(crate) fn id_of(address: &str) -> ResourceId {
    static KINDS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let ((kind, name), mut kinds) = (
        address.split_once('.').unwrap_or((address, "")),
        KINDS.lock().unwrap_or_else(PoisonError::into_inner),
    );
    let kind = kinds
        .get(kind)
        .copied()
        .unwrap_or_else(|| kind.to_owned().leak());
    kinds.insert(kind);
    ResourceId::new(kind, name)
}

/// `text` takes the place of each part for which `mask` has `true`.
fn masked(value: &Value, mask: &Value, text: &str) -> Value {
    match (value, mask) {
        (_, Value::Bool(true)) => json!(text),
        (Value::Array(items), Value::Array(_)) => items
            .iter()
            .enumerate()
            .map(|(index, item)| masked(item, &mask[index], text))
            .collect(),
        (Value::Object(own), Value::Object(masks)) => {
            let keys = own
                .keys()
                .chain(masks.keys().filter(|key| !own.contains_key(*key)));
            keys.map(|key| (key, masked(&value[key], &mask[key], text)))
                .collect()
        }
        _ => value.clone(),
    }
}

/// Each change as its address and its actions, but for those that change nothing.
pub(crate) fn actions(plan: &Value) -> BTreeSet<(&str, String)> {
    let all = changes(plan).map(|own| {
        (
            word(&own["address"]),
            items(&own["change"]["actions"])
                .map(word)
                .collect::<Vec<_>>()
                .join(" "),
        )
    });
    all.filter(|(_, actions)| actions != "no-op").collect()
}

fn changes(plan: &Value) -> impl Iterator<Item = &Value> {
    items(&plan["resource_changes"]).filter(|own| own["mode"] == "managed")
}

/// `blocks` and `groups` are by address.
pub(crate) fn translate(
    plan: &Value,
    state: &Value,
    blocks: &HashMap<&str, &Block>,
    groups: &BTreeMap<String, String>,
) -> (Vec<Desired>, Vec<Observed>) {
    let (mut desired, mut observed, stored) = (Vec::new(), Vec::new(), resources(state));
    for entry in changes(plan) {
        let (address, change) = (word(&entry["address"]), &entry["change"]);
        let id = id_of(
            &entry["deposed"]
                .as_str()
                .map_or(address.into(), |key| format!("{address} ({key})")),
        );
        let (block, actions): (_, Vec<&str>) = (
            blocks.get(address),
            items(&change["actions"]).map(word).collect(),
        );
        let marked = |mut properties: Value| {
            properties[ADDRESS] = json!(address);
            if let Some(group) = block
                .and_then(|own| own.group.as_ref())
                .or(groups.get(address))
            {
                properties["group"] = json!(group);
            }
            if block.is_some_and(|own| own.follows_groups) {
                properties["followsGroups"] = json!(true);
            }
            properties
        };
        let before = marked(masked(
            &change["before"],
            &change["before_sensitive"],
            "(secret)",
        ));
        if actions != ["create"] {
            let has_drifted = items(&plan["resource_drift"]).any(|own| own["address"] == address);
            let forcing: Vec<String> = items(&change["replace_paths"])
                .map(|path| {
                    items(path)
                        .filter_map(Value::as_str)
                        .collect::<Vec<_>>()
                        .join(".")
                })
                .collect();
            let condition = match actions[..] {
                ["update"] if has_drifted => Condition::NeedsRepair(
                    "it differs from the manifest, or was changed by others".into(),
                ),
                ["update"] => Condition::NeedsRepair("it differs from the manifest".into()),
                [_, _] if forcing.is_empty() => {
                    Condition::NeedsReplacing("it was never finished".into())
                }
                [_, _] => {
                    Condition::NeedsReplacing(format!("its {} can't change", forcing.join(", ")))
                }
                _ => Condition::Sound,
            };
            let needs = stored
                .get(address)
                .into_iter()
                .flat_map(|own| items(&own["instances"][0]["dependencies"]));
            observed.push(
                Observed::new(id.clone(), before.clone())
                    .condition(condition)
                    .needs(needs.map(|own| id_of(word(own)))),
            );
        }
        let after = masked(&change["after"], &change["after_sensitive"], "(secret)");
        let properties = match actions[..] {
            ["delete" | "forget"] => continue,
            ["no-op"] => before,
            ["create"] => marked(
                after
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter(|(_, own)| !own.is_null() && **own != json!([]))
                    .map(|(key, own)| (key, own.clone()))
                    .collect(),
            ),
            _ => marked(masked(&after, &change["after_unknown"], "(not known yet)")),
        };
        desired.push(Desired::new(
            id,
            properties,
            block.map_or("", |own| &own.purpose),
        ));
    }
    (desired, observed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_action_becomes_its_step_and_no_secret_shows() {
        let entry = |name: &str, actions: Value| {
            let (before, after) = (
                json!({ "size": 1, "key": "hidden" }),
                json!({ "size": if name == "same" { 1 } else { 2 }, "key": "hidden" }),
            );
            let change = json!({ "actions": actions, "before": before, "after": after, "before_sensitive": { "key": true }, "after_sensitive": { "key": true }, "replace_paths": [["size"]] });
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
            .map(|own| format!("{} {} {}", own.action, own.resource, own.changes.len()))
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
    }
}
