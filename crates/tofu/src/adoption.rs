//! Finds and imports ("adopts") the cluster's resources that exist although OpenTofu's state lacks
//! them. That happens when a command is killed, or when the operator has applied the Terraform
//! files.
//!
//! A block's *identity* is Windlass's name for it, and its *address* is OpenTofu's. The *record* is
//! the document in Windlass's state store that holds OpenTofu's state and the last module. It also
//! lists the *pending* blocks, whose resources may exist although that state lacks them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};
use windlass_plan::reference::reference;
use windlass_spec::ClusterId;
use windlass_terraform::json::text_or_empty;
use windlass_terraform::{Addresses, Block, ImportBy, Module};

use crate::diagnostic::{Cause, Failed};
use crate::record::Record;
use crate::state::resources;
use crate::workspace::Workspace;

/// Returns the identity of the data source that searches for a block's resource.
fn search_of(identity: &str) -> String {
    format!("search for {identity}")
}

/// Returns the module with an `import` block for each of the `wanted` identities.
fn importing(module: &Module, wanted: &BTreeSet<&str>) -> Module {
    let mut importing = module.clone();
    for block in module
        .blocks
        .iter()
        .filter(|block| wanted.contains(block.identity.as_str()))
    {
        let id = match block.import_by.clone() {
            Some(ImportBy::Id(id)) => id,
            Some(ImportBy::Search(body)) => {
                let identity = search_of(&block.identity);
                let kind = format!("data.{}", block.kind);
                let id = reference(&identity);
                importing.blocks.push(Block {
                    identity,
                    kind,
                    label: block.label.clone(),
                    body,
                    ..Block::default()
                });
                id
            }
            None => continue,
        };
        importing.imports.push((block.identity.clone(), id));
    }
    importing
}

/// Returns these identities, and those of all blocks that depend on them.
fn with_dependents<'a>(module: &'a Module, mut all: BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    let prerequisites: Vec<_> = module
        .blocks
        .iter()
        .map(|block| (block.identity.as_str(), block.prerequisites()))
        .collect();
    while let Some((identity, _)) = prerequisites.iter().find(|(identity, needed)| {
        !all.contains(identity) && needed.iter().any(|other| all.contains(other.as_str()))
    }) {
        all.insert(identity);
    }
    all
}

/// Returns the module without its dependencies on role grants. Machines are created after their
/// grants, but still exist if somebody revokes one, so a missing grant must not end the search for
/// them.
fn without_waits_for_grants(module: &Module, grant_types: &[&str]) -> Module {
    let grants: BTreeSet<&String> = module
        .blocks
        .iter()
        .filter(|block| grant_types.contains(&block.kind.as_str()))
        .map(|block| &block.identity)
        .collect();
    let mut relaxed = module.clone();
    for block in &mut relaxed.blocks {
        block.needs.retain(|need| !grants.contains(need));
    }
    relaxed
}

/// Returns the identities of the pending blocks that the state lacks and that can be imported.
pub(crate) fn candidates(record: &Record) -> BTreeSet<&str> {
    let mut addresses = Addresses::default();
    let stored = resources(&record.state);
    if !record.pending.is_empty() {
        record.module.render(&mut addresses);
    }
    let is_missing = |block: &&Block| {
        block.import_by.is_some()
            && record.pending.contains(&block.identity)
            && !stored.contains_key(addresses.of(&block.identity))
    };
    record
        .module
        .blocks
        .iter()
        .filter(is_missing)
        .map(|block| block.identity.as_str())
        .collect()
}

/// Returns a record whose pending blocks are those of `wanted` that somebody may have created by
/// hand.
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
        // The resource may exist without those that Windlass would have created before it.
        block.needs.clear();
        record.pending.insert(block.identity.clone());
    }
    record
}

/// Plans the import of the identities in `wanted`, and removes from that set those that do not
/// exist, until a plan succeeds. Returns the addresses of that plan, or `None` if nothing is left
/// to import.
async fn plan_imports<'a>(
    workspace: &Workspace,
    module: &'a Module,
    state: &Value,
    wanted: &mut BTreeSet<&'a str>,
) -> Result<Option<Addresses>> {
    while !wanted.is_empty() {
        let mut importing = importing(module, wanted);
        // This plan is never applied, so `prevent_destroy` could only make it fail.
        for block in &mut importing.blocks {
            block.prevent_destroy = false;
        }
        let addresses = workspace.write(&importing)?;
        let mut planned = BTreeSet::new();
        let record_planned = |message: Value| {
            planned.insert(text_or_empty(&message["change"]["resource"]["addr"]).to_owned());
        };
        let Err(Failed(diagnostics)) = workspace
            .plan(state, &["-refresh=false".into()], record_planned)
            .await?
        else {
            return Ok(Some(addresses));
        };
        // Few errors name their resource, but a plan that has failed still lists those that it has
        // found.
        let missing: BTreeSet<&str> = wanted
            .iter()
            .copied()
            .filter(|wanted_identity| !planned.contains(addresses.of(wanted_identity)))
            .collect();
        if missing.is_empty()
            || diagnostics
                .iter()
                .any(|diagnostic| diagnostic.cause != Cause::NotFound)
        {
            return Err(anyhow::Error::from(Failed(diagnostics))
                .context("can't look for the resources that an earlier command may have created"));
        }
        *wanted = &*wanted - &with_dependents(module, missing);
    }
    Ok(None)
}

/// Looks for the record's pending resources in the cloud, and returns those to add to OpenTofu's
/// state, by address. This changes nothing. `grant_types` are the Terraform types that grant a
/// role.
pub(crate) async fn find(
    workspace: &Workspace,
    record: &Record,
    id: &ClusterId,
    grant_types: &[&str],
) -> Result<BTreeMap<String, Value>> {
    let module = &without_waits_for_grants(&record.module, grant_types);
    let mut wanted = candidates(record);
    let Some(addresses) = plan_imports(workspace, module, &record.state, &mut wanted).await? else {
        return Ok(BTreeMap::new());
    };
    let found = workspace.found()?;
    let found = resources(&found);
    let blocks = || {
        module
            .blocks
            .iter()
            .filter_map(|block| Some((block, *found.get(addresses.of(&block.identity))?)))
    };
    // A resource that has our name and lacks the cluster's id was somebody else's all along, and so
    // is everything that depends on it.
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
        // An imported resource has neither its dependencies nor the settings that only the state
        // holds, so they are filled in from the module.
        let needed: BTreeSet<&str> = record
            .module
            .blocks
            .iter()
            .filter(|original| original.identity == block.identity)
            .flat_map(Block::prerequisites)
            .map(|prerequisite| addresses.of(&prerequisite))
            .filter(|address| !address.is_empty())
            .collect();
        instance["dependencies"] = json!(needed);
        instance["create_before_destroy"] =
            json!(block.body["lifecycle"]["create_before_destroy"] == true);
        if let Some(protection) = block.body.get("deletion_protection") {
            instance["attributes"]["deletion_protection"] = protection.clone();
        }
        (addresses.of(&block.identity).to_owned(), resource)
    };
    Ok(adopted.map(entry).collect())
}
