//! Runs OpenTofu's plan, and turns it into desired and observed resources. This changes nothing.
//!
//! *State* here is OpenTofu's state, and the *record* is the stored document that holds it. To
//! *adopt* a resource is to import one that exists although the state lacks it.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_plan::{Condition, Desired, Observed, ResourceId, ResourceKind};
use windlass_spec::ClusterId;
use windlass_terraform::{Addresses, Module};

use super::{LoadedRecord, ReviewedPlan, Tofu, by_address};
use crate::diagnostic::Cause;
use crate::record::Record;
use crate::state::{Attributes, attributes, leave_out, resources, untaint};
use crate::{adoption, replacement, state, steps, tags};

impl Tofu {
    /// Plans the module that `model` returns, and returns the desired and the observed resources.
    /// `model` is given what exists, such as a size that an autoscaler has set.
    pub async fn inventory(
        &self,
        id: &ClusterId,
        model: impl Fn(&Attributes) -> Result<Module>,
    ) -> Result<(Vec<Desired>, Vec<Observed>)> {
        let mut loaded = self.load(id).await?;
        let expected = model(&attributes(&loaded.record.state))?;
        replacement::assign_addresses(&mut loaded.record, &expected);
        self.adopt_handmade(&mut loaded, &expected, id).await?;
        let mut module =
            tags::with_foreign_tags(&expected, &loaded.record, &attributes(&loaded.record.state));
        let mut addresses = self.plan(&module, &mut loaded.record.state, &[]).await?;
        let found = attributes(&self.workspace(&module).await?.found()?);
        // The first plan has refreshed the state. If the module depends on something that has
        // changed in the cloud, it is planned again.
        let wanted = model(&found)?;
        let fresh = tags::with_foreign_tags(&wanted, &loaded.record, &found);
        if fresh != module {
            module = fresh;
            addresses = self.plan(&module, &mut loaded.record.state, &[]).await?;
        }
        // The last argument says that this plan is not a deletion.
        self.review(loaded, wanted, module, addresses, false).await
    }

    /// Returns everything that a deletion would destroy.
    pub async fn observe(&self, id: &ClusterId) -> Result<Vec<Observed>> {
        let mut loaded = self.load(id).await?;
        if resources(&loaded.record.state).is_empty() {
            return Ok(Vec::new());
        }
        leave_out(self.types.parts, &mut loaded.record.state);
        // The module has only the providers, so that no data source can fail on a resource that has
        // been deleted.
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

    /// Adopts the resources of `wanted` that the operator may have created by hand, such as an EKS
    /// add-on, if they exist.
    async fn adopt_handmade(
        &self,
        loaded: &mut LoadedRecord,
        wanted: &Module,
        id: &ClusterId,
    ) -> Result<()> {
        let search = adoption::search_for_handmade(wanted, &loaded.record.state);
        if adoption::candidates(&search).is_empty() {
            return Ok(());
        }
        self.ui
            .doing("looking for resources that are missing from OpenTofu's state");
        let found = adoption::find(
            self.workspace(wanted).await?,
            &search,
            id,
            self.types.grants,
        )
        .await?;
        if !found.is_empty() {
            loaded.record.state = state::extended(&loaded.record.state, found.values().cloned());
            loaded.adopted.extend(found.into_keys());
        }
        Ok(())
    }

    /// Writes the module into the workspace, and has OpenTofu save a plan there. Returns the
    /// blocks' addresses. It first clears the taints in `state` that would force an impossible
    /// replacement.
    pub(super) async fn plan(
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
        if let Some(refusal) = failed
            .0
            .iter()
            .find(|diagnostic| diagnostic.cause == Cause::PreventDestroy)
        {
            let blocks = by_address(module, &addresses);
            let name = refusal
                .mentioned_address(|word| blocks.contains_key(word))
                .unwrap_or("a resource");
            bail!(hinted(
                format!(
                    "this change would destroy {name}, and its data with it, so nothing was changed"
                ),
                "undo the change in the manifest"
            ));
        }
        Err(failed.into())
    }

    /// Translates the workspace's plan, and remembers it as the one that the operator was shown.
    /// `wanted` is the module that the manifest asks for, and `module` the one that was planned,
    /// which also has other people's tags. `destroys` says that the plan is a deletion.
    async fn review(
        &self,
        loaded: LoadedRecord,
        wanted: Module,
        module: Module,
        addresses: Addresses,
        destroys: bool,
    ) -> Result<(Vec<Desired>, Vec<Observed>)> {
        let workspace = self.workspace(&module).await?;
        let Record { state, groups, .. } = &loaded.record;
        let shown = workspace.show(state).await?;
        let (mut desired, mut observed) =
            steps::translate(&shown, state, &by_address(&module, &addresses), groups);
        // Adopting resources changes the stored state, so the plan shows a step for it.
        if !loaded.adopted.is_empty() && !destroys {
            let id = ResourceId::new(ResourceKind::OpenTofuState, "own");
            let cause = match loaded.adopted.len() {
                1 => "it lacks 1 existing resource of the cluster".to_owned(),
                count => format!("it lacks {count} existing resources of the cluster"),
            };
            desired.insert(
                0,
                Desired::new(id.clone(), json!({ "gains": loaded.adopted }), ""),
            );
            observed.push(
                Observed::new(id, json!({ "gains": loaded.adopted }))
                    .condition(Condition::NeedsRepair(cause)),
            );
        }
        let reviewed = steps::planned_changes(&shown);
        let known = attributes(&workspace.found()?);
        self.planned.replace(Some(ReviewedPlan {
            loaded,
            wanted,
            module,
            addresses,
            destroys,
            known,
            reviewed,
            is_plan_used: false,
        }));
        Ok((desired, observed))
    }
}
