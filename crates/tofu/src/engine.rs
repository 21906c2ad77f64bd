//! Planning a module, and carrying out what was planned and no more.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};
use windlass_assets::Cache;
use windlass_ops::{Engine, Session, Ui};
use windlass_plan::{Condition, Desired, Observed, ResourceId, Step};
use windlass_spec::ClusterId;
use windlass_state::{Lease, Prefix, Version, documents};
use windlass_terraform::{Addresses, Block, Module};

use crate::record::{self, Record, address_of, resources, word};
use crate::steps::{self, ADDRESS};
use crate::workspace::Workspace;
use crate::{adoption, replacement, tags};

const STATE: &str = "opentofu_state";
const LEASE_EVERY: Duration = Duration::from_secs(2);

/// The attributes of what exists, by address.
pub type Known = BTreeMap<String, Value>;

/// What the store holds, without a look at the cloud.
pub struct Recorded {
    pub attributes: Known,
    /// The last that was applied or handed out.
    pub module: Module,
}

pub struct Tofu {
    state: Prefix,
    cache: Cache,
    ui: Rc<dyn Ui>,
    workspace: OnceCell<Workspace>,
    planned: RefCell<Option<Planned>>,
    forgotten: RefCell<BTreeSet<String>>,
    parts: &'static [Part],
}

/// A type of resource that the cloud deletes together with another.
pub struct Part {
    pub kind: &'static str,
    pub of: &'static str,
}

/// The record, with all that was found added to its state.
struct Loaded {
    record: Record,
    version: Option<Version>,
    adopted: Vec<String>,
}

struct Planned {
    loaded: Loaded,
    /// What the manifest asks for.
    wanted: Module,
    /// What OpenTofu gets: the same, with the tags that others have added.
    module: Module,
    addresses: Addresses,
    destroys: bool,
    known: Known,
    /// What the plan that was shown does.
    reviewed: BTreeSet<(String, String)>,
    /// The workspace no longer has that plan.
    is_spent: bool,
}

fn attributes(state: &Value) -> Known {
    resources(state)
        .into_iter()
        .map(|(address, own)| (address, own["instances"][0]["attributes"].clone()))
        .collect()
}

/// An interrupted creation leaves its resource tainted. These can't be made again: one is precious, or its twin would have its name.
fn untaint(state: &mut Value, blocks: &HashMap<&str, &Block>) {
    for resource in state
        .get_mut("resources")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        let block = blocks.get(address_of(resource).as_str());
        if block.is_some_and(|own| {
            own.is_precious || own.body["lifecycle"]["create_before_destroy"] == true
        }) {
            resource["instances"]
                .get_mut(0)
                .and_then(Value::as_object_mut)
                .map(|own| own.remove("status"));
        }
    }
}

/// Leaves out of a state the parts of the resources that it has.
fn leave_out(parts: &[Part], state: &mut Value) {
    let Some(stored) = state.get_mut("resources").and_then(Value::as_array_mut) else {
        return;
    };
    for part in parts {
        if stored
            .iter()
            .any(|resource| resource["type"] == part.of && !resource["instances"][0].is_null())
        {
            stored.retain(|resource| resource["type"] != part.kind);
        }
    }
}

fn by_address<'a>(module: &'a Module, addresses: &'a Addresses) -> HashMap<&'a str, &'a Block> {
    module
        .blocks
        .iter()
        .map(|own| (addresses.of(&own.identity), own))
        .collect()
}

impl Tofu {
    pub fn new(session: &Session) -> Self {
        let (workspace, planned) = Default::default();
        Self {
            state: session.state(),
            cache: session.cache.clone(),
            ui: session.ui.clone(),
            workspace,
            planned,
            forgotten: RefCell::default(),
            parts: &[],
        }
    }

    /// The deletion of a cluster has no steps for these.
    pub fn with_parts(self, parts: &'static [Part]) -> Self {
        Self { parts, ..self }
    }

    /// What the last survey has found in the cloud.
    pub fn surveyed(&self) -> Known {
        self.planned
            .borrow()
            .as_ref()
            .map(|planned| planned.known.clone())
            .unwrap_or_default()
    }

    pub async fn recorded(&self) -> Result<Recorded> {
        let (record, _) = self.stored().await?;
        Ok(Recorded {
            attributes: attributes(&record.state),
            module: record.module,
        })
    }

    /// Leaves a resource that has become somebody else's out of the state, from the next plan on.
    pub fn forget(&self, address: &str) {
        self.forgotten.borrow_mut().insert(address.into());
    }

    async fn workspace(&self, module: &Module) -> Result<&Workspace> {
        self.workspace
            .get_or_try_init(|| Workspace::open(&self.cache, module, &*self.ui))
            .await
    }

    async fn stored(&self) -> Result<(Record, Option<Version>)> {
        Ok(self
            .state
            .read_versioned(&record::key())
            .await?
            .map(|found| (found.value, Some(found.version)))
            .unwrap_or_default())
    }

    async fn load(&self, id: &ClusterId) -> Result<Loaded> {
        let ((mut record, version), mut found) = (self.stored().await?, BTreeMap::new());
        if !adoption::candidates(&record).is_empty() {
            self.ui.doing("looking for resources that the state lacks");
            found = adoption::find(self.workspace(&record.module).await?, &record, id).await?;
        }
        if !found.is_empty() {
            record.state = adoption::extended(&record.state, found.values().cloned());
        }
        if let Some(stored) = record
            .state
            .get_mut("resources")
            .and_then(Value::as_array_mut)
        {
            stored.retain(|resource| !self.forgotten.borrow().contains(&address_of(resource)));
        }
        record.pending.clear();
        Ok(Loaded {
            record,
            version,
            adopted: found.into_keys().collect(),
        })
    }

    async fn adopt_handmade(
        &self,
        loaded: &mut Loaded,
        wanted: &Module,
        id: &ClusterId,
    ) -> Result<()> {
        let search = adoption::search_for_handmade(wanted, &loaded.record.state);
        if adoption::candidates(&search).is_empty() {
            return Ok(());
        }
        self.ui.doing("looking for resources that the state lacks");
        let found = adoption::find(self.workspace(wanted).await?, &search, id).await?;
        if !found.is_empty() {
            loaded.record.state = adoption::extended(&loaded.record.state, found.values().cloned());
            loaded.adopted.extend(found.into_keys());
        }
        Ok(())
    }

    /// Of one resource, as the last plan has found it or else as it is stored. One that the state may lack is looked for.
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

    /// `model` may go by what exists, such as by a size that an autoscaler has set. Nothing is changed.
    pub async fn survey(
        &self,
        id: &ClusterId,
        model: impl Fn(&Known) -> Result<Module>,
    ) -> Result<(Vec<Desired>, Vec<Observed>)> {
        let mut loaded = self.load(id).await?;
        let expected = model(&attributes(&loaded.record.state))?;
        replacement::assign_addresses(&mut loaded.record, &expected);
        self.adopt_handmade(&mut loaded, &expected, id).await?;
        let mut module =
            tags::with_foreign_tags(&expected, &loaded.record, &attributes(&loaded.record.state));
        let mut addresses = self.plan(&module, &mut loaded.record.state, &[]).await?;
        let found = attributes(&self.workspace(&module).await?.found()?);
        let wanted = model(&found)?;
        let fresh = tags::with_foreign_tags(&wanted, &loaded.record, &found);
        if fresh != module {
            module = fresh;
            addresses = self.plan(&module, &mut loaded.record.state, &[]).await?;
        }
        self.review(loaded, wanted, module, addresses, false).await
    }

    /// All that a deletion would destroy.
    pub async fn observe(&self, id: &ClusterId) -> Result<Vec<Observed>> {
        let mut loaded = self.load(id).await?;
        if resources(&loaded.record.state).is_empty() {
            return Ok(Vec::new());
        }
        leave_out(self.parts, &mut loaded.record.state);
        // Only the providers, so that no look-up of something that has gone can fail.
        let module = Module {
            blocks: Vec::new(),
            outputs: Vec::new(),
            ..loaded.record.module.clone()
        };
        let addresses = self
            .plan(&module, &mut loaded.record.state, &["-destroy".into()])
            .await?;
        Ok(self
            .review(loaded, module.clone(), module, addresses, true)
            .await?
            .1)
    }

    async fn plan(
        &self,
        module: &Module,
        state: &mut Value,
        flags: &[String],
    ) -> Result<Addresses> {
        let workspace = self.workspace(module).await?;
        let addresses = workspace.write(module)?;
        untaint(state, &by_address(module, &addresses));
        let broken = module.blocks.iter().filter(|block| block.is_broken);
        let replacements =
            broken.map(|block| format!("-replace={}", addresses.of(&block.identity)));
        let flags: Vec<String> = flags.iter().cloned().chain(replacements).collect();
        self.ui.doing("OpenTofu is planning");
        let Err(failed) = workspace.plan(state, &flags, drop).await? else {
            return Ok(addresses);
        };
        if let Some(own) = failed
            .0
            .iter()
            .find(|own| own.text.contains("prevent_destroy"))
        {
            let name = own
                .text
                .split(' ')
                .find(|word| by_address(module, &addresses).contains_key(word))
                .unwrap_or("a resource");
            bail!(
                "this change would destroy {name}, and its data with it, so nothing was changed\nhint: set the manifest back"
            );
        }
        Err(failed.into())
    }

    async fn review(
        &self,
        loaded: Loaded,
        wanted: Module,
        module: Module,
        addresses: Addresses,
        destroys: bool,
    ) -> Result<(Vec<Desired>, Vec<Observed>)> {
        let (workspace, Record { state, groups, .. }) =
            (self.workspace(&module).await?, &loaded.record);
        let shown = workspace.show(state).await?;
        let (mut desired, mut observed) =
            steps::translate(&shown, state, &by_address(&module, &addresses), groups);
        if !loaded.adopted.is_empty() && !destroys {
            let (id, cause) = (
                ResourceId::new(STATE, "own"),
                format!(
                    "it lacks {} resources of the cluster that exist",
                    loaded.adopted.len()
                ),
            );
            desired.insert(
                0,
                Desired::new(id.clone(), json!({ "gains": loaded.adopted }), ""),
            );
            observed.push(
                Observed::new(id, json!({ "gains": loaded.adopted }))
                    .condition(Condition::NeedsRepair(cause)),
            );
        }
        let reviewed = steps::actions(&shown)
            .into_iter()
            .map(|(address, actions)| (address.into(), actions))
            .collect();
        let known = attributes(&workspace.found()?);
        self.planned.replace(Some(Planned {
            loaded,
            wanted,
            module,
            addresses,
            destroys,
            known,
            reviewed,
            is_spent: false,
        }));
        Ok((desired, observed))
    }

    /// Leaves the workspace with a plan of these addresses, and returns whether that does anything.
    async fn narrow(&self, planned: &mut Planned, targets: &BTreeSet<&str>) -> Result<bool> {
        let is_whole = planned
            .reviewed
            .iter()
            .all(|(address, _)| targets.contains(address.as_str()));
        if !std::mem::replace(&mut planned.is_spent, true) && is_whole {
            return Ok(!planned.reviewed.is_empty());
        } else if targets.is_empty() {
            return Ok(false);
        }
        let flags = targets
            .iter()
            .map(|own| format!("-target={own}"))
            .chain(planned.destroys.then(|| "-destroy".into()));
        self.plan(
            &planned.module,
            &mut planned.loaded.record.state,
            &flags.collect::<Vec<_>>(),
        )
        .await?;
        let shown = self
            .workspace(&planned.module)
            .await?
            .show(&planned.loaded.record.state)
            .await?;
        let actions = steps::actions(&shown);
        for (address, action) in &actions {
            let is_allowed = planned
                .reviewed
                .contains(&(address.to_string(), action.clone()))
                && (targets.contains(address) || !action.contains("delete"));
            ensure!(
                is_allowed,
                "OpenTofu would now {action} {address}, which is not in the plan\nhint: run `windlass update cluster`"
            );
        }
        Ok(!actions.is_empty())
    }

    async fn carry_out(&self, planned: &mut Planned, steps: &[&Step], lease: &Lease) -> Result<()> {
        let is_due = self
            .narrow(
                planned,
                &steps
                    .iter()
                    .filter_map(|step| step.properties[ADDRESS].as_str())
                    .collect(),
            )
            .await?;
        let Planned {
            loaded: Loaded {
                record, version, ..
            },
            wanted,
            module,
            addresses,
            reviewed,
            ..
        } = planned;
        let (blocks, stored) = (by_address(module, addresses), resources(&record.state));
        record
            .groups
            .retain(|address, _| stored.contains_key(address));
        record.groups.extend(
            blocks
                .iter()
                .filter_map(|(address, own)| Some((address.to_string(), own.group.clone()?))),
        );
        let made = reviewed
            .iter()
            .filter(|(_, actions)| actions.contains("create"));
        record.pending = made
            .filter_map(|(address, _)| Some(blocks.get(address.as_str())?.identity.clone()))
            .collect();
        record.tags_to_remove = tags::to_remove(wanted, record);
        record.module = wanted.clone();

        let (state, held) = (record.state.clone(), Mutex::new((record, version)));
        let store = async |change: &dyn Fn(&mut Record)| {
            let (record, version) = &mut *held.lock().await;
            change(record);
            lease.check().await?;
            **version = Some(
                self.state
                    .write(&record::key(), record, version.as_ref())
                    .await?,
            );
            anyhow::Ok(())
        };
        lease.confirm().await?;
        store(&|_| ()).await?;
        steps
            .iter()
            .filter(|step| step.resource.kind == STATE)
            .for_each(|step| self.ui.finished(step));
        if is_due {
            let unstored = RefCell::new(None);
            let write = async |state: Value| {
                store(&|record| record.state = state.clone())
                    .await
                    .map_err(|error| unstored.replace(Some(error)))
                    .is_ok()
            };
            self.ui.catch_interrupt(true);
            let outcome = self
                .workspace(module)
                .await?
                .apply(
                    &state,
                    write,
                    |message| self.tell(steps, &message),
                    self.reason_to_stop(lease),
                )
                .await;
            self.ui.catch_interrupt(false);
            outcome.map_err(|error| {
                unstored
                    .take()
                    .map_or(error, |cause| cause.context("can't store OpenTofu's state"))
            })?;
        }
        // The lease is polled only now and then, so it may have been lost since, and another command may be at work.
        lease.confirm().await.context(
            "OpenTofu has finished, but another command may have changed the cluster since",
        )?;
        store(&|record| {
            record.pending.clear();
            let known = attributes(&record.state);
            tags::forget_removed(record, &known);
        })
        .await
    }

    fn tell(&self, steps: &[&Step], message: &Value) {
        let hook = &message["hook"];
        let Some(step) = steps.iter().find(|step| {
            step.properties[ADDRESS].is_string()
                && step.properties[ADDRESS] == hook["resource"]["addr"]
        }) else {
            return;
        };
        match word(&message["type"]) {
            "apply_progress" => self.ui.doing(&format!("waiting for {}", step.resource)),
            "apply_complete"
                if step.action != windlass_plan::Action::Replace || hook["action"] == "create" =>
            {
                self.ui.finished(step)
            }
            _ => {}
        }
    }

    async fn reason_to_stop(&self, lease: &Lease) -> anyhow::Error {
        let (mut asked, mut held) = (Instant::now(), Instant::now());
        while !self.ui.is_interrupted() {
            tokio::time::sleep(Duration::from_millis(100)).await;
            if asked.elapsed() > LEASE_EVERY {
                // A store that misses one call has not taken the lease away.
                match lease.confirm().await {
                    Ok(()) => held = Instant::now(),
                    Err(windlass_state::Error::Unusable { .. })
                        if held.elapsed() < windlass_state::Term::LONG.length / 3 => {}
                    Err(error) => {
                        return anyhow::Error::from(error).context("OpenTofu was stopped");
                    }
                }
                asked = Instant::now();
            }
        }
        anyhow!("OpenTofu was interrupted\nhint: the same command goes on")
    }
}

#[async_trait(?Send)]
impl Engine for Tofu {
    fn has(&self, resource: &ResourceId) -> bool {
        resource.kind.contains('_')
    }

    async fn run(&self, steps: &[&Step], lease: &Lease) -> Result<()> {
        // A deletion was previewed by another provider.
        if self.planned.borrow().is_none() {
            self.observe(&self.state.require(&documents::lock()).await?.id)
                .await?;
        }
        let Some(mut planned) = self.planned.take() else {
            return Ok(());
        };
        ensure!(
            !planned.destroys
                || steps
                    .iter()
                    .all(|step| step.action == windlass_plan::Action::Delete),
            "these steps were not planned"
        );
        let outcome = self.carry_out(&mut planned, steps, lease).await;
        planned.known = attributes(&planned.loaded.record.state);
        self.planned.replace(Some(planned));
        outcome
    }

    async fn hand_out(&self, module: Module, lease: &Lease) -> Result<()> {
        let (before, version) = self.stored().await?;
        let record = Record {
            pending: module
                .blocks
                .iter()
                .map(|own| own.identity.clone())
                .collect(),
            tags_to_remove: tags::to_remove(&module, &before),
            module: Module {
                aws_tags: None,
                ..module
            },
            ..before.clone()
        };
        if !resources(&record.state).is_empty() {
            self.ui.warn("warning: Windlass has made resources of this cluster itself, which your state of Terraform must import first");
        }
        if record != before {
            lease.confirm().await?;
            self.state
                .write(&record::key(), &record, version.as_ref())
                .await
                .context("can't store the module")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
