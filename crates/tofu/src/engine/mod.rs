//! Plans a module, and applies what was planned and nothing more.
//!
//! The *record* is the document in Windlass's state store that holds OpenTofu's state and the last
//! module. To *adopt* a resource is to import one that exists although OpenTofu's state lacks it.

mod applying;
mod planning;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::Result;
use serde_json::Value;
use tokio::sync::OnceCell;
use windlass_assets::Cache;
use windlass_provider::{ProviderContext, ProviderUi};
use windlass_spec::ClusterId;
use windlass_state::{Prefix, Version};
use windlass_terraform::{Addresses, Block, Module};

use crate::record::Record;
use crate::state::{Attributes, Part, address_of, attributes, resources_mut};
use crate::steps::PlannedChange;
use crate::workspace::Workspace;
use crate::{adoption, record, state};

/// The resources' attributes and the module, as the record has them. It may be out of date, because
/// the cloud was not asked.
pub struct Recorded {
    pub attributes: Attributes,
    /// The module that was last applied or written to files.
    pub module: Module,
}

/// Runs OpenTofu for one command, and remembers the plan that was shown.
pub struct Tofu {
    /// The cluster's part of Windlass's state store. This is not OpenTofu's state.
    state: Prefix,
    cache: Cache,
    ui: Rc<dyn ProviderUi>,
    workspace: OnceCell<Workspace>,
    /// The plan that the operator was shown.
    planned: RefCell<Option<ReviewedPlan>>,
    /// The addresses that are left out of OpenTofu's state when it is loaded.
    forgotten: RefCell<BTreeSet<String>>,
    types: SpecialTypes,
}

/// The types of resource in a provider's modules that need special handling.
#[derive(Default)]
pub struct SpecialTypes {
    /// The cloud deletes these together with another resource, so a cluster's deletion has no steps
    /// for them.
    pub parts: &'static [Part],
    /// These types grant a role. A resource that was created after a grant still exists if the
    /// grant is revoked.
    pub grants: &'static [&'static str],
}

/// The record, with the adopted resources added to its state.
struct LoadedRecord {
    record: Record,
    /// The record's version in the store, for a conditional write. It is `None` if no record is
    /// stored.
    version: Option<Version>,
    /// The addresses of the adopted resources.
    adopted: Vec<String>,
}

/// A plan that the operator was shown, with everything that is needed to apply it.
struct ReviewedPlan {
    loaded: LoadedRecord,
    /// The module that the manifest asks for.
    wanted: Module,
    /// The module that OpenTofu gets: `wanted`, plus the tags that other people have added.
    module: Module,
    addresses: Addresses,
    /// Whether this is the plan of a cluster's deletion, made with `-destroy`.
    destroys: bool,
    /// The resources' attributes, as the plan has refreshed them.
    known: Attributes,
    /// The changes that the operator was shown. No others may be applied.
    reviewed: BTreeSet<PlannedChange>,
    /// Whether the workspace's saved plan has been applied or overwritten.
    is_plan_used: bool,
}

fn by_address<'a>(module: &'a Module, addresses: &'a Addresses) -> HashMap<&'a str, &'a Block> {
    module
        .blocks
        .iter()
        .map(|block| (addresses.of(&block.identity), block))
        .collect()
}

impl Tofu {
    pub fn new(context: &ProviderContext, types: SpecialTypes) -> Self {
        Self {
            state: context.state(),
            cache: context.cache.clone(),
            ui: context.ui.clone(),
            workspace: OnceCell::new(),
            planned: RefCell::new(None),
            forgotten: RefCell::default(),
            types,
        }
    }

    /// Returns the attributes that the last plan has read from the cloud.
    pub fn refreshed_attributes(&self) -> Attributes {
        self.planned
            .borrow()
            .as_ref()
            .map(|planned| planned.known.clone())
            .unwrap_or_default()
    }

    /// Returns what the record says, without running OpenTofu.
    pub async fn recorded(&self) -> Result<Recorded> {
        let (record, _) = self.stored().await?;
        Ok(Recorded {
            attributes: attributes(&record.state),
            module: record.module,
        })
    }

    /// Leaves a resource out of the state from the next plan on, because it is no longer the
    /// cluster's.
    pub fn forget(&self, address: &str) {
        self.forgotten.borrow_mut().insert(address.into());
    }

    async fn workspace(&self, module: &Module) -> Result<&Workspace> {
        self.workspace
            .get_or_try_init(|| Workspace::open(&self.cache, module, &*self.ui))
            .await
    }

    /// Reads the record as it is, with its version. It is empty if none is stored yet.
    async fn stored(&self) -> Result<(Record, Option<Version>)> {
        Ok(self
            .state
            .read_versioned(&record::key())
            .await?
            .map(|found| (found.value, Some(found.version)))
            .unwrap_or_default())
    }

    /// Reads the record and prepares it for a plan: adopts the resources that an earlier command
    /// may have created, and drops those passed to [`Tofu::forget`]. Nothing is written back.
    async fn load(&self, id: &ClusterId) -> Result<LoadedRecord> {
        let (mut record, version) = self.stored().await?;
        let mut found = BTreeMap::new();
        if !adoption::candidates(&record).is_empty() {
            self.ui
                .doing("looking for resources that are missing from OpenTofu's state");
            found = adoption::find(
                self.workspace(&record.module).await?,
                &record,
                id,
                self.types.grants,
            )
            .await?;
        }
        if !found.is_empty() {
            record.state = state::extended(&record.state, found.values().cloned());
        }
        if let Some(stored) = resources_mut(&mut record.state) {
            stored.retain(|resource| !self.forgotten.borrow().contains(&address_of(resource)));
        }
        record.pending.clear();
        Ok(LoadedRecord {
            record,
            version,
            adopted: found.into_keys().collect(),
        })
    }

    /// Returns one resource's attributes, as the last plan has found them or else as they are
    /// stored. A resource that the state may lack is looked for in the cloud.
    pub async fn attributes(&self, id: &ClusterId, address: &str) -> Result<Option<Value>> {
        if let Some(planned) = &*self.planned.borrow() {
            return Ok(planned.known.get(address).cloned());
        }
        let record = self.stored().await?.0;
        match attributes(&record.state).remove(address) {
            None if record.pending.contains(address) => {
                Ok(attributes(&self.load(id).await?.record.state).remove(address))
            }
            found => Ok(found),
        }
    }
}
