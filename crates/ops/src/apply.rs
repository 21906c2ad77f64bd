//! Carrying out a preview's plan.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use tokio::sync::Mutex;
use windlass_node::api::call_if_found;
use windlass_pki::JoinToken;
use windlass_plan::{Action, Step};
use windlass_spec::{Instance, Role};
use windlass_state::documents::{self, Admission, Standing, discovery};
use windlass_state::{Lease, Prefix};

use crate::drain::{Drain, persist};
use crate::executor::settle_finished;
use crate::handover::HANDOVER;
use crate::keys::KEYS;
use crate::manifests::Edit;
use crate::preview::{AGENT, CONFIG, Preview, Work};
use crate::provider::{INSTANCE, Launch};
use crate::session::Session;

const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_hours(1);

impl Session {
    /// Stores `edit`, which the preview was made from, and carries out the plan. `drain_limit` is for each node.
    pub async fn apply(&self, preview: &Preview, edit: &Edit, drain_limit: Duration, lease: &Lease) -> Result<()> {
        let Preview { plan, work: work @ Work { provider, lock, .. }, .. } = preview;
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
        let (stored, version) =
            self.state().read_versioned(&documents::lock()).await?.map(|found| (found.value, found.version)).unzip();
        ensure!(stored == work.stored_lock, "another command has applied the cluster since this plan was made");
        if stored.as_ref() != Some(lock) {
            self.state().write(&documents::lock(), lock, version.as_ref()).await?;
        }
        if !work.is_narrowed {
            settle_finished(plan, lease).await?;
        }
        let applier = Applier {
            session: self,
            work,
            lease,
            machines_state: self.machines_state(lock)?,
            drain_limit,
            removing: Mutex::new(()),
        };
        self.carry_out(plan, lease, async |step| applier.run(step).await).await
    }
}

struct Applier<'a> {
    session: &'a Session,
    work: &'a Work,
    lease: &'a Lease,
    machines_state: Prefix,
    drain_limit: Duration,
    /// Nodes are drained one at a time, so that the cluster is never short of more than one.
    removing: Mutex<()>,
}

impl Applier<'_> {
    async fn run(&self, step: &Step) -> Result<()> {
        let Work { provider, lock, agent, keys, receipt, .. } = self.work;
        let mut launch = Launch { agent: agent.clone(), token: None };
        match (step.resource.kind, step.action) {
            (KEYS, _) => return self.session.settle_keys(keys, lock).await,
            (CONFIG, _) => return self.publish().await,
            (HANDOVER, _) => return self.session.hand_over(&provider.site(lock), receipt).await,
            (AGENT, _) => {
                return Ok(self
                    .machines_state
                    .discovery()
                    .put_file(&discovery::agent(agent), &std::env::current_exe()?)
                    .await?);
            }
            (INSTANCE, Action::Delete) => return self.remove(step).await,
            (INSTANCE, Action::Update) => self.extend_invitation(&step.resource.name).await?,
            (INSTANCE, _) => launch.token = self.admit(serde_json::from_value(step.properties.clone())?).await?,
            _ => {}
        }
        provider.execute(step, lock, Some(&launch)).await?;
        if step.resource.kind == INSTANCE {
            self.drain(&step.resource.name).await?.undo_cordon(self.drain_limit).await?;
        }
        Ok(())
    }

    /// The documents are inert until the pointer moves.
    async fn publish(&self) -> Result<()> {
        let (state, Work { configs, addons, publication, .. }) = (self.session.state(), self.work);
        for config in configs.by_group.values() {
            state.create_once(&documents::node_config(&config.revision()), config).await?;
        }
        state.create_once(&documents::addons(&publication.addons), addons).await?;
        self.lease.confirm().await?;
        Ok(state.update(&documents::publication(), |_| Some(publication.clone())).await?)
    }

    /// Admits a new machine under this name, and no earlier one any longer.
    async fn admit(&self, instance: Instance) -> Result<Option<JoinToken>> {
        let token = (instance.role == Role::Node).then(JoinToken::generate);
        let invited = |token| Standing::Invited { token, until: Timestamp::now() + TOKEN_LIFETIME };
        let standing = token.clone().map_or(Standing::Closed, invited);
        let admission = |earlier: Option<Admission>| {
            let cordoned = earlier.is_some_and(|earlier| earlier.cordoned);
            Some(Admission { cordoned, ..Admission::new(&instance.group, instance.role, standing.clone()) })
        };
        self.machines_state.update(&documents::admission(&instance.name), admission).await?;
        Ok(token)
    }

    /// A machine that stopped before it joined still has its token.
    async fn extend_invitation(&self, instance: &str) -> Result<()> {
        let extend = |admission: Option<Admission>| {
            let mut admission = admission?;
            let Standing::Invited { until, .. } = &mut admission.standing else { return None };
            *until = Timestamp::now() + TOKEN_LIFETIME;
            Some(admission)
        };
        Ok(self.machines_state.update(&documents::admission(instance), extend).await?)
    }

    /// The admission goes last: while it is there, the next plan knows that this removal is not finished.
    async fn remove(&self, step: &Step) -> Result<()> {
        let _turn = self.removing.lock().await;
        let (name, Work { provider, lock, .. }) = (&step.resource.name, self.work);
        let drain = self.drain(name).await?;
        let machines = provider.observe(lock).await?.machines;
        if machines.iter().any(|machine| machine.instance.name == *name && machine.address.is_some()) {
            drain.run(self.drain_limit).await?;
        }
        // The intent may be a long drain ago.
        self.lease.confirm().await?;
        provider.execute(step, lock, None).await?;
        let nodes = kube::Api::<Node>::all(drain.client.clone());
        let delete = async || call_if_found(nodes.delete(name, &Default::default())).await;
        persist(&*self.session.ui, self.drain_limit, delete).await.context("can't delete its Node")?;
        Ok(self.machines_state.remove(&documents::admission(name)).await?)
    }

    async fn drain<'a>(&'a self, node: &'a str) -> Result<Drain<'a>> {
        Ok(Drain {
            ui: &*self.session.ui,
            state: &self.machines_state,
            client: self.session.api(&self.work.lock).await?,
            node,
        })
    }
}
