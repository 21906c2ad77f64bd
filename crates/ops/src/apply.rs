//! Carrying out a preview's plan.

use anyhow::{Context, Result, ensure};
use tokio::sync::Mutex;
use windlass_plan::roll::Mark;
use windlass_plan::{Action, Plan, Step};
use windlass_spec::Instance;
use windlass_state::documents::{self, Admission, checkpoint, discovery};
use windlass_state::{Lease, Prefix};

use crate::admitting::{self, Admitter};
use crate::agents::AGENTS;
use crate::drain::Drain;
use crate::executor::settle_finished;
use crate::handover::HANDOVER;
use crate::keys::KEYS;
use crate::managed::POOL_NODES;
use crate::manifests::Edit;
use crate::preview::{AGENT, CONFIG, Preview, Work};
use crate::provider::{INSTANCE, Launch};
use crate::roll::DrainOptions;
use crate::session::Session;

impl Session {
    /// Stores `edit`, which the preview was made from, and carries out the plan.
    pub async fn apply(
        &self,
        preview: &Preview,
        edit: &Edit,
        drain: DrainOptions,
        lease: &Lease,
    ) -> Result<()> {
        preview.require_preflight()?;
        if !preview.plan.steps.is_empty() {
            self.require_current_keys().await?;
        }
        preview.require_consent(drain)?;
        // From here on, a restore must start over to undo what the cluster has done since.
        if let Some(restore) = self.state().read(&documents::restore()).await? {
            self.ui.warn(&format!(
                "warning: the unfinished restore of backup {} is given up",
                restore.backup
            ));
            self.state().remove(&documents::restore()).await?;
        }
        self.apply_plan(preview, edit, drain, lease).await
    }

    pub(crate) async fn store_addons(&self, work: &Work) -> Result<()> {
        for list in &work.addons {
            self.state()
                .create_once(&documents::addons(&windlass_spec::Revision::of(list)), list)
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn apply_plan(
        &self,
        preview: &Preview,
        edit: &Edit,
        drain: DrainOptions,
        lease: &Lease,
    ) -> Result<()> {
        let Preview {
            plan,
            work: work @ Work { provider, lock, .. },
            ..
        } = preview;
        // Keys that can't be had should stop the command before it has changed anything.
        if !plan.steps.is_empty() && self.inventory().await?.keyring.is_some() {
            self.keyring().await?;
        }
        if !plan.steps.is_empty() && work.keys.has_passphrase {
            self.passphrase().await?;
        }
        provider.check(plan, &*self.ui).await?;
        self.write_manifest(edit, lease).await?;
        provider.prepare(plan, lock, &*self.ui).await?;
        // Before any step, because the lock's id is what marks resources as ours. After the downloads, so that a
        // version that can't be had is not locked in.
        lease.confirm().await?;
        let (stored, version) = self
            .state()
            .read_versioned(&documents::lock())
            .await?
            .map(|found| (found.value, found.version))
            .unzip();
        ensure!(
            stored == work.stored_lock,
            "another command has applied the cluster since this plan was made"
        );
        if stored.as_ref() != Some(lock) {
            self.state()
                .write(&documents::lock(), lock, version.as_ref())
                .await?;
        }
        self.keep_lock_copy(lock).await?;
        if !work.is_narrowed {
            settle_finished(plan, lease).await?;
        }
        let applier = Applier {
            session: self,
            plan,
            work,
            lease,
            machines_state: self.machines_state(lock)?,
            drain,
            removing: Mutex::new(false),
        };
        let outcome = self
            .carry_out(plan, provider.engine(), lease, async |step| {
                applier.run(step).await
            })
            .await;
        // Files for Terraform leave a managed cluster with nothing applied, and no state of OpenTofu yet.
        let has_applied =
            !lock.cloud.is_managed() || self.state().bytes(checkpoint::OPENTOFU).await?.is_some();
        if outcome.is_ok() && !work.is_narrowed && has_applied {
            let documents = edit.manifest.values();
            let changed =
                |found: Option<_>| (found.as_ref() != Some(&documents)).then(|| documents.clone());
            self.state().update(&documents::applied(), changed).await?;
        }
        // Also after a failure, since the cluster may run all the same.
        outcome.and(
            self.store_backups()
                .await
                .context("the backups can't be kept"),
        )
    }
}

struct Applier<'a> {
    session: &'a Session,
    plan: &'a Plan,
    work: &'a Work,
    lease: &'a Lease,
    machines_state: Prefix,
    drain: DrainOptions,
    /// Nodes go one at a time, so that the cluster is never short of more than one. It holds whether one has failed to.
    removing: Mutex<bool>,
}

impl Applier<'_> {
    async fn run(&self, step: &Step) -> Result<()> {
        let Work {
            provider,
            lock,
            agent,
            keys,
            ..
        } = self.work;
        match (step.resource.kind, step.action) {
            (KEYS, _) => self.session.settle_keys(keys, lock).await,
            (CONFIG, _) => self.publish().await,
            (HANDOVER, _) => {
                self.session
                    .keep_handed_over(&provider.site(lock), lock)
                    .await
            }
            (AGENT, _) => Ok(self
                .machines_state
                .discovery()
                .put_file(&discovery::agent(agent), &self.session.cache.agent_file()?)
                .await?),
            (AGENTS, _) => self.session.update_agents(self.work).await,
            (INSTANCE, Action::Delete) => self.remove(step).await,
            (INSTANCE, _) => self.launch(step).await,
            (POOL_NODES, _) => self.drain_pool(step).await,
            _ => {
                provider
                    .execute(step, lock, Some(&Launch::new(agent)))
                    .await
            }
        }
    }

    async fn publish(&self) -> Result<()> {
        self.session.store_addons(self.work).await?;
        self.session
            .publish(&self.work.publication, &self.work.configs, self.lease)
            .await
    }

    async fn launch(&self, step: &Step) -> Result<()> {
        let (
            Work {
                provider,
                lock,
                agent,
                ..
            },
            state,
        ) = (self.work, &self.machines_state);
        let instance: Instance = serde_json::from_value(step.properties.clone())?;
        let (name, mut launch) = (&instance.name, Launch::new(agent));
        if state
            .read(&documents::admission(name))
            .await?
            .is_some_and(|own| own.mark == Some(Mark::Leaving))
        {
            self.remove(step).await?;
            self.session
                .bring_back(&instance, self.work, self.lease)
                .await?;
        } else if step.action == Action::Replace {
            self.session
                .guard_replacement(lock, name, self.drain)
                .await?;
        }
        if step.action == Action::Update {
            let keep = |admission: &mut Admission| {
                admitting::extend_invitation(admission);
                admission.is_spare = false;
                admission.group.clone_from(&instance.group);
            };
            admitting::change(state, name, keep).await?;
        } else {
            let Work {
                publication,
                configs,
                ..
            } = self.work;
            launch.assignment = self
                .session
                .first_assignment(&**provider, lock, &instance, publication, configs)
                .await?;
            launch.token = admitting::admit(state, &instance, Admitter::Apply).await?;
        }
        provider.execute(step, lock, Some(&launch)).await?;
        // A node that a roll has in hand is that roll's to give back: the API may depend on its replacement.
        if state
            .read(&documents::admission(name))
            .await?
            .is_some_and(|own| own.cordoned && own.mark.is_none())
        {
            let client = self.session.api(lock).await?;
            // The roll that was killed may have no reason to go on.
            let waiting = |wait: &str| self.session.ui.doing(wait);
            crate::drain::persist(&waiting, self.drain.timeout, async || {
                crate::roll::taints::clear(&client).await
            })
            .await?;
            Drain {
                state,
                client: &client,
                node: name,
            }
            .undo_cordon(self.drain.timeout, &waiting)
            .await?;
        }
        Ok(())
    }

    async fn drain_pool(&self, step: &Step) -> Result<()> {
        let mut has_failed = self.removing.lock().await;
        ensure!(!*has_failed, "the drain of another pool has failed");
        let drained = self
            .session
            .drain_pool(step, self.plan, self.work, self.drain, self.lease)
            .await;
        *has_failed = drained.is_err();
        drained
    }

    /// Control planes go in one roll, which takes the broken ones first.
    async fn remove(&self, step: &Step) -> Result<()> {
        let mut has_failed = self.removing.lock().await;
        ensure!(!*has_failed, "the removal of another instance has failed");
        let is_member = |step: &Step| {
            step.resource.kind == INSTANCE && !step.properties["etcdMember"].is_null()
        };
        let is_peer = |other: &&Step| {
            [step, other]
                .iter()
                .all(|own| is_member(own) && own.action == Action::Delete)
        };
        let names = self
            .plan
            .steps
            .iter()
            .filter(is_peer)
            .chain([step])
            .map(|step| step.resource.name.clone())
            .collect();
        let removed = self
            .session
            .remove_instances(names, self.drain, self.lease)
            .await;
        *has_failed = removed.is_err();
        removed
    }
}
