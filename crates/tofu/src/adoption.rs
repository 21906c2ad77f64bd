//! Finding what exists though the state lacks it: because a command was killed, or because the operator applied the files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};
use windlass_plan::reference::reference;
use windlass_spec::{ClusterId, Revision};
use windlass_terraform::{Addresses, Block, Module, Whereabouts};

use crate::process::{Complaint, Failed};
use crate::record::{Record, resources, word};
use crate::workspace::Workspace;

/// How the providers say that there is no such thing. Any other error must not pass for that.
const ABSENT: [&str; 9] = [
    "cannot find binding",
    "non-existent remote object",
    "no matching",
    "no results",
    "no association found",
    "not found",
    "notfound",
    "couldn't find",
    "empty result",
];

fn search_of(identity: &str) -> String {
    format!("search for {identity}")
}

fn importing(module: &Module, wanted: &BTreeSet<&str>) -> Module {
    let mut importing = module.clone();
    for block in module
        .blocks
        .iter()
        .filter(|own| wanted.contains(own.identity.as_str()))
    {
        let id = match block.whereabouts.clone() {
            Some(Whereabouts::Id(id)) => id,
            Some(Whereabouts::Search(body)) => {
                let (identity, kind) = (search_of(&block.identity), format!("data.{}", block.kind));
                reference(
                    &importing
                        .blocks
                        .push_mut(Block {
                            identity,
                            kind,
                            label: block.label.clone(),
                            body,
                            ..Block::default()
                        })
                        .identity,
                )
            }
            None => continue,
        };
        importing.imports.push((block.identity.clone(), id));
    }
    importing
}

/// These, and all that could only have been made after them.
fn with_dependents<'a>(module: &'a Module, mut all: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    let prerequisites: Vec<_> = module
        .blocks
        .iter()
        .map(|own| (own.identity.as_str(), own.prerequisites()))
        .collect();
    while let Some((identity, _)) = prerequisites.iter().find(|(identity, own)| {
        !all.contains(identity) && own.iter().any(|other| all.contains(other.as_str()))
    }) {
        all.insert(identity);
    }
    all
}

/// Machines are made after their grants, but go on existing if somebody revokes one. They must be looked for all the same.
fn without_waits_for_grants(module: &Module) -> Module {
    let grants: BTreeSet<&String> = module
        .blocks
        .iter()
        .filter(|block| block.kind.ends_with("_iam_member"))
        .map(|block| &block.identity)
        .collect();
    let mut relaxed = module.clone();
    relaxed
        .blocks
        .iter_mut()
        .for_each(|block| block.needs.retain(|need| !grants.contains(need)));
    relaxed
}

fn says_absent(complaint: &Complaint) -> bool {
    ABSENT
        .iter()
        .any(|sign| complaint.text.to_lowercase().contains(sign))
}

/// The pending blocks that can be looked for.
pub(crate) fn candidates(record: &Record) -> BTreeSet<&str> {
    let (mut addresses, stored) = (Addresses::default(), resources(&record.state));
    if !record.pending.is_empty() {
        record.module.render(&mut addresses);
    }
    let is_missing = |own: &&Block| {
        own.whereabouts.is_some()
            && record.pending.contains(&own.identity)
            && !stored.contains_key(addresses.of(&own.identity))
    };
    record
        .module
        .blocks
        .iter()
        .filter(is_missing)
        .map(|own| own.identity.as_str())
        .collect()
}

/// A record in which those blocks of `wanted` are pending that somebody may have created by hand.
pub(crate) fn search_for_handmade(wanted: &Module, state: &Value) -> Record {
    let mut record = Record {
        module: wanted.clone(),
        state: state.clone(),
        ..Record::default()
    };
    for block in record
        .module
        .blocks
        .iter_mut()
        .filter(|block| block.may_exist)
    {
        // It may exist without the others that Windlass would have created before it.
        block.needs.clear();
        record.pending.insert(block.identity.clone());
    }
    record
}

/// Returns the resources that the state should get, by address. Nothing is changed.
pub(crate) async fn find(
    workspace: &Workspace,
    record: &Record,
    id: &ClusterId,
) -> Result<BTreeMap<String, Value>> {
    let module = &without_waits_for_grants(&record.module);
    let mut wanted = candidates(record);
    let addresses = loop {
        if wanted.is_empty() {
            return Ok(BTreeMap::new());
        }
        let mut importing = importing(module, &wanted);
        importing
            .blocks
            .iter_mut()
            .for_each(|own| own.is_precious = false);
        let (addresses, mut planned) = (workspace.write(&importing)?, BTreeSet::new());
        let note = |message: Value| {
            _ = planned.insert(word(&message["change"]["resource"]["addr"]).to_owned())
        };
        let Err(Failed(complaints)) = workspace
            .plan(&record.state, &["-refresh=false".into()], note)
            .await?
        else {
            break addresses;
        };
        // Few complaints name their resource, but a plan that has failed still lists those that it has found.
        let missing: BTreeSet<&str> = wanted
            .iter()
            .copied()
            .filter(|own| !planned.contains(addresses.of(own)))
            .collect();
        if missing.is_empty() || !complaints.iter().all(says_absent) {
            return Err(anyhow::Error::from(Failed(complaints))
                .context("can't look for what an earlier command may have made"));
        }
        wanted = &wanted - &with_dependents(module, missing);
    };
    let found = workspace.found()?;
    let found = resources(&found);
    let blocks = || {
        module
            .blocks
            .iter()
            .filter_map(|own| Some((own, *found.get(addresses.of(&own.identity))?)))
    };
    // One that has our name and not our id was somebody else's all along, and so is all in it.
    let is_foreign = |(block, resource): &(&Block, &Value)| {
        wanted.contains(block.identity.as_str())
            && !block.may_exist
            && block.body.to_string().contains(id.as_str())
            && !resource["instances"][0]["attributes"]
                .to_string()
                .contains(id.as_str())
    };
    let foreign = with_dependents(
        module,
        blocks()
            .filter(is_foreign)
            .map(|(block, _)| block.identity.as_str())
            .collect(),
    );
    let adopted = blocks().filter(|(block, _)| {
        wanted.contains(block.identity.as_str()) && !foreign.contains(block.identity.as_str())
    });
    let entry = |(block, resource): (&Block, &Value)| {
        let mut resource = resource.clone();
        let instance = &mut resource["instances"][0];
        // An import knows neither what it depends on, nor settings that only the provider keeps.
        let needed: BTreeSet<&str> = record
            .module
            .blocks
            .iter()
            .filter(|original| original.identity == block.identity)
            .flat_map(Block::prerequisites)
            .map(|own| addresses.of(&own))
            .filter(|own| !own.is_empty())
            .collect();
        (instance["dependencies"], instance["create_before_destroy"]) = (
            json!(needed),
            json!(block.body["lifecycle"]["create_before_destroy"] == true),
        );
        if let Some(own) = block.body.get("deletion_protection") {
            instance["attributes"]["deletion_protection"] = own.clone();
        }
        (addresses.of(&block.identity).to_owned(), resource)
    };
    Ok(adopted.map(entry).collect())
}

/// The state with these resources too.
pub(crate) fn extended(state: &Value, more: impl Iterator<Item = Value>) -> Value {
    let mut state = match state {
        Value::Null => {
            json!({ "version": 4, "terraform_version": "1.10.0", "lineage": Revision::from_random(windlass_pki::random()), "outputs": {} })
        }
        state => state.clone(),
    };
    state["resources"] = crate::record::items(&state["resources"])
        .cloned()
        .chain(more)
        .collect();
    state["serial"] = json!(state["serial"].as_u64().unwrap_or(0) + 1);
    state
}
