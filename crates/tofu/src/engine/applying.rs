//! Has OpenTofu carry out steps of the plan that was shown, and stores its state as it goes.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;
use windlass_plan::{Action, ResourceKind, Step};
use windlass_provider::OpenTofuRunner;
use windlass_state::{Lease, documents};
use windlass_terraform::Module;
use windlass_terraform::json::text_or_empty;

use super::{LoadedRecord, ReviewedPlan, Tofu, by_address};
use crate::record::Record;
use crate::state::{attributes, resources};
use crate::steps::PlannedChange;
use crate::{record, steps, tags};

/// An interrupt only sets a flag, so that flag is read this often.
const INTERRUPT_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const LEASE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[async_trait(?Send)]
impl OpenTofuRunner for Tofu {
    async fn run(&self, steps: &[&Step], lease: &Lease) -> Result<()> {
        // Another backend has previewed this deletion, so it is planned again here.
        if self.planned.borrow().is_none() {
            self.observe(&self.state.require(&documents::lock()).await?.id)
                .await?;
        }
        let Some(mut planned) = self.planned.take() else {
            return Ok(());
        };
        ensure!(
            !planned.destroys || steps.iter().all(|step| step.action == Action::Delete),
            "these steps were not planned"
        );
        let outcome = self.apply(&mut planned, steps, lease).await;
        planned.known = attributes(&planned.loaded.record.state);
        self.planned.replace(Some(planned));
        outcome
    }

    async fn record_export(&self, module: Module, lease: &Lease) -> Result<()> {
        let (before, version) = self.stored().await?;
        let record = Record {
            pending: module
                .blocks
                .iter()
                .map(|block| block.identity.clone())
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

impl Tofu {
    /// Leaves the workspace with a plan of these addresses, and returns whether that does anything.
    async fn plan_targets(
        &self,
        planned: &mut ReviewedPlan,
        targets: &BTreeSet<&str>,
    ) -> Result<bool> {
        let is_whole = planned
            .reviewed
            .iter()
            .all(|change| targets.contains(change.address.as_str()));
        if !std::mem::replace(&mut planned.is_plan_used, true) && is_whole {
            return Ok(!planned.reviewed.is_empty());
        } else if targets.is_empty() {
            return Ok(false);
        }
        let flags = targets
            .iter()
            .map(|target| format!("-target={target}"))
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
        let changes = steps::planned_changes(&shown);
        for change in &changes {
            let PlannedChange { address, actions } = change;
            let is_allowed = planned.reviewed.contains(change)
                && (targets.contains(address.as_str()) || !change.deletes());
            ensure!(
                is_allowed,
                "OpenTofu would now {} {address}, which is not in the plan\nhint: run `windlass update cluster`",
                actions.join(" ")
            );
        }
        Ok(!changes.is_empty())
    }

    async fn apply(
        &self,
        planned: &mut ReviewedPlan,
        steps: &[&Step],
        lease: &Lease,
    ) -> Result<()> {
        let has_changes = self
            .plan_targets(
                planned,
                &steps
                    .iter()
                    .filter_map(|step| step.facts.terraform_address.as_deref())
                    .collect(),
            )
            .await?;
        let ReviewedPlan {
            loaded: LoadedRecord {
                record, version, ..
            },
            wanted,
            module,
            addresses,
            reviewed,
            ..
        } = planned;
        let blocks = by_address(module, addresses);
        let stored = resources(&record.state);
        record
            .groups
            .retain(|address, _| stored.contains_key(address));
        record.groups.extend(
            blocks
                .iter()
                .filter_map(|(address, block)| Some((address.to_string(), block.group.clone()?))),
        );
        record.pending = reviewed
            .iter()
            .filter(|change| change.creates())
            .filter_map(|change| Some(blocks.get(change.address.as_str())?.identity.clone()))
            .collect();
        record.tags_to_remove = tags::to_remove(wanted, record);
        record.module = wanted.clone();

        let state = record.state.clone();
        let held = Mutex::new((record, version));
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
            .filter(|step| step.resource.kind == ResourceKind::OpenTofuState)
            .for_each(|step| self.ui.finished(step));
        if has_changes {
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
                    |message| self.report_progress(steps, &message),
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
        // The lease is polled only now and then, so it may have been lost since, and another
        // command may be at work.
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

    fn report_progress(&self, steps: &[&Step], message: &Value) {
        let hook = &message["hook"];
        let Some(address) = hook["resource"]["addr"].as_str() else {
            return;
        };
        let Some(step) = steps
            .iter()
            .find(|step| step.facts.terraform_address.as_deref() == Some(address))
        else {
            return;
        };
        match text_or_empty(&message["type"]) {
            "apply_progress" => self.ui.doing(&format!("waiting for {}", step.resource)),
            "apply_complete" if step.action != Action::Replace || hook["action"] == "create" => {
                self.ui.finished(step)
            }
            _ => {}
        }
    }

    async fn reason_to_stop(&self, lease: &Lease) -> anyhow::Error {
        let mut last_asked = Instant::now();
        let mut last_confirmed = Instant::now();
        while !self.ui.is_interrupted() {
            tokio::time::sleep(INTERRUPT_CHECK_INTERVAL).await;
            if last_asked.elapsed() > LEASE_CHECK_INTERVAL {
                // A store that misses one call has not taken the lease away.
                match lease.confirm().await {
                    Ok(()) => last_confirmed = Instant::now(),
                    Err(windlass_state::Error::Unusable { .. })
                        if last_confirmed.elapsed() < windlass_state::Term::LONG.length / 3 => {}
                    Err(error) => {
                        return anyhow::Error::from(error).context("OpenTofu was stopped");
                    }
                }
                last_asked = Instant::now();
            }
        }
        anyhow!("OpenTofu was interrupted\nhint: the same command goes on")
    }
}
