//! Replacing and removing nodes, as the rollout planner decides.

pub(crate) mod bastions;
mod driver;
mod events;
mod forecast;
mod in_place;
mod options;
mod orders;
mod preview;
mod removal;
mod roster;
mod steps;
mod succession;
mod survey;
pub(crate) mod taints;
mod volumes;

use std::cell::RefCell;

use anyhow::Result;
use driver::Driver;
pub use events::{Event, EventKind};
pub use forecast::Obstacle;
pub(crate) use forecast::{Forecast, ObstacleKind};
use options::Scope;
pub use options::{DrainOptions, GroupRole, Restarting, RollOptions, Selection};
pub(crate) use orders::Commander;
pub use preview::{InPlace, RollPreview, Turn};
pub(crate) use roster::Roster;
use serde_json::json;
pub(crate) use steps::resource_step;
use survey::Proof;
pub use volumes::{NodeVolume, VolumeCheck};
use windlass_plan::{Action, Plan};
use windlass_spec::{Instance, Lock};
use windlass_state::Lease;
use windlass_state::documents::{self, discovery};

use crate::instances::list_nodes;
use crate::preview::Work;
use crate::provider::{self, instance_id};
use crate::session::Session;
use crate::staleness::Configs;

impl Session {
    pub(crate) async fn roster(&self, lock: &Lock) -> Result<Roster> {
        let provider = self.provider(lock.cloud)?;
        let machines = provider.machines(lock).await?;
        Ok(Roster::new(
            documents::admissions(&self.machines_state(lock)?).await?,
            machines,
            Some(lock),
            &*provider,
        ))
    }

    /// Carries out a previewed roll.
    pub async fn roll(
        &self,
        preview: &RollPreview,
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        if !preview.has_changes {
            return Ok(());
        }
        preview
            .volumes
            .require_consent(options.deletes_node_volumes)?;
        let lock = self.lock().await?;
        self.await_successors(&lock, options.validation_timeout, lease)
            .await?;
        let mut roster = self.roster(&lock).await?;
        roster.requests.clone_from(&preview.requests);
        self.stage(&lock, &preview.order).await?;
        if let Some(forced) = &preview.forced {
            self.state()
                .update(&documents::forced_roll(), |_| Some(forced.clone()))
                .await?;
        }
        self.replace_bastions(&lock, preview, options, lease)
            .await?;
        if preview.changes_nodes {
            self.drive(&lock, roster, &preview.scope, options, lease)
                .await?;
        }
        if preview.forced.is_some() {
            self.state().remove(&documents::forced_roll()).await?;
        }
        Ok(())
    }

    /// Gives a control plane that was removed, and is wanted again, its pin and a blank disk.
    pub(crate) async fn bring_back(
        &self,
        instance: &Instance,
        work: &Work,
        lease: &Lease,
    ) -> Result<()> {
        let (Some(member), Work { provider, lock, .. }) = (&instance.etcd_member, work) else {
            return Ok(());
        };
        let mut publication = self.publication().await?;
        publication.pins.extend(
            work.publication
                .pins
                .get(member)
                .map(|pin| (member.clone(), pin.clone())),
        );
        self.publish(&publication, &work.configs, lease).await?;
        self.keep_handed_over(&provider.site(lock), lock).await?;
        provider
            .execute(
                &resource_step(Action::Create, provider.disk(member), json!({})),
                lock,
                None,
            )
            .await
    }

    async fn drive(
        &self,
        lock: &Lock,
        roster: Roster,
        scope: &Scope,
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        let (provider, state, client) = (
            &*self.provider(lock.cloud)?,
            self.machines_state(lock)?,
            self.api(lock).await?,
        );
        // All that a launch needs comes first, so that no machine ends which could not be made again.
        let agent = provider::agent(provider, &self.cache)?;
        provider
            .check(
                &Plan {
                    steps: vec![resource_step(Action::Replace, instance_id(""), json!({}))],
                },
                &*self.ui,
            )
            .await?;
        if provider.groups().is_none() && provider.hosts().is_none() {
            state
                .discovery()
                .put_file(&discovery::agent(&agent), &self.cache.agent_file()?)
                .await?;
        }
        self.keep_handed_over(&provider.site(lock), lock).await?;
        let proof = match options.is_cloud_only {
            false => Proof::Api,
            true if list_nodes(&client).await.is_ok() => Proof::Report,
            true => Proof::Boot,
        };
        let (commander, (evicting, said)) = (
            Commander::new(provider, lock, state.clone(), lease),
            Default::default(),
        );
        let configs = Configs::new(self.state());
        let driver = Driver {
            known: RefCell::new(roster.admissions.keys().cloned().collect()),
            arrived: RefCell::default(),
            session: self,
            options,
            scope,
            provider,
            lock,
            lease,
            state,
            client,
            agent,
            configs,
            commander,
            proof,
            evicting,
            said,
        };
        self.ui.catch_interrupt(true);
        let outcome = driver.run(roster).await;
        self.ui.catch_interrupt(false);
        outcome
    }
}
